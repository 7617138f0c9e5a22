"""Time preprocessing of camera JPEGs against Pillow, or measure peak memory at two dataset sizes.

    OMP_NUM_THREADS=1 python -m benchmarks.speed.preprocessing time|memory

Pillow decodes at a reduced size with `draft()` and writes the same views and thumbnail. Eyespot
also lists and samples the directory, hashes each file, checks it for truncation and measures its
lighting. The contenders alternate, and the median CPU time of each is reported. Peak memory is that
of a process that lists, preprocesses and splits the dataset, as a fit does.
"""

import argparse
import hashlib
import io
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness.results import write_results
from catalog.images.pixels import composite_uint8_on_white
from catalog.labels.splits import ensure_validation_split
from catalog.preprocessing.dataset import PreprocessedDataset, plan_from_sample
from catalog.preprocessing.preprocessor import THUMBNAIL_SIDE, PreprocessingPlan, Preprocessor
from catalog.preprocessing.shard_writer import preprocess_dataset
from catalog.preprocessing.views import (
    BACKBONE_VIEW,
    LADDER_VIEW,
    make_backbone_view_request,
    make_ladder_view_request,
)
from catalog.runtime.progress import NullProgress
from catalog.runtime.resources import map_threaded
from catalog.sources.dataset import read_items
from catalog.sources.factory import open_source
from catalog.synthetic.moths import render_specimen, sample_factors
from cluster.presets.config import RunConfig

FILE_COUNT, ROUND_COUNT = 60, 5
PIXEL_TOLERANCE = 2
"""The maximum mean absolute difference between the two libraries' pixels, out of 255."""


def write_images(directory: Path, count: int, size: tuple[int, int]) -> None:
    """Write four distinct JPEGs under `count` names, with noise for camera-like file sizes."""
    directory.mkdir()
    rng = np.random.default_rng(0)
    for index, factors in enumerate(sample_factors(4, 0)):
        moth = np.array(
            Image.fromarray(composite_uint8_on_white(render_specimen(factors))).resize(size)
        )
        noise = 4 * rng.standard_normal((*moth.shape[:2], 1), np.float32)
        image = (moth * np.float32(0.8) + 20 + noise).clip(0, 255).astype(np.uint8)
        Image.fromarray(image).save(directory / f"{index}.jpg", quality=92)
    for index in range(4, count):
        os.link(directory / f"{index % 4}.jpg", directory / f"{index}.jpg")


def preprocess_with_eyespot(image_directory: Path, output_directory: Path) -> None:
    config = RunConfig()
    items = read_items(source := open_source(image_directory), config.labels).items
    requests = {
        LADDER_VIEW: make_ladder_view_request(config.ladder.size),
        BACKBONE_VIEW: make_backbone_view_request(config.backbone.size),
    }
    plan = plan_from_sample(
        image_directory, items.files, None, config.data, requests, NullProgress()
    )
    preprocess_dataset(source, Preprocessor(plan), output_directory, NullProgress())
    assert len(PreprocessedDataset(output_directory)) == len(ensure_validation_split(items, 0.1, 0))


def render_pillow_views(plan: PreprocessingPlan, should_hash: bool, path: Path) -> dict[str, bytes]:
    """Return the views and thumbnail, each resized from the next larger one, which is fastest."""
    data = path.read_bytes()
    outputs = {"digests": hashlib.sha256(data).digest()} if should_hash else {}
    backbone, ladder = (plan.views[name].frame[::-1] for name in (BACKBONE_VIEW, LADDER_VIEW))
    with Image.open(io.BytesIO(data)) as photo:
        photo.draft("RGB", backbone)
        image = photo.resize(backbone)
    outputs[BACKBONE_VIEW] = image.tobytes()
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    image.save(thumbnail := io.BytesIO(), "JPEG")
    outputs["thumbnails"] = thumbnail.getvalue()
    outputs[LADDER_VIEW] = image.resize(ladder).convert("RGBA").tobytes()
    return outputs


def preprocess_with_pillow(
    plan: PreprocessingPlan, should_hash: bool, image_directory: Path, output_directory: Path
) -> None:
    for outputs in map_threaded(
        partial(render_pillow_views, plan, should_hash), sorted(image_directory.iterdir())
    ):
        for name, data in outputs.items():
            with (output_directory / name).open("ab") as file:
                file.write(data)


def check_same_views(dataset: PreprocessedDataset, image_directory: Path) -> None:
    first_path = image_directory / dataset.read_records()["file"][0].as_py()
    expected = render_pillow_views(dataset.manifest.preparation, False, first_path)
    for name in dataset.manifest.preparation.views:
        actual = dataset.open_pixels(name)[0].ravel().astype(float)
        assert np.abs(actual - np.frombuffer(expected[name], np.uint8)).mean() < PIXEL_TOLERANCE


def time_preprocessing(temp_directory: Path) -> list[dict]:
    write_images(image_directory := temp_directory / "camera", FILE_COUNT, (4000, 3000))
    preprocess_with_eyespot(
        image_directory, first_output := Path(tempfile.mkdtemp(dir=temp_directory))
    )
    check_same_views(PreprocessedDataset(first_output), image_directory)
    plan = PreprocessedDataset(first_output).manifest.preparation
    contenders: dict[str, Callable[[Path, Path], None]] = {
        "Pillow with draft": partial(preprocess_with_pillow, plan, False),
        "Pillow with draft, hashing each file": partial(preprocess_with_pillow, plan, True),
        "pack": preprocess_with_eyespot,
    }
    timings: dict[str, list[float]] = {method: [] for method in contenders}
    for _ in range(ROUND_COUNT):
        for method, preprocess in contenders.items():
            output_directory, started = (
                Path(tempfile.mkdtemp(dir=temp_directory)),
                time.process_time(),
            )
            preprocess(image_directory, output_directory)
            timings[method].append(1000 * (time.process_time() - started) / FILE_COUNT)
    common_columns = {
        "images": FILE_COUNT,
        "file_mib": (image_directory / "0.jpg").stat().st_size / 2**20,
    }
    return [
        {
            "method": method,
            **common_columns,
            "ms": np.median(ms),
            "least_ms": min(ms),
            "most_ms": max(ms),
        }
        for method, ms in timings.items()
    ]


def measure_peak_mib(image_directory: Path) -> float:
    """Preprocess `image_directory` and return this process's peak resident memory in MiB."""
    with tempfile.TemporaryDirectory() as output_directory:
        preprocess_with_eyespot(image_directory, Path(output_directory))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure_memory(temp_directory: Path) -> list[dict]:
    rows = []
    for count in (2_000, 20_000):
        write_images(image_directory := temp_directory / str(count), count, (256, 192))
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            rows.append(
                {"images": count, "peak_mib": pool.apply(measure_peak_mib, [image_directory])}
            )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["time", "memory"])
    with tempfile.TemporaryDirectory() as temp_directory:
        if parser.parse_args().part == "time":
            write_results("packing", time_preprocessing(Path(temp_directory)))
        else:
            write_results("packing-memory", measure_memory(Path(temp_directory)))


if __name__ == "__main__":
    main()
