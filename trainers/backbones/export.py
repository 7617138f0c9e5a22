"""Export a backbone's pooled features, patch features or text encoder to ONNX."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from catalog.runtime.atomic import write_bytes
from catalog.runtime.errors import UserError
from trainers.backbones.interface import Backbone, PooledBackbone, convert_pixels_to_input
from trainers.backbones.registry import BackboneSource
from trainers.checkpoints import load_network
from trainers.onnx_export import export_onnx

PROBE_TEXTS = (
    "a moth",
    "a red bus in a street at night",
    "two people on a beach",
    "a bowl of soup",
)
"""Example inputs for the text encoder's parity check."""


class _PatchFeatureGraph(nn.Module):
    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, pixels: Tensor) -> Tensor:
        return self.backbone.extract_patch_features(convert_pixels_to_input(pixels))


def export_backbone(
    source: BackboneSource, examples: np.ndarray, path: Path, checkpoint_path: Path | None = None
) -> None:
    """Write the ONNX graph from "pixels" to "features" and "guide_features" to `path`.

    `examples` are (n, h, w, 3) uint8 at the graph's input size. `checkpoint_path` supplies the
    weights of a fine-tuned backbone. Raise UserError if the backbone rejects that size.
    """
    network = PooledBackbone(source.load_network())
    if checkpoint_path:
        load_network(checkpoint_path, "critics.reader.backbone", network)
    _check_input_size(network, source, examples)
    outputs = ["features", "guide_features"]
    export_onnx(network, {"pixels": examples}, outputs, path)


def export_text_tower(source: BackboneSource, path: Path, tokenizer_path: Path) -> bool:
    """Write the graph from (n, length) "tokens" to (n, w) "embeddings", and its tokenizer.

    Return False, and write nothing, if the backbone has no text encoder.
    """
    if not (tower := source.load_network().text_tower):
        return False
    fixed_length = (tower.tokenizer.padding or {}).get("length")
    axes = {0: "batch"} if fixed_length else {0: "batch", 1: "length"}
    inputs = {"tokens": tower.tokenise_texts(PROBE_TEXTS).numpy()}
    export_onnx(tower, inputs, ["embeddings"], path, (axes,))
    write_bytes(tokenizer_path, tower.tokenizer.to_str().encode())
    return True


def export_patch_features(source: BackboneSource, example: np.ndarray, path: Path) -> None:
    """Write the graph from (1, h, w, 3) uint8 "pixels" to (1, rows, columns, c) "patches".

    `example` is one (h, w, 3) image. The input shape is static, so that the position embeddings are
    resized only once, when the graph is loaded.
    """
    network, inputs = _PatchFeatureGraph(source.load_network()), {"pixels": example[None]}
    _check_input_size(network, source, example[None])
    export_onnx(network, inputs, ["patches"], path, ({},))


def count_features(source: BackboneSource, image_size: int) -> int:
    """Return the number of pooled features for images of `image_size` × `image_size` pixels."""
    network = PooledBackbone(source.load_network())
    example = np.zeros((1, image_size, image_size, 3), np.uint8)
    _check_input_size(network, source, example)
    return network(torch.from_numpy(example))[0].shape[1]


def _check_input_size(network: nn.Module, source: BackboneSource, examples: np.ndarray) -> None:
    try:
        network(torch.from_numpy(np.array(examples[:1])))
    except (AssertionError, ValueError, RuntimeError) as error:
        raise UserError(
            f"The backbone {source.name!r} does not accept this collection's image size "
            f"({error}). Choose one that accepts any size, such as a ResNet or DINOv2."
        ) from None
