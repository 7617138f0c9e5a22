"""Time training, the atlas, evolution and search on a GPU, against plain torch and FAISS.

    make bench-gpu
    make bench-gpu DEVICE=cpu FLAGS=--short     # a smoke test, which writes no CSV

Each part writes results/gpu-PART.csv. Times are wall-clock medians after a warm-up. Training needs
only torch and numpy. The other parts are skipped if their library has no GPU support.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from benchmarks.harness import procedural
from benchmarks.harness.results import write_results
from catalog.runtime.errors import UserError
from trainers.images import Canvas
from trainers.ladder.networks import LadderAutoencoder
from trainers.ladder.settings import LadderSettings
from trainers.loop import TrainingMethod, create_step_function
from trainers.settings import LoopSettings
from trainers.worker import Worker

TRAINING_CONTENDERS = (
    *("eager fp32", "eager, TF32 convolutions"),
    *("eyespot", "eyespot, CUDA graph", "eyespot, compiled"),
)
STEPS_PER_MEASUREMENT = 5
PAPER_SECONDS = 19.5
SHORT_WIDTHS = (16, 16, 16, 16)
"""Channels for --short. At `CODES_PER_LEVEL` or fewer, convolutions would use Adam, not Muon."""


def measure_median_seconds(function: Callable[[], object], repeats: int) -> float:
    seconds = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:])


class BaselineWorker(Worker):
    """A worker with torch's defaults: channels-first weights and convolution inputs."""

    def move_network(self, network: nn.Module) -> None:
        for layer in network.to(self.device).modules():
            if isinstance(layer, nn.Conv2d):
                layer.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())


def _time_train_steps(
    method: TrainingMethod, worker: Worker, uses_graph: bool, repeats: int
) -> tuple[float, float]:
    """Return the seconds of the first step, which compiles and autotunes, and of a later step."""
    generator = torch.Generator().manual_seed(0)
    train_step = create_step_function(method, worker, LoopSettings(cuda_graphs=uses_graph))

    def run_steps(count: int) -> None:
        losses = [train_step(generator) for _ in range(count)]
        # Reading a weight synchronises with the device.
        assert next(method.networks.parameters()).isfinite().all(), losses

    started = time.perf_counter()
    run_steps(1)
    first_seconds = time.perf_counter() - started
    return first_seconds, measure_median_seconds(
        partial(run_steps, STEPS_PER_MEASUREMENT), repeats
    ) / STEPS_PER_MEASUREMENT


def get_method_factories(short: bool) -> dict[str, Callable[[Worker, Canvas], TrainingMethod]]:
    """Return a constructor for each benchmarked training method, keyed by its name in the CSV."""
    paper = procedural.PAPER_PRESET
    overrides = {"batch": 2, "widths": SHORT_WIDTHS} if short else {}
    return {
        "paper ladder": partial(
            procedural.build_ladder_method, settings=paper["ladder"] | overrides
        ),
        "ladder on an atlas": partial(
            procedural.build_ladder_method, settings=procedural.ATLAS_LADDER_SETTINGS | overrides
        ),
        "gpu preset's ladder": partial(
            procedural.build_ladder_method,
            settings=procedural.GPU_PRESET["on_atlas"]["ladder"] | overrides,
        ),
        "paper gan": partial(
            procedural.build_gan_method, settings=paper["gan"] | {"batch": 2 if short else 64}
        ),
    }


def benchmark_training(device: str, short: bool) -> Iterator[dict]:
    side = 32 if short else 256
    canvas = Canvas(side, side, is_opaque=False)
    for name, create_method in get_method_factories(short).items():
        seconds = {}
        for contender in TRAINING_CONTENDERS:
            is_eyespot = contender.startswith("eyespot")
            worker = Worker.for_current_process(
                "auto" if is_eyespot else "fp32", device, "compiled" in contender
            )
            torch.backends.cudnn.allow_tf32 = contender != "eager fp32"
            method = create_method(
                worker if is_eyespot else BaselineWorker(worker.device, uses_bf16=False), canvas
            )
            first_seconds, seconds[contender] = _time_train_steps(
                method, worker, "graph" in contender, 1 if short else 6
            )
            yield {
                "step": name,
                "contender": contender,
                "milliseconds": seconds[contender] * 1e3,
                "times_eager_fp32": seconds["eager fp32"] / seconds[contender],
                "first_step_seconds": first_seconds,
                "picture": f"{side}x{side}",
            }


def benchmark_evolution(device: str, short: bool) -> Iterator[dict]:
    """Time a generation with the default network. Random weights cost the same as trained ones."""
    from serving.model.inference.graph import OnnxGraph
    from studies.evolution.fitness_cache import FitnessCache, create_exact_scorer
    from studies.evolution.genetic_algorithm import Population
    from studies.evolution.landscapes import DEFAULT_FITNESS, parse_landscapes
    from studies.evolution.settings import EvolutionSettings
    from trainers.ladder.postprocess.export import export_ladder

    (size, generation_count), frame = (20, 1) if short else (1000, 10), (256, 256)
    ladder = LadderAutoencoder(LadderSettings(), Canvas(*frame, False)).eval().requires_grad_(False)
    with tempfile.TemporaryDirectory() as directory:
        encoder, decoder, cache_path = (
            Path(directory, name) for name in ("e.onnx", "d.onnx", "f.npy")
        )
        export_ladder(ladder, np.ones((2, *frame, 3), np.float32), encoder, decoder)
        for device_name in dict.fromkeys(["cpu", device]):
            graph = OnnxGraph(decoder, device=device_name)
            model = SimpleNamespace(
                device=graph.device,
                palette=None,
                collection=SimpleNamespace(arrays={"codes": np.zeros((1, 4, 10), np.float32)}),
                require_ladder=lambda: frame,
                decode=lambda codes, alpha, graph=graph: graph(codes)[0].clip(0, 1),
            )
            settings = EvolutionSettings(
                population=size, generations=generation_count + 1, start="prior"
            )
            population = Population(np.zeros(0), settings, 1)
            score = create_exact_scorer(model, parse_landscapes(DEFAULT_FITNESS, model))
            cache = FitnessCache(population, score, 1, cache_path)
            cache.score_current_generation()

            def run_generation(
                population: Population = population, cache: FitnessCache = cache
            ) -> None:
                population.advance_generation(cache.score_current_generation()[:, 0])
                cache.score_current_generation()

            yield {
                "device": device_name,
                "seconds_a_generation": measure_median_seconds(run_generation, generation_count),
                "the_papers_seconds": PAPER_SECONDS,
                "population": size,
            }


def benchmark_atlas(device: str, short: bool) -> Iterator[dict]:
    """Time the atlas's feature network, its only GPU part, per image and with random weights."""
    from serving.model.segmenter import load_patch_feature_extractor
    from trainers.backbones.export import export_patch_features

    image_count = 2 if short else 32
    images = procedural.generate_moth_images(Canvas(196, 252, False)).pixels[:image_count, ..., :3]
    with tempfile.TemporaryDirectory() as directory:
        export_patch_features(
            procedural.build_random_dino(4 if short else 12),
            images[0],
            path := Path(directory, "p"),
        )
        for device_name in dict.fromkeys(["cpu", device]):
            extract_features = load_patch_feature_extractor(path, device_name)
            seconds = measure_median_seconds(
                lambda f=extract_features: [*map(f, images)], 1 if short else 5
            )
            yield {"device": device_name, "ms_a_picture": 1000 * seconds / len(images)}


def benchmark_search(device: str, short: bool) -> Iterator[dict]:
    """Time single queries against a direct top-10 search of the same FAISS index."""
    import faiss

    from index.ann import DEFAULT_RECALL, build_tuned_index
    from index.faiss_backend import copy_to_gpus
    from index.spaces import VectorSpace
    from index.templates import l2_normalise

    count, width, rng = 5_000 if short else 1_000_000, 512, np.random.default_rng(0)
    scales = 0.97 ** np.arange(width, dtype=np.float32)
    queries, vectors = np.split(
        l2_normalise(rng.standard_normal((count + 100, width), "f4") * scales), [100]
    )
    mask, flat = np.ones(count, bool), faiss.IndexFlatIP(width)
    flat.add(vectors)
    expected, index = flat.search(queries, 10)[1], build_tuned_index(vectors, True, DEFAULT_RECALL)
    ivf_parameters = faiss.SearchParametersIVF(
        nprobe=-(-index.scan_budget * index.ivf_index.get_list_count() // count)
    )
    exact = VectorSpace(vectors, True, device=device)
    for kind, space, faiss_index, projection, parameters in [
        ("exact", exact, flat, None, None),
        (
            "approximate",
            replace(exact, ann_index=index),
            index.ivf_index.index,
            index.projection,
            ivf_parameters,
        ),
    ]:
        faiss_index = copy_to_gpus(faiss_index) if device == "cuda" else faiss_index
        projected, seconds = queries if projection is None else queries @ projection, {}
        contenders = {
            "bare FAISS": (partial(_search_faiss, faiss_index, parameters), projected),
            "eyespot": (partial(space.find_nearest, k=10, mask=mask), queries),
        }
        for name, (find, inputs) in contenders.items():
            seconds[name] = measure_median_seconds(
                lambda f=find, a=inputs: [*map(f, a)], 1 if short else 5
            )
            yield {
                "index": kind,
                "contender": name,
                "queries_a_second": len(inputs) / seconds[name],
                "share_of_bare": seconds["bare FAISS"] / seconds[name],
                "recall": np.mean([*map(np.isin, expected, map(find, inputs))]),
                "vectors": f"{count}x{width}",
            }


def _search_faiss(index: object, parameters: object, query: np.ndarray) -> np.ndarray:
    return index.search(query[None], 10, params=parameters)[1][0]


PARTS = {
    "training": (benchmark_training, "trainers.worker", "torch"),
    "evolution": (benchmark_evolution, "serving.model.inference.graph", "onnxruntime"),
    "atlas": (benchmark_atlas, "serving.model.inference.graph", "onnxruntime"),
    "search": (benchmark_search, "index.gpu", "faiss"),
}
"""For each part: its function, the module that checks GPU support, and the library it measures."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--short", action="store_true", help="Use tiny sizes and write no CSV.")
    arguments = parser.parse_args()
    try:
        worker = Worker.for_current_process("auto", arguments.device)
    except UserError as error:
        sys.exit(str(error))
    gpu_name = torch.cuda.get_device_name(worker.device) if worker.is_cuda else ""
    for name in [arguments.only] if arguments.only else PARTS:
        run_part, module, library = PARTS[name]
        if reason := procedural.get_skip_reason(module, arguments.device):
            print(f"Skipped {name}: {reason}.")
            continue
        rows = []
        for row in run_part(arguments.device, arguments.short):
            print(row)
            version = import_module(library).__version__
            rows.append(row | {"gpu": gpu_name, library: version, "seed": 0})
        if arguments.device == "cuda" and not arguments.short:
            write_results(f"gpu-{name}", rows)


if __name__ == "__main__":
    main()
