"""Time `eyespot report` on a model, and on a copy with its items repeated.

    python -m benchmarks.speed.report RUN

RUN is a run directory fitted on the swallowtail dataset.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import eyespot
from benchmarks.harness.results import write_results
from serving.collection.item_data import ItemSelection
from serving.collection.versions import COLLECTION_DIRECTORY, write_version

ITEM_COUNT = 100_000


def write_enlarged_model(run: str, target: Path) -> Path:
    """Copy the model with ITEM_COUNT items and jittered codes, and only the report's arrays."""
    model = eyespot.load(run)
    shutil.copytree(model.directory, target)
    collection = model.collection
    copies, rows = np.divmod(np.arange(ITEM_COUNT), len(collection))
    items = collection.items.take(rows)
    files = [f"{copy}/{file}" for copy, file in zip(copies, items.files, strict=True)]
    items = replace(items, files=files, groups=items.groups + copies * len(collection))
    arrays = {
        name: array for name, array in collection.arrays.items() if name in ("codes", "misfits")
    }
    parts = []
    for copy in np.unique(copies):
        jitter = np.random.default_rng(copy).normal(0, 0.1, arrays["codes"].shape)
        item_data = replace(
            collection.segments[0].item_data, arrays=arrays | {"codes": arrays["codes"] + jitter}
        )
        parts.append((item_data, rows[copies == copy]))
    write_version(
        target / COLLECTION_DIRECTORY,
        collection.version + 1,
        items,
        ItemSelection.from_sources(parts),
    )
    return target


def time_report(run: str | Path, output_directory: Path, *options: str) -> dict[str, object]:
    command = [
        sys.executable,
        "-m",
        "eyespot",
        "report",
        str(run),
        "--out",
        str(output_directory),
        *options,
    ]
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    assert status == 0
    return {
        "images": len(eyespot.load(run).collection),
        "options": " ".join(options),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime),
        "peak_mb": usage.ru_maxrss // 1024,
        "page_mb": round((output_directory / "index.html").stat().st_size / 1e6, 1),
        "figures": len(list(output_directory.glob("figures/[!.]*"))),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--keep", type=Path, help="A new directory in which to keep the reports.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        run, output_directory = arguments.run, arguments.keep or Path(temp_directory)
        rows = [time_report(run, output_directory / "full")]
        # A map's cost is independent of the item count, so --sample 100 isolates what scales.
        large_model = write_enlarged_model(run, Path(temp_directory) / "model")
        rows.append(time_report(large_model, output_directory / "many", "--sample", "100"))
    write_results("reporting", rows)


if __name__ == "__main__":
    main()
