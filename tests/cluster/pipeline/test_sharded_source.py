"""Fitting, encoding and evaluating tar shards on an S3 server."""

import csv
import os

import numpy as np
import pytest
from typer.testing import CliRunner

import eyespot
from eyespot.command import app
from s3_server import build_tar, start_s3_server

SETTINGS = {"ladder.steps": 1, "gan.enabled": False, "ladder.size": 16, "ladder.widths": "8,8,8,8"}


def run_cli(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.long
def test_fit_from_bucket_does_not_store_credentials(without_ray, paths, tiny, tmp_path):
    paths, run = paths[:40], tmp_path / "run"
    with start_s3_server() as bucket:
        for shard in range(2):
            images = [(path.name, path.read_bytes()) for path in paths[20 * shard :][:20]]
            sidecars = [(f"{path.stem}.cls", "ab"[int(path.stem[4:]) % 2]) for path in paths]
            bucket.put_object(f"moths/{shard}.tar", build_tar(images + sidecars))
        lines = [f"{path.name},{'ab'[index % 2]}" for index, path in enumerate(paths)]
        bucket.put_object("t.csv", "\n".join(["file,cls", *lines]).encode())
        key, secret = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
        shards_url = f"s3://{key}:{secret}@photos/moths/{{0..1}}.tar"
        table_url = bucket.presign_url("t.csv")
        settings = [f"--set={name}={value}" for name, value in (tiny | SETTINGS).items()]
        log = run_cli("fit", shards_url, "--labels", table_url, "--out", run, *settings)
        log += run_cli("encode", run, shards_url, "--out", tmp_path / "codes.csv")
        held_out = [("0.png", paths[0].read_bytes() + b" "), ("0.cls", "a")]
        bucket.put_object("moths/2.tar", build_tar(held_out))
        assert '"trained_on": 40' in run_cli("evaluate", run, f"{bucket.url}/moths", "--json")
    _, *rows = csv.reader((tmp_path / "codes.csv").read_text("utf-8-sig").splitlines())
    model = eyespot.load(run)
    assert [row[0] for row in rows] == [path.name for path in paths]
    for codes in (np.array([row[1:41] for row in rows], float), model.collection.arrays["codes"]):
        np.testing.assert_allclose(np.reshape(codes, (40, 4, 10)), model.encode(paths), atol=1e-3)
    stored_bytes = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"s3://photos/moths/{0..1}.tar" in (tmp_path / "mlflow.db").read_bytes()
    for credential in (key, secret, "Signature="):
        assert credential.encode() not in stored_bytes + log.encode()
