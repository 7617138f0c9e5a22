"""Validate embedded ICC profiles, and build them for colour spaces that a file only declares."""

import io
from functools import lru_cache

import numpy as np

from catalog.images.colours import srgb_to_linear
from catalog.images.formats.base import UnsupportedImageError

Primaries = tuple[float, ...]
"""The (x, y) chromaticities of white, red, green and blue, flattened."""
D65 = 0.3127, 0.3290
SRGB_PRIMARIES = *D65, 0.64, 0.33, 0.30, 0.60, 0.15, 0.06
ADOBE_RGB_PRIMARIES, ADOBE_GAMMA = (*D65, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06), 563 / 256
_P3_PRIMARIES = 0.68, 0.32, 0.265, 0.69, 0.15, 0.06
_ILLUMINANT_C = 0.310, 0.316
_SMPTE_170_PRIMARIES = *D65, 0.630, 0.340, 0.310, 0.595, 0.155, 0.070
H273_PRIMARIES = {
    4: (*_ILLUMINANT_C, 0.67, 0.33, 0.21, 0.71, 0.14, 0.08),
    5: (*D65, 0.64, 0.33, 0.29, 0.60, 0.15, 0.06),
    6: _SMPTE_170_PRIMARIES,
    7: _SMPTE_170_PRIMARIES,
    8: (*_ILLUMINANT_C, 0.681, 0.319, 0.243, 0.692, 0.145, 0.049),
    9: (*D65, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, *_P3_PRIMARIES),
    12: (*D65, *_P3_PRIMARIES),
    22: (*D65, 0.630, 0.340, 0.295, 0.605, 0.155, 0.077),
}
"""By ITU-T H.273 code. Other codes, except H273_XYZ, mean sRGB or are unspecified."""
H273_UNSPECIFIED, H273_XYZ = 2, 10
H273_GAMMAS, H273_HDR_TRANSFERS = {4: 2.2, 5: 2.8, 8: 1.0, 17: 2.6}, (16, 18)
"""By H.273 transfer code. Viewers display all other codes with the sRGB curve."""


@lru_cache(maxsize=64)
def build_icc_profile(primaries: Primaries, gamma: float | None) -> bytes:
    """Return an ICC profile, or b"" for sRGB. A `gamma` of None selects the sRGB curve."""
    from imagecodecs import cms_profile

    if primaries == SRGB_PRIMARIES and not gamma:
        return b""
    samples = np.linspace(0, 1, 1024)
    curve = samples**gamma if gamma else srgb_to_linear(samples)
    white, *colours = ([*primaries[index : index + 2], 1.0] for index in (0, 2, 4, 6))
    return cms_profile(
        "rgb",
        whitepoint=white,
        primaries=np.ravel(colours).tolist(),
        transferfunction=curve.astype(np.float32),
    )


def build_h273_profile(primaries: int, transfer: int) -> bytes:
    """Return the ICC profile for the ITU-T H.273 codes `primaries` and `transfer`.

    Raise UnsupportedImageError for XYZ or HDR.
    """
    if primaries == H273_XYZ:
        raise UnsupportedImageError("its colour space is CIE XYZ; export it as RGB")
    return build_icc_profile(
        H273_PRIMARIES.get(primaries, SRGB_PRIMARIES), get_transfer_gamma(transfer)
    )


def is_valid_gamut(primaries: Primaries) -> bool:
    """Return whether every y is positive and white is inside the triangle of the three colours."""
    points = np.reshape(primaries, (4, 2)) @ (1, 1j)
    offsets = points[1:] - points[0]
    cross_products = (offsets.conj() * np.roll(offsets, 1)).imag
    return bool((points.imag > 0).all() and abs(np.sign(cross_products).sum()) == 3)


def get_transfer_gamma(transfer: int) -> float | None:
    """Return the gamma of the H.273 code `transfer`, or None for the sRGB curve.

    Raise UnsupportedImageError for an HDR transfer function.
    """
    if transfer in H273_HDR_TRANSFERS:
        raise UnsupportedImageError("it is HDR, which has no fixed white level; export it as SDR")
    return H273_GAMMAS.get(transfer)


@lru_cache(16)
def is_usable_profile(profile: bytes) -> bool:
    """Return whether the ICC `profile` is complete, and LittleCMS can convert from it to sRGB."""
    from PIL import ImageCms

    if profile[36:40] != b"acsp" or int.from_bytes(profile[:4]) > len(profile):
        return False
    if not (mode := {b"GRAY": "L", b"RGB ": "RGB", b"CMYK": "CMYK"}.get(profile[16:20])):
        return True
    try:
        ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return False
    return True
