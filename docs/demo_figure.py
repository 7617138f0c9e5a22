"""Render the README's demo.png: python docs/demo_figure.py runs/demo"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import eyespot
from catalog.images.codec import Photo
from catalog.images.frames import FrameSize, fit_to_frame
from catalog.images.pixels import composite_uint8_on_white, float_to_uint8, tile_images
from catalog.labels.items import TEST

IMAGE_COUNT = 6


def main(run_directory: Path) -> None:
    model, image_directory = eyespot.load(run_directory), run_directory / "specimens" / "images"
    items, frame = model.collection.items, FrameSize(*model.require_ladder())
    paths = [image_directory / items.files[row] for row in items.get_split_rows(TEST)[:IMAGE_COUNT]]
    photos = [
        composite_uint8_on_white(fit_to_frame(Photo.from_path(path).decode_rgba(), frame, 1))
        for path in paths
    ]
    codes = model.encode(paths)
    rows = {
        "unseen\nmoths": np.stack(photos),
        "registered to\nthe atlas": float_to_uint8(model.prepare(paths)),
        "reconstructed\nfrom 40 codes": float_to_uint8(model.decode(codes)),
        "warped to\ntheir shapes": float_to_uint8(model.decode(codes, shape=model.shape(paths))),
    }
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    for axes, (title, row_images) in zip(figure.subplots(len(rows)), rows.items(), strict=True):
        axes.imshow(tile_images(row_images, IMAGE_COUNT), interpolation="lanczos")
        axes.text(-0.01, 0.5, title, ha="right", va="center", transform=axes.transAxes)
        axes.set_axis_off()
    figure.savefig(Path(__file__).with_name("demo.png"), dpi=110, bbox_inches="tight")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
