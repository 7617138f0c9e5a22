"""The public Python functions, which `eyespot` re-exports."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from catalog.runtime.devices import Device
from catalog.runtime.paths import expand_user
from eyespot.config import build_calibration_settings, build_run_config, stringify_options

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

    from catalog.preprocessing.inputs import ImageInput
    from catalog.runtime.progress import Progress
    from cluster.sweeps.sweep import SweepResult
    from serving.model.model import Model
    from studies.stimuli.series import StimulusSeries

Location = str | Path


def load(run: Location, *, collection: Location | None = None, device: Device = "auto") -> "Model":
    """Load a trained model. This needs neither torch nor Ray.

    Args:
        run: A run directory, a model directory or `models:/NAME@ALIAS`.
        collection: A directory in which to store the searchable items, instead of the model's.
        device: "auto" uses a GPU if one is available, "cuda" requires one, and "cpu" uses none.

    Returns:
        The model.

    Raises:
        UserError: `run` contains no valid model, or `device` is unavailable.
    """
    from cluster.tracking.registry import resolve_model_path
    from serving.model.manifest import is_registry_uri
    from serving.model.model import Model

    return Model(resolve_model_path(run), collection, is_registry_uri(run), device)


def fit(
    images: Location,
    out: Location,
    *,
    labels: Location | None = None,
    label_columns: Sequence[str] = (),
    group_column: str | None = None,
    id_column: str | None = None,
    masks: Location | None = None,
    preset: str = "quick",
    config: Location | None = None,
    settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    device: Device = "auto",
    address: str | None = None,
    register: str | None = None,
    landmarks: Location | None = None,
    region: Location | None = None,
    quiet: bool = False,
    standard: Location | None = None,
    patches: Location | None = None,
    scale: Location | float | None = None,
    objects: str | None = None,
    batch_column: str | None = None,
) -> "Model":
    """Train a model on images, as `eyespot fit` does.

    A second call with the same `out` resumes the fit and reuses the stages that are still valid.

    Args:
        images: A directory of images, WebDataset tars or Parquet files: a path, URL or glob.
        out: The run directory, new or to be resumed.
        labels: The path or URL of a CSV, TSV, xlsx, Parquet, JSONL or COCO label table.
        label_columns: The table's columns to use as labels.
        group_column: A column whose images with equal values stay in the same split.
        id_column: A column of ids. Each row is joined to the images whose names contain its id.
        masks: A directory with a few masks to train a segmenter on, or "auto" to segment specimens
            from a plain background.
        preset: "quick", "standard", "gpu" or "paper", which sets how long to train.
        config: A TOML file of settings.
        settings: Values by dotted setting name, such as {"ladder.steps": 500}.
        workers: The number of training processes.
        device: "auto" uses a GPU if one is available, "cuda" requires one, and "cpu" uses none.
        address: HOST:PORT or "auto", to run on the Ray cluster that this machine belongs to.
        register: NAME or NAME@ALIAS under which to store the model in MLflow's registry.
        landmarks: A file or directory with landmarks of some images, to guide the atlas.
        region: A mask on the atlas image that selects the region to keep.
        quiet: Whether to suppress progress bars and messages.
        standard: "colorchecker" or a table of known patch colours, for colour correction.
        patches: A file or directory of landmarks that locate the patches of a `standard` table.
        scale: Pixels per millimetre, a column of such values, "ruler:TICK" or "FILE.tps:UNIT".
        objects: "largest" uses one object per photograph; "each" makes every object an item.
        batch_column: A column of known batches, such as the museum, to adjust for.

    Returns:
        The trained model.

    Raises:
        UserError: An argument, setting or input file is invalid.
    """
    from cluster.pipeline.fit import run_fit

    config_arguments = (labels, label_columns, group_column, id_column, masks, preset, config)
    calibration = build_calibration_settings(standard, patches, scale, objects, batch_column)
    settings = {**(settings or {}), **calibration}
    run_config = build_run_config(*config_arguments, settings, workers, device, landmarks, region)
    with _open_progress(quiet) as progress:
        run_fit(images, Path(out), run_config, progress, address, register)
    return load(out, device=run_config.loop.inference_device)


def open(
    folder: Location = ".", *, port: int = 0, settings: Mapping[str, Any] | None = None
) -> AbstractContextManager[str]:
    """Serve the browser workbench of `eyespot open` for the duration of a `with` block.

    Args:
        folder: The directory that contains the photographs and any label table.
        port: The port to listen on. 0 selects a free one.
        settings: Values by dotted setting name, applied to the fits that the workbench starts.

    Returns:
        A context manager that yields the workbench's URL, including its access token.

    Raises:
        UserError: On entry, if `folder` is missing, is an output directory or is already open.
    """
    from eyespot.workbench.server import serve_workbench

    return serve_workbench(expand_user(folder), port, settings or {})


def sweep(
    study: Location,
    images: Location,
    out: Location,
    *,
    labels: Location | None = None,
    label_columns: Sequence[str] = (),
    group_column: str | None = None,
    id_column: str | None = None,
    masks: Location | None = None,
    preset: str = "quick",
    config: Location | None = None,
    settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    device: Device = "auto",
    address: str | None = None,
    quiet: bool = False,
) -> "SweepResult":
    """Run a hyperparameter sweep on validation data, as `eyespot sweep` does.

    Args:
        study: The search space: "bandwidths", "templates" or a TOML file.
        images: A directory of images, WebDataset tars or Parquet files: a path, URL or glob.
        out: The sweep's directory, new or to be resumed.
        labels: The path or URL of a label table.
        label_columns: The table's columns to use as labels.
        group_column: A column whose images with equal values stay in the same split.
        id_column: A column of ids. Each row is joined to the images whose names contain its id.
        masks: A directory with a few masks, or "auto", as for `eyespot.fit`.
        preset: "quick", "standard", "gpu" or "paper", which sets how long to train.
        config: A TOML file of settings.
        settings: Values by dotted setting name. A trial's own values override them.
        workers: The number of concurrent trials. Defaults to 1.
        device: "auto" uses a GPU if one is available, "cuda" requires one, and "cpu" uses none.
        address: HOST:PORT or "auto", to run on the Ray cluster that this machine belongs to.
        quiet: Whether to suppress progress bars and messages.

    Returns:
        A result with the trials' `rows`, best first, and the paths `table`, `plot` and `best` (the
        best trial's settings).

    Raises:
        UserError: An argument, setting or input file is invalid.
    """
    from cluster.sweeps.search_space import load_search_space
    from cluster.sweeps.sweep import run_sweep

    config_arguments = (labels, label_columns, group_column, id_column, masks, preset, config)
    search_space = load_search_space(
        str(study),
        lambda trial_settings: build_run_config(
            *config_arguments, {**(settings or {}), **trial_settings}, 1, device
        ),
    )
    with _open_progress(quiet) as progress:
        return run_sweep(search_space, images, Path(out), workers or 1, address, progress)


def landmarks(
    model: "Model",
    images: Location,
    source: Location,
    out: Location | None = None,
    *,
    quiet: bool = False,
) -> "dict[str, np.ndarray]":
    """Transfer landmarks from a few photographs to all, as `eyespot landmarks` does.

    Args:
        model: A model with an atlas.
        images: The path or URL of the photographs.
        source: The landmarks of some of the images: TPS, CSV, or a directory of STEM.txt files.
        out: A .csv or .tps file to write the result to.
        quiet: Whether to suppress progress bars and messages.

    Returns:
        For each file name, an (m, 2) array of x and y in pixels from the top left.

    Raises:
        UserError: The model has no atlas, `source` is unusable, or `out` is invalid.
    """
    from catalog.sources.factory import open_source
    from eyespot.jobs.landmarks import check_output_path, transfer_landmarks, write_landmarks

    source = expand_user(source)
    output_path = expand_user(out) if out else None
    if output_path:
        check_output_path(output_path, source)
    with _open_progress(quiet) as progress:
        landmark_sets = list(
            transfer_landmarks(model, open_source(images, progress), source, progress)
        )
    if output_path:
        write_landmarks(output_path, landmark_sets)
    return {entry.file: entry.points for entry in landmark_sets}


def measure(
    model: "Model",
    images: Location,
    out: Location | None = None,
    *,
    palette: int | Location | None = None,
    regions: Location | None = None,
    marks: Location | None = None,
    scale: Location | float | None = None,
    standard: Location | None = None,
    patches: Location | None = None,
    labels: Location | None = None,
    quiet: bool = False,
) -> "pd.DataFrame":
    """Measure each specimen's sizes, colours and marks, as `eyespot measure` does.

    The model stores the palette, regions and marks, and reuses them when they are omitted.

    Args:
        model: The model that segments and registers the photographs.
        images: The path or URL of the photographs.
        out: A CSV file to write the traits to. Overlays and further tables are written beside it.
        palette: The number of colours to fit, or a table with the columns name and colour.
        regions: A file or directory of named outlines on the atlas image, or "none" for no regions.
        marks: A file or directory of named outlines on a few images, to train a mark detector on,
            or "none" for no marks.
        scale: Pixels per millimetre, a column of such values, "ruler:TICK" or "FILE.tps:UNIT".
        standard: "colorchecker" or a table of known patch colours, for colour correction.
        patches: A file or directory of landmarks that locate the patches of a `standard` table.
        labels: A table that contains the column named by `scale`.
        quiet: Whether to suppress progress bars and messages.

    Returns:
        A DataFrame with one row per specimen and one column per trait.

    Raises:
        UserError: An input is invalid, no image is usable, or `out` would overwrite an input.
    """
    from catalog.calibration.settings import CalibrationSettings
    from catalog.sources.factory import open_source
    from eyespot.jobs.measurement import job

    def expand_path(location: Location | None) -> Path | None:
        return expand_user(location) if location else None

    settings = CalibrationSettings.model_validate(
        stringify_options(standard=standard, patches=patches, scale=scale)
    )
    is_count = str(palette).lstrip("-").isdecimal()
    palette_option = int(str(palette)) if is_count else expand_path(str(palette or ""))
    options = job.MeasureOptions(
        palette=palette_option,
        regions=None if regions == "none" else expand_path(regions),
        marks=None if marks == "none" else expand_path(marks),
        clear_regions=regions == "none",
        clear_marks=marks == "none",
        calibration=settings,
        labels=labels,
    )
    with _open_progress(quiet) as progress:
        table = job.measure_traits(
            model, open_source(images, progress), expand_path(out), options, progress
        )
    return table.to_pandas()


def audit(
    model: "Model",
    out: Location | None = None,
    *,
    images: Location | Sequence[Location] = (),
    group_column: str | None = None,
    quiet: bool = False,
) -> "pd.DataFrame":
    """Find duplicates, split leaks, likely label errors and outliers, as `eyespot audit` does.

    Args:
        model: The model whose collection is audited.
        out: A .csv file to write the findings to. An HTML review page is written beside it.
        images: One or more locations of the items' original photographs, to compare as well.
        group_column: A column whose images with equal values show the same specimen.
        quiet: Whether to suppress progress bars and messages.

    Returns:
        A DataFrame with one row per finding. Its `attrs["notes"]` lists the checks that were
        skipped or limited.

    Raises:
        UserError: The collection is empty, or `out` is not a .csv path or would overwrite a file
            that no audit wrote.
    """
    from eyespot.jobs.audit import run_audit

    with _open_progress(quiet) as progress:
        output_path = expand_user(out) if out else None
        image_locations = [images] if isinstance(images, str | Path) else images
        table = run_audit(model, output_path, image_locations, group_column, progress)
    findings = table.to_pandas()
    findings.attrs["notes"] = table.schema.metadata[b"notes"].decode().splitlines()
    return findings


def retouch(
    model: "Model",
    images: "ImageInput | Sequence[ImageInput]",
    change: "str | Sequence[StimulusSeries] | None" = None,
    *,
    region: str | None = None,
    on_photograph: bool = False,
    scale: Location | float | None = None,
    quiet: bool = False,
) -> "list[StimulusSeries]":
    """Build stimulus series from photographs, which `render` can then print at life size.

    Args:
        model: The model. Changing a trait requires that it has measured traits.
        images: One image or several.
        change: A trait edit such as "eyespot_area=1.5x", or series of codes that start from the
            first image. None leaves the images unchanged.
        region: The name of one of the model's regions, to which the change is restricted.
        on_photograph: Whether to apply the change to the photograph's original pixels.
        scale: Pixels per millimetre, a column of such values, "ruler:TICK" or "FILE.tps:UNIT".
        quiet: Whether to suppress progress bars and messages.

    Returns:
        A list of series to pass to `eyespot.render`.

    Raises:
        UserError: The trait or region is unknown, or `change` is a series and `images` is empty.
    """
    from catalog.preprocessing.inputs import to_image_list
    from eyespot.jobs import stimuli

    image_list, scale_text = to_image_list(images), None if scale is None else str(scale)
    with _open_progress(quiet) as progress:
        if change is None or isinstance(change, str):
            return stimuli.build_trait_series(
                model, image_list, change, region, on_photograph, scale_text, progress
            )
        first_image = next(iter(image_list), None)
        return stimuli.anchor_series_to_photo(
            model, change, first_image, region, on_photograph, scale_text, progress
        )


def _open_progress(quiet: bool) -> "AbstractContextManager[Progress]":
    from catalog.runtime.progress import NullProgress
    from eyespot.terminal import ProgressBars

    return nullcontext(NullProgress()) if quiet else ProgressBars()
