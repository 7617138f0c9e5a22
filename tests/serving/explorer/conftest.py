"""Fixtures that serve the explorer with uvicorn, without Ray."""

import shutil
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from browser_helpers import start_server
from catalog.labels.label_matrix import LabelMatrix
from serving.collection.item_data import ItemSelection
from serving.collection.manifest import write_manifest
from serving.collection.versions import COLLECTION_DIRECTORY, write_version
from serving.model import manifest
from serving.model.model import Model


@pytest.fixture(scope="module")
def serve_model():
    with ExitStack() as servers:
        yield lambda model, token="": servers.enter_context(start_server(model, token))


@pytest.fixture(scope="module")
def create_model_variant(model, tmp_path_factory):
    """A factory of model copies with HTML in file names, optionally without ladder or labels."""

    def create_variant(ladder=True, labels=True):
        directory = shutil.copytree(model.directory, tmp_path_factory.mktemp("explorer") / "model")
        item_data = model.collection.segments[0].item_data
        items, model_manifest = model.collection.items, model.manifest
        items = replace(items, files=[f"=<img src=x>{file}" for file in items.files])
        arrays, manifest_updates = dict(item_data.arrays), {}
        if not ladder:
            del arrays["codes"], arrays["misfits"]
            retained_files = (manifest.BACKBONE_GRAPH, manifest.TEMPLATES_FILE)
            preparation = model_manifest.preparation
            manifest_updates = {
                "checksums": {name: model_manifest.checksums[name] for name in retained_files},
                "preparation": preparation.model_copy(
                    update={"views": {"backbone": preparation.views["backbone"]}}
                ),
                "graphs": {manifest.BACKBONE_GRAPH: model_manifest.graphs[manifest.BACKBONE_GRAPH]},
                "generator": None,
                "effects": None,
            }
        if not labels:
            items = replace(
                items, labels=LabelMatrix.create_empty(len(items)), columns=pa.table({})
            )
            arrays = {name: arrays[name] for name in ("codes", "misfits")}
            manifest_updates = {"columns": ()}
        sources = [(replace(item_data, arrays=arrays), np.arange(len(items)))]
        write_version(
            directory / COLLECTION_DIRECTORY, 2, items, ItemSelection.from_sources(sources)
        )
        write_manifest(directory, model_manifest.model_copy(update=manifest_updates))
        return Model(directory)

    return create_variant
