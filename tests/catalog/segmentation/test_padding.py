"""Padding around a photograph is neither its background nor its specimen."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps
from scipy import ndimage

from catalog.calibration.objects import find_objects
from catalog.images.codec import Photo, encode_image
from catalog.images.pixels import uint8_to_float
from catalog.segmentation.background import DEFAULT_SEGMENTER, estimate_coarse_mask
from catalog.segmentation.padding import find_content_window, locate_photograph
from catalog.segmentation.segmenters import NeuralSegmenter

SPECIMEN_AREA = np.pi * 80 * 50
BORDERS = {
    "letterbox": (0, 75, 0, 75),
    "pillarbox": (101, 0, 102, 0),
    "bottom": (0, 0, 0, 300),
    "bottom and right": (0, 0, 62, 212),
    "frame": (40, 40, 40, 40),
    "thin frame": (3, 3, 3, 3),
}


def render_scene(noise_sigma=2):
    image = Image.new("RGB", (450, 300), (150, 160, 170))
    ImageDraw.Draw(image).ellipse((140, 100, 299, 199), (107, 79, 51))
    noise = np.random.default_rng(0).normal(0, noise_sigma, (300, 450, 3))
    return Image.fromarray((np.array(image) + noise).astype(np.uint8))


def assert_specimen_is_segmented(image, suffix=".png"):
    photo = Photo.from_bytes(encode_image(np.array(image), suffix), f"a{suffix}")
    rgba = photo.decode_rgba()
    segmentation = DEFAULT_SEGMENTER(photo, rgba)
    assert (segmentation.alpha > 127).sum() == pytest.approx(SPECIMEN_AREA, rel=0.03)
    assert segmentation.confidence > 0.8
    assert (estimate_coarse_mask(rgba) > 127).sum() == pytest.approx(SPECIMEN_AREA, rel=0.1)
    assert [region.mask.sum() for region in find_objects(photo)] == [
        pytest.approx(SPECIMEN_AREA, rel=0.05)
    ]


@pytest.mark.parametrize(("colour", "suffix"), [("white", ".png"), ("black", ".jpg")])
@pytest.mark.parametrize("layout", BORDERS)
def test_padding_is_excluded(layout, colour, suffix):
    assert_specimen_is_segmented(ImageOps.expand(render_scene(), BORDERS[layout], colour), suffix)


@pytest.mark.parametrize("layout", ["letterbox", "pillarbox"])
def test_transparent_bars_are_not_used_as_mask(layout):
    assert_specimen_is_segmented(ImageOps.expand(render_scene().convert("RGBA"), BORDERS[layout]))


def test_nested_padding_is_excluded():
    letterboxed = ImageOps.expand(render_scene(0), BORDERS["letterbox"], "black")
    assert_specimen_is_segmented(ImageOps.expand(letterboxed, BORDERS["pillarbox"], "white"))


@pytest.mark.parametrize(
    ("shape", "box"),
    [("ellipse", (2, 2, 97, 61)), ("rectangle", (8, 8, 91, 55)), ("rectangle", (0, 20, 40, 45))],
)
def test_plain_background_is_not_padding(shape, box):
    image = Image.new("RGB", (100, 64), "white")
    getattr(ImageDraw.Draw(image), shape)(box, "brown")
    assert find_content_window(uint8_to_float(np.array(image))) == (slice(0, 64), slice(0, 100))


def test_gradient_is_not_padding():
    gradient = np.broadcast_to(np.linspace(0.2, 0.9, 64)[:, None, None], (64, 100, 3))
    assert find_content_window(gradient) == (slice(0, 64), slice(0, 100))


@pytest.mark.parametrize("background", [0.0, 1.0])
def test_background_beside_a_straight_outline_is_not_padding(background):
    y, x = np.mgrid[-1:1:192j, -1:1:256j]
    rgb = np.full((192, 256, 3), background)
    rgb[(y > -0.7) & (np.abs(x) < 0.55 * (0.9 - y))] = 0.6, 0.4, 0.2
    assert rgb[find_content_window(rgb)].shape == rgb.shape


def render_texture(name):
    y, x = np.mgrid[:200, :300]
    noise = np.random.default_rng(0).normal(size=y.shape)
    return {
        "noise": noise.clip(-2, 2) / 2,
        "stripes": np.sign(np.sin(y / 4)),
        "chequers": np.sign(np.sin(x / 5) * np.sin(y / 5)),
        "blotches": np.sign(ndimage.gaussian_filter(noise, 4) - 0.03),
        "gradient": x / 150 - 1,
        "flat": 0 * x,
    }[name][..., None] * 40 + (110, 80, 60)


@pytest.mark.parametrize("window", [np.s_[25:175, 30:270], np.s_[60:140, :]], ids=["inset", "band"])
@pytest.mark.parametrize(
    ("texture", "noise_sigma"),
    [("noise", 0), ("stripes", 0), ("chequers", 0), ("blotches", 0), ("flat", 0), ("gradient", 2)],
)
def test_rectangular_specimen_is_not_a_padded_photograph(texture, noise_sigma, window):
    rgb = np.random.default_rng(1).normal(235, noise_sigma, (200, 300, 3))
    rgb[window] = render_texture(texture)[window]
    expected = np.zeros((200, 300), bool)
    expected[window] = True
    photo = Photo.from_bytes(encode_image(rgb.astype(np.uint8)), "a.png")
    mask = DEFAULT_SEGMENTER(photo, photo.decode_rgba()).alpha > 127
    assert (mask != expected).mean() < 0.01


def test_array_of_specimens_is_a_padded_photograph():
    scene = np.tile(np.array(render_scene().resize((90, 60))), (3, 3, 1))
    assert locate_photograph(np.pad(scene, ((45, 45), (0, 0), (0, 0)))) == np.s_[45:225, 0:270]


@pytest.mark.parametrize("layout", BORDERS)
def test_edges_are_located_at_full_resolution(layout):
    left, top, *_ = BORDERS[layout]
    padded = np.array(ImageOps.expand(render_scene(), BORDERS[layout]))
    assert locate_photograph(padded) == np.s_[top : top + 300, left : left + 450]


def test_trained_segmenter_ignores_padding():
    segmenter = NeuralSegmenter(lambda images: 50 * (0.45 - images.mean(-1)), 64)
    masks = []
    for image in (render_scene(), ImageOps.expand(render_scene(), BORDERS["letterbox"])):
        photo = Photo.from_bytes(encode_image(np.array(image)), "a.png")
        masks.append(segmenter(photo, photo.decode_rgba()).alpha)
    np.testing.assert_array_equal(masks[1], np.pad(masks[0], ((75, 75), (0, 0))))
