"""Resample a photograph at warped points: accurately for rectification, or fast for views."""

import numpy as np
import pyvips

MAX_OVERSAMPLING = 3
"""Source pixels per output pixel, along one axis, beyond which sharpness does not improve."""


def resample_bilinear(
    rgba: np.ndarray, points: np.ndarray, step: float, premultiply: bool
) -> np.ndarray:
    """Return (m, n, 4) uint8 samples of `rgba` at (2, m, n) `points`, `step` pixels apart.

    With `premultiply`, the colours are multiplied by alpha first.
    """
    image = pyvips.Image.new_from_array(rgba)
    image = _premultiply_alpha(image) if premultiply else image
    if step > 1.25:
        image = image.resize(max(1.25 / step, 2 / min(rgba.shape[:2])), kernel="cubic")
    uv = points / np.array(rgba.shape[1::-1], np.float32)[:, None, None]
    return _sample_at(image, uv, "copy", "bilinear").numpy().reshape(*points.shape[1:], 4)


def resample_lanczos(
    photograph: np.ndarray, alpha: np.ndarray, points: np.ndarray, gains: np.ndarray
) -> np.ndarray:
    """Return (m, n, 4) uint8 samples of (h, w, 3 or 4) uint8 `photograph`, times (3,) `gains`.

    `alpha` may have any resolution. `points` is (2, m, n), in fractions of the photograph's width
    and height. The photograph is oversampled bicubically and then reduced, so the Lanczos filter is
    the only step that removes detail.
    """
    rows, columns = points.shape[1:]
    pixels = points * np.array(photograph.shape[1::-1], np.float32)[:, None, None]
    steps = np.array(
        [
            np.median(np.hypot(*np.diff(pixels, axis=axis)[:, ::4, ::4])) if count > 1 else 1
            for axis, count in ((1, rows), (2, columns))
        ]
    )
    image = pyvips.Image.new_from_array(photograph).extract_band(0, n=3)
    if steps.min() > 1.5 * MAX_OVERSAMPLING:
        image = image.resize(max(MAX_OVERSAMPLING / steps.min(), 2 / min(photograph.shape[:2])))
        steps = steps * image.width / photograph.shape[1]
    mask = pyvips.Image.new_from_array(alpha)
    if (mask.width, mask.height) != (image.width, image.height):
        mask = mask.resize(image.width / mask.width, vscale=image.height / mask.height)
    # With (step + 1) / 2 samples per pixel, aliases stay above the filter's passband.
    factors = np.clip(np.ceil((steps + 0.8) / 2), 1, 4 * MAX_OVERSAMPLING)
    y_factor, x_factor = factors.astype(int).tolist()
    grid = (
        _make_upsampler(rows, y_factor)
        @ points.astype(np.float32)
        @ _make_upsampler(columns, x_factor).T
    )
    samples = _premultiply_alpha(
        _sample_at(image.bandjoin(mask), grid, "black", "bicubic")
    ).copy_memory()
    result = samples.reduce(x_factor, y_factor, kernel="lanczos3").numpy().reshape(rows, columns, 4)
    colour = result[..., :3] * (255 * gains.astype(np.float32)) / np.maximum(result[..., 3:], 1)
    return np.rint(np.minimum(np.dstack([colour, result[..., 3]]), 255)).astype(np.uint8)


def _premultiply_alpha(image: pyvips.Image) -> pyvips.Image:
    """Multiply colours by alpha, so that those of transparent pixels do not bleed into edges."""
    return (image.premultiply(max_alpha=255) + 0.5).cast("uchar")


def _sample_at(image: pyvips.Image, uv: np.ndarray, extend: str, kernel: str) -> pyvips.Image:
    """Sample `image` at (2, m, n) coordinates `uv`, in fractions of its size.

    The edge is replicated for one pixel, beyond which the libvips mode `extend` applies.
    """
    padded = image.embed(1, 1, image.width + 2, image.height + 2, extend="copy")
    padded = padded.embed(2, 2, image.width + 6, image.height + 6, extend=extend).copy_memory()
    index = np.empty((*uv.shape[1:], 2), np.float32)
    for axis, side in enumerate((image.width, image.height)):
        # libvips puts pixel centres at integer coordinates.
        index[..., axis] = np.clip(uv[axis] * side + 2.5, 1, side + 4)
    interpolate = pyvips.Interpolate.new(kernel)
    return padded.mapim(pyvips.Image.new_from_array(index), interpolate=interpolate)


def _make_upsampler(count: int, factor: int) -> np.ndarray:
    """Return the (count × factor, count) linear interpolation matrix, extrapolating at the ends."""
    if count == 1:
        return np.ones((factor, 1), np.float32)
    positions = (np.arange(count * factor) + 0.5) / factor - 0.5
    left = np.clip(np.floor(positions), 0, count - 2).astype(int)
    weights = np.zeros((len(positions), count), np.float32)
    weights[np.arange(len(positions)), left] = 1 - (positions - left)
    weights[np.arange(len(positions)), left + 1] = positions - left
    return weights
