"""Image decoding and framing, compared with Pillow and with variants of one real image."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from catalog.images.codec import Photo, resize_image
from catalog.images.frames import FrameSize, choose_frame_size, fit_to_frame
from catalog.images.pixels import composite_uint8_on_white
from catalog.runtime.errors import UnreadableImageError
from catalog.synthetic.moths import render_specimen, sample_factors

MOTH_RGBA = render_specimen(sample_factors(1, 0)[0])[:, 20:]
MOTH_RGB = composite_uint8_on_white(MOTH_RGBA)


def encode_pillow_image(image, image_format, **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def decode_rgb(data):
    return composite_uint8_on_white(Photo.from_bytes(data, "x").decode_rgba()).astype(int)


@pytest.mark.parametrize(
    ("mode", "image_format", "tolerance"),
    [
        ("RGB", "PNG", 0),
        ("RGBA", "PNG", 0),
        ("RGBA", "TIFF", 0),
        ("P", "PNG", 1),
        ("L", "PNG", 1),
        ("LA", "PNG", 1),
        ("1", "TIFF", 1),
        ("L", "JPEG", 3),
        ("RGB", "JPEG", 4),
        ("RGB", "WEBP", 4),
    ],
)
def test_decoding_matches_pillow(mode, image_format, tolerance):
    image = Image.fromarray(MOTH_RGBA if "A" in mode else MOTH_RGB).convert(mode)
    expected = composite_uint8_on_white(np.array(image.convert("RGBA")))
    assert (
        np.abs(decode_rgb(encode_pillow_image(image, image_format)) - expected).mean() <= tolerance
    )


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_16_bit_grey_is_scaled_not_clipped(image_format):
    grey = MOTH_RGB[..., 1]
    data = encode_pillow_image(Image.fromarray(grey.astype(np.uint16) * 257), image_format)
    assert np.abs(decode_rgb(data) - grey[..., None]).max() <= 2


def test_cmyk_without_a_profile_is_not_read_as_rgba():
    red = decode_rgb(encode_pillow_image(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"))[4, 4]
    assert red[0] > 200 and red[1:].max() < 70


@pytest.mark.parametrize("max_side", [30, 90, 200, 600])
def test_downscaled_jpeg_matches_pillow(max_side):
    large_image = Image.fromarray(MOTH_RGB).resize((1240, 960))
    pixels = Photo.from_bytes(encode_pillow_image(large_image, "JPEG"), "x").decode_rgba(max_side)[
        ..., :3
    ]
    assert max(pixels.shape) == max_side
    expected = np.array(large_image.resize(pixels.shape[1::-1], Image.Resampling.LANCZOS))
    assert np.abs(pixels.astype(int) - expected).mean() < 3


def test_exif_rotation_is_applied_to_pixels_and_size():
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = Photo.from_bytes(
        encode_pillow_image(Image.fromarray(np.rot90(MOTH_RGB)), "JPEG", exif=exif), "x"
    )
    assert (photo.height, photo.width) == MOTH_RGB.shape[:2]
    assert np.abs(photo.decode_rgba()[..., :3].astype(int) - MOTH_RGB).mean() < 4


def make_png_with_declared_size(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    data = encode_pillow_image(Image.new("RGB", (1, 1)), "PNG")
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"<html></html>", "not a JPEG"),
        (b'<svg xmlns="http://www.w3.org/2000/svg"/>', "not a JPEG"),
        (bytes(900), "only zero bytes"),
        (encode_pillow_image(Image.fromarray(MOTH_RGB), "JPEG")[:1500], "truncated"),
        (encode_pillow_image(Image.fromarray(MOTH_RGB), "PNG")[:1500], "truncated"),
        (make_png_with_declared_size(30_000), "limit"),
        (encode_pillow_image(Image.fromarray(np.ones((4, 4), np.float32)), "TIFF"), "16-bit"),
    ],
    ids=["empty", "html", "svg", "zeros", "truncated jpeg", "truncated png", "oversized", "float"],
)
def test_invalid_file_error_names_reason(data, reason):
    with pytest.raises(UnreadableImageError, match=reason):
        decode_rgb(data)


def test_edge_case_files_match_reference(shared_data):
    directory = shared_data / "awkward"
    reference = decode_rgb((directory / "reference.png").read_bytes())
    errors = [
        np.abs(decode_rgb(path.read_bytes()) - reference).mean()
        for path in (directory / "same").iterdir()
    ]
    assert len(errors) == 19
    assert max(errors) < 5
    for path in (directory / "broken").iterdir():
        with pytest.raises(UnreadableImageError):
            Photo.from_path(path).decode_rgba()


def test_resize_does_not_bleed_transparent_colour():
    rgba = np.zeros((8, 8, 4), np.uint8)
    rgba[:, :3] = 255
    assert composite_uint8_on_white(resize_image(rgba, 3, 3)).min() >= 254


def test_frame_size_follows_aspect_ratio():
    assert choose_frame_size(48, 116 / 64, 4) == (36, 64)
    assert choose_frame_size(48, 64 / 116, 4) == (64, 36)
    assert choose_frame_size(48, 1, 4) == (48, 48)


@pytest.mark.parametrize(("max_stretch", "width"), [(1, 20), (1.5, 30), (3, 40)])
def test_stretch_is_limited_then_padded(max_stretch, width):
    black = np.zeros((50, 50, 4), np.uint8) + np.uint8([0, 0, 0, 255])
    result = fit_to_frame(black, FrameSize(20, 40), max_stretch)
    assert (result[..., 0] == 0).sum() == 20 * width
    assert (result[..., 3] == 255).all()


@pytest.mark.parametrize(("image_format", "channel_count"), [("PNG", 3), ("PNG", 4), ("JPEG", 3)])
@pytest.mark.parametrize("shape", [(1, 1), (16, 16), (37, 50)])
def test_fast_decode_matches_libvips(image_format, channel_count, shape, monkeypatch):
    noise = np.random.default_rng(0).integers(256, size=(*shape, channel_count), dtype=np.uint8)
    photo = Photo.from_bytes(encode_pillow_image(Image.fromarray(noise), image_format), "a")
    fast_pixels = photo.decode_rgba(50)
    assert photo.decoder.try_fast_decode() is not None
    monkeypatch.setattr(photo.decoder, "try_fast_decode", lambda: None)
    np.testing.assert_array_equal(fast_pixels, photo.decode_rgba(50))


def test_small_png_with_missing_rows_is_rejected():
    data = encode_pillow_image(Image.fromarray(MOTH_RGB[:8, :8]), "PNG")
    header = b"IHDR" + struct.pack(">IIBBBBB", 8, 16, 8, 2, 0, 0, 0)
    corrupt_png = data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
    with pytest.raises(UnreadableImageError, match="corrupt"):
        Photo.from_bytes(corrupt_png, "a").decode_rgba()
