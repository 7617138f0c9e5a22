"""Train the InfoGAN, generate images with it, and use its categories as labels."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
from scipy import sparse

from catalog.labels.items import TRAIN, VALIDATION
from catalog.labels.label_matrix import LabelColumn, LabelMatrix
from catalog.preprocessing.views import BACKBONE_VIEW
from catalog.runtime.csv_writer import disambiguate_column_names
from catalog.runtime.progress import make_progress_callback
from cluster.pipeline.context import FitContext
from cluster.pipeline.stage import Stage, StageCost, TrainingStage, Workload
from cluster.pipeline.stages.dhrl import (
    DhrlStage,
    create_square_canvas,
    get_canvas,
    get_split_images,
    select_gan_view,
)
from cluster.presets.config import RunConfig
from cluster.tracking.events import RunTracker
from trainers import costs
from trainers.backbones.registry import BackboneSource, find_backbone
from trainers.gan.cost import estimate_gan_step_cost
from trainers.gan.export import predict_categories
from trainers.gan.jobs import GanJob, GenerateJob
from trainers.gan.settings import GanSettings
from trainers.images import ImageDataset

DEFAULT_CATEGORY_COUNT, MAX_CATEGORY_COUNT = 10, 64
CATEGORY_COLUMN, CATEGORIES_FILE = "category", "categories.npy"


def resolve_category_count(settings: GanSettings, labels: LabelMatrix) -> GanSettings:
    """Return `settings` with `categories` filled in if it is 0.

    As in the DHRL paper, the default is the number of known classes: here, that of the largest
    exclusive label column, up to MAX_CATEGORY_COUNT. Without one it is DEFAULT_CATEGORY_COUNT.
    """
    class_counts = [len(column.labels) for column in labels.columns if column.exclusive]
    class_count = max(class_counts, default=0)
    default = min(class_count, MAX_CATEGORY_COUNT) if class_count > 1 else DEFAULT_CATEGORY_COUNT
    return settings.model_copy(update={"categories": settings.categories or default})


def resolve_gan_settings(fit: FitContext) -> GanSettings:
    return resolve_category_count(fit.config.gan, fit.inputs.dataset.items.labels)


class GanStage(DhrlStage):
    name, version = "gan", 1
    dependencies = ("pack",)
    setting_names = ("gan", "seed", "loop.precision")
    settings_group, width_setting = "gan", "gan.width"

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.is_enabled, self.steps = config.has_gan, config.gan.steps
        self.view_name, request = select_gan_view(config)
        self.views = {self.view_name: request}
        self.ignored_setting_names = ("gan.generated", "gan.architecture", "gan.feature_network")
        guide_name, feature_name = config.guide_network_name, config.gan_feature_network_name
        self.metric_source = find_backbone(guide_name, "ladder.guide") if guide_name else None
        self.feature_source = (
            find_backbone(feature_name, "gan.feature_network") if feature_name else None
        )
        self.networks = tuple(filter(None, (self.metric_source, self.feature_source)))

    def should_run(self, fit: FitContext) -> bool:
        return self.config.trains_gan(fit.has_labels)

    def _is_trained(self, workload: Workload) -> bool:
        return self.config.trains_gan(workload.labels.has_multiple_classes())

    def list_required_networks(self, workload: Workload) -> tuple[BackboneSource, ...]:
        return self.networks if self._is_trained(workload) else ()

    def estimate_cost(self, workload: Workload) -> StageCost:
        return super().estimate_cost(workload) if self._is_trained(workload) else StageCost()

    @cached_property
    def step_cost(self) -> costs.StepCost:
        settings = resolve_category_count(self.config.gan, LabelMatrix.create_empty(0))
        canvas = create_square_canvas(self.views[self.view_name])
        return estimate_gan_step_cost(settings, canvas, bool(self.feature_source))

    def get_cache_inputs(self, fit: FitContext) -> dict[str, object]:
        inputs = super().get_cache_inputs(fit) | {
            "the number of classes": resolve_gan_settings(fit).categories,
            "backbone.size": self._get_metric_frame(fit) if self.metric_source else None,
        }
        if self.config.gan.is_projected:
            inputs["gan.architecture"] = self.config.gan.architecture
        return inputs

    def create_job(self, fit: FitContext) -> GanJob:
        backbone, feature_backbone = (
            source and fit.weight_cache.share_backbone(source)
            for source in (self.metric_source, self.feature_source)
        )
        return GanJob(
            **self.get_common_job_fields(fit),
            settings=resolve_gan_settings(fit),
            training=get_split_images(fit, TRAIN, self.view_name),
            validation=get_split_images(fit, VALIDATION, self.view_name),
            metric_backbone=(backbone, self._get_metric_frame(fit)) if backbone else None,
            feature_backbone=feature_backbone,
        )

    def after_run(self, fit: FitContext, directory: Path) -> None:
        config = self.config
        is_requested = config.gan.enabled is True and config.ladder.pretrain_steps
        if is_requested and not config.is_pretraining_enabled:
            fit.progress.log_message(
                "gan.size is smaller than ladder.size, so pretraining is disabled and its "
                "settings have no effect. Set gan.size=0 to enable it."
            )

    def _get_metric_frame(self, fit: FitContext) -> tuple[int, int]:
        """Return the (height, width) at which the metric backbone evaluates generated images."""
        return fit.preprocessed.manifest.preparation.views[BACKBONE_VIEW].frame


class GenerateStage(TrainingStage):
    """Generates the gan.generated images on which the ladder is pretrained."""

    name, version = "generate", 1
    dependencies, setting_names = ("gan",), ("gan.generated",)

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.is_enabled, self.steps = config.is_pretraining_enabled, config.gan.generated

    def estimate_cost(self, workload: Workload) -> StageCost:
        return StageCost(seconds=2, disk_bytes=4 * self.steps * self.config.ladder.size**2)

    def create_job(self, fit: FitContext) -> GenerateJob:
        return GenerateJob(
            **self.get_common_job_fields(fit),
            canvas=get_canvas(fit),
            settings=resolve_gan_settings(fit),
            checkpoint_path=fit.get_training_log("gan").checkpoint_path,
        )

    def runs_on_workers(self, fit: FitContext) -> bool:
        """Return False on a cluster, where Ray Data generates and needs the workers' resources."""
        return not fit.executor.is_remote

    def write_outputs(self, fit: FitContext, directory: Path, tracker: RunTracker) -> None:
        if not fit.executor.ray_data_progress:
            return super().write_outputs(fit, directory, tracker)
        mapper = fit.executor.create_mapper(runs_networks=True, max_batch_size=1)
        self.create_job(fit).generate_images(
            mapper, make_progress_callback(fit.progress, self.name, self.steps)
        )


class CategoriesStage(Stage):
    """Labels each image with its GAN category, if the dataset has no labels."""

    name, version = "categories", 1
    dependencies, required_outputs = ("gan",), (CATEGORIES_FILE,)

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.is_enabled = config.has_gan

    def should_run(self, fit: FitContext) -> bool:
        return not fit.has_labels

    def estimate_cost(self, workload: Workload) -> StageCost:
        return (
            StageCost()
            if workload.labels.has_multiple_classes()
            else StageCost(seconds=1e-3 * workload.image_count)
        )

    def write_outputs(self, fit: FitContext, directory: Path, tracker: RunTracker) -> None:
        view, _ = select_gan_view(self.config)
        images = ImageDataset(fit.preprocessed.open_pixels(view), np.arange(len(fit.items)))
        checkpoint = fit.get_training_log("gan").checkpoint_path
        device = self.config.loop.inference_device
        predictions = predict_categories(
            checkpoint, resolve_gan_settings(fit), get_canvas(fit, view), images, device
        )
        np.save(directory / CATEGORIES_FILE, predictions)

    def after_run(self, fit: FitContext, directory: Path) -> None:
        items = fit.items
        categories, indices = np.unique(np.load(directory / CATEGORIES_FILE), return_inverse=True)
        names = tuple(f"{CATEGORY_COLUMN} {category + 1}" for category in categories)
        labels = LabelMatrix(
            (LabelColumn(name=CATEGORY_COLUMN, labels=names, exclusive=True),),
            sparse.csr_array(indices[:, None] == np.arange(len(categories))),
            np.ones((len(items), 1), bool),
        )
        column_names = disambiguate_column_names(items.columns.column_names, [CATEGORY_COLUMN])
        columns = dict(zip(column_names, items.columns.columns, strict=True))
        table = pa.table(columns | {CATEGORY_COLUMN: [names[index] for index in indices]})
        fit.items = replace(items, labels=labels, columns=table)
        fit.progress.log_message(
            "The dataset has no labels, so the GAN's categories are used as classes."
        )
