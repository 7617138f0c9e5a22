"""Every encoding of one image decodes to the same pixels, with a warning for any unused data."""

import re
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms
from skimage.color import rgb2lab

from catalog.images.capture_conditions import measure_capture_conditions
from catalog.images.codec import Photo
from catalog.images.colours import srgb_to_linear
from catalog.runtime.errors import UnreadableImageError
from image_encoders import (
    SAMPLE_FILES_DIRECTORY,
    SAMPLE_RGB,
    SAMPLE_RGB_16BIT,
    decode_rgb,
    encode_all_formats,
    encode_dng,
    encode_multipage_tiff,
    encode_tiff,
    encode_with_pillow,
    encode_with_vips,
)

SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
GREY_PROFILE = SRGB_PROFILE.replace(b"RGB XYZ ", b"GRAYXYZ ").replace(b"rTRC", b"kTRC")
PLANES, GREY = np.moveaxis(SAMPLE_RGB, -1, 0), SAMPLE_RGB[..., 1]
FOUR_CHANNELS = np.dstack([SAMPLE_RGB, 255 - GREY])
LINEAR_RGB = 255 * srgb_to_linear(SAMPLE_RGB / 255)
"""imagecodecs marks a JPEG XL of over 8 bits as linear."""
JPEG = encode_with_pillow("JPEG", quality=95)
RAMP = np.arange(256, dtype=np.uint8)
LUTS = [np.outer(tint, RAMP).astype(np.uint8) for tint in ((0, 0, 1), (0, 1, 0), (1, 0, 0))]


def scale_to_bit_depth(bits, pixels=SAMPLE_RGB):
    return np.uint16(np.rint(pixels / 255 * (2**bits - 1)))


def make_max_sample_tag(value):
    return {"extratags": [(281, "H", 3, (value,) * 3)]}


def encode_png_with_chunk(chunk_type, content, pixels):
    data, chunk = imagecodecs.png_encode(pixels), chunk_type + content
    framed_chunk = struct.pack(f">I{len(chunk)}sI", len(content), chunk, zlib.crc32(chunk))
    return data[:33] + framed_chunk + data[33:]


def convert_to_lab(max_value, signed):
    values = rgb2lab(SAMPLE_RGB, illuminant="D65") * [max_value / 100, *[(max_value + 1) / 256] * 2]
    values[..., 1:] += 0 if signed else (max_value + 1) / 2
    return np.rint(values).astype(int).astype(np.min_scalar_type(max_value))


EQUIVALENT_FILES = {
    **encode_all_formats(),
    **{
        path.name: path.read_bytes()
        for path in SAMPLE_FILES_DIRECTORY.iterdir()
        if path.suffix != ".md"
    },
    **{
        f"tiff {codec}": encode_tiff(compression=codec, rowsperstrip=16)
        for codec in ("lzma", "jpeg2000", "lzw", "zlib", "packbits", "jpeg", "webp", "jpegxl")
    },
    "tiles": encode_tiff(tile=(48, 80), compression="lzw", predictor=True),
    "big-endian BigTIFF": encode_tiff(SAMPLE_RGB_16BIT, bigtiff=True, byteorder=">"),
    "planar": encode_tiff(PLANES, photometric="rgb", planarconfig="separate"),
    "rotated": encode_tiff(np.rot90(SAMPLE_RGB), extratags=[(274, "H", 1, 6)]),
    "ycbcr": encode_with_pillow("TIFF", mode="YCbCr"),
    "libtiff's jpeg": encode_with_pillow("TIFF", compression="jpeg", quality=95),
    "palette": encode_with_pillow("TIFF", mode="P"),
    "cielab": encode_with_vips(".tif", colour_space="labs"),
    "cielab 8": encode_tiff(convert_to_lab(255, True), photometric="cielab"),
    "cielab 16": encode_tiff(convert_to_lab(65535, True), photometric="cielab"),
    "icclab": encode_tiff(convert_to_lab(255, False), photometric="icclab"),
    "packed 12-bit": encode_tiff(scale_to_bit_depth(12), bitspersample=12),
    "jxl 16": imagecodecs.jpegxl_encode(scale_to_bit_depth(16, LINEAR_RGB), transfer="linear"),
    "jxl 12": imagecodecs.jpegxl_encode(
        scale_to_bit_depth(12, LINEAR_RGB), bitspersample=12, transfer="linear"
    ),
    "jxl lossy": imagecodecs.jpegxl_encode(SAMPLE_RGB, distance=0.5, usecontainer=True),
    "avif 10": imagecodecs.avif_encode(scale_to_bit_depth(10), bitspersample=10, level=90),
    "linear png": encode_png_with_chunk(
        b"gAMA", (100_000).to_bytes(4), scale_to_bit_depth(16, LINEAR_RGB)
    ),
    "png scaled from 12": encode_png_with_chunk(b"sBIT", bytes([12] * 3), SAMPLE_RGB_16BIT),
    "bmp palette": encode_with_pillow("BMP", mode="P"),
    "no end marker": JPEG[:-2],
    "half an end marker": JPEG[:-1],
    "progressive, no end marker": encode_with_pillow("JPEG", quality=95, progressive=True)[:-2],
    "zeros before the end marker": JPEG[:-2] + bytes(300) + JPEG[-2:],
    "video after the end marker": JPEG + b"ftypmp42" + bytes(300),
}
FILES_WITH_WARNINGS = {
    "12-bit": (encode_tiff(scale_to_bit_depth(12), **make_max_sample_tag(4095)), "read as 12-bit"),
    "14-bit": (encode_tiff(scale_to_bit_depth(14), **make_max_sample_tag(16383)), "read as 14-bit"),
    "ome": (
        encode_tiff(scale_to_bit_depth(12), ome=True, metadata={"SignificantBits": 12}),
        "read as 12-bit",
    ),
    "png": (
        encode_png_with_chunk(b"sBIT", bytes([12] * 3), scale_to_bit_depth(12)),
        "read as 12-bit",
    ),
    "infrared": (
        encode_tiff(FOUR_CHANNELS, photometric="rgb", extrasamples=["unspecified"]),
        "not used (4)",
    ),
    "thumbnail": (
        encode_multipage_tiff((SAMPLE_RGB[::4, ::4], {"subfiletype": 1}), (SAMPLE_RGB, {})),
        "other page is not",
    ),
    "unmarked thumbnail": (
        encode_multipage_tiff((SAMPLE_RGB[::4, ::4], {}), (SAMPLE_RGB, {})),
        "other page is not",
    ),
    "sub-IFD of a thumbnail": (
        encode_multipage_tiff((SAMPLE_RGB[::4, ::4], {"subifds": 1}), (SAMPLE_RGB, {})),
        "other page is not",
    ),
    "stack": (
        encode_tiff(np.stack([SAMPLE_RGB, ~SAMPLE_RGB, ~SAMPLE_RGB])),
        "2 other pages are not",
    ),
    "composite": (
        encode_tiff(PLANES, imagej=True, metadata={"mode": "composite"}),
        "red, green and",
    ),
    "composite 16": (
        encode_tiff(PLANES * np.uint16(257), imagej=True, metadata={"mode": "color"}),
        "red, green and",
    ),
    "luts": (
        encode_tiff(PLANES[::-1], imagej=True, metadata={"LUTs": LUTS, "mode": "composite"}),
        "their declared colours",
    ),
    "slices": (
        encode_tiff(np.stack([PLANES, ~PLANES]), imagej=True, metadata={"mode": "composite"}),
        "3 other pages are not",
    ),
    "ome colours": (
        encode_tiff(
            PLANES[::-1],
            ome=True,
            photometric="minisblack",
            metadata={"Channel": {"Color": [65535, 16711935, -16776961]}},
        ),
        "their declared colours",
    ),
    "ome channels": (
        encode_tiff(np.moveaxis(FOUR_CHANNELS, -1, 0), ome=True, photometric="minisblack"),
        "the other 1 are not used",
    ),
    **{
        f"animated {image_format}": (
            encode_with_pillow(
                image_format,
                save_all=True,
                append_images=[Image.fromarray(~SAMPLE_RGB)],
                quality=95,
            ),
            "first frame",
        )
        for image_format in ("GIF", "PNG", "WEBP")
    },
    "animated jxl": (imagecodecs.jpegxl_encode(np.stack([SAMPLE_RGB, ~SAMPLE_RGB])), "first frame"),
    "extraneous bytes": (JPEG[:20] + b"ab" + JPEG[20:], "may be corrupt; check it"),
    "grey profile": (
        encode_with_pillow("JPEG", quality=95, icc_profile=GREY_PROFILE),
        "for other channels",
    ),
}


def collect_warnings(data):
    (photo := Photo.from_bytes(data, "x")).decode_rgba()
    return " ".join(photo.warnings)


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_encoding_decodes_to_reference(name):
    photo = Photo.from_bytes(EQUIVALENT_FILES[name], name)
    assert (photo.height, photo.width) == SAMPLE_RGB.shape[:2]
    tolerance = 4 if re.search("gif|palette|sampled", name) else 2
    assert np.abs(decode_rgb(EQUIVALENT_FILES[name]) - SAMPLE_RGB).mean() < tolerance
    assert photo.decode_rgba(24).shape == (16, 24, 4)
    assert not photo.decoder.integrity_warning


@pytest.mark.parametrize("name", FILES_WITH_WARNINGS)
def test_ambiguous_file_follows_metadata_and_warns(name):
    data, warning = FILES_WITH_WARNINGS[name]
    assert np.abs(decode_rgb(data) - SAMPLE_RGB).mean() < (4 if "GIF" in name else 2)
    assert warning in collect_warnings(data)


@pytest.mark.parametrize(
    "options", [{}, make_max_sample_tag(3700), make_max_sample_tag(255), make_max_sample_tag(65535)]
)
def test_undeclared_bit_depth_is_rejected_without_a_profile(options):
    with pytest.raises(UnreadableImageError, match="undeclared 12- or 14-bit"):
        decode_rgb(encode_tiff(scale_to_bit_depth(12), **options))
    data = encode_tiff(scale_to_bit_depth(12), iccprofile=SRGB_PROFILE, **options)
    assert decode_rgb(data).max() < 17 and "very dark" in collect_warnings(data)
    assert not collect_warnings(encode_tiff(SAMPLE_RGB_16BIT, **options))


@pytest.mark.parametrize(
    "profile",
    [b"x" * 200, SRGB_PROFILE[:300], SRGB_PROFILE[:132].ljust(len(SRGB_PROFILE), b"\0")],
    ids=["no header", "truncated", "no tags"],
)
def test_corrupt_profile_is_rejected(profile):
    with pytest.raises(UnreadableImageError, match="colour profile is corrupt"):
        decode_rgb(encode_with_pillow("JPEG", icc_profile=profile))


def test_raw_file_counts_as_another_camera():
    photo = Photo.from_bytes(encode_dng(), "a.dng")
    assert measure_capture_conditions(photo, photo.decode_rgba())["camera"].endswith("(raw)")


@pytest.mark.parametrize("alpha_type", ["unassalpha", "assocalpha"])
@pytest.mark.parametrize("max_value", [255, 65535])
def test_declared_alpha_channel_is_decoded(alpha_type, max_value):
    rgba = np.dstack(
        [SAMPLE_RGB / 255 * (0.6 if alpha_type == "assocalpha" else 1), np.full(GREY.shape, 0.6)]
    )
    data = encode_tiff(
        np.rint(rgba * max_value).astype(np.min_scalar_type(max_value)), extrasamples=[alpha_type]
    )
    pixels = Photo.from_bytes(data, "x").decode_rgba().astype(int)
    assert np.abs(pixels - np.dstack([SAMPLE_RGB, np.full(GREY.shape, 153)])).max() <= 2


def test_imagej_greyscale_channels_are_not_composited():
    data = encode_tiff(PLANES, imagej=True, metadata={"mode": "grayscale"})
    assert np.abs(decode_rgb(data) - SAMPLE_RGB[..., :1]).max() <= 1
    assert "2 other pages" in collect_warnings(data)


def test_min_is_white_tiff_is_inverted():
    data = encode_tiff(~GREY, photometric="miniswhite")
    assert np.abs(decode_rgb(data) - GREY[..., None]).max() <= 1
    data = encode_tiff(
        scale_to_bit_depth(12, ~GREY), photometric="miniswhite", extratags=[(281, "H", 1, 4095)]
    )
    assert np.abs(decode_rgb(data) - GREY[..., None]).max() <= 2


@pytest.mark.parametrize(
    ("colour_space", "interop_index", "has_profile", "expected"),
    [
        (0xFFFF, "R03", False, (231, 57, 34)),
        (2, "R98", False, (231, 57, 34)),
        (1, "R98", False, (200, 60, 40)),
        (0xFFFF, "R03", True, (200, 60, 40)),
    ],
)
def test_adobe_rgb_declared_only_in_exif_is_converted(
    colour_space, interop_index, has_profile, expected
):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif).update(
        {0xA001: colour_space, ExifTags.IFD.Interop: {1: interop_index}}
    )
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes() * has_profile
    patch = np.full((16, 16, 3), (200, 60, 40), np.uint8)
    for image_format, tolerance in (("JPEG", 2), ("PNG", 0)):
        data = encode_with_pillow(
            image_format, patch, quality=100, exif=exif.tobytes(), icc_profile=srgb
        )
        assert np.abs(decode_rgb(data) - expected).max() <= tolerance


@pytest.mark.parametrize("use_container", [False, True])
def test_lossless_jpeg_xl_icc_profile_is_applied(use_container):
    has_profile = imagecodecs.cms_profile("adobergb")
    patch = np.full((16, 16, 3), (200, 60, 40), np.uint8)
    data = imagecodecs.jpegxl_encode(
        patch, lossless=True, iccprofile=has_profile, usecontainer=use_container
    )
    np.testing.assert_array_equal(imagecodecs.jpegxl_decode(data), patch)
    assert np.abs(decode_rgb(data) - (231, 57, 34)).max() <= 1
    assert not collect_warnings(data)


@pytest.mark.parametrize("exposure", [1, 0.9, 0.5, 0.1])
def test_raw_preserves_linear_exposure(exposure):
    pixels = SAMPLE_RGB.copy()
    pixels[:8, :8] = 255
    linear_rgb = srgb_to_linear(decode_rgb(encode_dng(pixels, exposure))[12:-4, 4:-4] / 255)
    assert np.median(linear_rgb / srgb_to_linear(pixels[12:-4, 4:-4] / 255)) == pytest.approx(
        exposure, 0.02
    )


@pytest.mark.parametrize(("orientation", "quarter_turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_raw_applies_crop_and_orientation(orientation, quarter_turns):
    data = encode_dng(orientation=orientation, crop=(8, 4, 80, 56))
    expected, photo = np.rot90(SAMPLE_RGB[4:60, 8:88], quarter_turns), Photo.from_bytes(data, "x")
    assert (photo.height, photo.width) == expected.shape[:2]
    assert np.abs(decode_rgb(data) - expected).mean() < 2
    assert np.abs(photo.decode_rgba(20)[..., :3].astype(int) - expected[2::4, 2::4]).mean() < 4


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (imagecodecs.jpeg8_encode(scale_to_bit_depth(12), bitspersample=12), "more than 8 bits"),
        (imagecodecs.avif_encode(scale_to_bit_depth(10), bitspersample=10, transfer=16), "HDR"),
        (encode_tiff(GREY.astype(np.int16)), "signed"),
        (encode_tiff(GREY).replace(b"\x60\0\0\0", b"\0\0\0\x01", 1), "limit"),
    ],
    ids=["12-bit jpeg", "hdr", "signed", "oversized"],
)
def test_unsupported_file_error_names_reason(data, reason):
    with pytest.raises(UnreadableImageError, match=reason):
        decode_rgb(data)


def test_real_files_decode_or_are_rejected(shared_data):
    directory = shared_data / "unusual"
    reference = decode_rgb((directory / "reference.png").read_bytes())
    errors = [
        np.abs(decode_rgb(path.read_bytes()) - reference).mean()
        for path in (directory / "same").iterdir()
    ]
    assert len(errors) == 8 and max(errors) < 4
    for path in (directory / "broken").iterdir():
        with pytest.raises(UnreadableImageError, match="corrupt or truncated"):
            decode_rgb(path.read_bytes())
    shapes = [
        Photo.from_path(path).decode_rgba(400).shape
        for path in sorted((shared_data / "cameras").iterdir())
    ]
    assert shapes == [(267, 400, 4), (300, 400, 4)]
