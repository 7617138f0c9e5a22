"""Deployment with Ray Serve: authentication, start-up errors and sharded search."""

import os
import shutil
import socket
from pathlib import Path

import httpx
import psutil
import pytest
from ray import serve
from ray.serve._private.api import call_user_app_builder_with_args_if_necessary as build_application

import eyespot
from benchmarks.harness.scale_collection import build_scaled_model
from catalog.runtime.errors import UserError
from catalog.runtime.file_bytes import MIN_MMAP_BYTES
from catalog.runtime.output_lock import compute_file_digest
from cluster.endpoint import start_server
from cluster.serve import application
from serving.collection.manifest import write_manifest
from serving.collection.segments import THUMBNAILS_FILE


def test_serve_application_requires_token(run, ray_session, paths, monkeypatch):
    monkeypatch.setenv("EYESPOT_TOKEN", "secret")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    try:
        serve.run(
            build_application(application, {"model": str(run), "max_replicas": 2}), name="eyespot"
        )
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}/v1", trust_env=False, timeout=60)
        files = {"images": paths[0].read_bytes()}
        assert client.get("ready").status_code == 200
        assert client.post("encode", files=files).status_code == 401
        response = client.post("encode", files=files, headers={"authorization": "Bearer secret"})
        assert len(response.json()["codes"]) == 1
        with pytest.raises(UserError, match="already has"), start_server(run, "127.0.0.1", 0, ""):
            pass
        assert client.get("ready").status_code == 200
    finally:
        serve.shutdown()


def test_corrupt_model_error_names_file(run, ray_session, tmp_path):
    model_directory = shutil.copytree(run / "model", tmp_path / "model")
    (model_directory / "encoder.onnx").write_bytes(b"damaged")
    with (
        pytest.raises(UserError, match=r"encoder\.onnx is"),
        start_server(model_directory, "127.0.0.1", 0, ""),
    ):
        pass


def test_public_host_without_token_and_busy_port_are_rejected(run):
    with pytest.raises(UserError, match="EYESPOT_TOKEN"), start_server(run, "0.0.0.0", 0, ""):
        pass
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(UserError, match="--port"), start_server(run, "127.0.0.1", port, ""):
            pass


def force_memory_mapping(segment):
    """Pad a file to MIN_MMAP_BYTES, so that memory maps show which processes open `segment`."""
    os.truncate(path := segment.directory / THUMBNAILS_FILE, MIN_MMAP_BYTES)
    checksums = segment.manifest.checksums | {THUMBNAILS_FILE: compute_file_digest(path)}
    write_manifest(segment.directory, segment.manifest.model_copy(update={"checksums": checksums}))


def list_mapped_segments(process):
    paths = (Path(mapping.path) for mapping in process.memory_maps())
    return sorted(path.parent.name for path in paths if path.name == THUMBNAILS_FILE)


@pytest.mark.long
def test_sharded_search_matches_single_process_after_writes(
    model, ray_session, paths, tmp_path, monkeypatch
):
    monkeypatch.setenv("EYESPOT_WRITE_TOKEN", "sesame")
    model_directory = build_scaled_model(model, 3300, tmp_path / "model", max_segment_rows=1100)
    for segment in eyespot.load(model_directory).collection.segments if psutil.LINUX else ():
        force_memory_mapping(segment)
    queries = [{}, {"swap": ("red", "blue")}, {"space": "z1", "where": {"span": {">": 0.8}}}]
    with start_server(model_directory, "127.0.0.1", 0, "reader", shard_count=2) as address:
        client = eyespot.connect(address, "sesame")
        removed_id = client.search(paths[0], 1)[0].id
        client.index.remove(removed_id)
        client.index.add(paths[0].read_bytes() + b" ", ids="new")
        for options in queries:
            actual, expected = (
                [hit.id for hit in searcher.search(paths[0], 9, **options)]
                for searcher in (client, eyespot.load(model_directory))
            )
            assert actual == expected and removed_id not in actual
        assert client.search(paths[0], 1)[0].id == "new"
        with pytest.raises(UserError, match=r"^The column 'colour' holds"):
            client.search(paths[0], where="colour>2021-01-01")
        children = psutil.Process().children(recursive=True)
        shards = [child for child in children if "eyespot:Shard" in "".join(child.cmdline())]
        assert len(shards) == 2
        if psutil.LINUX:
            assert sorted(map(list_mapped_segments, shards)) == [["2-0", "2-2"], ["2-1"]]
