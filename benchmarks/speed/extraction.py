"""Time a backbone's ONNX graph against eager fp32 torch, and measure the mAP lost by int8.

    OMP_NUM_THREADS=1 python -m benchmarks.speed.extraction data/coco

The contenders alternate on the same images, and the best round of each is reported. The mAP is
cross-validated on 500 images, with the same precision for training and scoring.
"""

import copy
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import coco
from benchmarks.harness.results import write_results
from catalog.runtime.progress import NullProgress
from cluster.pipeline.parity import quantise_and_validate
from serving.model.inference.graph import OnnxGraph
from studies.statistics.scores import compute_classification_metrics
from trainers.backbones.interface import PooledBackbone
from trainers.backbones.registry import find_backbone
from trainers.wdvec.method import fit_templates
from trainers.wdvec.settings import TemplateSettings

BATCH_SIZE, ROUND_COUNT, SCORED_IMAGE_COUNT = 4, 3, 500


def run_torch(network: PooledBackbone, pixels: np.ndarray) -> None:
    with torch.inference_mode():
        network(torch.from_numpy(pixels))


def build_contenders(name: str, pixels: np.ndarray, temp_directory: Path) -> dict[str, Callable]:
    baseline = PooledBackbone(find_backbone(name, "backbone.name").load_network())
    channels_last = copy.deepcopy(baseline).to(memory_format=torch.channels_last)
    # `pixels` is channels-last. Convert it so that the baseline uses torch's default layout.
    channels_first = np.ascontiguousarray(pixels[:BATCH_SIZE].transpose(0, 3, 1, 2)).transpose(
        0, 2, 3, 1
    )
    fp32_graph = coco.build_backbone_graph(name, "fp32", pixels, temp_directory / "backbone.onnx")
    quantise_and_validate(temp_directory / "backbone.onnx", pixels, np.arange(BATCH_SIZE))
    return {
        "eager torch fp32": partial(run_torch, baseline, channels_first),
        "eager torch fp32, channels last": partial(run_torch, channels_last, pixels[:BATCH_SIZE]),
        "graph fp32": partial(fp32_graph, pixels[:BATCH_SIZE]),
        "graph int8": partial(OnnxGraph(temp_directory / "backbone.onnx"), pixels[:BATCH_SIZE]),
    }


def cross_validate_map(split: coco.CocoSplit) -> float:
    items, rows = split.items, np.arange(len(split.items))
    result = fit_templates(
        split.features,
        items.labels,
        rows,
        items.groups,
        TemplateSettings(environments=16),
        0,
        NullProgress(),
    )
    return compute_classification_metrics(
        result.probabilities, items.labels.take(result.held_out_rows)
    )["mAP"]


def main() -> None:
    arguments = coco.create_parser(__doc__).parse_args()
    files = coco.read_splits(arguments.data)["train"].files[:BATCH_SIZE]
    pixels, table = coco.load_backbone_inputs(arguments.data / "train", files), []
    for name in (coco.RESNET, coco.DINO):
        with tempfile.TemporaryDirectory() as temp_directory:
            contenders = build_contenders(name, pixels, Path(temp_directory))
        best_seconds = dict.fromkeys(contenders, np.inf)
        for _ in range(ROUND_COUNT):
            for method, run in contenders.items():
                started = time.process_time()
                run()
                best_seconds[method] = min(
                    best_seconds[method], (time.process_time() - started) / BATCH_SIZE
                )
        for method, seconds in best_seconds.items():
            row = {"backbone": name, "method": method, "milliseconds": round(1000 * seconds, 1)}
            row["speed"] = best_seconds["eager torch fp32"] / seconds
            if method.startswith("graph"):
                feature_options = (
                    name,
                    method.removeprefix("graph "),
                    ("test",),
                    SCORED_IMAGE_COUNT,
                )
                row["mAP"] = cross_validate_map(
                    *coco.load_split_features(arguments.data, arguments.cache, *feature_options)
                )
            table.append(row)
    write_results("extraction", table)


if __name__ == "__main__":
    main()
