"""Duplicates must agree in colour, up to relighting."""

import numpy as np
import pytest

from catalog.images.codec import encode_thumbnail
from catalog.images.pixels import composite_uint8_on_white
from catalog.runtime.progress import NullProgress
from catalog.synthetic.moths import FACTOR_NAMES, render_specimen, sample_factors
from index.audit.leaks import find_duplicate_findings


def find_pairs(images, is_segmented):
    thumbnails = [encode_thumbnail(image.clip(0, 255).astype(np.uint8)) for image in images]
    splits = np.zeros(len(images), int)
    findings = find_duplicate_findings(thumbnails.__getitem__, splits, is_segmented, NullProgress())
    return {(finding.row, finding.other_row) for finding in findings}


def render_moth(hue):
    (factors,) = sample_factors(1, seed=0)
    factors[FACTOR_NAMES.index("hue")] = hue
    return composite_uint8_on_white(render_specimen(factors)).astype(float)


@pytest.mark.parametrize("is_segmented", [False, True])
def test_moths_that_differ_only_in_colour_are_not_duplicates(is_segmented):
    assert find_pairs([*map(render_moth, (0.1, 0.35, 0.6, 0.85))], is_segmented) == set()


@pytest.mark.parametrize(
    ("gains", "offset"), [((1, 0.92, 0.8), 0), ((0.6, 0.6, 0.6), 0), ((0.7, 0.7, 0.7), 30)]
)
def test_relit_copy_is_duplicate(gains, offset):
    image = render_moth(0.1)
    assert find_pairs([image, image * gains + offset], False) == {(1, 0)}


def test_greyscale_copy_is_duplicate():
    image = render_moth(0.1)
    grey = np.dstack([image @ [0.299, 0.587, 0.114]] * 3)
    assert find_pairs([image, grey], False) == {(1, 0)}
