"""The job that trains the ladder, and the selection of its best trial."""

from dataclasses import dataclass
from pathlib import Path

from catalog.runtime.shards import open_sharded_array
from trainers.backbones.registry import BackboneSource
from trainers.jobs import ImageFileRows, TrainingJob
from trainers.ladder.component_method import ComponentLadderMethod
from trainers.ladder.method import LadderMethod
from trainers.ladder.settings import LadderSettings
from trainers.log import TrainingLog
from trainers.worker import Worker


def select_method_class(settings: LadderSettings) -> type[LadderMethod]:
    return ComponentLadderMethod if settings.uses_components else LadderMethod


def get_validation_psnr(log: TrainingLog) -> float:
    """Return the validation PSNR of the last entry in `log`."""
    return log.read_entries()[-1]["validation_psnr"]


def select_best_trial(logs: tuple[TrainingLog, ...]) -> TrainingLog:
    """Return the log with the highest final validation PSNR."""
    return max(logs, key=get_validation_psnr)


@dataclass(frozen=True, kw_only=True)
class LadderJob(TrainingJob):
    """A job that trains the ladder autoencoder."""

    settings: LadderSettings
    training: ImageFileRows
    validation: ImageFileRows
    initial_checkpoint: Path | None = None
    """The checkpoint from which the weights are initialised."""
    trial_logs: tuple[TrainingLog, ...] = ()
    """Logs of earlier trials. If any are given, the best one replaces `initial_checkpoint`."""
    guide_features_path: Path | None = None
    """A .npy file of a pretrained backbone's intermediate features, one row per image."""
    perceptual_backbone: BackboneSource | None = None
    """The network of the perceptual loss, used if `settings.perceptual_weight` is above 0."""
    real_images: ImageFileRows | None = None
    """The collection's real images, if `training` holds generated images."""

    def run_on_worker(self, worker: Worker) -> None:
        datasets = self.training.open_images(self.canvas), self.validation.open_images(self.canvas)
        guide_path, checkpoint = self.guide_features_path, self.initial_checkpoint
        guide_features = open_sharded_array(guide_path) if guide_path else None
        if self.trial_logs:
            checkpoint = select_best_trial(self.trial_logs).checkpoint_path
        real_images = self.real_images.open_images(self.canvas) if self.real_images else None
        method = select_method_class(self.settings)(
            self.settings,
            self.canvas,
            *datasets,
            worker,
            checkpoint,
            guide_features,
            self.perceptual_backbone,
            real_images,
        )
        self._run_training_loop(method, worker)
