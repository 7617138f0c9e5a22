"""Build training methods on procedural moths, with no data, downloads or optional packages."""

import tomllib
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from catalog.synthetic.moths import render_specimen, sample_factors
from trainers.backbones.interface import Backbone
from trainers.backbones.registry import BackboneSource
from trainers.gan.method import GanMethod
from trainers.gan.metrics import FeatureExtractor
from trainers.gan.projected_method import ProjectedGanMethod
from trainers.gan.settings import GanSettings
from trainers.images import Canvas, ImageDataset
from trainers.ladder.job import select_method_class
from trainers.ladder.method import LadderMethod
from trainers.ladder.settings import LadderSettings
from trainers.worker import Worker

PAPER_PRESET, STANDARD_PRESET, GPU_PRESET = (
    tomllib.loads((Path(__file__).parents[2] / f"cluster/presets/{name}.toml").read_text())
    for name in ("paper", "standard", "gpu")
)
ATLAS_LADDER_SETTINGS = STANDARD_PRESET["ladder"] | STANDARD_PRESET["on_atlas"]["ladder"]
VGG16_STAGES = ((64, 64), (128, 128), (256,) * 3, (512,) * 3, (512,) * 3)
FEATURE_STAGES = ((8,), (8,), (16,))
MOTH_COUNT = 64
GPU_CHECKS = {
    "index.gpu": "diagnose_faiss_gpu",
    "serving.model.inference.graph": "diagnose_onnx_gpu",
    "trainers.worker": "get_gpu_unavailable_reason",
}
"""Each module's function that returns why it cannot use a GPU, or "" if it can."""


def get_skip_reason(module_name: str, device: str) -> str:
    """Return why a module in GPU_CHECKS cannot run on `device`, or "" if it can."""
    try:
        diagnose_gpu = getattr(import_module(module_name), GPU_CHECKS[module_name])
    except ModuleNotFoundError as error:
        return f"{error.name} is not installed"
    if module_name == "index.gpu" and not find_spec("faiss"):
        return "faiss is not installed"
    return diagnose_gpu() if device == "cuda" else ""


class RandomVgg(nn.ModuleList):
    """A random VGG with timm's feature outputs: before each pooling layer and after the last."""

    def __init__(self, stages: tuple[tuple[int, ...], ...]) -> None:
        super().__init__()
        in_channels = 3
        for widths in stages:
            block = nn.Sequential(nn.MaxPool2d(2)) if len(self) else nn.Sequential()
            for width in widths:
                convolution, in_channels = nn.Conv2d(in_channels, width, 3, padding=1), width
                nn.init.kaiming_normal_(convolution.weight)
                block.extend([convolution, nn.ReLU(inplace=True)])
            self.append(block)
        self.append(nn.MaxPool2d(2))

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [images]
        for block in self:
            maps.append(block(maps[-1]))
        return maps[1:]


def build_random_vgg(stages: tuple[tuple[int, ...], ...]) -> Backbone:
    return Backbone(RandomVgg(stages), [0.5] * 3, [0.25] * 3).eval().requires_grad_(False)


def build_random_dino(layer_count: int) -> BackboneSource:
    """Return a backbone with DINOv2-small's width, `layer_count` layers and random weights."""

    def build_backbone() -> Backbone:
        from transformers import Dinov2Config, Dinov2Model

        from trainers.backbones.loader import TransformersBackbone

        torch.manual_seed(0)
        config = Dinov2Config(hidden_size=384, num_attention_heads=6, num_hidden_layers=layer_count)
        return TransformersBackbone(Dinov2Model(config), {})

    return BackboneSource("dino", "atlas.backbone", "", 0, build_backbone)


@cache
def generate_moth_images(canvas: Canvas) -> ImageDataset:
    images = [
        render_specimen(factors, canvas.height, canvas.width)
        for factors in sample_factors(MOTH_COUNT, 0)
    ]
    return ImageDataset(np.stack(images), np.arange(MOTH_COUNT))


def build_ladder_method(
    worker: Worker,
    canvas: Canvas,
    settings: dict,
    stages: tuple[tuple[int, ...], ...] = VGG16_STAGES,
) -> LadderMethod:
    """Return a LadderMethod on procedural moths, with the same initial weights on any device."""
    torch.manual_seed(0)
    ladder_settings, dataset = LadderSettings(**settings), generate_moth_images(canvas)
    random_features = np.random.default_rng(0).random((MOTH_COUNT, 448), np.float32)
    guide_features = random_features if ladder_settings.guide_weight else None
    perceptual_backbone = BackboneSource(
        "vgg", "ladder.perceptual_network", "", 0, partial(build_random_vgg, stages)
    )
    method = select_method_class(ladder_settings)(
        ladder_settings,
        canvas,
        dataset,
        dataset,
        worker,
        guide_features=guide_features,
        perceptual_backbone=perceptual_backbone,
    )
    if worker.device.type != "meta":
        method.initialise_weights(torch.Generator().manual_seed(0), 0)
    return method


def build_gan_method(worker: Worker, canvas: Canvas, settings: dict) -> GanMethod:
    """Return a seeded GanMethod on procedural moths, with a small random feature network."""
    torch.manual_seed(0)
    gan_settings, dataset = GanSettings(**settings), generate_moth_images(canvas)
    arguments = gan_settings, canvas, dataset, dataset, worker, FeatureExtractor()
    if not gan_settings.is_projected:
        return GanMethod(*arguments)
    build_backbone = partial(build_random_vgg, FEATURE_STAGES)
    return ProjectedGanMethod(*arguments, BackboneSource("vgg", "", "", 0, build_backbone))
