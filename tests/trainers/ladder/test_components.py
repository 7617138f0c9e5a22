"""Tests of the ladder on principal components."""

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

from benchmarks.harness.procedural import generate_moth_images
from trainers.images import Canvas, ImageDataset
from trainers.ladder.bands import compute_band_costs, compute_band_forms, compute_out_of_band_loss
from trainers.ladder.component_method import ComponentLadderMethod
from trainers.ladder.components.basis import ComponentProjection, ComponentSynthesis, fit_components
from trainers.ladder.postprocess.export import load_ladder
from trainers.ladder.settings import LadderSettings
from trainers.log import TrainingLog
from trainers.loop import run_training_loop
from trainers.pca import compute_principal_scores
from trainers.settings import LoopSettings
from trainers.worker import Worker

CANVAS = Canvas(24, 36, is_opaque=False)
SETTINGS = LadderSettings(linear_heads=True, components=48, widths=(8, 8, 8, 8), batch=8)
WORKER = Worker(torch.device("cpu"), uses_bf16=False)


def create_method(image_count=64, initial_checkpoint=None):
    torch.manual_seed(0)
    dataset = generate_moth_images(CANVAS)
    training = ImageDataset(dataset.pixels, dataset.rows[:image_count])
    return ComponentLadderMethod(SETTINGS, CANVAS, training, dataset, WORKER, initial_checkpoint)


def test_principal_scores_match_scikit_learn_and_are_zero_beyond_the_rank():
    rows = torch.randn(12, 30, generator=torch.Generator().manual_seed(0))
    scores = compute_principal_scores(rows, 20)
    np.testing.assert_allclose(scores[:, :11].abs(), abs(PCA(11).fit_transform(rows)), atol=1e-3)
    assert scores.shape == (12, 20) and not scores[:, 11:].any()


def test_components_are_orthonormal_and_reconstruct_colour_and_alpha():
    images = generate_moth_images(CANVAS).load_images(slice(None), WORKER.device)
    projection, synthesis = ComponentProjection(CANVAS, 48), ComponentSynthesis(CANVAS, 48)
    deviations = fit_components(projection, synthesis, lambda: iter(images.split(20)))
    coefficients = projection(images[:, :3])
    torch.testing.assert_close(deviations, coefficients.std(0, correction=0), rtol=1e-3, atol=1e-4)
    gram = synthesis.components @ synthesis.components.T
    torch.testing.assert_close(gram, torch.eye(48), rtol=0, atol=1e-3)
    errors = synthesis(coefficients) - images
    assert errors[:, :3].square().mean() < 0.05 * images[:, :3].var(0).mean()
    # A pale marking must not become transparent.
    is_interior = -torch.max_pool2d(-images[:, 3].amin(0)[None], 5, 1, 2)[0] == 1
    assert is_interior.any() and errors[:, 3, is_interior].abs().max() < 1e-3


def test_band_forms_equal_the_band_loss_on_pixels():
    generator = torch.Generator().manual_seed(0)
    basis, weights = torch.randn(5, 3, 6, 9, generator=generator), torch.arange(5.0)
    change, costs = torch.tensordot(weights, basis, 1)[None], compute_band_costs(basis)
    expected = torch.stack([compute_out_of_band_loss(change, level) for level in costs])
    actual = compute_band_forms(basis, costs) @ weights @ weights / change.numel()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("image_count", [3, 64], ids=["fewer_images_than_codes", "enough_images"])
def test_training_reconstructs_training_images(image_count, tmp_path):
    log, method = TrainingLog(tmp_path), create_method(image_count)
    run_training_loop(method, WORKER, log, 4, 0, LoopSettings())
    ladder = load_ladder(log.checkpoint_path, SETTINGS, CANVAS)
    images = method.training.load_images(slice(None), WORKER.device)[:, :3]
    error = (ladder.decoder(ladder.encoder(images))[:, :3] - images).square().mean()
    assert error < 0.3 * images.var(0).mean()


def test_blocks_are_disabled_if_they_lower_validation_psnr():
    method = create_method()
    method.initialise_weights(torch.Generator(), 0)
    method.ladder.decoder.gain.gain.data.fill_(1)
    metrics, _ = method.run_validation()
    assert metrics["validation_psnr"] == metrics["psnr_without_blocks"] > 25
    codes = torch.zeros(2, 4, 10)
    training_output = method.ladder.decoder(codes)
    assert (method.ladder.eval().decoder(codes) - training_output).abs().mean() > 0.05


def test_initial_checkpoint_keeps_its_components(tmp_path):
    log, first = TrainingLog(tmp_path), create_method()
    run_training_loop(first, WORKER, log, 1, 0, LoopSettings())
    second = create_method(8, log.checkpoint_path)
    second.initialise_weights(torch.Generator(), 1)
    assert torch.equal(second.ladder.encoder.projection.axes, first.ladder.encoder.projection.axes)
