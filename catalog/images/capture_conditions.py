"""Measure a photograph's background colour, exposure, sharpness, size, camera and date."""

import numpy as np
import pyarrow as pa

from catalog.images.codec import Photo
from catalog.images.colours import srgb_to_linear
from catalog.images.formats.raw import RawDecoder

ANALYSIS_MAX_SIDE = 320
"""The longest side, in pixels, that is sufficient for these measurements."""
BACKGROUND_COLOUR_COLUMNS = ("backdrop_red", "backdrop_green", "backdrop_blue")
CONDITIONS_SCHEMA = pa.schema(
    [
        *((name, pa.float64()) for name in (*BACKGROUND_COLOUR_COLUMNS, "exposure", "sharpness")),
        ("has_backdrop", pa.bool_()),
        ("width", pa.int64()),
        ("height", pa.int64()),
        ("camera", pa.string()),
        ("date", pa.string()),
        ("colours_corrected", pa.bool_()),
        ("colour_residual", pa.float64()),
        ("px_per_mm", pa.float64()),
    ]
)
"""The last three columns are filled by calibration."""
BORDER_FRACTION, MID_GREY, WIDE_GRADIENT_STEP = 0.04, 0.18, 5


def measure_capture_conditions(photo: Photo, rgba: np.ndarray) -> dict[str, object]:
    """Return the CONDITIONS_SCHEMA values of `photo`, except the calibration columns.

    `rgba` is `photo` as (h, w, 4) uint8 at any size. If the border is transparent, the specimen's
    median colour substitutes for the background's. Exposure is in stops from mid grey. Sharpness is
    1 if edges are one pixel wide, and 0.2 if they are five.
    """
    margin = max(1, round(BORDER_FRACTION * min(rgba.shape[:2])))
    borders = (rgba[:margin], rgba[-margin:], rgba[:, :margin], rgba[:, -margin:])
    background = np.concatenate([border[::2, ::2].reshape(-1, 4) for border in borders])
    if not (has_background := bool((background[:, 3] == 255).mean() > 0.5)):
        background = rgba[::2, ::2].reshape(-1, 4)
    colour = np.median(background[background[:, 3] == background[:, 3].max(), :3], 0)
    luminance = float(srgb_to_linear(colour / 255) @ (0.2126, 0.7152, 0.0722))
    camera = photo.exif.camera
    if isinstance(photo.decoder, RawDecoder):
        # Raw files lack the tone curve of the same camera's JPEGs.
        camera = f"{camera or ''} (raw)".strip()
    return dict(zip(BACKGROUND_COLOUR_COLUMNS, colour.tolist(), strict=True)) | {
        "exposure": round(float(np.log2((luminance + 0.002) / MID_GREY)), 3),
        "sharpness": _measure_sharpness(rgba),
        "has_backdrop": has_background,
        "width": photo.width,
        "height": photo.height,
        "camera": camera,
        "date": photo.exif.date,
    }


def _measure_sharpness(rgba: np.ndarray) -> float | None:
    """Return the contrast-invariant ratio of the largest 1-pixel to 5-pixel differences."""
    sampled_rows = rgba[::4].astype(np.float32)
    grey = sampled_rows[..., 1] * sampled_rows[..., 3] / 255**2 + (1 - sampled_rows[..., 3] / 255)
    fine, coarse = (
        np.abs(grey[:, step:] - grey[:, :-step]).max(1, initial=0)
        for step in (1, WIDE_GRADIENT_STEP)
    )
    return round(float(fine @ coarse / (coarse @ coarse)), 3) if coarse.any() else None
