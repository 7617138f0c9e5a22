"""Order the ladder's code axes and export the DHRL networks as ONNX graphs."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from catalog.labels.items import TRAIN
from catalog.preprocessing.views import LADDER_VIEW
from cluster.pipeline.context import FitContext
from cluster.pipeline.parity import check_onnx_parity
from cluster.pipeline.stage import Stage, StageCost, Workload
from cluster.pipeline.stages.dhrl import get_canvas, select_gan_view
from cluster.pipeline.stages.gan import resolve_gan_settings
from cluster.pipeline.stages.ladder import FinetuneStage, load_finetuned_ladder
from cluster.presets.config import RunConfig
from cluster.tracking.events import RunTracker
from serving.model.manifest import (
    DECODER_GRAPH,
    ENCODER_GRAPH,
    GENERATOR_GRAPH,
    GRADIENT_GRAPH,
    LADDER_WEIGHTS_FILE,
    GeneratorInputs,
)
from trainers.checkpoints import save_network
from trainers.gan.export import export_generator
from trainers.ladder.networks import LadderAutoencoder
from trainers.ladder.postprocess.axis_order import order_codes
from trainers.ladder.postprocess.export import encode_batches, export_ladder
from trainers.ladder.postprocess.gradients import export_gradient
from trainers.ladder.postprocess.neighbour_sampler import NEIGHBOUR_COUNT, export_neighbour_sampler
from trainers.ladder.postprocess.upsampler import LadderUpsampler

CODE_EFFECTS_FILE = "effects.npy"
ORDERING_IMAGE_COUNT_RANGE, MAX_ORDERING_PIXELS = (8, 64), 160_000
"""Axis ordering decodes each image 121 times, so it uses fewer images if they are large."""
MAX_SAMPLE_COUNT = 512


class ExportStage(Stage):
    name, version = "export", 4
    dependencies = ("gan", "finetune")

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.is_enabled = config.ladder.enabled
        self.parity_checked_files = (
            (ENCODER_GRAPH, DECODER_GRAPH, GENERATOR_GRAPH)
            if config.has_gan
            else (ENCODER_GRAPH, DECODER_GRAPH)
        )
        self.published = (*self.parity_checked_files, GRADIENT_GRAPH, LADDER_WEIGHTS_FILE)
        self.required_outputs = (*self.published, CODE_EFFECTS_FILE)

    def get_cache_inputs(self, fit: FitContext) -> dict[str, object]:
        return {"gan.enabled": self.config.has_gan}

    def estimate_cost(self, workload: Workload) -> StageCost:
        # Several graphs hold the weights, and are stored here, in the model and in MLflow.
        return StageCost(
            seconds=20, disk_bytes=8 * FinetuneStage(self.config).step_cost.weight_bytes
        )

    def write_outputs(self, fit: FitContext, directory: Path, tracker: RunTracker) -> None:
        fit.progress.update(self.name, 0, 2)
        ladder, canvas = load_finetuned_ladder(fit), get_canvas(fit)
        image_count = np.clip(
            MAX_ORDERING_PIXELS // (canvas.height * canvas.width), *ORDERING_IMAGE_COUNT_RANGE
        )
        images = fit.preprocessed.read_network_inputs(LADDER_VIEW, _sample_rows(fit)[:image_count])
        np.save(
            directory / CODE_EFFECTS_FILE, order_codes(ladder, images, use_local_axes=fit.has_atlas)
        )
        save_network(directory / LADDER_WEIGHTS_FILE, "ladder", ladder)
        export_ladder(ladder, images[:4], directory / ENCODER_GRAPH, directory / DECODER_GRAPH)
        export_gradient(ladder.encoder, images, directory / GRADIENT_GRAPH)
        fit.progress.update(self.name, 1, 2)
        if GENERATOR_GRAPH in self.parity_checked_files:
            self._export_generator(fit, ladder, directory / GENERATOR_GRAPH)
        graphs = [directory / name for name in self.parity_checked_files]
        tracker.log_scores(
            {f"{graph.stem}_difference": check_onnx_parity(graph) for graph in graphs}
        )
        fit.progress.update(self.name, 2, 2)

    def _export_generator(self, fit: FitContext, ladder: LadderAutoencoder, path: Path) -> None:
        """Export the GAN's generator or, without a GAN, a sampler that blends neighbouring codes.

        If the GAN's images are smaller than the ladder's, the ladder's decoder upsamples them.
        """
        if "gan" not in fit.stage_outputs:
            return export_neighbour_sampler(
                ladder.decoder, encode_batches(ladder, _iter_batches(fit)), path
            )
        (view, _), upsampler = select_gan_view(self.config), None
        if view != LADDER_VIEW:
            gan_images = fit.preprocessed.read_network_inputs(view, _sample_rows(fit))
            codes = encode_batches(ladder, _iter_batches(fit))
            upsampler = LadderUpsampler(ladder.decoder, gan_images, codes)
        checkpoint = fit.get_training_log("gan").checkpoint_path
        settings, canvas = resolve_gan_settings(fit), get_canvas(fit, view)
        export_generator(checkpoint, settings, canvas, path, upsampler)


def describe_generator_inputs(fit: FitContext) -> GeneratorInputs:
    """Return the input dimensions of the exported generator graph."""
    if "gan" in fit.stage_outputs:
        return GeneratorInputs(**resolve_gan_settings(fit).model_dump())
    image_count = len(_sample_rows(fit))
    return GeneratorInputs(
        noise=min(NEIGHBOUR_COUNT, image_count), categories=image_count, continuous=0, gan=False
    )


def _sample_rows(fit: FitContext) -> np.ndarray:
    """Return a deterministic sample of at most MAX_SAMPLE_COUNT training rows."""
    return np.random.default_rng(0).permutation(fit.items.get_split_rows(TRAIN))[:MAX_SAMPLE_COUNT]


def _iter_batches(fit: FitContext) -> Iterator[np.ndarray]:
    """Return an iterator over batches of the ladder images at `_sample_rows`."""
    rows = _sample_rows(fit)
    batches = np.array_split(rows, len(rows) // 32 + 1)
    return (fit.preprocessed.read_network_inputs(LADDER_VIEW, batch) for batch in batches)
