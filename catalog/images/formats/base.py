"""The decoder interface, and conversion of decoded samples to libvips images."""

from abc import ABC, abstractmethod

import numpy as np
import pyvips

MAX_PIXELS = 200_000_000
ICC_PROFILE_FIELD = "icc-profile-data"
FIRST_FRAME_WARNING = "only the first frame of its animation is used"
ZERO_RUN_LENGTH = 32
"""A run of this many zero bytes indicates an interrupted copy."""
TRAILING_ZEROS_WARNING = "it ends in zero bytes, as an interrupted copy does; inspect it"
_VIPS_INTERPRETATIONS = {1: ("b-w", "grey16"), 3: ("srgb", "rgb16"), 4: ("cmyk", "cmyk")}


class UnsupportedImageError(Exception):
    """The image cannot be decoded. The message states the reason and the fix."""


class CorruptImageError(Exception):
    """The file violates its format's specification."""


class ImageDecoder(ABC):
    """A decoder for one file. The constructor reads only the header.

    The constructor and `decode_image` may raise any exception of the underlying library.
    """

    height: int
    width: int
    """The height and width are as stored, before `orientation` is applied."""
    orientation: int = 1
    """The EXIF orientation, from 1 to 8."""
    exif = b""
    icc_profile = b""
    significant_bits: int | None = None
    """How many of the 16 bits per sample the file declares as used."""
    integrity_warning = ""
    """Why the image may be corrupt. Like `warnings`, it is final only after decoding."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.warnings: set[str] = set()
        self.read_header()

    @abstractmethod
    def read_header(self) -> None:
        """Set `height`, `width` and the metadata attributes from `data`."""

    @abstractmethod
    def decode_image(self, shrink_factor: int) -> pyvips.Image:
        """Return the stored samples, without applying `orientation`.

        A decoder may save time by downscaling by up to `shrink_factor`.
        """

    def try_fast_decode(self) -> np.ndarray | None:
        """Return (h, w, 3 or 4) uint8 pixels, or None if decoding needs libvips or a warning.

        Setting up a libvips pipeline takes longer than decoding a small image.
        """
        return None

    def copy_vips_header(self, image: pyvips.Image) -> None:
        """Set the size, orientation, EXIF block and ICC profile from the header of `image`."""

        def get_field(name: str) -> object:
            return image.get(name) if image.get_typeof(name) else None

        self.height, self.width = image.height, image.width
        self.orientation = get_field("orientation") or 1  # type: ignore[assignment]
        self.exif = get_field("exif-data") or b""  # type: ignore[assignment]
        self.icc_profile = get_field(ICC_PROFILE_FIELD) or b""  # type: ignore[assignment]
        if (get_field("n-pages") or 1) != 1:
            self.warnings.add(FIRST_FRAME_WARNING)


def array_to_vips(planes: np.ndarray, colour_channel_count: int | None = None) -> pyvips.Image:
    """Convert (h, w) or (h, w, c) grey, RGB or CMYK `planes` to a libvips image.

    CMYK requires `colour_channel_count=4`. One channel beyond the colour channels is alpha.
    """
    colour_channel_count = colour_channel_count or (
        3 if planes.ndim == 3 and planes.shape[2] > 2 else 1
    )
    interpretation = _VIPS_INTERPRETATIONS[colour_channel_count][planes.dtype == np.uint16]
    return pyvips.Image.new_from_array(np.ascontiguousarray(planes), interpretation=interpretation)


def scale_to_full_range(planes: np.ndarray, bit_depth: int) -> np.ndarray:
    """Scale integer `planes` of `bit_depth` bits to the full 8- or 16-bit range."""
    if bit_depth in (8, 16):
        return planes
    max_value = 255 if bit_depth < 8 else 65535
    table = np.linspace(0, max_value, 2**bit_depth).round().astype(np.min_scalar_type(max_value))
    return table[planes.view(np.uint8) if planes.dtype == bool else planes]


def unpremultiply_alpha(image: pyvips.Image) -> pyvips.Image:
    """Convert `image` from premultiplied to straight alpha."""
    max_value = 255 if image.format == "uchar" else 65535
    return image.unpremultiply(max_alpha=max_value).rint().cast(image.format)
