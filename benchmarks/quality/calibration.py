"""Measure colour chart detection and correction, ruler reading, and separation of loose wings.

    python -m benchmarks.quality.calibration data/loose_wings

labels/ticks.csv has the model-labelled distance between two numbered ticks on ten rulers.
"""

import argparse
import csv
import re
from pathlib import Path

import numpy as np

from benchmarks.harness.results import LABELS_DIRECTORY, write_results
from catalog.calibration.chart import CHART_COLOURS
from catalog.calibration.correction import compute_delta_e
from catalog.calibration.objects import find_objects
from catalog.calibration.scales import read_scale
from catalog.calibration.standards import ColourStandard, sample_patch_colours
from catalog.images.codec import Photo, encode_image
from catalog.images.colours import linear_to_srgb, srgb_to_linear
from catalog.images.pixels import float_to_uint8, uint8_to_float
from catalog.runtime.resources import map_threaded

CASTS = {"none": (1, 1, 1), "warm": (1, 0.75, 0.45), "cold and dim": (0.3, 0.42, 0.6)}
"""The RGB gains of each colour cast, in linear light."""
GREY_PATCH_INDEX = 20
ONE_WING_PATTERN, TWO_WINGS_FILE = re.compile(r"FW|mutant|dfw"), "melp_14-110.jpg"


def apply_colour_cast(photo: Photo, gains: tuple[float, ...]) -> Photo:
    linear_rgb = srgb_to_linear(uint8_to_float(photo.decode_rgba()[..., :3])) * gains
    return Photo.from_bytes(
        encode_image(float_to_uint8(linear_to_srgb(linear_rgb)), ".jpg[Q=92]"), photo.name
    )


def evaluate_charts(photos: dict[str, Photo]) -> list[dict]:
    """Return each cast's median ΔE: uncorrected, balanced on one grey patch, and corrected."""
    rows, reference = [], CHART_COLOURS
    for name, gains in CASTS.items():
        cast_photos = {file: apply_colour_cast(photo, gains) for file, photo in photos.items()}
        corrections = dict(
            zip(
                cast_photos,
                map_threaded(ColourStandard().estimate_correction, cast_photos.values()),
                strict=True,
            )
        )
        chart_files = [file for file in corrections if corrections[file] and "calibrated" in file]
        raw_errors, balanced_errors = [], []
        for file in chart_files:
            observed = srgb_to_linear(
                sample_patch_colours(cast_photos[file], np.array(corrections[file].places)) / 255
            )
            raw_errors.append(np.median(compute_delta_e(observed, reference)))
            errors = compute_delta_e(
                observed * reference[GREY_PATCH_INDEX] / observed[GREY_PATCH_INDEX], reference
            )
            balanced_errors.append(np.median(np.delete(errors, GREY_PATCH_INDEX)))
        residuals = [corrections[file].residual for file in chart_files]
        rows.append(
            {
                "cast": name,
                "charts_found": len(chart_files),
                "false_charts": sum(map(bool, corrections.values())) - len(chart_files),
                "uncorrected": np.median(raw_errors),
                "by_one_grey": np.median(balanced_errors),
                "eyespot": np.median(residuals),
                "worst_photograph": max(residuals),
            }
        )
    return rows


def evaluate_rulers(photos: dict[str, Photo]) -> list[dict]:
    """Return detection counts and the error in pixels per millimetre for each tick spacing."""
    with (LABELS_DIRECTORY / "ticks.csv").open() as file:
        expected = {
            row["file"]: np.hypot(float(row["across_px"]), float(row["down_px"]))
            / float(row["millimetres"])
            for row in csv.DictReader(file)
        }
    rows = []
    for tick, file_pattern in (("1mm", "calibrated|IMG|meriana"), ("1/16in", "IMG")):
        scale, _ = read_scale(f"ruler:{tick}", Path(), [], {}, [])
        measured = dict(
            zip(photos, map_threaded(scale.measure_px_per_mm, photos.values()), strict=True)
        )
        ruler_files = [file for file in photos if re.search(file_pattern, file)]
        errors = [abs(measured[file] / expected[file] - 1) for file in expected if measured[file]]
        rows.append(
            {
                "tick": tick,
                "rulers": len(ruler_files),
                "read": sum(bool(measured[file]) for file in ruler_files),
                "false_rulers": sum(
                    bool(measured[file]) for file in photos if file not in ruler_files
                ),
                "counted": len(errors),
                "median_error_percent": 100 * np.median(errors),
                "worst_error_percent": 100 * max(errors),
            }
        )
    return rows


def evaluate_objects(photos: dict[str, Photo]) -> list[dict]:
    """Compare the number of detected objects in each photograph with its number of wings."""
    expected_counts = [
        1 if ONE_WING_PATTERN.search(file) else 2 if file == TWO_WINGS_FILE else 4
        for file in photos
    ]
    object_counts = [*map(len, map_threaded(find_objects, photos.values()))]
    correct_count = int(np.equal(expected_counts, object_counts).sum())
    return [
        {
            "photographs": len(expected_counts),
            "right_count": correct_count,
            "wings": sum(expected_counts),
            "objects": sum(object_counts),
        }
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    photos = {
        path.name: Photo.from_path(path) for path in sorted(parser.parse_args().data.glob("*.jpg"))
    }
    write_results("calibration-charts", evaluate_charts(photos))
    write_results("calibration-rulers", evaluate_rulers(photos))
    write_results("calibration-objects", evaluate_objects(photos))


if __name__ == "__main__":
    main()
