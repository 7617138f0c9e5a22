"""The base class of training jobs: small, picklable descriptions that are sent to workers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from catalog.runtime.shards import open_sharded_array
from trainers.images import Canvas, ImageDataset
from trainers.log import TrainingLog
from trainers.loop import TrainingMethod, run_training_loop
from trainers.settings import LoopSettings
from trainers.worker import Worker, preserve_torch_state, set_torch_threads


@dataclass(frozen=True)
class ImageFileRows:
    """Selected rows of a file of raw RGBA images, which may be sharded."""

    path: Path
    rows: np.ndarray

    def open_images(self, canvas: Canvas) -> ImageDataset:
        return ImageDataset(
            open_sharded_array(self.path, (canvas.height, canvas.width, 4)), self.rows
        )


@dataclass(frozen=True, kw_only=True)
class TrainingJob(ABC):
    """The inputs that every job shares. Subclasses implement `run_on_worker`."""

    log: TrainingLog
    steps: int
    seed: int
    loop: LoopSettings
    canvas: Canvas

    @abstractmethod
    def run_on_worker(self, worker: Worker) -> None: ...

    def run_job(self, thread_count: int) -> None:
        """Run on every worker, and return only once the job's files are written."""
        set_torch_threads(thread_count)
        worker = Worker.for_current_process(
            self.loop.precision, self.loop.device, self.loop.should_compile(self.steps)
        )
        torch.manual_seed(self.seed)
        self.run_on_worker(worker)
        worker.wait_for_workers()

    def run_in_process(self, thread_count: int) -> None:
        """Call `run_job` in the caller's process, and restore torch's global state afterwards."""
        with preserve_torch_state():
            self.run_job(thread_count)

    def _run_training_loop(self, method: TrainingMethod, worker: Worker) -> None:
        run_training_loop(method, worker, self.log, self.steps, self.seed, self.loop)
