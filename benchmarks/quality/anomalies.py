"""Measure how often procedural moths with an injected anomaly rank among the rarest 5%.

    python -m benchmarks.quality.anomalies RUN

The script fits 1,200 moths, 2% of them anomalous, into RUN, or reuses the model in RUN. It ranks
those moths, and then 2,400 new ones.
"""

import argparse
from pathlib import Path

import numpy as np

import eyespot
from benchmarks.harness.results import write_results
from catalog.images.codec import encode_image
from catalog.runtime.atomic import write_bytes
from catalog.synthetic.moths import (
    FACTOR_NAMES,
    PATCH_COLOURS,
    WING_COLOUR,
    render_specimen,
    sample_factors,
)
from serving.model.model import Model
from studies.statistics.scores import PixelPca
from studies.statistics.typicality import TypicalityModel, compute_reconstruction_errors

ANOMALY_FRACTION, RARE_FRACTION = 0.02, 0.05
SETTINGS = {"atlas.enabled": False, "gan.enabled": False, "ladder.steps": 1000}
HUE_INDEX = FACTOR_NAMES.index("hue")


def _fill_mask(image: np.ndarray, mask: np.ndarray, colour: tuple[float, ...]) -> np.ndarray:
    image[mask, :3] = np.multiply(colour, 255)
    return image


def _match_colour(image: np.ndarray, colour: tuple[float, ...], tolerance: float) -> np.ndarray:
    return np.linalg.norm(image[..., :3] / 255 - colour, axis=-1) < tolerance


def _compute_patch_mask(factors: np.ndarray) -> np.ndarray:
    """Return the mask of the colour patch: the pixels that depend on the hue factor."""
    first, last = (render_specimen(_replace_hue(factors, hue)).astype(int) for hue in (0.1, 0.9))
    return np.abs(first - last).sum(-1) > 200


def _replace_hue(factors: np.ndarray, hue: float) -> np.ndarray:
    return np.where(np.arange(len(factors)) == HUE_INDEX, hue, factors)


def _create_disc_mask(image: np.ndarray, y: float, x: float, radius: float) -> np.ndarray:
    """Return a disc's mask. Lengths are fractions of the height, from the top of the body axis."""
    height, width = image.shape[:2]
    rows, columns = np.ogrid[:height, :width]
    return np.hypot(rows / height - y, (columns - width / 2) / height - x) < radius


def render_purple_patch(factors: np.ndarray) -> np.ndarray:
    return _fill_mask(render_specimen(factors), _compute_patch_mask(factors), (0.7, 0.2, 0.8))


def render_missing_patch(factors: np.ndarray) -> np.ndarray:
    return _fill_mask(render_specimen(factors), _compute_patch_mask(factors), WING_COLOUR)


def render_pale_wings(factors: np.ndarray) -> np.ndarray:
    image = render_specimen(factors)
    return _fill_mask(image, _match_colour(image, WING_COLOUR, 0.1), (0.5, 0.42, 0.35))


def render_torn_wing(factors: np.ndarray) -> np.ndarray:
    image = render_specimen(factors)
    image[_create_disc_mask(image, 0.75, 0.28, 0.16), 3] = 0
    return image


def render_eyespots(factors: np.ndarray) -> np.ndarray:
    image = render_specimen(factors)
    spot_mask = _create_disc_mask(image, 0.63, 0.15, 0.07)
    return _fill_mask(image, spot_mask | spot_mask[:, ::-1], (0.3, 0.9, 0.9))


def render_asymmetric_wings(factors: np.ndarray) -> np.ndarray:
    """Render a moth whose left side has a different patch colour, as in a gynandromorph."""
    image = render_specimen(factors)
    recoloured_image = render_specimen(
        _replace_hue(factors, (factors[HUE_INDEX] + 2 / len(PATCH_COLOURS)) % 1)
    )
    middle = image.shape[1] // 2
    return np.hstack([recoloured_image[:, :middle], image[:, middle:]])


ANOMALY_RENDERERS = {
    "purple_patch": render_purple_patch,
    "no_patch": render_missing_patch,
    "pale_wings": render_pale_wings,
    "torn_wing": render_torn_wing,
    "eyespots": render_eyespots,
    "unequal_sides": render_asymmetric_wings,
}


def generate_dataset(count_per_anomaly: int, seed: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Return moth images, and each image's anomaly name, which is "" for a normal moth."""
    names = [name for name in ANOMALY_RENDERERS for _ in range(count_per_anomaly)]
    names += [""] * (round(len(names) / ANOMALY_FRACTION) - len(names))
    renderers = [ANOMALY_RENDERERS.get(name, render_specimen) for name in names]
    pairs = zip(renderers, sample_factors(len(names), seed), strict=True)
    return [render(factors) for render, factors in pairs], np.array(names)


def fit_model(run_directory: Path, images: list[np.ndarray]) -> Model:
    image_directory = run_directory.with_name(f"{run_directory.name}-images")
    for index, image in enumerate(images):
        write_bytes(image_directory / f"{index:04}.png", encode_image(image))
    return eyespot.fit(image_directory, run_directory, preset="demo", settings=SETTINGS)


def compute_anomaly_scores(
    model: Model, pca: PixelPca, pca_typicality: TypicalityModel, images: np.ndarray
) -> dict[str, np.ndarray]:
    """Return (n,) scores for each method. Higher is more anomalous.

    `pca_typicality` is fitted on the PCA components of the ladder's training images.
    """
    codes = model.encode(images)
    likelihood, rarity = model.typicality(
        codes, compute_reconstruction_errors(images, model.decode(codes))
    ).T
    pca_rarity = pca_typicality.score_codes(pca.encode_images(images))[:, 1]
    return {
        "rarity": rarity,
        "rarity from codes alone": model.typicality(codes)[:, 1],
        "low likelihood": -likelihood,
        "PCA: distance from neighbours": pca_rarity,
        "PCA: worst patch": compute_reconstruction_errors(images, pca.reconstruct_images(images)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--seed", type=int, default=100)
    arguments = parser.parse_args()
    seed, rows = arguments.seed, []
    datasets = {"in the fit": generate_dataset(4, seed), "new": generate_dataset(8, seed + 1)}
    run_directory = arguments.run
    model = (
        eyespot.load(run_directory)
        if (run_directory / "model").exists()
        else fit_model(run_directory, datasets["in the fit"][0])
    )
    pixels = {dataset_name: model.prepare(dataset[0]) for dataset_name, dataset in datasets.items()}
    pca = PixelPca(pixels["in the fit"])
    pca_typicality = TypicalityModel.fit_to_codes(pca.encode_images(pixels["in the fit"]))
    for dataset_name, (_, names) in datasets.items():
        for measure, scores in compute_anomaly_scores(
            model, pca, pca_typicality, pixels[dataset_name]
        ).items():
            is_rare = scores > np.quantile(scores, 1 - RARE_FRACTION)
            row = {"images": dataset_name, "measure": measure, "odd": int((names != "").sum())}
            recalls = {name: is_rare[names == name].mean() for name in ANOMALY_RENDERERS}
            rows.append(row | {"found": is_rare[names != ""].mean()} | recalls | {"seed": seed})
    write_results("oddities", rows)


if __name__ == "__main__":
    main()
