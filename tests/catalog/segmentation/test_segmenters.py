"""Segmenters, on synthetic scenes with known masks."""

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage

from catalog.images.codec import Photo, encode_image
from catalog.runtime.errors import UnreadableImageError
from catalog.segmentation.background import segment_plain_background
from catalog.segmentation.previews import MaskContactSheet, MaskPreview
from catalog.segmentation.segmenters import (
    MaskLookupSegmenter,
    NeuralSegmenter,
    Segmentation,
    extract_specimen_mask,
)


def make_lobed_mask(height, width, radius=0.22):
    y, x = np.indices((height, width)) / height
    z = (x - 0.7) / 1.3 + 1j * (y - 0.45)
    return np.abs(z) < radius * (1 + 0.25 * np.cos(5 * np.angle(z)))


def render_scene(background, radius=0.22, height=400, colour=(190, 70, 30)):
    """Return an unevenly lit photo of a specimen, ruler, tag and colour card, and its true mask."""
    width = height * 3 // 2
    image = Image.new("RGB", (600, 400), background)
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 340, 600, 400), (230, 200, 60))
    for tick in range(0, 600, 12):
        draw.line((tick, 340, tick, 362), "black", 2)
    draw.polygon([(470, 40), (580, 60), (569, 120), (459, 100)], (150, 190, 250))
    draw.rectangle((10, 20, 110, 160), (70, 70, 70))
    for row, patch in enumerate(["red", "green", "blue", "white"]):
        draw.rectangle((18, 26 + 33 * row, 102, 52 + 33 * row), patch)
    rgb = np.array(image.resize((width, height)), float)
    true_mask = make_lobed_mask(height, width, radius)
    rgb[true_mask] = colour
    rgb[make_lobed_mask(height, width, radius / 4)] = background
    y, x = np.indices((height, width)) / height
    rgb *= (1 - 0.15 * x - 0.25 * ((x - 0.75) ** 2 + (y - 0.5) ** 2))[..., None]
    rgb += np.random.default_rng(0).normal(0, 2, rgb.shape)
    return Photo.from_bytes(encode_image(rgb.clip(0, 255).astype(np.uint8)), "scene.png"), true_mask


def compute_iou(alpha, true_mask):
    return ((alpha > 127) & true_mask).sum() / ((alpha > 127) | true_mask).sum()


@pytest.mark.parametrize("radius", [0.22, 0.08])
@pytest.mark.parametrize("background", [(250, 250, 250), (10, 10, 10), (90, 160, 130)])
def test_background_segmenter_selects_only_specimen(background, radius):
    photo, true_mask = render_scene(background, radius)
    segmentation = segment_plain_background(photo, photo.decode_rgba())
    assert compute_iou(segmentation.alpha, true_mask) > 0.97


def test_edges_are_refined_and_consistent_across_resolutions():
    photo, true_mask = render_scene((240, 240, 240), height=1400)
    full_size = segment_plain_background(photo, photo.decode_rgba())
    assert compute_iou(full_size.alpha, true_mask) > 0.997
    downscaled = segment_plain_background(photo, photo.decode_rgba(525))
    assert compute_iou(downscaled.alpha, full_size.alpha[2::4, 2::4] > 127) > 0.98
    assert downscaled.confidence == pytest.approx(full_size.confidence, abs=0.05)


def test_low_contrast_reduces_confidence():
    high_contrast, low_contrast = (
        render_scene((200,) * 3, colour=colour)[0] for colour in [(190, 70, 30), (200, 213, 180)]
    )
    confidences = [
        segment_plain_background(photo, photo.decode_rgba()).confidence
        for photo in (low_contrast, high_contrast)
    ]
    assert confidences[0] < confidences[1] - 0.1


def predict_red_logits(images):
    """Return blurred logits, simulating the low resolution of a patch-based network."""
    return 40 * ndimage.gaussian_filter(images[..., 0] - images[..., 1] - 0.2, (0, 1, 1))


@pytest.mark.parametrize("shape", [(50, 70), (1, 1), (2, 900)])
@pytest.mark.parametrize(
    "segmenter", [segment_plain_background, NeuralSegmenter(predict_red_logits, 64)]
)
def test_blank_image_is_rejected(segmenter, shape):
    photo = Photo.from_bytes(encode_image(np.full((*shape, 3), 180, np.uint8)), "blank.png")
    with pytest.raises(UnreadableImageError, match=r"blank\.png"):
        segmenter(photo, photo.decode_rgba())


def test_small_specimen_is_segmented_accurately():
    true_mask = make_lobed_mask(800, 1200, 0.05)
    rgb = np.where(true_mask[..., None], (180, 70, 30), (120, 120, 120)).astype(np.uint8)
    photo = Photo.from_bytes(encode_image(rgb), "small.png")
    assert (
        compute_iou(
            NeuralSegmenter(predict_red_logits, 64)(photo, photo.decode_rgba()).alpha, true_mask
        )
        > 0.97
    )


def test_mask_extraction_keeps_one_specimen_and_fills_only_small_holes():
    probability = np.zeros((60, 90), np.float32)
    probability[10:50, 10:50] = probability[20:40, 54:64] = 1
    probability[15:30, 15:30] = 0
    expected = probability.copy()
    probability[28:32, 50:54] = 0.4
    probability[40:42, 40:42] = 0
    probability[0:5, 80:90] = 1
    mask, confidence = extract_specimen_mask(probability)
    np.testing.assert_array_equal(mask, expected)
    assert confidence == pytest.approx((expected.sum() - 4) / (expected.sum() + 16 + 50))


def test_annotated_mask_and_alpha_channel_take_precedence(tmp_path):
    photo, true_mask = render_scene((250, 250, 250))
    annotated_mask = np.roll(true_mask, 100, 1).astype(np.uint8) * 255
    (tmp_path / "mask.png").write_bytes(encode_image(annotated_mask))
    segmenter = MaskLookupSegmenter({photo.digest: tmp_path / "mask.png"}, segment_plain_background)
    renamed = Photo.from_bytes(photo.data, "query.png")
    np.testing.assert_array_equal(segmenter(renamed, renamed.decode_rgba()).alpha, annotated_mask)
    assert (
        compute_iou(
            segmenter(renamed, renamed.decode_rgba(300)).alpha, annotated_mask[::2, ::2] > 127
        )
        > 0.96
    )

    photo_with_alpha = Photo.from_bytes(
        encode_image(np.dstack([photo.decode_rgba()[..., :3], annotated_mask])), "cutout.png"
    )
    np.testing.assert_array_equal(
        segmenter(photo_with_alpha, photo_with_alpha.decode_rgba()).alpha, annotated_mask
    )
    transparent = Photo.from_bytes(encode_image(np.zeros((9, 9, 4), np.uint8)), "clear.png")
    with pytest.raises(UnreadableImageError, match="transparent"):
        segmenter(transparent, transparent.decode_rgba())


def test_contact_sheet_lists_lowest_confidence_first(tmp_path):
    sheet = MaskContactSheet(most=3)
    full_mask = np.full((40, 40), 255, np.uint8)
    for red, confidence in [(10, 0.9), (20, 0.2), (30, None), (40, 0.7), (50, 0.5)]:
        rgba = np.full((40, 40, 4), (red, 200, 0, 255), np.uint8)
        sheet.add_preview(
            f"{red}.png",
            MaskPreview.from_segmentation(rgba, confidence and Segmentation(full_mask, confidence)),
        )
    sheet.write_image(tmp_path / "sheet.png")
    row = np.array(Image.open(tmp_path / "sheet.png"))[100]
    reds = np.round(row[abs(row[:, 1] - 200.0) < 3, 0].astype(float), -1)
    assert list(dict.fromkeys(reds.tolist())) == [30, 20, 50]
