"""Fit a model of procedural moths that share one pose and have no eyespots."""

from pathlib import Path

import eyespot
from catalog.synthetic.demo import LABEL_COLUMNS, write_specimens
from cluster.pipeline.fit import DEMO_SPECIMEN_COUNT
from serving.model.model import Model


def fit_unposed_moth_model(directory: Path, use_atlas: bool = False) -> Model:
    """Fit with the demo preset, or load the model if `directory` already contains it."""
    run_directory = directory / ("on-atlas" if use_atlas else "run")
    if (run_directory / "model").exists():
        return eyespot.load(run_directory)
    image_directory, table_path = write_specimens(directory, DEMO_SPECIMEN_COUNT)
    label_options = {"labels": table_path, "label_columns": LABEL_COLUMNS}
    settings = {"atlas.enabled": use_atlas}
    return eyespot.fit(
        image_directory, run_directory, preset="demo", settings=settings, **label_options
    )
