"""Model and collection reloading, external collections and the checksum cache."""

import gc
import os
import shutil
import weakref

import pytest

from catalog.runtime.errors import UserError
from catalog.runtime.output_lock import compute_file_digest
from serving.collection import checksums
from serving.collection.manifest import compute_checksums, write_manifest
from serving.http.reloader import ModelReloader, warm_up_model
from serving.model.manifest import ENCODER_GRAPH, GENERATOR_GRAPH
from serving.model.model import Model


@pytest.fixture
def model_directory(run, tmp_path):
    return shutil.copytree(run / "model", tmp_path / "model")


@pytest.mark.parametrize("graph", [ENCODER_GRAPH, GENERATOR_GRAPH])
def test_model_that_fails_warm_up_is_not_loaded(model, model_directory, graph):
    reloader = ModelReloader(model)
    shutil.copy(model_directory / "decoder.onnx", model_directory / graph)
    updated_checksums = model.manifest.checksums | {
        graph: compute_file_digest(model_directory / graph)
    }
    write_manifest(
        model_directory, model.manifest.model_copy(update={"checksums": updated_checksums})
    )
    reloader.reload_if_changed(lambda: model_directory, Model)
    assert reloader.get_current_model() is model and reloader.reload_errors["model"]
    reloader.reload_if_changed(lambda: model.directory, Model)
    assert reloader.get_current_model() is model and not reloader.reload_errors["model"]


def test_corrupt_collection_is_not_loaded_until_repaired(model_directory):
    reloader, writer = ModelReloader(Model(model_directory)), Model(model_directory)
    original_model = reloader.get_current_model()
    writer.index.remove(writer.collection.ids[0])
    codes_path = writer.collection.segments[-1].directory / "codes.npy"
    codes_path.rename(model_directory / "backup")
    assert reloader.get_current_model() is original_model
    assert "codes.npy" in reloader.reload_errors["collection"]
    (model_directory / "backup").rename(codes_path)
    reloader.reload_if_changed(lambda: model_directory, Model)
    models = (original_model, reloader.get_current_model())
    assert [len(model.collection) for model in models] == [160, 159]


def test_replaced_collection_is_freed_without_garbage_collection(model_directory):
    reloader, writer = ModelReloader(warm_up_model(Model(model_directory))), Model(model_directory)
    writer.index.remove(writer.collection.ids[0])
    writer.index.compact()
    gallery_ref = weakref.ref(reloader.model.collection.segments[0].gallery)
    gc.freeze()
    try:
        assert len(reloader.get_current_model().collection) == 159 and gallery_ref() is None
    finally:
        gc.unfreeze()


def test_read_only_model_edits_only_external_collection(model_directory, paths, tmp_path):
    original_checksums = compute_checksums(model_directory)
    collection_directory = tmp_path / "items"
    with pytest.raises(UserError, match="--collection DIR"):
        Model(model_directory, read_only=True).index.add(paths[0])
    with pytest.raises(UserError, match="--collection to a new or empty"):
        Model(model_directory, paths[0].parent)
    model = Model(model_directory, collection_directory, read_only=True)
    model.index.remove(model.collection.ids[:2])
    model.index.add(paths[0])
    directories = (collection_directory, None)
    assert [len(Model(model_directory, directory).collection) for directory in directories] == [
        159,
        160,
    ]
    assert compute_checksums(model_directory) == original_checksums


def test_checksum_is_recomputed_only_for_modified_file(model_directory, tmp_path, monkeypatch):
    hashed_paths = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(checksums, "MIN_CACHED_FILE_BYTES", 0)
    Model(model_directory)
    monkeypatch.setattr(
        checksums,
        "compute_file_digest",
        lambda path: hashed_paths.append(path) or compute_file_digest(path),
    )
    Model(model_directory)
    assert not hashed_paths
    codes_path = model_directory / "collection/segments/1-0/codes.npy"
    file_stat = codes_path.stat()
    codes_path.write_bytes(codes_path.read_bytes()[:-4] + b"junk")
    os.utime(codes_path, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
    with pytest.raises(UserError, match=r"codes\.npy is missing or damaged"):
        Model(model_directory)
