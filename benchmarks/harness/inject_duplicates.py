"""Write near-duplicates of images: cropped, or downscaled and recompressed."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from catalog.images.codec import Photo
from catalog.images.pixels import composite_uint8_on_white

DUPLICATE_KINDS = "crop", "recompression"
JPEG_QUALITY_RANGE, MIN_SIDE = (20, 70), 64


class InjectedDuplicate(NamedTuple):
    file: str
    original: str
    kind: str


def write_duplicates(
    image_directory: Path,
    files: Sequence[str],
    output_directory: Path,
    count: int,
    min_crop_fraction: float,
    seed: int,
) -> list[InjectedDuplicate]:
    """Write one near-duplicate of each of `count` random `files` to `output_directory`.

    A crop has a random position and keeps from `min_crop_fraction` to about 97% of each side.
    """
    rng, duplicates = np.random.default_rng(seed), []
    output_directory.mkdir(parents=True, exist_ok=True)
    for index, row in enumerate(rng.choice(len(files), count, replace=False)):
        image = Image.fromarray(
            composite_uint8_on_white(Photo.from_path(image_directory / files[row]).decode_rgba())
        )
        size, kind, quality = np.array(image.size), DUPLICATE_KINDS[index % 2], 90
        if kind == "crop":
            fractions = rng.uniform(min_crop_fraction, 0.97) * rng.uniform(0.92, 1.08, 2)
            crop_size = size * fractions.clip(min_crop_fraction, 1)
            corner = rng.uniform(0, size - crop_size)
            image = image.crop(np.r_[corner, corner + crop_size].round().astype(int).tolist())
        else:
            scale = rng.uniform(min(1, max(0.5, MIN_SIDE / size.min())), 1)
            image = image.resize((size * scale).round().astype(int).tolist())
            quality = int(rng.integers(*JPEG_QUALITY_RANGE, endpoint=True))
        duplicates.append(InjectedDuplicate(f"plant{index:04}.jpg", files[row], kind))
        image.save(output_directory / duplicates[-1].file, quality=quality)
    return duplicates
