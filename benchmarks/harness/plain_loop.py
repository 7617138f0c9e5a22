"""Train on a run's preprocessed images without Ray, and score codes by nearest neighbours."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import nn

from catalog.images.codec import encode_image
from catalog.images.pixels import composite_on_white, float_to_uint8, tile_images, uint8_to_float
from catalog.labels.items import TEST, TRAIN, VALIDATION
from catalog.preprocessing.dataset import PreprocessedDataset
from catalog.preprocessing.views import LADDER_VIEW
from catalog.runtime.shards import open_sharded_array
from cluster.presets.loader import load_run_config
from serving.model.model import Model
from trainers.images import Canvas, ImageDataset
from trainers.log import TrainingLog
from trainers.loop import TrainingMethod, run_training_loop
from trainers.settings import LoopSettings
from trainers.worker import Worker

CPU_WORKER = Worker(torch.device("cpu"), uses_bf16=False)


def match_nearest_label(
    vectors: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
    query_mask: np.ndarray,
    gallery_mask: np.ndarray,
) -> np.ndarray:
    """Return whether each query row of (n, d) `vectors` has its nearest gallery row's label.

    Gallery rows in the query's own group are excluded.
    """
    distances = cdist(vectors[query_mask], vectors[gallery_mask])
    distances[groups[query_mask][:, None] == groups[gallery_mask]] = np.inf
    return labels[gallery_mask][distances.argmin(1)] == labels[query_mask]


class RunDataset:
    """The images, splits and settings of a run, and the values of its column `label_column`."""

    def __init__(self, run_directory: Path, label_column: str = "") -> None:
        self.model = Model(run_directory)
        self.preprocessed_dataset = PreprocessedDataset(run_directory / "pack")
        self.config = load_run_config("quick", run_directory / "config.toml", {})
        if self.model.preprocessor.registrar:
            self.config = self.config.apply_atlas_overrides()
        self.items = items = self.model.collection.items
        manifest = self.preprocessed_dataset.manifest
        self.rgba_images = np.array(self.preprocessed_dataset.open_pixels(LADDER_VIEW))
        self.canvas = Canvas(*self.rgba_images.shape[1:3], manifest.opaque)
        self.training, self.validation = (
            ImageDataset(self.rgba_images, items.get_split_rows(name))
            for name in (TRAIN, VALIDATION)
        )
        self.pixels = composite_on_white(uint8_to_float(self.rgba_images))
        self.test_mask = items.split == TEST
        values = items.columns[label_column].to_pylist() if label_column else []
        self.labels = np.array([(value or "").strip() for value in values], str)
        self.labelled_mask = self.labels != ""
        guide_directory = (
            run_directory / "guide" if self.config.ladder.guide else run_directory / "features"
        )
        self.guide_features = np.array(open_sharded_array(guide_directory / "guide_features.npy"))

    def match_nearest_training_label(self, vectors: np.ndarray) -> np.ndarray:
        """Return (n,) whether each image's nearest labelled non-test image has its label.

        Images of the same specimen are excluded. Rows outside `labelled_mask` are False.
        """
        flat_vectors = vectors.reshape(len(vectors), -1)
        gallery_mask = self.labelled_mask & ~self.test_mask
        is_correct = np.zeros(len(flat_vectors), bool)
        is_correct[self.labelled_mask] = match_nearest_label(
            flat_vectors, self.labels, self.items.groups, self.labelled_mask, gallery_mask
        )
        return is_correct

    @torch.no_grad()
    def encode_and_reconstruct(self, network: nn.Module) -> tuple[np.ndarray, np.ndarray]:
        """Return the codes and the (n, h, w, 3) reconstructions of all images."""
        batches = torch.from_numpy(self.pixels).permute(0, 3, 1, 2).split(64)
        codes = [network.eval().encoder(batch) for batch in batches]
        decoded = torch.cat([network.decoder(batch)[:, :3].clamp(0, 1) for batch in codes])
        return torch.cat(codes).numpy(), decoded.permute(0, 2, 3, 1).numpy()


@dataclass(frozen=True)
class TrainingRunResult:
    cpu_seconds: float
    """CPU time, which is less sensitive to other load than wall-clock time."""
    final_metrics: dict[str, float]


def run_training(
    method: TrainingMethod, steps: int, seed: int, directory: Path | None = None
) -> TrainingRunResult:
    """Train `method` on the CPU, logging to `directory` or else to a temporary one."""
    start_time = time.process_time()
    with tempfile.TemporaryDirectory() as temp_directory:
        log = TrainingLog(directory or Path(temp_directory))
        run_training_loop(
            method, CPU_WORKER, log, steps, seed, LoopSettings(checkpoint_every=steps)
        )
        return TrainingRunResult(time.process_time() - start_time, log.read_entries()[-1])


def measure_step_seconds(method: TrainingMethod, steps: int = 30, warmup_steps: int = 3) -> float:
    """Return the mean CPU time of a training step. This updates the weights of `method`."""
    generator = torch.Generator().manual_seed(0)
    for step in range(warmup_steps + steps):
        if step == warmup_steps:
            start_time = time.process_time()
        method.train_step(generator)
    return (time.process_time() - start_time) / steps


def write_image_grid(path: Path, images: np.ndarray, column_count: int) -> None:
    """Write (n, h, w, 3) `images` in 0..1 to the PNG file `path`."""
    path.write_bytes(encode_image(tile_images(float_to_uint8(images), column_count)))


def format_gain_interval(
    candidate: np.ndarray, baseline: np.ndarray, groups: np.ndarray, metric: Callable
) -> str:
    """Format the 95% interval of metric(candidate) - metric(baseline).

    The interval is from a paired bootstrap over `groups`.
    """
    group_rows = [np.flatnonzero(groups == group) for group in np.unique(groups)]
    resamples = np.random.default_rng(0).integers(len(group_rows), size=(2000, len(group_rows)))
    samples = (np.concatenate([group_rows[index] for index in resample]) for resample in resamples)
    gains = [metric(candidate[rows]) - metric(baseline[rows]) for rows in samples]
    return "[{:.2f}, {:.2f}]".format(*np.percentile(gains, [2.5, 97.5]))
