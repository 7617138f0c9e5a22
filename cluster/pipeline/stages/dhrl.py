"""Provide the image views and cost estimates that the GAN and ladder stages share."""

from abc import abstractmethod
from typing import Any

from catalog.preprocessing.views import GAN_VIEW, LADDER_VIEW, ViewRequest, make_ladder_view_request
from cluster.pipeline.context import FitContext
from cluster.pipeline.stage import StageCost, TrainingStage, Workload
from cluster.presets.config import RunConfig
from trainers import costs
from trainers.images import Canvas
from trainers.jobs import ImageFileRows


def get_ladder_view_request(config: RunConfig) -> ViewRequest:
    """Return the ladder's view request, with the frame of ladder.init if that is set."""
    model = config.initial_model
    return make_ladder_view_request(config.ladder.size, model.frame if model else None)


def select_gan_view(config: RunConfig) -> tuple[str, ViewRequest]:
    """Return the GAN's view name and request: the ladder's, unless the GAN's size is smaller."""
    if config.gan_size == config.ladder.size:
        return LADDER_VIEW, get_ladder_view_request(config)
    return GAN_VIEW, make_ladder_view_request(config.gan_size)


def get_canvas(fit: FitContext, view_name: str = LADDER_VIEW) -> Canvas:
    """Return the size and opacity of the preprocessed images in the view `view_name`."""
    manifest = fit.preprocessed.manifest
    return Canvas(*manifest.preparation.views[view_name].frame, manifest.opaque)


def create_square_canvas(request: ViewRequest) -> Canvas:
    """Return a square canvas for cost estimates, which barely depend on the aspect ratio."""
    return Canvas(*request.resolve_view(1, request.size).frame, False)


def get_split_images(fit: FitContext, split: str, view_name: str = LADDER_VIEW) -> ImageFileRows:
    return ImageFileRows(fit.preprocessed.get_view_path(view_name), fit.items.get_split_rows(split))


class DhrlStage(TrainingStage):
    """The base class of the stages that train the GAN or the ladder."""

    settings_group: str
    """The settings group that contains its `batch`."""
    width_setting: str
    view_name = LADDER_VIEW

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.views = {LADDER_VIEW: get_ladder_view_request(config)}

    @property
    @abstractmethod
    def step_cost(self) -> costs.StepCost:
        """The cost of one training step, summed over all workers."""

    def get_cache_inputs(self, fit: FitContext) -> dict[str, object]:
        return {"the splits": fit.items.split}

    def get_common_job_fields(self, fit: FitContext) -> dict[str, Any]:
        return super().get_common_job_fields(fit) | {"canvas": get_canvas(fit, self.view_name)}

    def estimate_cost(self, workload: Workload) -> StageCost:
        cost = self.step_cost
        # A checkpoint stores two optimiser moments per weight.
        return StageCost(
            0,
            cost.flops * self.steps,
            memory_bytes=self._estimate_memory(1),
            disk_bytes=3 * cost.weight_bytes,
        )

    def suggest_memory_fix(self, available_bytes: float) -> str:
        workers, batch_size = self.config.workers, getattr(self.config, self.settings_group).batch
        for new_size in range(batch_size - workers, 2 * workers - 1, -workers):
            if self._estimate_memory(1.05 * new_size / batch_size) <= available_bytes:
                return f"Use --set {self.settings_group}.batch={new_size}, or lower ladder.size."
        return f"Lower {self.width_setting} or ladder.size."

    def _estimate_memory(self, fraction: float) -> float:
        """Return all workers' bytes for `fraction` of the batch. Each holds all weights."""
        cost = self.step_cost
        return costs.StepCost(
            0, cost.weight_bytes * self.config.workers, round(cost.activation_bytes * fraction)
        ).memory_bytes
