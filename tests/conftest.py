"""Session fixtures: a local Ray cluster, a synthetic dataset and a small fitted model."""

import os
import shutil
import sys
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
from filelock import FileLock
from hypothesis import settings

import cluster  # noqa: F401, imported to disable telemetry before other libraries load
from catalog.synthetic.demo import LABEL_COLUMNS, write_specimens

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
os.environ.pop("MLFLOW_TRACKING_URI", None)
# Runs are only deterministic on the CPU. `make test-gpu` does not read this file.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

SHARED_DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"
TINY_SETTINGS = {
    "atlas.enabled": False,
    "ladder.size": 24,
    "ladder.widths": "16,16,16,16",
    "ladder.learning_rate": 0.01,
    "ladder.batch": 16,
    "ladder.pretrain_steps": 10,
    "ladder.trial_steps": 10,
    "ladder.steps": 200,
    "ladder.augment_below": 0,
    "gan.architecture": "dcgan",
    "gan.steps": 20,
    "gan.width": 8,
    "gan.batch": 8,
    "gan.generated": 40,
    "backbone.name": "ladder",
    "loop.checkpoint_every": 100,
}


@pytest.fixture(scope="session", autouse=True)
def reuse_onnx_operator_registry():
    """torch rebuilds this constant table for every graph, in a third of the export time."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    create_registry = staticmethod(cache(ONNXRegistry.from_torchlib))
    with patch.object(ONNXRegistry, "from_torchlib", create_registry):
        yield


@pytest.fixture(scope="session")
def tiny():
    return dict(TINY_SETTINGS)


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA_DIRECTORY.is_dir():
        pytest.skip(f"The real photographs are not at {SHARED_DATA_DIRECTORY}.")
    return SHARED_DATA_DIRECTORY


@pytest.fixture(scope="session")
def command():
    return str(Path(sys.executable).with_name("eyespot"))


@pytest.fixture(scope="session")
def ray_session():
    from cluster.ray.local import ensure_local_ray

    with ensure_local_ray():
        yield


@pytest.fixture
def without_ray(monkeypatch):
    """Train in this process, as a sweep trial does, for tests that do not exercise Ray."""
    from cluster.pipeline.runner import StageRunner

    monkeypatch.setattr(StageRunner, "_runs_on_workers", lambda *_: False)


@pytest.fixture(scope="session")
def get_cached_directory(tmp_path_factory, worker_id):
    """Return a function that populates a named directory once across all xdist workers."""
    base_directory = tmp_path_factory.getbasetemp()
    root = base_directory if worker_id == "master" else base_directory.parent

    def get_directory(name, populate):
        with FileLock(root / f"{name}.lock"):
            if not (root / f"{name}.done").exists():
                (root / name).mkdir(exist_ok=True)
                populate(root / name)
                (root / f"{name}.done").touch()
        return root / name

    return get_directory


def write_specimen_dataset(directory):
    images, table = write_specimens(directory, 160)
    (images / "moth0004b.png").write_text("<html>Not found</html>")
    header, *rows = [line.split(",") for line in table.read_text().splitlines()]
    for index, row in enumerate(rows):
        row[1] = "" if index % 10 == 9 else row[1]
        row[3] = {"spotted": "<b>spotted</b>", "unspotted": "=plain"}[row[3]]
        row.append(f"m{index}")
    table.write_text("\n".join(",".join(row) for row in [[*header, "id"], *rows]))


@pytest.fixture(scope="session")
def specimens(get_cached_directory):
    """160 moth images and one corrupt file. Every tenth moth has no colour label."""
    directory = get_cached_directory("specimens", write_specimen_dataset)
    return directory / "images", directory / "labels.csv"


@pytest.fixture(scope="session")
def refit(specimens):
    import eyespot

    def fit_specimens(output_directory, **overrides):
        images, table = specimens
        return eyespot.fit(
            images,
            output_directory,
            labels=table,
            label_columns=LABEL_COLUMNS,
            settings=TINY_SETTINGS | overrides,
        )

    return fit_specimens


@pytest.fixture(scope="session")
def run(refit, get_cached_directory):
    return get_cached_directory("runs", lambda directory: refit(directory / "moths")) / "moths"


@pytest.fixture(scope="session")
def model(run):
    import eyespot

    return eyespot.load(run)


@pytest.fixture(scope="session")
def paths(specimens):
    return [specimens[0] / f"moth{index:04}.png" for index in range(160)]


@pytest.fixture(scope="session")
def local_backbone(tmp_path_factory):
    """A small timm network with random weights, saved in the Hugging Face Hub layout."""
    import timm
    import torch
    from timm.models import _hub

    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("backbone")
    _hub.save_for_hf(timm.create_model("test_resnet"), directory, safe_serialization=True)
    return directory


@pytest.fixture(scope="module")
def browser():
    """Module-scoped, because Playwright's running event loop would affect other modules."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("There is no chromium on PATH.")
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking"]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)
