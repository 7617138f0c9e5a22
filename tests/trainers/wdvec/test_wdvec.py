"""Tests of both critic solvers against a direct solution, and of templates on synthetic classes."""

import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from scipy import sparse
from sklearn.metrics import f1_score, roc_auc_score

from catalog.labels.label_matrix import LabelColumn, LabelMatrix
from catalog.runtime.errors import UserError
from catalog.runtime.progress import NullProgress
from cluster.presets.loader import load_run_config
from index.templates import Templates, calibrate_probabilities, l2_normalise
from serving.model.inference.graph import OnnxGraph
from trainers.backbones.export import export_backbone
from trainers.backbones.interface import PooledBackbone
from trainers.backbones.registry import find_backbone
from trainers.images import Canvas
from trainers.log import TrainingLog
from trainers.settings import LoopSettings
from trainers.wdvec.calibration import fit_calibration, fit_thresholds
from trainers.wdvec.cost import estimate_critic_memory
from trainers.wdvec.critics import compute_class_distances, fit_critics
from trainers.wdvec.environments import sample_environments
from trainers.wdvec.masks import CriticMasks
from trainers.wdvec.method import build_sgd_templates, fit_templates
from trainers.wdvec.networks import crop_randomly
from trainers.wdvec.settings import TemplateSettings
from trainers.wdvec.sgd import CriticJob
from trainers.wdvec.whitening import compute_whitening_projection, fit_whitening

EXACT_SETTINGS = {"ridge": 1e-6, "iterations": 30}
OBJECTIVE_VARIANTS = [
    (mask, averaging) for mask in ("binary", "count") for averaging in ("weighted", "non-weighted")
]


def simulate_dataset(count, classes=3, tags=2, strength=2.5):
    """Return features, labels and ground truth. The class is unknown for a quarter of the rows."""
    rng = np.random.default_rng(0)
    one_hot_classes = np.eye(classes, dtype=bool)[rng.integers(classes, size=count)]
    ground_truth = np.hstack([one_hot_classes, rng.random((count, tags)) < 0.3])
    features = (
        rng.standard_normal((count, 8)) + strength * ground_truth @ np.eye(classes + tags, 8) + 3
    )
    known_mask = np.column_stack([rng.random(count) > 0.25, np.ones(count, bool)])
    columns = (
        LabelColumn(name="kind", labels=tuple("abcdef"[:classes]), exclusive=True),
        LabelColumn(name="tags", labels=tuple("xyz"[:tags]), exclusive=False),
    )[: 1 + bool(tags)]
    present = ground_truth.copy()
    present[~known_mask[:, 0], :classes] = False
    labels = LabelMatrix(columns, sparse.csr_array(present), known_mask[:, : len(columns)])
    return features.astype(np.float32), labels, ground_truth


def test_environments_are_distinct_and_within_size_limit():
    environments = sample_environments(20, 50, 4, seed=1)
    assert environments.shape == (20, 50)
    assert set(environments.sum(0)) == {1, 2, 3, 4}
    assert np.unique(environments, axis=1).shape[1] == 50
    assert sample_environments(2, 50, 1, seed=1).shape == (2, 2)


def solve_optimal_critic(inputs, class_weights, environment_weights, weighted):
    """Return the critic that maximises Eq. 2, given each known row's weight in both terms."""
    class_weights, environment_weights = (
        side / (len(side) if weighted else side.sum())
        for side in (class_weights, environment_weights)
    )
    mean_difference = (environment_weights - class_weights) @ inputs
    weights = np.linalg.solve(
        inputs.T * (class_weights + environment_weights) / 2 @ inputs, mean_difference
    )
    return weights / max(np.sqrt(mean_difference @ weights), 1e-6)


@pytest.mark.parametrize(("mask", "averaging"), OBJECTIVE_VARIANTS)
def test_critics_are_fisher_ipm_optima_on_known_rows(mask, averaging, monkeypatch):
    monkeypatch.setattr("trainers.wdvec.whitening.CHUNK_SIZE", 50)
    features, labels, _ = simulate_dataset(400)
    # Three missing-value patterns, and a class with fewer images than half the feature count.
    present, known_mask = labels.present.toarray(), labels.known[:, [0, 1, 1]]
    known_mask[:60, 2], present[:60, 4], present[70:, 4] = False, False, False
    tags = (LabelColumn(name=tag, labels=(tag,), exclusive=False) for tag in "xy")
    labels = LabelMatrix((labels.columns[0], *tags), sparse.csr_array(present), known_mask)
    assert 0 < present[:, 4].sum() < 5
    environments, weighted = sample_environments(5, 12, 3, seed=0), averaging == "weighted"
    settings = TemplateSettings(mask=mask, averaging=averaging, **EXACT_SETTINGS)
    padded = np.pad(environments, ((0, 1), (0, 0)))
    critics = fit_critics(features, labels, np.arange(400), padded, settings)
    representations = critics.representations(features)
    inputs = np.column_stack([features, np.ones(400)]).astype(float)
    for label, environment_index in np.ndindex(5, 12):
        known_rows = known_mask[:, labels.column_indices[label]]
        class_weights, environment_weights = (
            present[known_rows, label],
            present[known_rows][:, environments[:, environment_index]].sum(1),
        )
        environment_weights = (
            environment_weights if mask == "count" else environment_weights.clip(0, 1)
        )
        expected = np.zeros(400)
        if environment_weights.any() and (class_weights != environment_weights).any():
            values = inputs @ solve_optimal_critic(
                inputs[known_rows], class_weights, environment_weights, weighted
            )
            expected = np.average(values[known_rows], weights=environment_weights) - values
            expected *= environment_weights.mean() ** 2 if weighted else 1
        tolerances = {"rtol": 0, "atol": 0.01 * np.abs(expected).max() + 1e-6}
        np.testing.assert_allclose(
            representations[:, label, environment_index], expected, **tolerances
        )
        template = expected[present[:, label]].mean()
        np.testing.assert_allclose(
            critics.templates[label, environment_index], template, **tolerances
        )


def create_critic_job(
    directory, input_path, feature_source, labels, environments, settings, side=1
):
    rows, critic_masks = (
        np.arange(len(labels.known)),
        CriticMasks(labels, environments, settings.mask == "count"),
    )
    loop = LoopSettings(precision="fp32", checkpoint_every=1000)
    return CriticJob(
        log=TrainingLog(directory),
        steps=settings.steps,
        seed=0,
        loop=loop,
        canvas=Canvas(side, side, True),
        settings=settings,
        critic_masks=critic_masks,
        training_rows=rows,
        validation_rows=rows,
        input_path=input_path,
        feature_source=feature_source,
    )


@pytest.mark.parametrize(("mask", "averaging"), OBJECTIVE_VARIANTS[::3])
def test_sgd_converges_to_closed_form_optimum(mask, averaging, tmp_path):
    features, labels, _ = simulate_dataset(300)
    np.save(tmp_path / "features.npy", features)
    environments, rows = sample_environments(6, 8, 3, seed=0), np.arange(300)
    sgd_settings = {"steps": 500, "batch": 256, "learning_rate": 0.02}
    settings = TemplateSettings(mask=mask, averaging=averaging, iterations=20, **sgd_settings)
    whitening = fit_whitening(features, rows, settings)
    job = create_critic_job(
        tmp_path, tmp_path / "features.npy", whitening, labels, environments, settings
    )
    job.run_job(1)
    actual, expected = (
        job.load_critics(features),
        fit_critics(features, labels, rows, environments, settings),
    )
    np.testing.assert_allclose(
        actual.templates, expected.templates, atol=0.04 * expected.templates.max()
    )
    difference = actual.representations(features) - expected.representations(features)
    assert np.linalg.norm(difference) < 0.06 * np.linalg.norm(expected.representations(features))
    # The Lagrange multipliers must meet the constraint before final scaling, up to batch noise.
    assert job.log.read_entries()[-1]["slack"] < 0.25


def run_short_training(directory, rank):
    features, labels, _ = simulate_dataset(100)
    np.save(source := directory / f"{rank}.npy", features)
    settings, environments = TemplateSettings(steps=10, batch=33), sample_environments(6, 4, 3, 0)
    whitening = fit_whitening(features, np.arange(100), settings)
    job = create_critic_job(directory, source, whitening, labels, environments, settings)
    job.run_job(1)
    return load_file(job.log.checkpoint_path)


@pytest.mark.long
def test_two_workers_with_uneven_batches_match_single_worker(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    processes = [
        subprocess.Popen([sys.executable, __file__, str(rank), tmp_path]) for rank in (0, 1)
    ]
    assert [rank.wait(300) for rank in processes] == [0, 0]
    (tmp_path / "alone").mkdir()
    actual = load_file(TrainingLog(tmp_path).checkpoint_path)
    for name, expected in run_short_training(tmp_path / "alone", 0).items():
        np.testing.assert_allclose(actual[name], expected, atol=1e-3)


@pytest.mark.parametrize("trained_fraction", [1, 0.25])
def test_fine_tuned_backbone_learns_and_exports_updated_weights(
    local_backbone, tmp_path, trained_fraction
):
    class_indices = np.arange(48) % 2
    pixels = np.random.default_rng(0).integers(128, size=(48, 32, 32, 3), dtype=np.uint8)
    pixels[class_indices == 1, ..., 0] += 60
    pixels.tofile(tmp_path / "pixels")
    column = LabelColumn(name="kind", labels=("grey", "red"), exclusive=True)
    labels = LabelMatrix(
        (column,), sparse.csr_array(np.eye(2, dtype=bool)[class_indices]), np.ones((48, 1), bool)
    )
    settings = TemplateSettings(solver="sgd", train_backbone=True, components=8, steps=30, batch=16)
    settings = settings.model_copy(update={"trained_share": trained_fraction})
    source, environments = (
        find_backbone(str(local_backbone), "backbone.name"),
        np.eye(3, 2, dtype=bool),
    )
    job = create_critic_job(
        tmp_path, tmp_path / "pixels", source, labels, environments, settings, 32
    )
    job.run_job(1)
    checkpoint = load_file(job.log.checkpoint_path)
    is_updated = [
        not np.array_equal(checkpoint[f"networks.critics.reader.backbone.{name}"], weights)
        for name, weights in PooledBackbone(source.load_network()).named_parameters()
    ]
    assert is_updated[0] == (trained_fraction == 1)
    assert any(is_updated[-len(is_updated) // 4 :])
    export_backbone(source, pixels[:2], tmp_path / "b.onnx", job.log.checkpoint_path)
    features, _ = OnnxGraph(tmp_path / "b.onnx")(pixels)
    assert not np.allclose(
        features, PooledBackbone(source.load_network())(torch.tensor(pixels))[0], atol=1e-2
    )
    templates = build_sgd_templates(job, features).templates
    assert (
        templates.compute_probabilities(features, labels.columns).argmax(1) == class_indices
    ).mean() > 0.9


def test_initial_projection_whitens_features():
    features = simulate_dataset(500)[0]
    features = features * np.arange(1, features.shape[1] + 1, dtype=np.float32)
    projection = compute_whitening_projection(
        features, np.arange(500), TemplateSettings(**EXACT_SETTINGS)
    )
    outputs = (features - features.mean(0)) / features.std(0) @ projection
    np.testing.assert_allclose(np.cov(outputs.T), np.eye(projection.shape[1]), atol=0.01)


@pytest.mark.parametrize("normalise", [False, True])
def test_only_normalised_templates_are_invariant_to_distance_from_mean(normalise, tmp_path):
    (features, labels, ground_truth), rows = simulate_dataset(300), np.arange(300)
    settings = TemplateSettings(normalise=normalise)
    fitted_templates = fit_templates(
        features, labels, rows, rows, settings, 0, NullProgress()
    ).templates
    fitted_templates.save(tmp_path / "t")
    templates = Templates.load(tmp_path / "t")
    original_scores, scaled_scores = (
        templates.compute_probabilities(inputs, labels.columns)
        for inputs in (features, 3 * features - 2 * features.mean(0))
    )
    assert np.allclose(original_scores, scaled_scores, atol=1e-3) == normalise
    assert roc_auc_score(ground_truth, original_scores) > 0.9


def test_random_crop_is_subregion_resized_to_full_size():
    ramps = torch.stack(torch.meshgrid(*[torch.arange(64.0)] * 2, indexing="ij"), -1)
    random_values = torch.rand(50, 4, generator=torch.Generator().manual_seed(0))
    crops = crop_randomly(ramps.expand(50, -1, -1, -1), random_values)
    areas = (crops[:, -1, -1] - crops[:, 0, 0]).prod(1) / 63**2
    assert 0.49 < areas.min() < 0.6 < 0.85 < areas.max() <= 1
    assert (crops[:, 1:, 0, 0] > crops[:, :-1, 0, 0]).all()


def test_closed_form_memory_is_independent_of_image_count(monkeypatch):
    monkeypatch.setattr("trainers.wdvec.whitening.CHUNK_SIZE", 256)
    peaks, environments = [], sample_environments(6, 8, 3, seed=0)
    for count in (1000, 8000):
        features, labels, _ = simulate_dataset(count)
        features = np.tile(features, 16)
        tracemalloc.start()
        fit_critics(features, labels, np.arange(count), environments, TemplateSettings())
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # The label index arrays grow, but by far less than the 512 bytes of features per image.
    assert peaks[1] - peaks[0] < 7000 * 100


def test_class_distances_match_simulated_gaussians(monkeypatch):
    features, labels, _ = simulate_dataset(3000, classes=4, tags=0)
    features[labels.present.toarray()[:, 1], :2] += (2.5, -1.5)
    compared, table = compute_class_distances(
        features, labels, np.arange(3000), TemplateSettings(**EXACT_SETTINGS)
    )
    means = np.array([[2.5, 0, 0, 0], [2.5, 1, 0, 0], [0, 0, 2.5, 0], [0, 0, 0, 2.5]])
    distances = np.linalg.norm(means[:, None] - means, axis=-1)
    np.testing.assert_allclose(table, distances / np.sqrt(1 + distances**2 / 4), atol=0.08)
    monkeypatch.setattr("trainers.wdvec.critics.MAX_COMPARED_CLASSES", 3)
    limited_table = fit_default_templates(features, labels, np.arange(3000)).class_distances()
    assert np.isnan(limited_table.diagonal()).tolist() == list(
        compared == labels.present.sum(0).argmin()
    )


def test_threshold_maximises_f1_on_known_values():
    rng = np.random.default_rng(0)
    label_values = rng.integers(-1, 2, (60, 4))
    label_values[:, 3] = 0
    cosines = (rng.uniform(-1, 0.6, (60, 4)) + 0.4 * (label_values != 0)).round(1)
    thresholds = fit_thresholds(cosines, label_values)
    for scores, targets, threshold in zip(cosines.T[:3], label_values.T, thresholds, strict=False):
        scores, targets = scores[targets >= 0], targets[targets >= 0]
        best_f1 = max(f1_score(targets, scores >= candidate) for candidate in set(scores))
        assert f1_score(targets, scores > threshold) == pytest.approx(best_f1)
    assert thresholds[3] == np.median(thresholds[:3])


def test_calibration_on_subsample_matches_full_calibration(monkeypatch):
    features, labels, ground_truth = simulate_dataset(4000)
    evidence = np.stack([np.tanh(features[:, :5] - 4), features[:, :5] - 4], -1)
    label_values = np.where(features[:, 7:] > 4, -1, labels.to_dense())
    sampled = fit_calibration(evidence, label_values, ground_truth.mean(0), labels)
    monkeypatch.setattr("trainers.wdvec.calibration.HARD_NEGATIVE_COUNT", 4000)
    full = fit_calibration(evidence, label_values, ground_truth.mean(0), labels)
    scores = [
        calibrate_probabilities(evidence, calibration, labels.columns)
        for calibration in (sampled, full)
    ]
    np.testing.assert_allclose(*scores, atol=0.02)


def test_image_is_least_similar_to_templates_of_its_environments():
    features, labels, ground_truth = simulate_dataset(600, classes=6, tags=0, strength=4)
    environments = np.eye(7, 6, dtype=bool) | np.eye(7, 6, -1, dtype=bool)
    critics = fit_critics(features, labels, np.arange(600), environments, TemplateSettings())
    is_member = ground_truth @ environments[:6]
    cosines = np.vecdot(
        l2_normalise(critics.representations(features).mT),
        l2_normalise(critics.environment_templates),
    )
    assert roc_auc_score(is_member.ravel(), -cosines.ravel()) > 0.9


def test_templates_without_thresholds_or_distances_load(tmp_path):
    features, labels, ground_truth = simulate_dataset(300)
    fit_default_templates(features, labels, np.arange(300)).save(tmp_path / "t")
    optional_keys = ("thresholds", "compared", "distances")
    save_file(
        {k: v for k, v in load_file(tmp_path / "t").items() if k not in optional_keys},
        tmp_path / "u",
    )
    legacy_templates = Templates.load(tmp_path / "u")
    assert np.isnan(legacy_templates.class_distances()).all()
    assert (
        (legacy_templates.critics.compute_evidence(features)[..., 0] > legacy_templates.thresholds)
        == ground_truth
    )[:, 3:].mean() > 0.85


def test_backbone_training_error_names_required_solver():
    with pytest.raises(UserError, match=r"templates\.solver=sgd"):
        load_run_config("quick", None, {"templates.train_backbone": True})


def test_memory_estimate_covers_weights_and_adam_moments():
    weight_bytes = np.zeros((1000, 50, 33), np.float32).nbytes
    assert (
        weight_bytes < estimate_critic_memory(1000, 50, 32, TemplateSettings()) < 1.1 * weight_bytes
    )
    assert estimate_critic_memory(1000, 50, 32, TemplateSettings(solver="sgd")) > 4 * weight_bytes


def fit_default_templates(features, labels, rows):
    groups = np.arange(len(features))
    return fit_templates(
        features, labels, rows, groups, TemplateSettings(), 0, NullProgress()
    ).templates


def test_compact_vectors_preserve_cosines_of_full_representations(tmp_path):
    features, labels, _ = simulate_dataset(200)
    fit_default_templates(features, labels, np.arange(200)).save(tmp_path / "t")
    templates = Templates.load(tmp_path / "t")
    full = l2_normalise(templates.critics.representations(features).reshape(200, -1))
    compact = templates.compute_vectors(features)
    assert compact.shape[1] == 9 < full.shape[1]
    np.testing.assert_allclose(compact @ compact.T, full @ full.T, atol=1e-5)


@pytest.mark.parametrize(("classes", "tags"), [(3, 2), (2, 0)])
def test_probabilities_are_accurate_and_calibrated_on_held_out_rows(classes, tags):
    features, labels, ground_truth = simulate_dataset(3000, classes, tags)
    templates = fit_default_templates(features, labels, np.arange(1000))
    scores, ground_truth = (
        templates.compute_probabilities(features[1000:], labels.columns),
        ground_truth[1000:],
    )
    np.testing.assert_allclose(scores[:, :classes].sum(1), 1, atol=1e-5)
    assert ((scores > 0.5) == ground_truth).mean() > 0.92
    for low in (0.0, 0.33, 0.66):
        in_bin = (scores >= low) & (scores < low + 0.34)
        assert scores[in_bin].mean() == pytest.approx(ground_truth[in_bin].mean(), abs=0.08)


def test_uninformative_features_give_label_frequencies():
    features, labels, ground_truth = simulate_dataset(2000, strength=0)
    scores = fit_default_templates(features, labels, np.arange(1000)).compute_probabilities(
        features[1000:], labels.columns
    )
    assert np.abs(scores - ground_truth.mean(0)).mean() < 0.05


def test_single_binary_column_is_learned():
    features, _, ground_truth = simulate_dataset(600)
    column = LabelColumn(name="x", labels=("x",), exclusive=False)
    labels = LabelMatrix((column,), sparse.csr_array(ground_truth[:, 3:4]), np.ones((600, 1), bool))
    scores = fit_default_templates(features, labels, np.arange(300)).compute_probabilities(
        features[300:], labels.columns
    )
    assert labels.has_multiple_classes()
    assert ((scores[:, 0] > 0.5) == ground_truth[300:, 3]).mean() > 0.85


if __name__ == "__main__":
    worker_rank, directory = int(sys.argv[1]), Path(sys.argv[2])
    torch.distributed.init_process_group(
        "gloo", f"file://{directory}/store", world_size=2, rank=worker_rank
    )
    run_short_training(directory, worker_rank)
    torch.distributed.destroy_process_group()
