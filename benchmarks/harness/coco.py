"""Load the COCO sample's labels, and compute and cache backbone features as a fit does."""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import index.faiss_backend  # noqa: F401, so that FAISS runs in the process that is timed
from catalog.images.codec import Photo
from catalog.images.frames import FrameSize
from catalog.labels.items import Items
from catalog.preprocessing.preprocessor import DataSettings, Preprocessor, plan_preprocessing
from catalog.preprocessing.views import BACKBONE_VIEW, make_backbone_view_request
from catalog.runtime.atomic import write_atomically
from catalog.sources.dataset import LabelSettings, read_ground_truth, read_items
from cluster.pipeline.parity import quantise_and_validate
from serving.model.inference.graph import OnnxGraph
from trainers.backbones.registry import find_backbone

RESNET, DINO = "timm/resnet18.a1_in1k", "facebook/dinov2-small"
FRAME = FrameSize(224, 224)


@dataclass(frozen=True)
class CocoSplit:
    """The items of one split and their (n, d) backbone features."""

    items: Items
    features: np.ndarray


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the `data` and `--cache` arguments of the COCO benchmarks."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the directory with train/, test/ and their labels")
    parser.add_argument("--cache", type=Path, default=Path("runs/coco-features"))
    return parser


def load_backbone_inputs(directory: Path, files: list[str]) -> np.ndarray:
    """Return the preprocessed backbone view of each of `files`, stacked along axis 0."""
    requests = {BACKBONE_VIEW: make_backbone_view_request(FRAME.height)}
    preprocessor = Preprocessor(plan_preprocessing([FRAME], [], DataSettings(), requests))
    return np.stack(
        [
            preprocessor.render_view(
                BACKBONE_VIEW, preprocessor(Photo.from_path(directory / file)).rgba
            )
            for file in files
        ]
    )


def build_backbone_graph(
    backbone_name: str, precision: str, pixels: np.ndarray, path: Path
) -> OnnxGraph:
    """Export the backbone to `path` and open it. `pixels` validate an int8 quantisation."""
    from trainers.backbones.export import export_backbone

    export_backbone(find_backbone(backbone_name, "backbone.name"), pixels[:2], path)
    if precision == "int8":
        quantise_and_validate(path, pixels, np.arange(len(pixels)))
    return OnnxGraph(path, 8)


def read_splits(data_directory: Path) -> dict[str, Items]:
    """Return the "train" and "test" items, which share their label columns."""
    train = read_items(
        data_directory / "train", LabelSettings(table=str(data_directory / "instances_train.json"))
    )
    test = read_ground_truth(
        data_directory / "test", data_directory / "instances_test.json", train.items.labels.columns
    )
    return {"train": train.items, "test": test.items}


def load_split_features(
    data_directory: Path,
    cache_directory: Path,
    backbone_name: str,
    precision: str = "fp32",
    splits: tuple[str, ...] = ("train", "test"),
    max_count: int | None = None,
) -> list[CocoSplit]:
    """Return the first `max_count` items of each split with their features, computed if uncached.

    Label indices are the same in all splits.
    """
    items, graph = read_splits(data_directory), None
    items |= {
        split: items[split].take(np.arange(len(items[split]))[:max_count]) for split in splits
    }
    stem = f"{Path(backbone_name).name}-{precision}"
    paths = {split: cache_directory / f"{stem}-{split}-{len(items[split])}.npy" for split in splits}
    for split, path in paths.items():
        if not path.exists():
            with tempfile.TemporaryDirectory() as temp_directory:
                example_pixels = load_backbone_inputs(
                    data_directory / "train", items["train"].files[:256]
                )
                graph = graph or build_backbone_graph(
                    backbone_name, precision, example_pixels, Path(temp_directory, "b.onnx")
                )
            with write_atomically(path) as temp_path, temp_path.open("wb") as file:
                np.save(
                    file, graph(load_backbone_inputs(data_directory / split, items[split].files))[0]
                )
    return [CocoSplit(items[split], np.load(path)) for split, path in paths.items()]
