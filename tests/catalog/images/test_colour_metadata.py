"""Colour spaces declared by PNG chunks, and by a JPEG that is recompressed as JPEG XL."""

import struct
import zlib

import imagecodecs
import numpy as np
import pytest

from catalog.images.codec import Photo
from catalog.runtime.errors import UnreadableImageError
from image_encoders import decode_rgb, encode_with_pillow

STORED_COLOUR = 200, 60, 40
ADOBE_AS_SRGB, P3_AS_SRGB = (231, 57, 34), (217, 42, 23)
PATCH = np.full((16, 16, 3), STORED_COLOUR, np.uint8)
ADOBE_CHRM = struct.pack(">8I", 31270, 32900, 64000, 33000, 21000, 71000, 15000, 6000)
P3_CHRM = struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000)
ROUNDED_SRGB_CHRM = struct.pack(">8I", 31269, 32899, 63999, 33001, 30000, 60000, 15000, 5999)
ADOBE_ICCP = b"adobe\0\0" + zlib.compress(imagecodecs.cms_profile("adobergb"))
GAMMA_2_2 = (45455).to_bytes(4)


def encode_png(pixels=PATCH, **chunks):
    data, header_end = imagecodecs.png_encode(pixels), 33
    encoded_chunks = [
        len(content).to_bytes(4) + body + zlib.crc32(body).to_bytes(4)
        for name, content in chunks.items()
        for body in [name.encode() + content]
    ]
    return b"".join([data[:header_end], *encoded_chunks, data[header_end:]])


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [
        ({"cICP": bytes([12, 13, 0, 1])}, P3_AS_SRGB),
        ({"cICP": bytes([1, 8, 0, 1])}, (229, 133, 110)),
        ({"cICP": bytes([12, 13, 0, 1]), "iCCP": ADOBE_ICCP}, P3_AS_SRGB),
        ({"cICP": bytes([1, 13, 0, 1]), "iCCP": ADOBE_ICCP}, STORED_COLOUR),
        ({"cICP": bytes([2, 2, 0, 1]), "iCCP": ADOBE_ICCP}, ADOBE_AS_SRGB),
        ({"cHRM": ADOBE_CHRM, "gAMA": GAMMA_2_2}, ADOBE_AS_SRGB),
        ({"cHRM": P3_CHRM}, P3_AS_SRGB),
        ({"cHRM": P3_CHRM, "iCCP": ADOBE_ICCP}, ADOBE_AS_SRGB),
        ({"cHRM": P3_CHRM, "sRGB": b"\0"}, STORED_COLOUR),
        ({"gAMA": (35714).to_bytes(4)}, (189, 35, 17)),
    ],
)
@pytest.mark.parametrize("max_side", [None, 8])
def test_png_colour_chunks_are_applied_in_order_of_precedence(chunks, expected, max_side):
    photo = Photo.from_bytes(encode_png(**chunks), "a.png")
    np.testing.assert_allclose(photo.decode_rgba(max_side)[0, 0, :3], expected, atol=1)
    assert not photo.warnings


def test_png_with_approximate_srgb_chunks_is_unchanged():
    data = encode_png(cHRM=ROUNDED_SRGB_CHRM, gAMA=GAMMA_2_2)
    np.testing.assert_array_equal(decode_rgb(data), PATCH)


@pytest.mark.parametrize(("dtype", "unit"), [(np.uint8, 1), (np.uint16, 256)])
def test_narrow_range_png_is_expanded_except_for_alpha(dtype, unit):
    pixels = np.full((4, 4, 4), np.multiply((235, 16, 60, 100), unit), dtype)
    photo = Photo.from_bytes(encode_png(pixels, cICP=bytes([1, 13, 0, 0])), "a.png")
    np.testing.assert_allclose(photo.decode_rgba()[0, 0], (255, 0, 51, 100), atol=1)


@pytest.mark.parametrize(
    ("codes", "message"),
    [([9, 16, 0, 1], "HDR"), ([9, 18, 0, 1], "HDR"), ([10, 17, 0, 1], "XYZ"), ([12], "corrupt")],
)
def test_unsupported_cicp_is_rejected(codes, message):
    with pytest.raises(UnreadableImageError, match=message):
        decode_rgb(encode_png(cICP=bytes(codes)))


@pytest.mark.parametrize("chunk", [bytes(32), P3_CHRM[:20], P3_CHRM[:8] * 4])
def test_invalid_chrm_is_ignored_with_warning(chunk):
    photo = Photo.from_bytes(encode_png(cHRM=chunk), "a.png")
    np.testing.assert_array_equal(photo.decode_rgba()[..., :3], PATCH)
    assert "cHRM" in photo.warnings[0]


def test_jpeg_recompressed_as_jpeg_xl_keeps_icc_profile():
    profile = imagecodecs.cms_profile("adobergb")
    jpeg = encode_with_pillow("JPEG", PATCH, quality=100, icc_profile=profile)
    assert np.abs(decode_rgb(imagecodecs.jpegxl_encode_jpeg(jpeg)) - ADOBE_AS_SRGB).max() <= 2


def test_gif_profile_is_applied():
    profile, data = imagecodecs.cms_profile("adobergb"), encode_with_pillow("GIF", PATCH)
    sub_blocks = [profile[start : start + 255] for start in range(0, len(profile), 255)]
    extension = b"!\xff\x0bICCRGBG1012" + b"".join(bytes([len(b)]) + b for b in [*sub_blocks, b""])
    header_end = 13 + 3 * 2 ** (1 + data[10] % 8)
    pixels = decode_rgb(data[:header_end] + extension + data[header_end:])
    np.testing.assert_allclose(pixels[0, 0], ADOBE_AS_SRGB, atol=2)


def test_malformed_metadata_does_not_raise():
    # IFD0 has one entry: a pointer to the Exif IFD whose count is 127 instead of 1.
    exif = b"MM\0*\0\0\0\x08\0\x01\x87i\0\x04\0\0\0\x7f\0\0\0\x1a" + bytes(4 + 4 * 127)
    assert Photo.from_bytes(encode_png(eXIf=exif), "a").exif.camera is None
    assert Photo.from_bytes(encode_png(gAMA=b"\1"), "a").decode_palette_indices() is None
