"""Count the images that are detected as blank or out of distribution, for each kind of image.

    python -m benchmarks.quality.ood_detection DATA satyrs=RUN guppies=RUN cutouts=RUN

Each RUN was fitted on the named subdirectory of DATA. Its in-distribution images are those held out
from the ladder's training. The baseline flags an image if no label has a probability of 90%.
"""

import argparse
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from benchmarks.harness.results import write_results
from catalog.images.codec import Photo, encode_image
from catalog.runtime.errors import UnreadableImageError
from serving.model.model import Model
from serving.model.ood_detection import detect_ood

IN_DISTRIBUTION_COUNT, OOD_COUNT, MIN_PROBABILITY = 60, 8, 0.9
ANIMAL_DATASETS = ("satyrs", "guppies", "cutouts", "butterflies", "fish")


def generate_blank_photos() -> list[Photo]:
    """Return empty backgrounds: uniform, noisy, and with an illumination gradient."""
    rng, gradient = np.random.default_rng(0), np.linspace(0, 40, 400)[:, None]
    backgrounds = [
        (255, 0, 0),
        (0, 0, 0),
        (128, 0, 0),
        (225, 4, 0),
        (200, 2, 1),
        ((70, 130, 90), 3, 1),
    ]
    images = [
        rng.normal(colour, noise_std, (300, 400, 3)) + has_gradient * gradient
        for colour, noise_std, has_gradient in backgrounds
    ]
    return [Photo.from_bytes(encode_image(image.astype(np.uint8)), "blank") for image in images]


def sample_photos(directory: Path, files: list[str], max_count: int) -> list[Photo]:
    return [
        Photo.from_path(directory / file)
        for file in np.random.default_rng(0).permutation(files)[:max_count]
    ]


def sample_directory(directory: Path, max_count: int) -> list[Photo]:
    return sample_photos(directory, sorted(path.name for path in directory.iterdir()), max_count)


def count_verdicts(model: Model, photos: Iterable[Photo]) -> dict[str, int]:
    """Count each verdict on `photos`, the unreadable ones, and those that the baseline flags."""
    counts = Counter(pictures=0, like=0, unlike=0, blank=0, refused=0, baseline=0)
    for photo in photos:
        counts["pictures"] += 1
        try:
            result = detect_ood(model, [photo])
        except UnreadableImageError:
            counts["refused"] += 1
            continue
        counts.update(result.verdicts)
        counts["baseline"] += int(model.compute_label_scores(result.images).max() < MIN_PROBABILITY)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", nargs="+", metavar="DATASET=RUN")
    arguments, rows = parser.parse_args(), []
    for name, run in (argument.split("=", 1) for argument in arguments.runs):
        model, data_directory = Model(run), arguments.data
        items, image_directory = model.collection.items, data_directory / name / "images"
        train_files = {items.files[row] for row in items.get_split_rows("train")}
        held_out_files = sorted({path.name for path in image_directory.iterdir()} - train_files)
        other_directories = [
            data_directory / dataset / "images" for dataset in ANIMAL_DATASETS if dataset != name
        ]
        photos_by_kind = {
            "own specimens": sample_photos(image_directory, held_out_files, IN_DISTRIBUTION_COUNT),
            "blanks": generate_blank_photos(),
            "scenes": sample_directory(data_directory / "coco" / "test", 2 * OOD_COUNT),
            "other animals": [
                photo
                for directory in other_directories
                for photo in sample_directory(directory, OOD_COUNT)
            ],
        }
        rows += [
            {"model": name, "kind": kind, **count_verdicts(model, photos)}
            for kind, photos in photos_by_kind.items()
        ]
    write_results("strangers", rows)


if __name__ == "__main__":
    main()
