"""List the stages of a fit in execution order."""

from collections.abc import Container, Sequence
from pathlib import Path

from catalog.runtime.errors import format_list
from cluster.pipeline.run_directory import read_stage_state
from cluster.pipeline.stage import Stage
from cluster.pipeline.stages import (
    atlas,
    calibrate,
    export,
    features,
    gan,
    index,
    ladder,
    preprocess,
    report,
    segment,
    templates,
)
from cluster.presets.config import RunConfig

STAGES: list[type[Stage]] = [
    calibrate.CalibrateStage,
    segment.SegmentStage,
    atlas.AtlasStage,
    atlas.RegionStage,
    preprocess.PreprocessStage,
    # Pretrained networks run first, so that a failed download wastes no training time.
    features.FeaturesStage,
    features.GuideFeaturesStage,
    gan.GanStage,
    gan.GenerateStage,
    ladder.PretrainStage,
    ladder.PretrainedTrialStage,
    ladder.RealTrialStage,
    ladder.FinetuneStage,
    gan.CategoriesStage,
    features.LadderFeaturesStage,
    templates.CriticsStage,
    features.TrainedFeaturesStage,
    templates.TemplatesStage,
    export.ExportStage,
    index.IndexStage,
    report.ReportStage,
]


def register_stage(stage_class: type[Stage]) -> None:
    """Add `stage_class` to every fit, directly after the last of its dependencies.

    Raise ValueError if a dependency is unknown or the name is already registered.
    """
    name, dependencies = stage_class.name, stage_class.dependencies
    if unknown := set(dependencies) - {stage.name for stage in STAGES}:
        raise ValueError(f"Stage {name} depends on unknown stages: {format_list(unknown)}.")
    if any(stage.name == name for stage in STAGES):
        raise ValueError(f"A stage named {name} is already registered.")
    indices = [index for index, stage in enumerate(STAGES, 1) if stage.name in dependencies]
    STAGES.insert(max(indices, default=0), stage_class)


def create_stages(config: RunConfig) -> list[Stage]:
    """Return the stages that `config` enables, in execution order."""
    stages = [stage for stage_class in STAGES if (stage := stage_class(config)).is_enabled]
    views = {name: view for stage in stages for name, view in stage.views.items()}
    for stage in stages:
        if isinstance(stage, preprocess.PreprocessStage):
            stage.view_requests = views
    return stages


def list_possible_stages(config: RunConfig) -> list[Stage]:
    """Return the stages of both outcomes of a fit: without an atlas, then with one."""
    return create_stages(config) + (
        create_stages(config.apply_atlas_overrides()) if config.is_atlas_enabled else []
    )


def select_required_stages(
    target_name: str, stages: Sequence[Stage], excluded_names: Container[str] = ()
) -> list[Stage]:
    """Return the stage `target_name` and its transitive dependencies, except `excluded_names`."""
    names = {target_name}
    for stage in reversed(stages):
        if stage.name in names:
            names.update(name for name in stage.dependencies if name not in excluded_names)
    return [stage for stage in stages if stage.name in names]


def list_outdated_stages(stages: Sequence[Stage], run_directory: Path) -> list[str]:
    """Return the names of the stages whose outputs were written by another stage version."""
    return [
        stage.name
        for stage in stages
        if (state := read_stage_state(run_directory / stage.name))
        and state.get("version") != stage.version
    ]
