"""Validate a fit's inputs, then estimate or run it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from catalog.runtime.atomic import write_text
from catalog.runtime.errors import UserError
from catalog.runtime.gc import release_unused_memory
from catalog.runtime.paths import expand_user
from catalog.runtime.progress import Progress
from catalog.runtime.resources import get_thread_count
from catalog.runtime.urls import PathOrUrl
from catalog.sources.dataset import LoadedItems
from catalog.sources.source import ImageSource
from catalog.synthetic.demo import LABEL_COLUMNS, write_specimens
from cluster.pipeline.checks import (
    check_inputs,
    check_local_resources,
    create_workload,
    fetch_networks,
)
from cluster.pipeline.run_directory import (
    check_run_directory,
    lock_run_directory,
    translate_disk_full_error,
)
from cluster.presets.config import CONFIG_FILE, RunConfig
from cluster.presets.loader import load_run_config
from cluster.ray.connection import is_remote_cluster
from cluster.ray.executor import open_executor
from cluster.ray.image_source import open_cluster_source
from cluster.tracking.model_upload import parse_registry_name, register_model

if TYPE_CHECKING:
    from cluster.pipeline.stage import Stage

DEMO_SPECIMEN_COUNT = 800


def estimate_fit(
    images: PathOrUrl,
    run_directory: Path,
    config: RunConfig,
    progress: Progress,
    address: str | None = None,
    registry_name: str | None = None,
) -> None:
    """Validate a fit and report its estimated time, memory and disk usage. Write nothing."""
    config = _merge_stored_config(config, run_directory, progress)
    inputs = _open_inputs(images, run_directory, config, progress, address, registry_name)
    with inputs as (source, dataset):
        stages = _log_estimate(dataset, run_directory, config, progress)
        with open_executor(address, source.shared_paths, None, progress, config) as executor:
            check_local_resources(stages, dataset, executor.is_remote)


def _log_estimate(
    dataset: LoadedItems, run_directory: Path, config: RunConfig, progress: Progress
) -> list[Stage]:
    """Log the resource estimate and return the stages, assuming that an enabled atlas succeeds."""
    from cluster.pipeline.registry import create_stages
    from cluster.pipeline.resource_estimate import estimate_resources

    # The workbench's fit-step.js matches the prefixes "Would fit" and "If they have no".
    items, workload = dataset.items, create_workload(dataset)
    expected_config = config.apply_atlas_overrides() if config.is_atlas_enabled else config
    stages = _create_stages(expected_config, run_directory, progress)
    estimate = estimate_resources(stages, workload)
    progress.log_message(
        f"Would fit {len(items):,} images with {len(items.labels.names):,} labels. Estimate for "
        f"this machine: {estimate}."
    )
    progress.log_message(f"Stages: {estimate.stage_summary}.")
    if config.is_atlas_enabled:
        estimate = estimate_resources(create_stages(config.disable_atlas()), workload)
        progress.log_message(f"If they have no common body plan, and so no atlas: {estimate}.")
    return stages


def run_fit(
    images: PathOrUrl,
    run_directory: Path,
    config: RunConfig,
    progress: Progress,
    address: str | None = None,
    registry_name: str | None = None,
) -> None:
    """Fit a model to `images` in `run_directory`, reusing every stage whose inputs are unchanged.

    `address` is that of a Ray cluster. `registry_name` is the NAME or NAME@ALIAS under which the
    model is registered in MLflow. Raise UserError for invalid inputs or insufficient resources.
    """
    run_directory = expand_user(run_directory).resolve()
    config = _merge_stored_config(config, run_directory, progress)
    inputs = _open_inputs(images, run_directory, config, progress, address, registry_name)
    with (
        inputs as (source, dataset),
        translate_disk_full_error(run_directory),
        lock_run_directory(run_directory),
        open_executor(address, source.shared_paths, run_directory, progress, config) as executor,
    ):
        release_unused_memory()
        stages = _create_stages(config, run_directory, progress)
        check_local_resources(stages, dataset, executor.is_remote)
        from cluster.pipeline.context import FitContext, FitInputs
        from cluster.pipeline.registry import list_possible_stages, select_required_stages
        from cluster.pipeline.runner import StageRunner
        from cluster.pipeline.weights import WeightCache
        from cluster.ray.training import stop_workers
        from cluster.tracking.runs import track_run
        from trainers.worker import set_torch_threads

        fetch_networks(list_possible_stages(config), dataset, progress)
        _suggest_gpu_preset(config, progress)
        stop_workers(run_directory)
        set_torch_threads(get_thread_count())
        write_text(run_directory / CONFIG_FILE, config.to_toml())
        weight_cache = WeightCache(run_directory / "weights" if executor.is_remote else None)
        fit = FitContext(
            FitInputs(source, dataset),
            run_directory,
            config,
            progress,
            executor,
            weight_cache,
            dataset.items,
        )
        with track_run(run_directory, progress, executor.is_remote) as tracker:
            runner = StageRunner(fit, stages, tracker, uploads_items=bool(registry_name))
            try:
                runner.run_atlas_stages()
            finally:
                tracker.log_params(fit.config.to_flat_dict() | {"images": source.absolute_name})
            if fit.has_atlas:
                check_local_resources(runner.stages, dataset, executor.is_remote)
            runner.run_stages(select_required_stages("pack", runner.stages))
            tracker.set_tag("eyespot.data", fit.data_fingerprint)
            runner.run_stages()
            if registry_name:
                register_model(run_directory / "model", registry_name, tracker, progress)


def _suggest_gpu_preset(config: RunConfig, progress: Progress) -> None:
    """Log a hint if this machine has a GPU, and `config` has the ladder of a CPU preset."""
    from trainers.worker import get_gpu_count

    is_sized_for_cpu = config.ladder.blocks == "slim" and not config.loop.cuda_graphs
    if config.ladder.enabled and is_sized_for_cpu and get_gpu_count(config.loop.device):
        progress.log_message("Found a GPU. --preset gpu trains a larger model on it.")


def _merge_stored_config(config: RunConfig, run_directory: Path, progress: Progress) -> RunConfig:
    """Return `config` merged with the run's stored configuration, and log what is inherited."""
    merged_config = config.merge_stored_config(run_directory)
    if config.initial_model and not config.initial_model.atlas_directory:
        progress.log_message("The model in ladder.init has no atlas, so this fit uses none.")
    if config.is_atlas_enabled and not merged_config.is_atlas_enabled:
        progress.log_message(
            "This run was configured without an atlas. Use --set atlas.enabled=true to learn one."
        )
    if config.gan.enabled != merged_config.gan.enabled:
        progress.log_message("This run already uses a GAN. --set gan.enabled=auto is faster.")
    return merged_config


def _create_stages(config: RunConfig, run_directory: Path, progress: Progress) -> list[Stage]:
    """Return the stages for `config`, and log those that an earlier release wrote."""
    # Imported lazily: torch, Ray and MLflow take seconds to load, which would delay input errors.
    from cluster.pipeline.registry import create_stages, list_outdated_stages

    stages = create_stages(config)
    if names := list_outdated_stages(stages, run_directory):
        progress.log_message(
            "These stages were written by an earlier Eyespot version and will be rerun, with "
            f"their dependants: {', '.join(names)}. An existing model is kept until the new one "
            "is complete."
        )
    return stages


@contextmanager
def _open_inputs(
    images: PathOrUrl,
    run_directory: Path,
    config: RunConfig,
    progress: Progress,
    address: str | None,
    registry_name: str | None,
) -> Iterator[tuple[ImageSource, LoadedItems]]:
    """Validate the arguments and inputs, and yield the image source and its dataset."""
    check_run_directory(run_directory)
    if registry_name is not None:
        parse_registry_name(registry_name)
    with open_cluster_source(images, address, progress) as source:
        source = source.exclude_paths(config.mask_path)
        is_remote = is_remote_cluster(address)
        yield source, check_inputs(source, run_directory, config, progress, is_remote)


def run_demo(run_directory: Path, overrides: dict[str, object], progress: Progress) -> Path:
    """Generate procedural moths in `run_directory`, fit them, and return the image directory."""
    run_directory = expand_user(run_directory).resolve()
    directory = run_directory / "specimens"
    labels = {"table": str(directory / "labels.csv"), "columns": LABEL_COLUMNS}
    config = load_run_config("demo", None, {"labels": labels} | overrides)
    check_run_directory(run_directory)
    if (run_directory / CONFIG_FILE).exists() and not directory.exists():
        raise UserError(
            f"{run_directory} contains a fit of other images. Use another --out for the demo."
        )
    with lock_run_directory(run_directory):
        if not (directory / "labels.csv").exists():
            progress.log_message(
                f"Generating {DEMO_SPECIMEN_COUNT} procedural moths in {directory}."
            )
            write_specimens(directory, DEMO_SPECIMEN_COUNT, eyespots=True)
    run_fit(directory / "images", run_directory, config, progress)
    return directory / "images"
