"""`eyespot fit`: train a model."""

import os
import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from catalog.runtime.paths import expand_user
from eyespot import fit_options, options
from eyespot.config import build_calibration_settings, build_run_config
from eyespot.terminal import ProgressBars, print_escaped


def fit_model(
    images: options.ImageSourceArgument,
    out: Annotated[Path, Option(metavar="RUN", help="The run directory, new or to be resumed.")],
    labels: options.LabelLocationOption = None,
    label_columns: options.LabelColumnsOption = None,
    group_column: options.GroupColumnOption = None,
    id_column: options.IdColumnOption = None,
    masks: fit_options.MasksOption = None,
    landmarks: Annotated[
        Path | None,
        Option(metavar="FILE|DIR", help="Landmarks of some images, to guide the atlas."),
    ] = None,
    region: Annotated[
        Path | None, Option(metavar="FILE", help="A mask on the atlas image: the region to keep.")
    ] = None,
    preset: fit_options.PresetOption = "quick",
    config: fit_options.ConfigOption = None,
    overrides: options.OverridesOption = None,
    workers: Annotated[int | None, Option(metavar="N", help="Training processes.")] = None,
    device: options.DeviceOption = "auto",
    address: options.AddressOption = None,
    register: Annotated[
        str | None, Option(metavar="NAME[@ALIAS]", help="Store the model in MLflow's registry.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the inputs, estimate the cost and stop.")
    ] = False,
    batch_column: options.BatchColumnOption = None,
    standard: options.StandardOption = None,
    patches: options.PatchesOption = None,
    scale: options.ScaleOption = None,
    objects: Annotated[
        str | None, Option(metavar="largest|each", help="With each, every object becomes an item.")
    ] = None,
) -> None:
    """Train a model on images. Run the same command again to resume an interrupted fit."""
    from cluster.pipeline.fit import estimate_fit, run_fit

    columns, settings = label_columns or (), fit_options.parse_overrides(overrides)
    settings |= build_calibration_settings(standard, patches, scale, objects, batch_column)
    config_arguments = (labels, columns, group_column, id_column, masks, preset, config, settings)
    run_config = build_run_config(*config_arguments, workers, device, landmarks, region)
    with ProgressBars() as progress:
        fit_function = estimate_fit if dry_run else run_fit
        fit_function(images, out, run_config, progress, address, register)
    if dry_run:
        print(run_config.merge_stored_config(out).to_toml(), end="")
        return
    directory, file = expand_user(images), _read_first_file_name(out)
    if os.path.exists(directory / file):  # noqa: PTH110
        print_next_step(out, directory, [], file)
    else:
        print_next_step(out, Path(), [], "IMAGE")


def _read_first_file_name(run: Path) -> str:
    from catalog.preprocessing.dataset import PreprocessedDataset

    dataset = PreprocessedDataset(expand_user(run) / "pack")
    return dataset.read_records(slice(1), ["file"])["file"][0].as_py()


def print_next_step(
    run_directory: Path, image_directory: Path, search_flags: list[str], example_file: str
) -> None:
    """Print the report's path and an example search command for `example_file`."""
    image_path, report_path = image_directory / example_file, run_directory / "report/index.html"
    command = shlex.join(["eyespot", "search", str(run_directory), str(image_path), *search_flags])
    print_escaped(f"The report is {report_path}. Try next: {command}")
