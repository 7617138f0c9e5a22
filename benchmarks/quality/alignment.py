"""Measure top-1 retrieval of fish that are translated, scaled by 0.7 and rotated by 30°.

    eyespot fit data/fish/images --masks data/fish/masks --set atlas.enabled=false --out runs/fish
    python -m benchmarks.quality.alignment data/fish runs/fish

Masked queries use the dataset's masks, of which the model's segmenter was trained on only eight.
Raw queries are whole photographs, which the model segments. The baseline crops the originals and
the masked queries to the specimen without rotating them.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.spatial.distance import cdist

import eyespot
from benchmarks.harness.results import write_results
from catalog.preprocessing.views import LADDER_VIEW
from catalog.runtime.errors import UnreadableImageError
from catalog.segmentation.align import crop_to_specimen
from serving.model.model import Model


def transform_randomly(image: Image.Image, rng: np.random.Generator) -> np.ndarray:
    """Scale, rotate and translate `image` on a background of its median border colour and alpha."""
    pixels = np.array(image)
    background = tuple(np.median(np.concatenate([pixels[0], pixels[-1]]), 0).astype(int).tolist())
    scaled_image = image.resize(
        [round(0.7 * side) for side in image.size], Image.Resampling.LANCZOS
    )
    angle = rng.choice([-30, 30])
    rotated_image = scaled_image.rotate(
        angle, Image.Resampling.BICUBIC, expand=True, fillcolor=background
    )
    canvas = Image.new(
        image.mode, (rotated_image.width + 80, rotated_image.height + 80), background
    )
    canvas.paste(rotated_image, tuple(rng.integers(80, size=2).tolist()))
    return np.array(canvas)


def is_top_hit(model: Model, query: np.ndarray, expected_file: str) -> bool:
    try:
        return model.search(query, 1)[0].file == expected_file
    except UnreadableImageError:
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path)
    arguments = parser.parse_args()
    model, rng = eyespot.load(arguments.run), np.random.default_rng(0)
    mask_paths = {
        path.stem: path for part in ("masks", "truth") for path in (arguments.data / part).iterdir()
    }
    masked_hits, raw_hits, cropped_pairs = [], [], []
    for file in model.collection.items.files:
        photograph = Image.open(arguments.data / "images" / file).convert("RGB")
        raw_hits.append(is_top_hit(model, transform_randomly(photograph, rng), file))
        photograph.putalpha(Image.open(mask_paths[Path(file).stem]).convert("L"))
        query = transform_randomly(photograph, rng)
        masked_hits.append(is_top_hit(model, query, file))
        pair = (np.array(photograph), query)
        cropped_pairs.append(
            [model.preprocessor.render_view(LADDER_VIEW, crop_to_specimen(image)) for image in pair]
        )
    codes = [
        model.encode(images).reshape(len(images), -1) for images in zip(*cropped_pairs, strict=True)
    ]
    hits_by_query = {
        "masked, aligned": masked_hits,
        "raw, cut out and aligned": raw_hits,
        "masked, only cropped": cdist(*codes).argmin(0) == np.arange(len(cropped_pairs)),
    }
    rows = [
        {"query": name, "first": np.mean(hits), "of": len(hits)}
        for name, hits in hits_by_query.items()
    ]
    write_results("alignment", rows)


if __name__ == "__main__":
    main()
