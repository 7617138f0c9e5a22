"""Decode image files and uploads to sRGB pixels, and resize and encode pixels."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyvips
import simplejpeg
from PIL import Image, ImageOps

from catalog.images.exif import ExifMetadata, read_exif
from catalog.images.formats.base import (
    ICC_PROFILE_FIELD,
    MAX_PIXELS,
    ImageDecoder,
    UnsupportedImageError,
)
from catalog.images.formats.icc_profiles import (
    ADOBE_GAMMA,
    ADOBE_RGB_PRIMARIES,
    build_icc_profile,
    is_usable_profile,
)
from catalog.images.formats.signatures import detect_format
from catalog.images.pixels import ensure_alpha
from catalog.runtime.errors import UnreadableImageError

MAX_IMAGE_BYTES = 512 * 2**20
TOO_LARGE_REASON = f"it exceeds the limit of {MAX_IMAGE_BYTES >> 20} MiB; downscale it"
SUPPORTED_FORMATS = "JPEG, PNG, TIFF, WebP, HEIC, AVIF, JPEG XL, BMP, GIF or camera raw"
DARK_16_BIT_THRESHOLD = 2**14
"""A 16-bit image whose maximum is below this may have fewer significant bits."""
_ICC_SPACES = {b"GRAY": ("b-w", "grey16"), b"RGB ": ("srgb", "rgb16"), b"CMYK": ("cmyk",)}

# libvips would cache the last hundred inputs, but no image is read twice.
pyvips.cache_set_max(0)
# Callers process one image per thread, and starting more threads costs as much as a small resize.
pyvips.concurrency_set(1)


@dataclass(frozen=True)
class Photo:
    """An encoded image with a validated header. Its size is after EXIF orientation."""

    name: str
    decoder: ImageDecoder
    height: int
    width: int
    crop_origin: tuple[int, int] = (0, 0)
    """Its (left, top) within the file's image, if it is a crop of that image."""

    @classmethod
    def from_path(cls, path: Path) -> "Photo":
        """Read `path` and parse its header. Raise UnreadableImageError on failure."""
        try:
            _check_file_size(str(path), path.stat().st_size)
            data = path.read_bytes()
        except OSError as error:
            raise UnreadableImageError(str(path), (error.strerror or str(error)).lower()) from None
        return cls.from_bytes(data, str(path))

    @classmethod
    def from_bytes(cls, data: bytes, name: str) -> "Photo":
        """Parse the header of `data`. Raise UnreadableImageError, citing `name`, on failure."""
        _check_file_size(name, len(data))
        if not (image_format := detect_format(data)):
            if not data.strip(b"\0"):
                raise UnreadableImageError(name, "it contains only zero bytes; copy it again")
            raise UnreadableImageError(
                name, f"it is not a {SUPPORTED_FORMATS} image; convert it to one of them"
            )
        with _translate_decoder_errors(name):
            decoder = image_format.create_decoder(data)
        is_transposed = decoder.orientation in (5, 6, 7, 8)
        height, width = (decoder.height, decoder.width)[:: -1 if is_transposed else 1]
        if width * height > MAX_PIXELS:
            reason = f"{width} × {height} exceeds the limit of {MAX_PIXELS:,} pixels; downscale it"
            raise UnreadableImageError(name, reason)
        return cls(name, decoder, height, width)

    @property
    def data(self) -> bytes:
        return self.decoder.data

    @cached_property
    def exif(self) -> ExifMetadata:
        return read_exif(self.decoder.exif)

    @cached_property
    def digest(self) -> str:
        """A hash of the file's content, independent of its name."""
        return hashlib.sha256(self.data).hexdigest()[:32]

    @property
    def warnings(self) -> list[str]:
        """Conversions applied, data ignored and suspected corruption. Decoding may add more."""
        return sorted({*self.decoder.warnings, self.decoder.integrity_warning} - {""})

    def decode_samples(self) -> np.ndarray:
        """Return oriented (h, w, c) samples in the file's bit depth and colour space.

        Alpha, if present, is the last channel. CMYK is converted to sRGB.
        """
        with _translate_decoder_errors(self.name):
            image = self._decode_vips_image(1).autorot()
            image = image.colourspace("srgb") if image.interpretation == "cmyk" else image
            return image.numpy().reshape(image.height, image.width, -1)

    def decode_palette_indices(self) -> np.ndarray | None:
        """Return oriented (h, w) palette indices, or None if Pillow finds no palette."""
        formats = "PNG", "GIF", "BMP", "TIFF"
        with (
            suppress(OSError, ValueError, SyntaxError, Image.DecompressionBombError),
            Image.open(io.BytesIO(self.data), formats=formats) as image,
        ):
            if image.mode == "P":
                return np.array(ImageOps.exif_transpose(image))
        return None

    def decode_rgba(self, max_side: int | None = None) -> np.ndarray:
        """Return (h, w, 4) uint8 sRGB with straight alpha, downscaled to fit within `max_side`.

        Raise UnreadableImageError if the file is corrupt or its sample format is unsupported.
        """
        side = max_side or max(self.height, self.width)
        # JPEG decodes much faster at 1/2, 1/4 or 1/8 scale. libvips's own shrink-on-load keeps
        # twice the target size, whereas 1.25 times is enough.
        max_shrink = max(self.height, self.width) / side / 1.25
        shrink = max(factor for factor in (1, 2, 4, 8) if factor <= max(1, max_shrink))
        with _translate_decoder_errors(self.name):
            if (stored_pixels := self._try_fast_decode(side)) is not None:
                return ensure_alpha(stored_pixels)
            image = self._decode_vips_image(shrink)
            if image.format not in ("uchar", "ushort"):
                # These sample formats do not define the white level.
                raise UnsupportedImageError(
                    "its samples are signed, 32-bit or floating-point; save it as 8- or 16-bit"
                )
            image = self._scale_to_16_bits(image) if image.format == "ushort" else image
            image = self._attach_icc_profile(image)
            is_srgb = image.interpretation == "srgb" and not image.get_typeof(ICC_PROFILE_FIELD)
            profiles = {} if is_srgb else {"input_profile": "srgb", "output_profile": "srgb"}
            image = image.thumbnail_image(side, size="down", **profiles)
            pixels = (image if is_srgb else image.colourspace("srgb")).numpy()
        return ensure_alpha(pixels.reshape(image.height, image.width, -1)[..., :4])

    def _try_fast_decode(self, max_side: int) -> np.ndarray | None:
        """Return the stored pixels, or None if they need resizing, rotation or conversion."""
        decoder = self.decoder
        is_too_large = max(self.height, self.width) > max_side
        if is_too_large or decoder.orientation != 1 or decoder.icc_profile:
            return None
        return None if self.exif.is_adobe_rgb else decoder.try_fast_decode()

    def _decode_vips_image(self, shrink_factor: int) -> pyvips.Image:
        image = self.decoder.decode_image(shrink_factor).copy()
        image.set_type(pyvips.GValue.gint_type, "orientation", self.decoder.orientation)
        return image

    def _scale_to_16_bits(self, image: pyvips.Image) -> pyvips.Image:
        """Scale `image` to the full 16-bit range if its file declares fewer significant bits."""
        decoder, bits = self.decoder, self.decoder.significant_bits
        if bits == 16:
            return image
        image = image.copy_memory()
        max_value = (image[:-1] if image.hasalpha() else image).max()
        if bits and 8 <= bits < 16 and max_value < 2**bits:
            decoder.warnings.add(f"it is read as {bits}-bit, as its metadata declares")
            gains = [65535 / (2**bits - 1)] * image.bands
            # The alpha channel may already use the full range.
            gains[-1] = gains[-1] if image.max() < 2**bits else 1
            return (image * gains).rint().cast("ushort")
        if 0 < max_value < DARK_16_BIT_THRESHOLD:
            reason = (
                f"it is very dark (at most {max_value:,.0f} of 65,535), and may be undeclared 12- "
                "or 14-bit data; export it using the full range, or as 8-bit"
            )
            # A colour profile defines the white level, so the image is dark as declared.
            if not decoder.icc_profile:
                raise UnsupportedImageError(reason)
            decoder.integrity_warning = reason
        return image

    def _attach_icc_profile(self, image: pyvips.Image) -> pyvips.Image:
        """Return `image` with the file's ICC profile, or with none if that is for other channels.

        Raise UnsupportedImageError if the profile is corrupt.
        """
        profile, is_grey = self.decoder.icc_profile, image.bands < 3
        if not profile and self.exif.is_adobe_rgb:
            profile = build_icc_profile(ADOBE_RGB_PRIMARIES, ADOBE_GAMMA)
            self.decoder.warnings.add("it is converted from Adobe RGB, which its EXIF declares")
        if is_grey and profile[16:20] == b"RGB ":
            image = image.colourspace("rgb16" if image.format == "ushort" else "srgb")
        image = image.copy()
        image.remove(ICC_PROFILE_FIELD)
        if profile and not is_usable_profile(bytes(profile)):
            raise UnsupportedImageError(
                "its colour profile is corrupt, so its colours are unknown; export it again, or "
                "remove the profile if it is sRGB"
            )
        if image.interpretation in _ICC_SPACES.get(profile[16:20], ()):
            image.set_type(pyvips.GValue.blob_type, ICC_PROFILE_FIELD, profile)
        elif profile and profile[16:20] != b"Lab ":
            self.decoder.integrity_warning = (
                "its colour profile is for other channels, and is ignored"
            )
        return image


@contextmanager
def _translate_decoder_errors(name: str) -> Iterator[None]:
    """Re-raise decoder exceptions as UnreadableImageError for the image `name`."""
    try:
        yield
    except UnsupportedImageError as error:
        raise UnreadableImageError(name, str(error)) from None
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        # The six decoder libraries raise arbitrary exception types on corrupt input.
        raise UnreadableImageError(name, "it is corrupt or truncated; copy it again") from error


def _check_file_size(name: str, byte_count: int) -> None:
    if byte_count == 0:
        raise UnreadableImageError(name, "the file is empty")
    if byte_count > MAX_IMAGE_BYTES:
        raise UnreadableImageError(name, TOO_LARGE_REASON)


def resize_image(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize (h, w, c) uint8 or float32 `pixels` to (height, width, c).

    Four uint8 channels are treated as RGBA.
    """
    if pixels.shape[:2] == (height, width):
        return pixels
    image = pyvips.Image.new_from_array(pixels)
    # Without premultiplication, the colour of transparent pixels would bleed into edges.
    has_alpha = image.bands == 4 and pixels.dtype == np.uint8 and pixels[..., 3].min() < 255
    image = image.premultiply(max_alpha=255) if has_alpha else image
    image = image.resize(width / image.width, vscale=height / image.height, kernel="cubic")
    image = image.unpremultiply(max_alpha=255) if has_alpha else image
    image = image.rint().cast("uchar") if has_alpha else image
    return image.numpy().reshape(height, width, -1)


def resample_planes(planes: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resample (h, w) or (h, w, c) uint8 or float32 `planes` without an offset, for measurement.

    `resize_image` shifts by half a pixel when it upscales, and trained models depend on that shift.
    """
    if planes.ndim == 3:
        channels = np.moveaxis(planes, -1, 0)
        return np.dstack([resample_planes(channel, height, width) for channel in channels])
    return np.array(Image.fromarray(planes).resize((width, height), Image.Resampling.BICUBIC))


def shrink_image(pixels: np.ndarray, max_side: int) -> np.ndarray:
    """Downscale `pixels` so that no side exceeds `max_side`, preserving the aspect ratio."""
    scale = min(1, max_side / max(pixels.shape[:2]))
    return resize_image(pixels, *(max(1, round(side * scale)) for side in pixels.shape[:2]))


def encode_image(pixels: np.ndarray, suffix: str = ".png", dpi: float | None = None) -> bytes:
    """Encode (h, w), (h, w, 3) or (h, w, 4) uint8 `pixels` as a .png, .jpg or .webp file."""
    image = pyvips.Image.new_from_array(pixels)
    image = image.copy(xres=dpi / 25.4, yres=dpi / 25.4) if dpi else image
    return image.write_to_buffer(suffix, keep="none")


def encode_thumbnail(rgb: np.ndarray) -> bytes:
    """Encode `rgb` as JPEG like `encode_image`, but about seven times faster for a small image."""
    return simplejpeg.encode_jpeg(np.ascontiguousarray(rgb), 75, colorsubsampling="420")
