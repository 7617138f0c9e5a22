"""Tests of the projected InfoGAN."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from benchmarks.harness.procedural import build_gan_method, generate_moth_images
from trainers.gan.projected.anchors import AnchorSet, compute_balanced_clusters
from trainers.gan.settings import GanSettings
from trainers.images import Canvas, ImageDataset
from trainers.log import TrainingLog
from trainers.loop import run_training_loop
from trainers.settings import LoopSettings
from trainers.worker import Worker

CANVAS = Canvas(18, 27, is_opaque=False)
SETTINGS = {"width": 4, "batch": 8, "categories": 3, "noise": 6, "steps": 4}
WORKER = Worker(torch.device("cpu"), uses_bf16=False)


def create_method():
    return build_gan_method(WORKER, CANVAS, SETTINGS)


def test_balanced_clusters_split_a_large_group_and_keep_a_small_one():
    points = torch.randn(90, 2, generator=torch.Generator().manual_seed(0))
    points[::3] += 20
    clusters, _ = compute_balanced_clusters(points, 3)
    assert len(clusters[::3].unique()) == 1
    np.testing.assert_allclose(clusters.bincount(), 30, atol=5)


def test_anchor_latents_follow_the_prior_and_identify_their_images():
    # A left-right gradient makes each image differ from its mirror image.
    pixels = generate_moth_images(CANVAS).pixels // np.arange(1, 28, dtype=np.uint8)[:, None]
    dataset = ImageDataset(pixels, np.arange(10, 60))
    anchors = AnchorSet(GanSettings(**SETTINGS), dataset, uses_mirroring=True)
    images, latents = anchors.sample_batch(dataset, 2000, torch.Generator(), WORKER)
    np.testing.assert_allclose(latents.noise.std(0), 1, atol=0.15)
    assert latents.continuous.abs().max() <= 1
    pairs = torch.cat([latents.continuous, images.flatten(1)], 1)
    assert len(pairs.unique(dim=0)) == len(images.unique(dim=0)) == 100


def test_initialisation_generates_the_anchors_better_than_the_mean_image():
    method = create_method()
    method.initialise_weights(torch.Generator(), 120)
    images, latents = method.anchors.sample_batch(method.training, 64, torch.Generator(), WORKER)
    error = (method.networks["average"].train()(*latents) - images).square().mean()
    assert error < 0.7 * images.var(0).mean()


def test_resume_matches_uninterrupted_run(tmp_path):
    logs, settings = (
        [TrainingLog(tmp_path / name) for name in "ab"],
        LoopSettings(checkpoint_every=2),
    )
    run_training_loop(create_method(), WORKER, logs[0], 4, 0, settings)
    interrupted = create_method()

    def interrupt_last_step(metrics, step):
        if step == 4:
            raise KeyboardInterrupt

    interrupted.detect_failure = interrupt_last_step
    with pytest.raises(KeyboardInterrupt):
        run_training_loop(interrupted, WORKER, logs[1], 4, 0, settings)
    run_training_loop(create_method(), WORKER, logs[1], 4, 0, settings)
    expected, actual = (load_file(log.checkpoint_path) for log in logs)
    assert any(name.startswith("networks.feature_heads") for name in expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
