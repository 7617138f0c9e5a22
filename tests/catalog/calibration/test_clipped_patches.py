"""Clipped patches of a colour standard are excluded from the correction."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from catalog.calibration.calibrator import Calibrator
from catalog.calibration.standards import ColourStandard
from catalog.images.codec import Photo, encode_image
from catalog.images.colours import linear_to_srgb, srgb_to_linear
from catalog.images.pixels import float_to_uint8

SPECIMEN_COLOUR = 107, 79, 51
WHITE = ColourStandard(colours=[(0.99,) * 3], places=[(200, 40)])
WHITE_AND_GREY = ColourStandard(colours=[(0.99,) * 3, (0.216,) * 3], places=[(200, 40), (20, 20)])


def render_photo(gains, suffix=".png"):
    image = Image.new("RGB", (240, 160), (128, 128, 128))
    ImageDraw.Draw(image).ellipse((50, 50, 130, 110), SPECIMEN_COLOUR)
    ImageDraw.Draw(image).ellipse((175, 15, 225, 65), (254, 254, 254))
    rgb = float_to_uint8(linear_to_srgb(srgb_to_linear(np.array(image) / 255) * gains))
    return Photo.from_bytes(encode_image(rgb, suffix), f"a{suffix}")


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
@pytest.mark.parametrize("gains", [1.6, (1.4, 0.95, 0.6), 0])
def test_photo_with_only_clipped_patches_is_not_corrected(gains, suffix):
    calibrated = Calibrator(standard=WHITE)(render_photo(gains, suffix))
    assert calibrated.correction is None and "clipped" in calibrated.quality_warning


@pytest.mark.parametrize(
    ("standard", "gains"),
    [(WHITE, 1), (WHITE, 0.6), (WHITE_AND_GREY, 1.6), (WHITE_AND_GREY, (1.4, 0.95, 0.6))],
)
def test_unclipped_patches_recover_specimen_colour(standard, gains):
    calibrated = Calibrator(standard=standard)(render_photo(gains))
    np.testing.assert_allclose(calibrated.decode_rgba()[80, 90, :3], SPECIMEN_COLOUR, atol=1)


def test_clipped_patch_is_not_extracted_as_object():
    calibrator = Calibrator(standard=WHITE, each_object=True)
    assert len(calibrator.extract_objects(render_photo(1.6))) == 1
