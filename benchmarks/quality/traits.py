"""Compare measured traits with published values, and retouched stimuli with their target values.

    python -m benchmarks.quality.traits data --out runs/traits

The script fits the guppies and the satyrs in that directory. labels/ has the model-labelled
annotations.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import ndimage
from sklearn.cluster import KMeans
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import KFold, cross_val_predict

import eyespot
from benchmarks.harness.results import LABELS_DIRECTORY, write_results
from catalog.images.codec import Photo
from catalog.images.colours import srgb_to_lab
from catalog.runtime.progress import NullProgress
from eyespot.jobs.stimuli import load_original_photo
from serving.model.model import Model

AREA_FACTOR, STIMULUS_COUNT = 1.5, 30


def fit_and_measure(
    data_directory: Path, output_directory: Path, **label_options: object
) -> tuple[Model, pd.DataFrame, list[str]]:
    """Return the model, the published table joined with measured traits, and annotated files."""
    marks_path = LABELS_DIRECTORY / f"{data_directory.name}.json"
    model = eyespot.fit(
        data_directory / "images",
        output_directory / data_directory.name,
        labels=data_directory / "labels.csv",
        **label_options,
    )
    traits = eyespot.measure(
        model,
        data_directory / "images",
        output_directory / f"{data_directory.name}.csv",
        marks=marks_path,
        palette=6,
    )
    annotated_files = [
        image["file_name"] for image in json.loads(marks_path.read_bytes())["images"]
    ]
    return (
        model,
        pd.read_csv(data_directory / "labels.csv").merge(traits, on="file").set_index("file"),
        annotated_files,
    )


def evaluate_guppies(data_directory: Path, output_directory: Path) -> list[dict]:
    """Correlate measured colour areas, and a CIELAB k-means baseline, with published values."""
    _, table, annotated_files = fit_and_measure(
        data_directory, output_directory, group_column="fish"
    )
    images = [
        Photo.from_path(data_directory / "images" / file).decode_rgba() for file in table.index
    ]
    colours = [srgb_to_lab(image[image[..., 3] > 127][:, :3]) for image in images]
    k_means = KMeans(6, n_init=8, random_state=0).fit(np.concatenate([lab[::8] for lab in colours]))
    fractions = np.array(
        [np.bincount(k_means.predict(lab), minlength=6) / len(lab) for lab in colours]
    )
    lightness, *ab_channels = k_means.cluster_centers_.T
    table["orange_plain"] = fractions[:, np.hypot(*ab_channels).argmax()]
    table["black_plain"] = fractions[:, lightness.argmin()]
    held_out = table[~table.fish.isin(table.fish[annotated_files])]
    return [
        {
            "colour": colour,
            "photographs": len(held_out),
            "fish": held_out.fish.nunique(),
            "eyespot_r": held_out[f"{colour}_share"].corr(held_out[f"{colour}_percent"]),
            "cielab_k_means_r": held_out[f"{colour}_plain"].corr(held_out[f"{colour}_percent"]),
            "eyespot_mean_percent": 100 * held_out[f"{colour}_share"].mean(),
            "published_mean_percent": held_out[f"{colour}_percent"].mean(),
        }
        for colour in ("orange", "black")
    ]


def evaluate_satyrs(model: Model, table: pd.DataFrame, annotated_files: list[str]) -> list[dict]:
    """Correlate measured eyespot elongation, and a regression on codes, with published values."""
    table = table.assign(
        published=table.spot4_length / table.spot4_width, measured=table.eyespot_4_elongation
    )
    codes = np.asarray(model.collection.arrays["codes"]).reshape(len(table), -1)
    is_known = np.isfinite(table.published)
    predictions = cross_val_predict(
        RidgeCV(np.logspace(-2, 3)),
        codes[is_known],
        table.published[is_known],
        cv=KFold(10, shuffle=True, random_state=0),
    )
    table.loc[is_known, "from_codes"] = predictions
    table = table[is_known & ~table.index.isin(annotated_files)]
    subsets = {"all": table, "test split": table[table.split == "test"]}
    subsets |= {taxon: subset for taxon, subset in table.groupby("taxon") if len(subset) > 1}
    return [
        {
            "specimens": name,
            "count": len(subset),
            "found": int(subset.measured.notna().sum()),
            "eyespot_r": subset.measured.corr(subset.published),
            "from_codes_r": subset.from_codes.corr(subset.published),
            "eyespot_median": subset.measured.median(),
            "published_median": subset.published.median(),
        }
        for name, subset in subsets.items()
    ]


def evaluate_stimuli(model: Model, image_directory: Path, table: pd.DataFrame) -> list[dict]:
    """Enlarge eyespots by AREA_FACTOR, and measure each output file as a new photograph."""
    test_rows = table[table.split == "test"]
    paths = [
        image_directory / file for file in test_rows.sample(STIMULUS_COUNT, random_state=0).index
    ]
    series = eyespot.retouch(model, paths, f"eyespot_area={AREA_FACTOR}x", on_photograph=True)
    ratios, max_distances, changed_fractions = [], [], []
    with tempfile.TemporaryDirectory() as directory:
        for original_path, edited_path in np.reshape(
            eyespot.render(model, series, Path(directory, "out")), (-1, 2)
        ):
            original, edited = (
                load_original_photo(model, path, None, NullProgress())
                for path in (original_path, edited_path)
            )
            ratios.append(
                edited.measurement.trait_values["eyespot_area_px"]
                / original.measurement.trait_values["eyespot_area_px"]
            )
            specimen = original.measurement.specimen
            mark_mask = np.zeros(original.rgba.shape[:2], bool)
            for mark in original.measurement.detected_marks:
                mark_mask[specimen.photo_window][mark.window] |= mark.mask
            changed_mask = (original.rgba != edited.rgba).any(-1)
            max_distances.append(
                ndimage.distance_transform_edt(~mark_mask)[changed_mask].max()
                / original.measurement.trait_values["length_px"]
            )
            changed_fractions.append(changed_mask.sum() / specimen.body_area)
    return [
        {
            "specimens": len(ratios),
            "asked": AREA_FACTOR,
            "median": np.median(ratios),
            "least": min(ratios),
            "most": max(ratios),
            "within_15_percent": int((np.abs(np.divide(ratios, AREA_FACTOR) - 1) <= 0.15).sum()),
            "furthest_change_in_wingspans": max(max_distances),
            "median_share_of_body_changed": np.median(changed_fractions),
        }
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="the directory for the runs")
    arguments = parser.parse_args()
    write_results("traits-guppies", evaluate_guppies(arguments.data / "guppies", arguments.out))
    directory = arguments.data / "satyrs"
    model, table, annotated_files = fit_and_measure(
        directory, arguments.out, label_columns=["taxon"]
    )
    write_results("traits-satyrs", evaluate_satyrs(model, table, annotated_files))
    write_results("traits-stimuli", evaluate_stimuli(model, directory / "images", table))
    write_results(
        "traits-verdict", json.loads((arguments.out / "satyrs/report/verdict.json").read_bytes())
    )


if __name__ == "__main__":
    main()
