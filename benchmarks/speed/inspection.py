"""Time `inspect` per image on very small images, against Pillow decoding the same files.

python -m benchmarks.speed.inspection [--count 2000]
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness.results import write_results
from catalog.preprocessing.inspection import inspect_dataset
from catalog.runtime.progress import NullProgress
from catalog.sources.dataset import LabelSettings

IMAGE_SIZE, ROUND_COUNT = 16, 3


def decode_with_pillow(directory: Path) -> None:
    for path in sorted(directory.iterdir()):
        with Image.open(path) as image:
            np.asarray(image.convert("RGBA"))


def time_best_round(function: Callable[[], object]) -> tuple[float, float]:
    """Return the wall-clock and CPU seconds of the fastest round."""
    rounds = []
    for _ in range(ROUND_COUNT):
        wall_time, cpu_time = time.perf_counter(), time.process_time()
        function()
        rounds.append((time.perf_counter() - wall_time, time.process_time() - cpu_time))
    return min(rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2000)
    count, rng, rows = parser.parse_args().count, np.random.default_rng(0), []
    for suffix in ("png", "jpg"):
        with tempfile.TemporaryDirectory() as directory:
            for index in range(count):
                pixels = rng.integers(256, size=(IMAGE_SIZE, IMAGE_SIZE, 3), dtype=np.uint8)
                Image.fromarray(pixels).save(Path(directory, f"{index}.{suffix}"))
            inspect = partial(inspect_dataset, directory, LabelSettings(), NullProgress())
            baselines = [("Pillow, decoding only", 1, partial(decode_with_pillow, Path(directory)))]
            for method, thread_count, function in [
                *baselines,
                ("inspect", 1, inspect),
                ("inspect", 2, inspect),
            ]:
                os.environ["OMP_NUM_THREADS"] = str(thread_count)
                wall_time, cpu_time = (
                    1000 * seconds / count for seconds in time_best_round(function)
                )
                row = {"format": suffix, "way": method, "threads": thread_count}
                rows.append(row | {"ms_an_image": wall_time, "cpu_ms_an_image": cpu_time})
    write_results("inspection", rows)


if __name__ == "__main__":
    main()
