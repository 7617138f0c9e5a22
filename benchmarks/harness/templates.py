"""Fit templates and critics on the COCO sample's features."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness.coco import FRAME, CocoSplit
from catalog.runtime.progress import NullProgress
from catalog.runtime.resources import get_thread_count
from index.templates import Critics, Templates
from trainers.images import Canvas
from trainers.log import TrainingLog
from trainers.settings import LoopSettings
from trainers.wdvec.critics import fit_critics
from trainers.wdvec.environments import select_environments
from trainers.wdvec.masks import CriticMasks
from trainers.wdvec.method import fit_templates
from trainers.wdvec.settings import TemplateSettings
from trainers.wdvec.sgd import CriticJob
from trainers.wdvec.whitening import fit_whitening


def fit_coco_templates(
    train_split: CocoSplit, rows: np.ndarray | None = None, settings: TemplateSettings | None = None
) -> Templates:
    """Fit calibrated templates on `rows` of `train_split`, by default on all rows."""
    items, settings = train_split.items, settings or TemplateSettings()
    rows = np.arange(len(items)) if rows is None else rows
    fit = fit_templates(
        train_split.features, items.labels, rows, items.groups, settings, 0, NullProgress()
    )
    return fit.templates


def fit_coco_critics(
    train_split: CocoSplit, rows: np.ndarray, settings: TemplateSettings, seed: int
) -> Critics:
    """Fit uncalibrated critics on `rows`, in closed form or by SGD as `settings.solver` says."""
    labels = train_split.items.labels
    environments = select_environments(labels, rows, settings, seed)
    if settings.solver == "closed":
        return fit_critics(train_split.features, labels, rows, environments, settings)
    with tempfile.TemporaryDirectory() as temp_directory:
        np.save(features_path := Path(temp_directory, "features.npy"), train_split.features)
        job = CriticJob(
            log=TrainingLog(Path(temp_directory)),
            steps=settings.steps,
            seed=seed,
            loop=LoopSettings(checkpoint_every=settings.steps),
            canvas=Canvas(*FRAME, True),
            settings=settings,
            critic_masks=CriticMasks(labels, environments, settings.mask == "count"),
            training_rows=rows,
            validation_rows=rows[:2],
            input_path=features_path,
            feature_source=fit_whitening(train_split.features, rows, settings),
        )
        job.run_job(get_thread_count())
        return job.load_critics(train_split.features)
