"""Artifacts that contain items reach MLflow only on request."""

from unittest.mock import MagicMock

import numpy as np
import pytest

from catalog.runtime.progress import NullProgress
from cluster.pipeline.run_directory import StageOutput
from cluster.pipeline.runner import StageRunner
from cluster.tracking.runs import track_run
from trainers.log import TrainingLog


@pytest.mark.parametrize(
    ("options", "expected_names"),
    [({}, []), ({"uploads_items": True}, ["samples.png", "thumbnails.bin"])],
)
def test_items_are_uploaded_only_on_request(options, expected_names, tmp_path, monkeypatch):
    def write_outputs(directory, tracker):
        TrainingLog(directory).write_samples(np.zeros((4, 4, 3), np.uint8))
        (run_directory / "model" / "thumbnails.bin").write_bytes(b"jpeg")

    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    run_directory = tmp_path / "run"
    (run_directory / "model").mkdir(parents=True)
    stage = MagicMock(artifact_directories=("model",), setting_values={}, graphs={})
    stage.name = "index"
    outputs = {"index": StageOutput(run_directory / "index", 1, {})}
    fit = MagicMock(run_directory=run_directory, stage_outputs=outputs)
    with track_run(run_directory, NullProgress()) as tracker:
        StageRunner(fit, [stage], tracker, **options)._run_or_reuse_stage(stage, write_outputs)
    paths = filter(lambda path: path.is_file(), (tmp_path / "mlflow-artifacts").rglob("[!.]*"))
    assert sorted(path.name for path in paths) == expected_names
