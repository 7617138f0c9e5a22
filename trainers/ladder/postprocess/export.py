"""Load a trained ladder and export it to ONNX."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from trainers.checkpoints import load_network
from trainers.images import Canvas, convert_to_rgba
from trainers.ladder.networks import LadderAutoencoder
from trainers.ladder.settings import LadderSettings
from trainers.onnx_export import export_onnx


class _EncoderGraph(nn.Module):
    def __init__(self, ladder: LadderAutoencoder) -> None:
        super().__init__()
        self.encoder = ladder.encoder

    def forward(self, pixels: Tensor) -> Tensor:
        return self.encoder(pixels.permute(0, 3, 1, 2))


class _FeatureGraph(_EncoderGraph):
    """The encoder as WDVec's backbone: its codes, then each channel's mean activation."""

    def forward(self, pixels: Tensor) -> Tensor:
        images = pixels.permute(0, 3, 1, 2).float() / 255
        maps = self.encoder.compute_feature_maps(images)
        activations = [functional.relu(level_maps).mean((2, 3)) * 4 for level_maps in maps]
        return torch.cat([self.encoder.compute_codes(images, maps).flatten(1), *activations], 1)


class _DecoderGraph(nn.Module):
    def __init__(self, ladder: LadderAutoencoder) -> None:
        super().__init__()
        self.decoder = ladder.decoder

    def forward(self, codes: Tensor) -> Tensor:
        return convert_to_rgba(self.decoder(codes))


def load_ladder(
    checkpoint_path: Path, settings: LadderSettings, canvas: Canvas
) -> LadderAutoencoder:
    """Return the ladder in the checkpoint, frozen and in evaluation mode."""
    ladder = LadderAutoencoder(settings, canvas)
    load_network(checkpoint_path, "ladder", ladder)
    return ladder.eval().requires_grad_(False)


def encode_batches(ladder: LadderAutoencoder, batches: Iterable[np.ndarray]) -> Tensor:
    """Return the concatenated codes of (n, h, w, 3) float32 batches on white."""
    return torch.cat([_EncoderGraph(ladder)(torch.from_numpy(batch)) for batch in batches])


def export_ladder(
    ladder: LadderAutoencoder, examples: np.ndarray, encoder_path: Path, decoder_path: Path
) -> None:
    """Write the encoder and decoder graphs. `examples` are (n, h, w, 3) float32 on white."""
    export_onnx(_EncoderGraph(ladder), {"pixels": examples}, ["codes"], encoder_path)
    codes = encode_batches(ladder, [examples]).numpy()
    export_onnx(_DecoderGraph(ladder), {"codes": codes}, ["rgba"], decoder_path)


def export_ladder_features(ladder: LadderAutoencoder, examples: np.ndarray, path: Path) -> None:
    """Write the graph from "pixels" to "features". `examples` are (n, h, w, 3) uint8 on white."""
    export_onnx(_FeatureGraph(ladder), {"pixels": examples}, ["features"], path)
