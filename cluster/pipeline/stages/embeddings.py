"""Compute the vectors that a fit's collection stores for each item."""

from pathlib import Path

import numpy as np

from catalog.images.pixels import composite_on_white
from catalog.preprocessing.dataset import PreprocessedDataset
from catalog.preprocessing.views import LADDER_VIEW
from catalog.runtime.parallel import Lazy
from catalog.runtime.progress import make_progress_callback
from catalog.runtime.shards import write_sharded_arrays
from cluster.pipeline.context import FitContext
from cluster.pipeline.stages.features import load_features
from cluster.pipeline.stages.text_encoder import read_embedding_width
from index.templates import Templates
from index.vectors import SHAPE_SPACE, compute_feature_arrays
from serving.model.inference.graph import OnnxGraph
from serving.model.inference.networks import run_image_network
from serving.model.manifest import (
    BACKBONE_GRAPH,
    DECODER_GRAPH,
    ENCODER_GRAPH,
    TEMPLATES_FILE,
    TEXT_GRAPH,
)
from studies.statistics.typicality import compute_reconstruction_errors

BATCH_SIZE = 64


def write_item_vectors(
    fit: FitContext, model_files: dict[str, Path], output_directory: Path
) -> None:
    """Write every item's vectors to `output_directory` as sharded arrays.

    `model_files` maps the model's file names to their paths, and determines which arrays are
    written: codes, reconstruction errors, shape measurements and backbone features.
    """
    graphs = [
        Lazy(OnnxGraph, model_files[name], thread_count=1, device=fit.inference_device)
        for name in (ENCODER_GRAPH, DECODER_GRAPH)
        if name in model_files
    ]
    dataset = Lazy(PreprocessedDataset, fit.preprocessed.directory)
    columns = fit.items.labels.columns
    features = (
        Lazy(load_features, model_files[BACKBONE_GRAPH].parent)
        if BACKBONE_GRAPH in model_files
        else None
    )
    templates = (
        Lazy(Templates.load, model_files[TEMPLATES_FILE]) if TEMPLATES_FILE in model_files else None
    )
    width = read_embedding_width(model_files[TEXT_GRAPH]) if TEXT_GRAPH in model_files else None

    def compute_vectors(rows: slice) -> dict[str, np.ndarray]:
        arrays: dict[str, np.ndarray] = {}
        if graphs:
            encoder, decoder = graphs
            images = dataset.value.read_network_inputs(LADDER_VIEW, rows)
            arrays["codes"] = codes = encoder(images)[0]
            arrays["misfits"] = compute_reconstruction_errors(
                images, composite_on_white(run_image_network(decoder, codes))
            )
        if shape_names := dataset.value.manifest.preparation.shape_names:
            records = dataset.value.read_records(rows, shape_names)
            shapes = [records[name] for name in shape_names]
            arrays[SHAPE_SPACE] = np.stack(shapes, 1, dtype=np.float32)
        if features:
            arrays |= compute_feature_arrays(
                features.value[rows], templates.value if templates else None, columns, width
            )
        return arrays

    count = len(fit.items)
    mapper = fit.executor.create_mapper(runs_networks=bool(graphs), max_batch_size=1)
    on_progress = make_progress_callback(fit.progress, "index", count)
    write_sharded_arrays(output_directory, count, BATCH_SIZE, compute_vectors, mapper, on_progress)
