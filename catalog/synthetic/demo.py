"""Write a synthetic dataset as an image directory and a label table."""

from pathlib import Path

import numpy as np

from catalog.images.codec import encode_image
from catalog.runtime.atomic import write_bytes
from catalog.runtime.csv_writer import write_csv
from catalog.synthetic.moths import (
    EYESPOT_FACTOR_NAMES,
    FACTOR_NAMES,
    derive_labels,
    render_specimen,
    sample_factors,
)

LABEL_COLUMNS = ("colour", "band", "spots")
TEST_SPLIT_INTERVAL = 8
EYESPOT_IMAGE_SHAPE = (160, 240)


def write_specimens(
    directory: Path, count: int, seed: int = 0, eyespots: bool = False
) -> tuple[Path, Path]:
    """Write `count` moths under `directory`, and return (image directory, label table path).

    The table also holds the true factors. With `eyespots`, the images are larger, and the moths
    have eyespots and varying wing angles.
    """
    image_directory, table_path = directory / "images", directory / "labels.csv"
    extra_names = EYESPOT_FACTOR_NAMES if eyespots else ()
    extra_factors = np.random.default_rng([seed, 1]).random((count, len(extra_names)))
    rows = []
    for index, factors in enumerate(sample_factors(count, seed)):
        file = f"moth{index:04}.png"
        image = (
            render_specimen(factors, *EYESPOT_IMAGE_SHAPE, extra_factors[index])
            if eyespots
            else render_specimen(factors)
        )
        write_bytes(image_directory / file, encode_image(image))
        split = "test" if index % TEST_SPLIT_INTERVAL == TEST_SPLIT_INTERVAL - 1 else "train"
        values = np.r_[factors, extra_factors[index]].round(3).tolist()
        rows.append([file, *derive_labels(factors).values(), split, *values])
    write_csv(table_path, ["file", *LABEL_COLUMNS, "split", *FACTOR_NAMES, *extra_names], rows)
    return image_directory, table_path
