"""Train the WDVec critics with SGD and build the templates."""

import json
from pathlib import Path

import numpy as np

from catalog.codes import CODE_NAMES
from catalog.labels.items import TRAIN, VALIDATION, Items
from catalog.preprocessing.views import BACKBONE_VIEW
from catalog.runtime.errors import UserError
from cluster.pipeline.context import FitContext
from cluster.pipeline.stage import Stage, StageCost, TrainingStage, Workload
from cluster.pipeline.stages.features import (
    FEATURES_FILE,
    get_final_features_directory,
    load_features,
)
from cluster.pipeline.stages.gan import resolve_category_count
from cluster.presets.config import RunConfig
from cluster.tracking.events import RunTracker
from serving.model.manifest import TEMPLATES_FILE
from studies.statistics.scores import compute_classification_metrics
from trainers.backbones.export import count_features
from trainers.backbones.registry import find_backbone
from trainers.backbones.settings import LADDER_BACKBONE
from trainers.images import Canvas
from trainers.wdvec.cost import estimate_critic_memory
from trainers.wdvec.environments import select_environments
from trainers.wdvec.masks import CriticMasks
from trainers.wdvec.method import build_sgd_templates, fit_templates
from trainers.wdvec.sgd import CriticJob
from trainers.wdvec.whitening import compute_whitening_projection, fit_whitening

SCORES_FILE = "scores.json"
EXACT_ESTIMATE_MIN_BYTES = 2**30
"""If the critics' memory bound reaches this, the backbone is loaded to count its features."""


class _WdvecStage(Stage):
    version = 1
    setting_names: tuple[str, ...] = ("templates", "seed")

    def should_run(self, fit: FitContext) -> bool:
        return fit.has_labels

    def get_cache_inputs(self, fit: FitContext) -> dict[str, object]:
        items = fit.items
        return {
            "the labels": items.labels.fingerprint_parts,
            "the splits": (items.split, items.groups),
        }

    def suggest_memory_fix(self, available_bytes: float) -> str:
        return "Lower templates.environments or templates.components."

    def _count_critics(self, workload: Workload) -> tuple[int, int]:
        """Return the class count and the environment count. There is one critic per pair."""
        config, labels = self.config, workload.labels
        if labels.has_multiple_classes():
            rows = np.arange(len(labels.known))
            environments = select_environments(labels, rows, config.templates, config.seed)
            return len(labels.names), environments.shape[1]
        class_count = resolve_category_count(config.gan, labels).categories if config.has_gan else 0
        return class_count, min(config.templates.environments, 2**class_count - 1)

    def _estimate_memory(self, class_count: int, environment_count: int, solver: str) -> int:
        """Return the critics' memory in bytes, or an upper bound if it is small."""
        settings = self.config.templates.model_copy(update={"solver": solver})
        counts = class_count, environment_count
        max_bytes = estimate_critic_memory(*counts, settings.components, settings)
        if max_bytes < EXACT_ESTIMATE_MIN_BYTES:
            return max_bytes
        return estimate_critic_memory(*counts, _count_backbone_features(self.config), settings)


class CriticsStage(_WdvecStage, TrainingStage):
    """Trains the critics, and optionally the backbone, for templates.solver=sgd."""

    name, version, dependencies = "critics", 2, ("features", "categories")
    setting_names = ("templates", "seed", "loop.precision")

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.is_enabled, self.steps = config.templates.solver == "sgd", config.templates.steps
        if config.templates.train_backbone:
            self.networks = (find_backbone(config.backbone.name, "backbone.name"),)

    def estimate_cost(self, workload: Workload) -> StageCost:
        settings = self.config.templates
        class_count, environment_count = self._count_critics(workload)
        if not class_count:
            return StageCost()
        memory = self._estimate_memory(class_count, environment_count, "sgd")
        pixel_count = self.config.backbone.size**2
        forward_flops = sum(source.flops_per_pixel for source in self.networks) * pixel_count
        # The backward pass costs twice the forward one.
        image_flops = (1 + 2 * settings.trained_share) * forward_flops
        image_flops += 3 * 2 * class_count * environment_count * settings.components
        return StageCost(
            0, image_flops * settings.batch * self.steps, memory_bytes=memory, disk_bytes=memory / 2
        )

    def create_job(self, fit: FitContext) -> CriticJob:
        items, settings = fit.items, self.config.templates
        feature_directory = fit.get_stage_directory("features")
        train_rows = _get_labelled_rows(items, TRAIN)
        validation_rows = _get_labelled_rows(items, VALIDATION)
        if not (items.labels.take(train_rows).has_multiple_classes() and len(validation_rows)):
            raise UserError(
                "templates.solver=sgd requires at least two classes in the train split and "
                "labelled images in the validation split. Label more images, change "
                "data.validation, or set templates.solver=closed."
            )
        environments = select_environments(items.labels, train_rows, settings, self.config.seed)
        trains_backbone, features = settings.train_backbone, load_features(feature_directory)
        return CriticJob(
            **self.get_common_job_fields(fit),
            canvas=Canvas(
                *fit.preprocessed.manifest.preparation.views[BACKBONE_VIEW].frame, is_opaque=True
            ),
            settings=settings,
            critic_masks=CriticMasks(items.labels, environments, settings.mask == "count"),
            training_rows=train_rows,
            validation_rows=validation_rows,
            input_path=fit.preprocessed.get_view_path(BACKBONE_VIEW)
            if trains_backbone
            else feature_directory / FEATURES_FILE,
            feature_source=fit.weight_cache.share_backbone(self.networks[0])
            if trains_backbone
            else fit_whitening(features, train_rows, settings),
            initial_projection=compute_whitening_projection(features, train_rows, settings)
            if trains_backbone
            else None,
        )


class TemplatesStage(_WdvecStage):
    """Builds the templates, in closed form or from trained critics, and scores held-out rows."""

    name, dependencies = "templates", ("features", "categories", "critics", "trained-features")
    required_outputs, published = (TEMPLATES_FILE, SCORES_FILE), (TEMPLATES_FILE,)
    runs_as_task = True

    def estimate_cost(self, workload: Workload) -> StageCost:
        class_count, environment_count = self._count_critics(workload)
        if not class_count:
            return StageCost()
        memory = self._estimate_memory(class_count, environment_count, "closed")
        return StageCost(1 + 2e-3 * workload.image_count, memory_bytes=memory, disk_bytes=memory)

    def write_outputs(self, fit: FitContext, directory: Path, tracker: RunTracker) -> None:
        config, items = self.config, fit.items
        features = load_features(get_final_features_directory(fit))
        if "critics" in fit.stage_outputs:
            result = build_sgd_templates(CriticsStage(config).create_job(fit), features)
        else:
            rows, settings = _get_labelled_rows(items, TRAIN, VALIDATION), config.templates
            result = fit_templates(
                features, items.labels, rows, items.groups, settings, config.seed, fit.progress
            )
        result.templates.save(directory / TEMPLATES_FILE)
        scores = compute_classification_metrics(
            result.probabilities, items.labels.take(result.held_out_rows)
        )
        (directory / SCORES_FILE).write_text(json.dumps(scores))
        tracker.log_scores({f"held_out_{name}": scores[name] for name in ("mAP", "F1")})


def read_held_out_scores(fit: FitContext) -> dict:
    """Return the classification metrics that the `templates` stage saved."""
    return json.loads((fit.get_stage_directory("templates") / SCORES_FILE).read_bytes())


def _get_labelled_rows(items: Items, *splits: str) -> np.ndarray:
    """Return the rows in `splits` that have at least one known label."""
    rows = items.get_split_rows(*splits)
    return rows[items.labels.known[rows].any(1)]


def _count_backbone_features(config: RunConfig) -> int:
    if config.backbone.name == LADDER_BACKBONE:
        return len(CODE_NAMES) + sum(config.ladder.widths)
    return count_features(
        find_backbone(config.backbone.name, "backbone.name"), config.backbone.size
    )
