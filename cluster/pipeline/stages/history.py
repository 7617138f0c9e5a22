"""Write the training history that a model directory stores for reports."""

from collections import Counter
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from catalog.images.pixels import composite_on_white
from catalog.preprocessing.views import LADDER_VIEW
from catalog.version import VERSION
from cluster.pipeline.context import FitContext
from cluster.pipeline.stages.ladder import TRIAL_STAGES
from cluster.pipeline.stages.preprocess import list_skipped_files
from cluster.pipeline.stages.templates import read_held_out_scores
from serving.model.inference.graph import OnnxGraph
from serving.model.inference.networks import run_image_network
from serving.model.manifest import DECODER_GRAPH
from studies.report.training_history import ReconstructionQuality, TrainingHistory

RECORDED_LIBRARIES = ("torch", "timm", "onnx")
PLOTTED_STAGES = ("gan", "pretrain", *TRIAL_STAGES, "finetune")


def write_training_history(
    fit: FitContext, codes: np.ndarray | None, model_directory: Path
) -> None:
    """Write the history to `model_directory`, which must already contain the ONNX graphs.

    `codes` has one row per item, or is None if the model has no ladder.
    """
    has_templates = "templates" in fit.stage_outputs
    TrainingHistory(
        splits=Counter(fit.items.split.tolist()),
        skipped=list_skipped_files(fit),
        settings={
            name: strip_local_path(value) for name, value in fit.config.to_flat_dict().items()
        },
        versions={"eyespot": VERSION} | {name: version(name) for name in RECORDED_LIBRARIES},
        curves={
            name: fit.get_training_log(name).read_entries()
            for name in PLOTTED_STAGES
            if name in fit.stage_outputs
        },
        classification=read_held_out_scores(fit) if has_templates else None,
        labels_from_gan=has_templates and "categories" in fit.stage_outputs,
        quality=None if codes is None else _measure_quality(fit, codes, model_directory),
    ).save_history(model_directory)


def _measure_quality(fit: FitContext, codes: np.ndarray, directory: Path) -> ReconstructionQuality:
    decoder = OnnxGraph(directory / DECODER_GRAPH, device=fit.config.loop.inference_device)
    return ReconstructionQuality.measure_reconstructions(
        fit.items,
        lambda rows: fit.preprocessed.read_network_inputs(LADDER_VIEW, rows),
        lambda rows: composite_on_white(run_image_network(decoder, codes[rows])),
        (lambda rows: fit.preprocessed.open_pixels(LADDER_VIEW)[rows, ..., 3] / 255)
        if fit.has_atlas
        else None,
    )


def strip_local_path(value: Any) -> Any:
    """Return the last component of `value` if it is a local path, otherwise `value`."""
    is_path = isinstance(value, str) and value.startswith(("/", "~", ".."))
    return Path(str(value)).name if is_path else value
