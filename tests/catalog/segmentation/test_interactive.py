"""Mask correction by strokes, and its transfer to other photographs, using only colour features."""

import numpy as np
import pytest

from catalog.images.codec import Photo
from catalog.segmentation.interactive import EditablePhoto, PatchClassifier, Stroke, correct_mask
from synthetic_scenes import write_moths_with_card

CARD_STROKE = Stroke(False, [(0.3, 0.05), (0.42, 0.05)], 0.02)


@pytest.fixture(scope="module")
def moths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("moths")
    true_masks = write_moths_with_card(directory, 4)
    return [
        (EditablePhoto.from_photo(Photo.from_path(directory / file)), true_mask)
        for file, true_mask in true_masks.items()
    ]


def compute_iou(mask, true_mask):
    return (mask & true_mask).sum() / (mask | true_mask).sum()


def apply_strokes(photo, *strokes, initial_mask=None):
    initial_mask = photo.initial_segmentation.alpha > 127 if initial_mask is None else initial_mask
    return correct_mask(photo.rgb, photo.compute_patch_features(None), initial_mask, strokes)


def test_background_stroke_removes_card_and_transfers_to_other_photographs(moths):
    (photo, true_mask), *other_moths = moths
    assert compute_iou(photo.initial_segmentation.alpha > 127, true_mask) < 0.88
    mask = apply_strokes(photo, CARD_STROKE)
    assert compute_iou(mask, true_mask) > 0.93
    classifier = PatchClassifier.fit_examples([(photo.compute_patch_features(None), mask)])
    for other_photo, _ in other_moths:
        assert (other_photo.initial_segmentation.alpha[3:9, 44:76] > 127).mean() > 0.9
        segmentation = classifier.segment_image(
            other_photo.rgb, other_photo.compute_patch_features(None)
        )
        assert not segmentation.alpha[3:9, 44:76].any()


def test_specimen_stroke_segments_from_empty_mask(moths):
    photo, true_mask = moths[0]
    stroke = Stroke(True, [(0.25, 0.42), (0.5, 0.5), (0.75, 0.42)], 0.03)
    assert (
        compute_iou(apply_strokes(photo, stroke, initial_mask=np.zeros_like(true_mask)), true_mask)
        > 0.7
    )


def test_last_stroke_takes_precedence(moths):
    photo, _ = moths[0]
    assert not apply_strokes(photo, CARD_STROKE._replace(is_specimen=True), CARD_STROKE)[
        5, 50:66
    ].any()
    assert apply_strokes(photo, CARD_STROKE, CARD_STROKE._replace(is_specimen=True))[5, 50:66].all()
