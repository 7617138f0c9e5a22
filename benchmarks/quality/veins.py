"""Measure the error of landmarks that are transferred from five annotated photographs.

    python -m benchmarks.quality.veins data/veins --out runs/veins

Each atlas is fitted on all the photographs. The error is the mean distance on the unannotated
photographs, as a percentage of forewing length: from the first landmark to the farthest. It is
reported for one sample of five, which also guides one atlas, and as the mean over many samples.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np

import eyespot
from benchmarks.harness.results import write_results
from catalog.images.codec import Photo
from catalog.runtime.resources import map_threaded

ANNOTATED_COUNT, SAMPLE_COUNT = 5, 200
FAST_SETTINGS = {"gan.enabled": False, "ladder.size": 32, "backbone.size": 32}
"""Settings that shorten the stages that do not affect landmarks."""
ATLAS_SETTINGS = {
    "default": {},
    "affine": {"atlas.freedom": "affine"},
    "no network": {"atlas.backbone": "none"},
}


def compute_error_percent(
    predicted: np.ndarray, ground_truth: np.ndarray, annotated_rows: np.ndarray
) -> float:
    """Return the mean error of (photographs, landmarks, 2) points outside `annotated_rows`."""
    lengths = np.linalg.norm(ground_truth - ground_truth[:, :1], axis=2).max(1, keepdims=True)
    errors = np.linalg.norm(predicted - ground_truth, axis=2) / lengths
    return 100 * np.delete(errors, annotated_rows, 0).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    image_directory, annotation_directory = arguments.data / "images", arguments.out / "marked"
    paths = sorted(image_directory.iterdir())
    landmark_paths = [arguments.data / "landmarks" / f"{path.stem}.txt" for path in paths]
    ground_truth, rng = np.stack([*map(np.loadtxt, landmark_paths)]), np.random.default_rng(0)
    samples = [rng.permutation(len(paths))[:ANNOTATED_COUNT] for _ in range(SAMPLE_COUNT)]
    annotation_directory.mkdir(parents=True, exist_ok=True)
    for row in samples[0]:
        shutil.copyfile(landmark_paths[row], annotation_directory / landmark_paths[row].name)

    rows = []
    for name, settings in (
        ATLAS_SETTINGS | {"guided": {"atlas.landmarks": str(annotation_directory)}}
    ).items():
        model = eyespot.fit(
            image_directory, arguments.out / name, settings=FAST_SETTINGS | settings, quiet=True
        )
        transferred = eyespot.landmarks(model, image_directory, annotation_directory, quiet=True)
        registrar = model.inference.require_atlas().registrar
        row = {"atlas": name, "freedom": registrar.atlas.metadata.freedom}
        row["percent"] = compute_error_percent(
            np.stack([transferred[path.name] for path in paths]), ground_truth, samples[0]
        )
        if name != "guided":
            registrations = [
                registered.registration
                for registered in map_threaded(
                    registrar.register_photo, map(Photo.from_path, paths)
                )
            ]
            atlas_points = np.stack(
                [
                    registration.map_to_atlas(points)
                    for registration, points in zip(registrations, ground_truth, strict=True)
                ]
            )
            errors = []
            for sample in samples:
                mean_points = atlas_points[sample].mean(0)
                predicted = [
                    registration.map_from_atlas(mean_points) for registration in registrations
                ]
                errors.append(compute_error_percent(np.stack(predicted), ground_truth, sample))
            row |= {"mean_percent": np.mean(errors), "ninth_decile": np.quantile(errors, 0.9)}
        rows.append(row)
    write_results("veins", rows)


if __name__ == "__main__":
    main()
