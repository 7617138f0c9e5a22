"""Validate a fit's inputs and resources before any stage runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from catalog.annotations.discovery import find_annotations, find_masks
from catalog.annotations.raster import RasterAnnotation
from catalog.images.codec import Photo
from catalog.labels.items import TRAIN, VALIDATION
from catalog.labels.splits import ensure_validation_split
from catalog.preprocessing.batch_calibration import CalibrationInputs
from catalog.runtime.errors import UserError
from catalog.runtime.paths import expand_user
from catalog.runtime.progress import Progress
from catalog.runtime.resources import get_thread_count
from catalog.sources.dataset import LoadedItems, read_items
from catalog.sources.landmarks import read_landmarks
from catalog.sources.name_matching import ANY_OBJECT
from catalog.sources.source import ImageSource
from cluster.presets.config import RunConfig
from trainers.gan.settings import GanSettings

if TYPE_CHECKING:
    from cluster.pipeline.stage import Stage, Workload


def check_inputs(
    images: ImageSource,
    run_directory: Path,
    config: RunConfig,
    progress: Progress,
    is_remote: bool = False,
) -> LoadedItems:
    """Run every check that needs no photograph to be decoded, and return the dataset.

    Log warnings, write nothing, and raise UserError for invalid inputs.
    """
    if config.ladder.init and Path(config.ladder.init).is_relative_to(
        expand_user(run_directory).resolve()
    ):
        raise UserError("This fit would overwrite the model in ladder.init. Use another --out.")
    if config.mask_path:
        find_masks(config.mask_path, images.files)
    if not is_remote and config.workers > get_thread_count():
        raise UserError(
            f"--workers {config.workers} exceeds the CPU count of {get_thread_count()}. Lower "
            "--workers."
        )
    per_object = config.calibration.objects == "each"
    dataset = read_items(images, config.labels, None, [ANY_OBJECT] * (len(images) * per_object))
    if per_object:
        # The table is reread, and its warnings logged, after object detection.
        dataset.warnings.clear()
    load_calibration_inputs(images, dataset, config, dataset.warnings)
    _check_atlas_files(images, dataset, config, progress)
    ensure_validation_split(dataset.items, config.data.validation, config.seed)
    for warning in dataset.warnings:
        progress.log_message(warning)
    labels = dataset.items.labels.take(dataset.items.get_split_rows(TRAIN, VALIDATION))
    if (
        config.has_gan
        and not config.trains_gan(labels.has_multiple_classes())
        and config.gan != GanSettings()
    ):
        progress.log_message("With labels, GAN settings have no effect unless gan.enabled=true.")
    if (config.labels.table or labels.names) and not (labels.has_multiple_classes() or per_object):
        cause = "Outside the test split, the labels have fewer than two classes."
        if config.labels.columns:
            raise UserError(f"{cause} An empty value means unknown: enter 0 or another class.")
        progress.log_message(f"{cause} They will not be used for training.")
    return dataset


def load_calibration_inputs(
    images: ImageSource, dataset: LoadedItems, config: RunConfig, warnings: list[str]
) -> CalibrationInputs:
    """Load the colour standard and scale inputs of `config`, appending to `warnings`."""
    settings, items = config.calibration, dataset.items
    columns = items.columns.to_pydict() if settings.scale else {}
    return CalibrationInputs.from_settings(settings, images, items.files, columns, warnings)


def _check_atlas_files(
    images: ImageSource, dataset: LoadedItems, config: RunConfig, progress: Progress
) -> None:
    """Raise UserError if the file in atlas.region or atlas.landmarks is unusable."""
    landmarks, region = config.atlas.landmarks, config.atlas.region
    if region and not expand_user(region).is_file():
        raise UserError(f"Region file {region} not found. Paint it on a layer over atlas.png.")
    if region:
        # Check only that it is readable; its aspect ratio is checked once the atlas exists.
        annotation = find_annotations(expand_user(region), [])[0]
        if isinstance(annotation, RasterAnnotation):
            annotation.rasterise_mask(Photo.from_path(annotation.path))
    if landmarks:
        landmark_table = read_landmarks(expand_user(landmarks), images, dataset.items.files)
        for warning in landmark_table.warnings:
            progress.log_message(warning)
        if len(landmark_table.points) < 2:
            raise UserError(f"The atlas needs landmarks on at least 2 photographs in {landmarks}.")


def create_workload(dataset: LoadedItems) -> Workload:
    from cluster.pipeline.stage import Workload

    items = dataset.items
    return Workload(len(items), items.labels.take(items.get_split_rows(TRAIN, VALIDATION)))


def fetch_networks(stages: Sequence[Stage], dataset: LoadedItems, progress: Progress) -> None:
    """Download and open every pretrained network of `stages`. Raise UserError if one fails."""
    from trainers.backbones.registry import is_cached

    sources, workload = {}, create_workload(dataset)
    for source in (source for stage in stages for source in stage.list_required_networks(workload)):
        # ladder.guide defaults to the backbone, so an error should name backbone.name.
        if source.name not in sources or source.setting_name == "backbone.name":
            sources[source.name] = source
    for name, source in sources.items():
        if not is_cached(name):
            progress.log_message(f"Downloading {name}.")
        source.load_network()


def check_local_resources(stages: Sequence[Stage], dataset: LoadedItems, is_remote: bool) -> None:
    """Raise UserError if this machine lacks the GPUs, compiler or memory that `stages` need.

    With `is_remote`, only the driver's work is checked.
    """
    from cluster.pipeline.resource_estimate import check_memory
    from trainers.worker import check_compiler, get_gpu_count

    config = stages[0].config
    gpu_count = 0 if is_remote else get_gpu_count(config.loop.device)
    if 0 < gpu_count < config.workers:
        raise UserError(f"Each worker needs a GPU, but there are {gpu_count}. Lower --workers.")
    if gpu_count and any(
        config.loop.should_compile(getattr(config, group).steps) for group in config.batch_sizes
    ):
        check_compiler()
    check_memory(stages, create_workload(dataset), is_remote)
