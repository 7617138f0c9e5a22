"""Build the inputs of `studies.report` from a model."""

from functools import partial

import numpy as np

from catalog.images.capture_conditions import CONDITIONS_SCHEMA
from catalog.images.pixels import composite_on_white
from serving.model import manifest
from serving.model.code_table import write_collection_codes
from serving.model.inference.networks import run_image_network
from serving.model.model import Model
from studies.report.inputs import (
    ClassDistances,
    ReportBackbone,
    ReportGenerator,
    ReportInputs,
    ReportLadder,
)
from studies.report.training_history import TRAINING_FILE, TrainingHistory
from studies.statistics.attribution import EncoderGradient


def get_run_name(model: Model) -> str:
    """Return the name of the model's run directory, or of its own directory outside a run."""
    directory = model.directory.resolve()
    return directory.parent.name if directory.name == "model" else directory.name


def build_report_inputs(model: Model) -> ReportInputs:
    """Return the data and callbacks that the report needs. Parts that `model` lacks are None."""
    entries, directory = model.collection.entries, model.directory.resolve()
    has_history = TRAINING_FILE in model.manifest.checksums
    condition_names = [name for name in CONDITIONS_SCHEMA.names if name in entries.column_names]
    return ReportInputs(
        name=get_run_name(model),
        eyespot_version=model.manifest.eyespot,
        items=model.collection.items,
        get_thumbnail=model.collection.get_thumbnail,
        get_measure=lambda name: entries[name].to_numpy(),
        preprocessor=model.preprocessor,
        ladder=_build_ladder(model) if model.has_ladder else None,
        generator=_build_generator(model),
        backbone=_build_backbone(model),
        class_distances=_compute_class_distances(model) if model.manifest.columns else None,
        training_history=TrainingHistory.load_history(directory) if has_history else None,
        conditions=entries.select(condition_names),
        traits=model.traits,
        palette=model.palette,
    )


def _build_ladder(model: Model) -> ReportLadder:
    effects, arrays = model.manifest.effects, model.collection.arrays
    return ReportLadder(
        networks=model,
        codes=np.asarray(arrays["codes"]),
        compute_typicality=partial(model.typicality, arrays["codes"], arrays.get("misfits")),
        code_effects=np.array(effects) if effects else None,
        encoder_gradient=_build_encoder_gradient(model),
        write_codes=partial(write_collection_codes, model),
    )


def _build_encoder_gradient(model: Model) -> EncoderGradient | None:
    graph = model.inference.networks.graphs.get(manifest.GRADIENT_GRAPH)
    return (lambda images, weights: graph(images, weights)[0]) if graph else None


def _build_generator(model: Model) -> ReportGenerator | None:
    if not (sizes := model.manifest.generator):
        return None
    graph = model.inference.networks.graphs[manifest.GENERATOR_GRAPH]
    return ReportGenerator(
        lambda *inputs: composite_on_white(run_image_network(graph, *inputs)),
        sizes.noise,
        sizes.categories,
        sizes.continuous,
        model.manifest.pretraining,
        sizes.gan,
    )


def _build_backbone(model: Model) -> ReportBackbone | None:
    if not (name := model.manifest.backbone):
        return None
    graph = model.inference.networks.graphs[manifest.BACKBONE_GRAPH]
    return ReportBackbone(name, lambda pixels: graph(pixels)[0])


def _compute_class_distances(model: Model) -> ClassDistances:
    labels = [*model.label_registry.vocabulary.fitted_labels]
    return ClassDistances(labels, model.inference.require_templates().class_distances())
