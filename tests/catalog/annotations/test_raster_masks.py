"""Discovery and decoding of raster masks written by Pillow."""

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from catalog.annotations.discovery import find_masks
from catalog.annotations.raster import RasterAnnotation
from catalog.images.codec import Photo, encode_image
from catalog.runtime.errors import UserError

Y, X = np.indices((60, 90))
TRUE_MASK = (Y - 28) ** 2 * 3 + (X - 50) ** 2 < 900
BINARY_MASK = TRUE_MASK.astype(np.uint8)
PART_LABELS = BINARY_MASK + (TRUE_MASK & (X > 60))
BORDER = (
    ndimage.morphological_gradient(BINARY_MASK, footprint=ndimage.generate_binary_structure(2, 1))
    > 0
)
PHOTO = Photo.from_bytes(encode_image(np.zeros((60, 90, 3), np.uint8)), "photo.png")
NOISE = np.random.default_rng(0).integers(0, 256, (60, 90, 3), np.uint8)


def make_palette_image(colours, indices=BINARY_MASK):
    image = Image.fromarray(indices)
    image.putpalette(colours)
    return image


MASK_IMAGES = {
    "grey.png": Image.fromarray(BINARY_MASK * 255),
    "lossy.jpg": Image.fromarray(BINARY_MASK * 255).convert("RGB"),
    "bit.png": Image.fromarray(TRUE_MASK),
    "ones.png": Image.fromarray(BINARY_MASK),
    "ones16.png": Image.fromarray(TRUE_MASK.astype(np.uint16)),
    "ones16.tif": Image.fromarray(TRUE_MASK.astype(np.uint16)),
    "float.tif": Image.fromarray(TRUE_MASK.astype(np.float32)),
    "red.png": make_palette_image([0, 0, 0, 128, 0, 0]),
    "viridis.png": make_palette_image([68, 1, 84, 253, 231, 37]),
    "cutout.png": Image.fromarray(np.dstack([NOISE, BINARY_MASK * 255])),
    "opaque.png": Image.fromarray(BINARY_MASK * 255).convert("RGBA"),
    "double.png": Image.fromarray(BINARY_MASK * 255).resize((180, 120), Image.Resampling.NEAREST),
    "parts.png": make_palette_image([0, 0, 0, 128, 0, 0, 0, 128, 0], PART_LABELS),
    "numbered.png": Image.fromarray(PART_LABELS),
    "greys.png": Image.fromarray(PART_LABELS * 110),
    "void.png": Image.fromarray(np.where(BORDER, 255, PART_LABELS).astype(np.uint8)),
    "inverted.png": Image.fromarray(255 - BINARY_MASK * 255),
}


@pytest.mark.parametrize("name", MASK_IMAGES)
def test_encodings_decode_to_same_mask(tmp_path, name):
    MASK_IMAGES[name].save(tmp_path / name)
    annotation = RasterAnnotation(tmp_path / name, name)
    np.testing.assert_array_equal(annotation.rasterise_mask(PHOTO), BINARY_MASK * 255)
    assert bool(annotation.get_warnings()) == (name == "inverted.png")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (encode_image(BINARY_MASK * 0), "empty or full"),
        (encode_image(BINARY_MASK * 0 + 255), "empty or full"),
        (encode_image(np.zeros((60, 90, 4), np.uint8)), "empty or full"),
        (encode_image(BINARY_MASK.T * 255), "is 60 × 90, but photo.png is 90 × 60"),
        (encode_image(NOISE), "continuous tones"),
        (encode_image(NOISE)[:9000], "corrupt"),
        (b"text", "not a JPEG"),
    ],
    ids=["empty", "full", "transparent", "transposed", "photograph", "truncated", "text"],
)
def test_invalid_mask_error_names_file_and_cause(tmp_path, data, message):
    (tmp_path / "bad.png").write_bytes(data)
    with pytest.raises(UserError, match=rf"bad\.png.*{message}"):
        RasterAnnotation(tmp_path / "bad.png", "").rasterise_mask(PHOTO)


def match_mask_names(directory, mask_names, files):
    for name in mask_names:
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).touch()
    annotations, warnings = find_masks(directory, files)
    return {file: annotation.image_name for file, annotation in annotations.items()}, warnings


def test_masks_match_by_stem(tmp_path):
    expected = {
        "A.JPG": "a.png",
        "b.v2.tif": "b.v2_Mask.PNG",
        "c.jpg": "mask_c.png",
        "d.jpg": "d.jpg.png",
        "x/e.jpg": "x/e.png",
        "x/f.jpg": "f.png",
    }
    matches, warnings = match_mask_names(
        tmp_path, [*expected.values(), "z.png"], [*expected, "d.png", "y/e.jpg"]
    )
    assert matches == expected
    assert len(warnings) == 1 and "z.png" in warnings[0]


@pytest.mark.parametrize(
    ("mask_names", "files", "message"),
    [
        (["a.png"], ["a.jpg", "a.tif"], "several photographs: a.jpg, a.tif"),
        (["a.png"], ["x/a.jpg", "y/a.jpg"], "several photographs"),
        (["a.png", "a_mask.png"], ["a.jpg"], "two masks"),
        (["b.png"], ["a.jpg"], "No mask"),
    ],
)
def test_ambiguous_mask_names_are_rejected(tmp_path, mask_names, files, message):
    with pytest.raises(UserError, match=message):
        match_mask_names(tmp_path, mask_names, files)


@pytest.mark.parametrize("suffix", ["png", "tif", "gif", "bmp"])
def test_palette_void_border_is_detected_by_index(tmp_path, suffix):
    indices = np.zeros((60, 90), np.uint8)
    indices[16:44, 26:64], indices[20:40, 30:60] = 255, 1
    (image := Image.fromarray(indices)).putpalette([0] * 3 + [128, 0, 0] * 254 + [224, 224, 192])
    image.save(tmp_path / f"a.{suffix}", optimize=False)
    mask = find_masks(tmp_path, ["a.jpg"])[0]["a.jpg"].rasterise_mask(PHOTO)
    assert mask[19:41, 30:60].all() and not mask[:18].any()


def test_unused_tiff_page_emits_warning(tmp_path):
    image = Image.fromarray(BINARY_MASK * 255)
    image.save(tmp_path / "a.tif", save_all=True, append_images=[image])
    assert "other page is not used" in find_masks(tmp_path, ["a.jpg"])[0]["a.jpg"].get_warnings()[0]
