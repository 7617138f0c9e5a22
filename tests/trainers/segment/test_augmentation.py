"""Tests of the segmenter's training augmentation."""

import numpy as np

from trainers.segment.augmentation import (
    augment_example,
    inpaint_specimen,
    select_diverse_backgrounds,
)


def test_augmented_mask_stays_aligned_with_specimen():
    example = np.zeros((80, 120, 4), np.uint8)
    example[..., 2] = 200
    example[20:50, 30:100] = example[50:70, 30:45] = (220, 0, 0, 255)
    green = np.full((64, 64, 3), (0, 0.7, 0), np.float32)
    rng = np.random.default_rng(0)
    views = [augment_example(example, [green], 64, rng) for _ in range(30)]
    for view in views:
        red, mask = view[..., 0] - view[..., 1:3].max(-1) > 0.4, view[..., 3]
        assert red[mask > 0.99].all() and not red[mask < 0.01].any()
        assert 0.02 < mask.mean() < 0.8
    assert any(view[0, 0, 1] > 0.4 > view[0, 0, 2] for view in views), "no scene was used"


def test_inpainted_background_contains_no_specimen_pixels():
    rng = np.random.default_rng(0)
    image = rng.uniform(0, 0.5, (64, 64, 3))
    image[20:44, 10:50] = 1
    predicted_mask = np.zeros((64, 64))
    predicted_mask[22:42, 12:48] = 0.9
    scene = inpaint_specimen(image, predicted_mask, rng)
    assert scene.max() <= 0.5
    np.testing.assert_array_equal(scene[:15], image[:15])
    assert inpaint_specimen(image, np.ones((64, 64)), rng) is None


def test_background_selection_maximises_diversity():
    black, grey = np.zeros((32, 32, 3)), np.full((32, 32, 3), 0.6)
    textured = np.random.default_rng(0).random((32, 32, 3))
    assert select_diverse_backgrounds(
        black[None], np.stack([black, grey, textured, textured]), 2
    ) == [2, 1]
