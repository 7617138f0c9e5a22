"""A truncated or partly zeroed file decodes correctly, warns or raises, but is never misread."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from catalog.images.codec import Photo
from catalog.runtime.errors import UnreadableImageError
from image_encoders import (
    SAMPLE_RGB,
    decode_rgb,
    encode_all_formats,
    encode_dng,
    encode_multipage_tiff,
    encode_tiff,
    encode_with_pillow,
    encode_with_vips,
)

FILES = encode_all_formats() | {
    "progressive.jpg": encode_with_pillow("JPEG", progressive=True),
    "optimised.jpg": encode_with_pillow("JPEG", optimize=True),
    "restarts.jpg": encode_with_pillow("JPEG", restart_marker_rows=1),
    "lossy.webp": encode_with_pillow("WEBP"),
    "plain.tif": encode_tiff(rowsperstrip=16),
    "tags-last.tif": encode_with_vips(".tif[compression=lzw]"),
    "lzw.tif": encode_tiff(compression="lzw", rowsperstrip=16),
    "deflate.tif": encode_tiff(compression="zlib", predictor=True, tile=(32, 32)),
    "lzma.tif": encode_tiff(compression="lzma"),
    "jpeg.tif": encode_with_pillow("TIFF", compression="jpeg"),
    "jpeg2000.tif": encode_tiff(compression="jpeg2000"),
    "thumbnail.tif": encode_multipage_tiff((SAMPLE_RGB[::4, ::4], {}), (SAMPLE_RGB, {})),
    "packed.dng": encode_dng(
        compression="jpeg", compressionargs={"lossless": True, "bitspersample": 16}
    ),
}
UNCOMPRESSED = {"h.bmp", "plain.tif", "thumbnail.tif"}
"""Files in which zero bytes are valid black pixels."""
FULLY_VERIFIABLE = ["a.jpg", "b.png", "e.heic", "f.avif", "g.jxl"]
FULLY_VERIFIABLE += ["lzw.tif", "deflate.tif", "lzma.tif"]
"""Files in which a zeroed block is detectable at any offset."""


def is_correct_or_reported(data, name):
    try:
        (photo := Photo.from_bytes(data, name)).decode_rgba()
    except UnreadableImageError as error:
        return "corrupt" in error.reason
    return bool(photo.decoder.integrity_warning) or np.array_equal(
        decode_rgb(data), decode_rgb(FILES[name])
    )


@pytest.mark.parametrize("name", FILES)
@given(st.data())
def test_truncation_is_detected(name, data):
    original = FILES[name]
    assert is_correct_or_reported(original[: data.draw(st.integers(64, len(original)))], name)


@pytest.mark.parametrize("name", sorted(FILES.keys() - UNCOMPRESSED))
@given(st.data())
def test_zeroed_tail_is_detected(name, data):
    original = FILES[name]
    # Without a checksum, any value is valid for the last bytes of a file.
    excluded_bytes = (
        len(original) // 8 if name.endswith(("webp", "dng")) else 4 * name.endswith("tif")
    )
    start = data.draw(st.integers(64, len(original) - excluded_bytes))
    assert is_correct_or_reported(original[:start].ljust(len(original), b"\0"), name)


@pytest.mark.parametrize("fraction", [0.3, 0.71])
@pytest.mark.parametrize("name", ["h.bmp", "plain.tif", "d.webp", "lossy.webp"])
def test_zeroed_tail_is_rejected_without_a_checksum(name, fraction):
    original = FILES[name]
    with pytest.raises(UnreadableImageError, match="corrupt"):
        decode_rgb(original[: int(fraction * len(original))].ljust(len(original), b"\0"))


@pytest.mark.parametrize("image_format", ["BMP", "TIFF"])
@pytest.mark.parametrize("side_margin", [0, 9])
def test_uncompressed_black_margins_are_accepted(image_format, side_margin):
    pixels = np.pad(SAMPLE_RGB, ((20, 20), (side_margin, side_margin), (0, 0)))
    assert np.array_equal(decode_rgb(encode_with_pillow(image_format, pixels)), pixels)


@pytest.mark.parametrize("name", FULLY_VERIFIABLE)
@given(st.data())
def test_zeroed_block_is_detected(name, data):
    original = FILES[name]
    start = data.draw(st.integers(64, len(original) - 128))
    assert is_correct_or_reported(original[:start] + bytes(128) + original[start + 128 :], name)


@pytest.mark.parametrize(
    ("image_format", "options"),
    [
        ("JPEG", {"optimize": True}),
        ("JPEG", {"progressive": True}),
        ("WEBP", {}),
        ("TIFF", {"compression": "tiff_lzw"}),
        ("TIFF", {"compression": "zstd"}),
    ],
)
def test_black_background_is_not_reported_as_corruption(image_format, options):
    pixels = np.pad(SAMPLE_RGB, ((0, 600), (0, 600), (0, 0)))
    photo = Photo.from_bytes(encode_with_pillow(image_format, pixels, **options), image_format)
    assert np.abs(photo.decode_rgba()[..., :3].astype(int) - pixels).mean() < 1
    assert not photo.warnings


def test_progressive_jpeg_truncated_between_scans_is_rejected():
    original = FILES["progressive.jpg"]
    with pytest.raises(UnreadableImageError, match="truncated"):
        decode_rgb(original[: original.rfind(b"\xff\xc4")])
