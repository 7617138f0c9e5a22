"""Evaluate COMP on a backbone that is trained jointly with the critics, as in the paper.

    python -m benchmarks.quality.trained_backbone data/coco --out runs/t

`eyespot fit` trains ResNet-18's last stage on Ray Train. The baselines use the same images and
environments, with closed-form critics on the frozen and on the trained network. The swaps are those
of swaps.py.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import coco
from benchmarks.harness.label_swaps import SWAP_COUNT, CompVariants, SwapExperiment
from benchmarks.harness.results import write_results
from benchmarks.harness.templates import fit_coco_templates
from benchmarks.harness.timed_fit import run_timed_fit
from catalog.preprocessing.views import BACKBONE_VIEW
from cluster.pipeline.stages.features import load_features
from cluster.presets.loader import load_run_config
from index import options
from index.sim_comp import Q_HEAVY, Q_SLIGHT
from index.templates import Templates
from serving.model.inference.graph import OnnxGraph
from serving.model.manifest import BACKBONE_GRAPH, TEMPLATES_FILE
from serving.model.model import Model
from studies.statistics.scores import compute_classification_metrics

SETTINGS = (
    "ladder.enabled=false",
    "backbone.size=160",
    "templates.solver=sgd",
    "templates.train_backbone=true",
    "templates.trained_share=0.25",
    "templates.learning_rate=1e-3",
    "templates.backbone_learning_rate=2e-4",
    "templates.averaging=non-weighted",
    "templates.attributes=40",
    "templates.components=256",
    "templates.steps=300",
    "templates.batch=64",
)


def score_experiment(experiment: SwapExperiment) -> dict[str, float]:
    """Return the classification mAP, and the swap precision and context of each search method."""
    variants = CompVariants(experiment)
    searchers = {
        options.COMP_SLIGHT: partial(variants.search_as_published, q=Q_SLIGHT),
        options.COMP_HEAVY: partial(variants.search_as_published, q=Q_HEAVY),
        **{
            method: experiment.create_searcher(method)
            for method in (options.SIM, options.DEFAULT_METHOD)
        },
    }
    row = {
        "mAP": compute_classification_metrics(
            experiment.gallery_arrays["probabilities"], experiment.labels
        )["mAP"]
    }
    for method, searcher in searchers.items():
        scores = experiment.summarise_scores(experiment.find_top_hits(searcher))
        row |= {f"{method}_{name}": scores[name] for name in ("precision", "context")}
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="the run directory")
    arguments, rows = parser.parse_args(), []
    data_directory, run_directory = arguments.data, arguments.out
    flags = [
        f"--labels={data_directory / 'instances_train.json'}",
        *(f"--set={setting}" for setting in SETTINGS),
    ]
    fit_metrics = run_timed_fit(data_directory / "train", run_directory, *flags)
    model = Model(run_directory)
    settings = load_run_config("quick", run_directory / "config.toml", {}).templates
    items, test_items = model.collection.items, coco.read_splits(data_directory)["test"]
    paths = [data_directory / "test" / file for file in test_items.files]
    images = np.concatenate([*model.inference.input_builder.iter_batches(BACKBONE_VIEW, paths)])
    for backbone, stage in (("frozen", "features"), ("trained", "trained-features")):
        train = coco.CocoSplit(items, np.array(load_features(run_directory / stage)))
        features = OnnxGraph(run_directory / stage / BACKBONE_GRAPH, 8)(images)[0]
        templates_by_solver = {"closed form": fit_coco_templates(train, settings=settings)}
        if backbone == "trained":
            templates_by_solver["trained with it"] = Templates.load(
                run_directory / "templates" / TEMPLATES_FILE
            )
        for solver, templates in templates_by_solver.items():
            experiment = SwapExperiment(
                templates, features, test_items.labels, SWAP_COUNT, train.features.mean(0)
            )
            rows.append({"backbone": backbone, "critics": solver} | score_experiment(experiment))
    rows[-1] |= fit_metrics
    write_results("trained-backbone", rows)


if __name__ == "__main__":
    main()
