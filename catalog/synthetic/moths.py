"""Render synthetic moths from known factors: two at each of four spatial scales, and a hue."""

import numpy as np

from catalog.images.pixels import float_to_uint8

FACTOR_NAMES = (
    *("span", "hindwing"),  # outline
    *("patch_place", "patch_size"),  # large patches
    *("band_place", "band_width"),  # bands
    *("spot_size", "spot_phase"),  # small spots
    "hue",
)
EYESPOT_FACTOR_NAMES = ("forewing_angle", "hindwing_angle", "eyespot_size", "eyespot_length")
"""Additional factors of the variant with eyespots and varying wing angles."""
PATCH_COLOURS = {
    "red": (0.86, 0.16, 0.12),
    "orange": (0.97, 0.62, 0.04),
    "green": (0.35, 0.75, 0.35),
    "blue": (0.18, 0.45, 0.92),
}
WING_COLOUR, BODY_COLOUR = (0.13, 0.10, 0.09), (0.30, 0.23, 0.16)
BAND_COLOUR, SPOT_COLOUR = (0.98, 0.92, 0.55), (1, 1, 1)
EYESPOT_WING_COLOUR = (0.42, 0.31, 0.2)
RING_COLOUR, IRIS_COLOUR = (0.95, 0.72, 0.2), (0.04, 0.03, 0.05)


def sample_factors(count: int, seed: int) -> np.ndarray:
    """Return (count, len(FACTOR_NAMES)) independent factors, uniform in 0..1."""
    return np.random.default_rng(seed).random((count, len(FACTOR_NAMES)))


def derive_labels(factors: np.ndarray) -> dict[str, str]:
    """Return one specimen's class in each label column."""
    by_name = dict(zip(FACTOR_NAMES, factors, strict=True))
    return {
        "colour": list(PATCH_COLOURS)[min(int(by_name["hue"] * 4), 3)],
        "band": "banded" if by_name["band_width"] > 0.4 else "unbanded",
        "spots": "spotted" if by_name["spot_size"] > 0.5 else "unspotted",
    }


def render_specimen(
    factors: np.ndarray,
    height: int = 96,
    width: int = 144,
    eyespot_factors: np.ndarray | None = None,
) -> np.ndarray:
    """Return a (height, width, 4) uint8 RGBA moth on a transparent background.

    `factors` follows FACTOR_NAMES and `eyespot_factors` follows EYESPOT_FACTOR_NAMES, all in 0..1.
    """
    span, hindwing, patch_shift, patch_size, band_shift, band_width, spot_size, phase, hue = factors
    # Each pixel is a complex coordinate |x| + iy, so the left side mirrors the right.
    rows, columns = np.ogrid[:height, :width]
    points = np.abs(columns + 0.5 - width / 2) * 3 / width + 1j * ((rows + 0.5) * 2 / height - 1)
    view_scale = 1 if eyespot_factors is None else 1.15
    points, pixel_size = view_scale * points, view_scale * 2 / height

    def to_coverage(signed_distance: np.ndarray) -> np.ndarray:
        """Return antialiased coverage in 0..1. `signed_distance` is negative inside the shape."""
        return np.clip(0.5 - signed_distance / pixel_size, 0, 1)

    def draw_ellipse(centre: complex, axis: complex, major: float, minor: float) -> np.ndarray:
        """Return the coverage of an ellipse with radius `major` along the unit vector `axis`."""
        offsets = (points - centre) / axis
        return to_coverage((np.hypot(offsets.real / major, offsets.imag / minor) - 1) * minor)

    fore_tilt, hind_tilt = (0, 0) if eyespot_factors is None else 0.36 * (eyespot_factors[:2] - 0.5)
    fore_axis, hind_axis = np.exp(-1j * (0.42 + fore_tilt)), np.exp(1j * (0.72 + hind_tilt))
    fore_length, hind_length = 0.56 + 0.18 * span, 0.38 + 0.2 * hindwing
    fore = draw_ellipse(-0.12j + fore_axis * fore_length, fore_axis, fore_length, 0.4)
    hind = draw_ellipse(
        0.02j + hind_axis * hind_length, hind_axis, hind_length, 0.3 + 0.1 * hindwing
    )
    body = draw_ellipse(0j, 1j, 0.55, 0.075)
    patch_centre = -0.12j + fore_axis * (0.5 + 0.3 * patch_shift)
    patch = draw_ellipse(patch_centre, fore_axis, 0.16 + 0.14 * patch_size, 0.3)
    # With eyespots, the band is confined to the inner half of the wing.
    radius = np.abs(points) * (1 if eyespot_factors is None else 0.62 / hind_length)
    band = to_coverage(np.abs(radius - 0.42 - 0.18 * band_shift) - 0.03 - 0.05 * band_width)
    offsets = (np.arange(3) - 1.25 + 0.5 * phase) * 0.2
    spot_centres = -0.12j + fore_axis * (2 * fore_length - 0.13 - 1.6 * offsets**2 + 1j * offsets)
    spots = to_coverage(np.abs(points[..., None] - spot_centres).min(-1) - 0.02 - 0.055 * spot_size)

    classes = derive_labels(factors)
    brightness = 0.85 + 0.2 * (hue * 4 % 1)
    layers = [
        (hind * band * (1 - fore) * (classes["band"] == "banded"), BAND_COLOUR),
        (fore * patch, tuple(np.multiply(PATCH_COLOURS[classes["colour"]], brightness))),
        (fore * spots * (classes["spots"] == "spotted"), SPOT_COLOUR),
        (body, BODY_COLOUR),
    ]
    if eyespot_factors is not None:
        size = hind_length * (0.13 + 0.06 * eyespot_factors[2])
        elongation = 1 + 0.7 * eyespot_factors[3]
        for axis in hind_axis * np.exp(0.29j * np.arange(-1, 2)):
            centre = 0.02j + axis * hind_length * (1.56 if axis == hind_axis else 1.4)
            for scale, colour in ((1, RING_COLOUR), (0.72, IRIS_COLOUR), (0.25, SPOT_COLOUR)):
                coverage = draw_ellipse(centre, axis, scale * size * elongation, scale * size)
                layers.append((coverage * hind * (1 - fore), colour))
    base_colour = WING_COLOUR if eyespot_factors is None else EYESPOT_WING_COLOUR
    rgb = np.broadcast_to(base_colour, (height, width, 3))
    for coverage, colour in layers:
        rgb = rgb + coverage[..., None] * (np.array(colour) - rgb)
    return float_to_uint8(np.dstack([rgb, np.maximum.reduce([fore, hind, body])]))
