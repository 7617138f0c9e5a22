"""The jobs that train the InfoGAN and generate images with it."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from catalog.runtime.append_log import AppendLog
from catalog.runtime.parallel import Lazy, Mapper
from trainers.backbones.registry import BackboneSource
from trainers.gan.method import GanMethod
from trainers.gan.metrics import FeatureExtractor
from trainers.gan.projected_method import ProjectedGanMethod
from trainers.gan.sampler import GENERATION_BATCH_SIZE, GanSampler, iter_latent_batches
from trainers.gan.settings import GanSettings
from trainers.jobs import ImageFileRows, TrainingJob
from trainers.worker import Worker


@dataclass(frozen=True, kw_only=True)
class GanJob(TrainingJob):
    """A job that trains the InfoGAN."""

    settings: GanSettings
    training: ImageFileRows
    validation: ImageFileRows
    metric_backbone: tuple[BackboneSource, tuple[int, int]] | None = None
    """The network whose features give precision and coverage, and an input size that it accepts."""
    feature_backbone: BackboneSource | None = None
    """The network whose features a projected GAN's discriminators see."""

    def run_on_worker(self, worker: Worker) -> None:
        datasets = self.training.open_images(self.canvas), self.validation.open_images(self.canvas)
        extractor = FeatureExtractor()
        if self.metric_backbone:
            source, fallback_size = self.metric_backbone
            network = source.load_network().to(worker.device)
            example = datasets[0].load_images(slice(1), worker.device)
            extractor = FeatureExtractor.from_network(network, example, fallback_size)
        arguments = self.settings, self.canvas, *datasets, worker, extractor
        if self.settings.is_projected:
            method: GanMethod = ProjectedGanMethod(*arguments, self.feature_backbone)
        else:
            method = GanMethod(*arguments)
        self._run_training_loop(method, worker)


@dataclass(frozen=True, kw_only=True)
class GenerateJob(TrainingJob):
    """A job that generates `steps` images with the trained InfoGAN at `checkpoint_path`."""

    settings: GanSettings
    checkpoint_path: Path

    @property
    def generated_images(self) -> ImageFileRows:
        return ImageFileRows(self.log.directory / "generated.u8", np.arange(self.steps))

    def run_on_worker(self, worker: Worker) -> None:
        if worker.rank == 0:
            self.generate_images(map, lambda image_count: self.log.append_entry(image_count, {}))

    def generate_images(self, mapper: Mapper, report_progress: Callable[[int], None]) -> None:
        """Generate the images not yet on disk, calling `report_progress` with the total so far."""
        sampler = Lazy(GanSampler, self.checkpoint_path, self.settings, self.canvas)
        worker = Lazy(Worker.for_current_process, self.loop.precision, self.loop.device)
        with AppendLog(self.log.directory) as output:
            batches = iter_latent_batches(self.settings, self.steps, self.seed)
            remaining = islice(batches, -(-output.record_count // GENERATION_BATCH_SIZE), None)
            for batch in mapper(
                lambda latents: sampler.value.generate_images(latents, worker.value), remaining
            ):
                output.append_records(
                    len(batch), {self.generated_images.path.name: batch.tobytes()}
                )
                report_progress(output.record_count)
