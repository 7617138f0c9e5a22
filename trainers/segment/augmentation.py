"""Augment a few masked photographs into many training images."""

import numpy as np
from scipy import ndimage

from catalog.images.codec import resize_image
from catalog.images.pixels import uint8_to_float
from catalog.segmentation.mask_geometry import compute_bounding_window, select_largest_component


def resize_to_square(pixels: np.ndarray, size: int) -> np.ndarray:
    """Resize (h, w, c) uint8 to (size, size, c) in 0..1. A fourth channel is not used as alpha."""
    return _resize_channels(pixels, size, size)


def _resize_channels(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize colour and mask separately, to avoid premultiplication. Return floats in 0..1."""
    parts = [part for part in (pixels[..., :3], pixels[..., 3:]) if part.size]
    return uint8_to_float(np.dstack([resize_image(part, height, width) for part in parts]))


def augment_example(
    example: np.ndarray, backgrounds: list[np.ndarray], size: int, rng: np.random.Generator
) -> np.ndarray:
    """Return a random (size, size, 4) augmentation, in 0..1, of a photograph and its mask.

    `example` is (h, w, 4) uint8. It is rotated, cropped and recoloured, and usually composited onto
    one of `backgrounds` or onto a plain colour.
    """
    rows, columns = compute_bounding_window(
        example[..., 3] >= example[..., 3].max() / 2, margin=1.0
    )
    example = example[rows, columns]
    scale = min(1, 1.5 * size / max(example.shape[:2]))
    shape = [max(1, round(side * scale)) for side in example.shape[:2]]
    source = _resize_channels(example, *shape)

    angle = rng.normal(0, 0.2) if rng.random() < 0.7 else rng.uniform(-np.pi, np.pi)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    rotation[:, 1] *= rng.choice([-1, 1])
    points = np.argwhere(source[..., 3] >= source[..., 3].max() / 2) @ rotation
    extent = np.ptp(points, axis=0) + 1
    frame = extent * rng.uniform(1.02, 1.5, 2) * (2 if rng.random() < 0.15 else 1)
    frame = np.maximum(frame, frame.max() / 2.5)
    corner = points.min(0) - (frame - extent) * rng.uniform(0.2, 0.8, 2)
    matrix, offset = rotation * frame / size, rotation @ corner
    view = np.dstack(
        [
            ndimage.affine_transform(plane, matrix, offset, (size, size), order=1, mode="nearest")
            for plane in np.moveaxis(source, -1, 0)
        ]
    )

    colour, mask = _jitter_colour(view[..., :3], rng), view[..., 3:]
    choice = rng.random()
    if choice < 0.45 and backgrounds:
        scene = backgrounds[rng.integers(len(backgrounds))]
        background = _jitter_colour(np.rot90(scene, int(rng.integers(4))), rng)
    elif choice < 0.65:
        fill_colour = rng.choice([1, rng.random()]) * rng.uniform(0.8, 1, 3)
        background = fill_colour + rng.normal(0, 0.01, colour.shape)
    else:
        background = colour
    return np.dstack([np.clip(mask * colour + (1 - mask) * background, 0, 1), mask]).astype(
        np.float32
    )


def _jitter_colour(colour: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply a random gamma and random per-channel gains."""
    gamma, gain = np.exp(rng.normal(0, 0.2)), np.exp(rng.normal(0, 0.12, 3))
    return np.clip(colour**gamma * gain, 0, 1)


def inpaint_specimen(
    image: np.ndarray, probability: np.ndarray, rng: np.random.Generator
) -> np.ndarray | None:
    """Return (size, size, 3) `image` with its specimen covered by shifted background pixels.

    `probability` is the (size, size) specimen probability. Returns None if it shows no specimen, or
    if less than 20% of the image is background.
    """
    if probability.max() <= 0.5:
        return None
    specimen = select_largest_component(probability > 0.35, probability)
    hole = ndimage.distance_transform_edt(~specimen) < 0.06 * len(image)
    if hole.mean() > 0.8:
        return None
    background = image.copy()
    while hole.any():
        shift = tuple(rng.integers(len(image), size=2))
        fillable = hole & ~np.roll(hole, shift, (0, 1))
        background[fillable] = np.roll(background, shift, (0, 1))[fillable]
        hole &= ~fillable
    return background


def select_diverse_backgrounds(
    reference_images: np.ndarray, candidates: np.ndarray, count: int
) -> list[int]:
    """Return the indices of up to `count` `candidates`, by farthest-point sampling.

    Their borders differ most in colour and texture from those of `reference_images` and of each
    other. Both arrays are (n, s, s, 3) in 0..1.
    """

    def describe_borders(images: np.ndarray) -> np.ndarray:
        depth = images.shape[1] // 8
        border = np.ones(images.shape[1:3], bool)
        border[depth:-depth, depth:-depth] = False
        detail = np.abs(images - ndimage.uniform_filter(images, (1, 5, 5, 1)))
        return np.hstack([images[:, border].mean(1), 20 * detail[:, border].mean(1)])

    reference_features, features = describe_borders(reference_images), describe_borders(candidates)
    distances = np.linalg.norm(features[:, None] - reference_features, axis=-1).min(1)
    indices = []
    for _ in range(min(count, len(features))):
        indices.append(int(distances.argmax()))
        distances = np.minimum(distances, np.linalg.norm(features - features[indices[-1]], axis=-1))
        distances[indices[-1]] = -1
    return indices
