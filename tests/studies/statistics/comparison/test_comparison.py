"""Tests of confounds, contrasts and pixelwise maps against synthetic effects and SciPy."""

import io

import numpy as np
import pyarrow as pa
import pytest
from PIL import ExifTags, Image
from scipy import ndimage, stats

from catalog.images.capture_conditions import CONDITIONS_SCHEMA, measure_capture_conditions
from catalog.images.codec import Photo
from studies.statistics.comparison.comparison import Comparison
from studies.statistics.comparison.confounds import analyse_confounding, extract_imaging_conditions
from studies.statistics.comparison.effects import (
    compute_contrasts,
    compute_repeatability,
    compute_trait_associations,
)
from studies.statistics.comparison.pixelwise_test import estimate_spot_diameter, run_pixelwise_test
from studies.statistics.variables import Variable

IMAGE_COUNT = 80
CLASSES, ROWS = np.arange(IMAGE_COUNT) % 2, np.arange(IMAGE_COUNT)


def build_comparison(values=CLASSES, groups=ROWS):
    return Comparison(
        Variable("kind", values * 1.0, ("a", "b")), [], groups, groups, [""] * len(values)
    )


def build_conditions_table(rng, **columns):
    defaults = {
        f"backdrop_{channel}": 200 + rng.normal(0, 3, IMAGE_COUNT)
        for channel in ("red", "green", "blue")
    }
    defaults |= {
        "exposure": rng.normal(0, 0.2, IMAGE_COUNT),
        "sharpness": rng.uniform(0.4, 0.6, IMAGE_COUNT),
    }
    columns = {name: [None] * IMAGE_COUNT for name in CONDITIONS_SCHEMA.names} | defaults | columns
    return pa.table(columns | {"has_backdrop": [True] * IMAGE_COUNT}, CONDITIONS_SCHEMA)


def test_conditions_are_read_from_pixels_and_exif():
    def measure_conditions(blur):
        grey = ndimage.gaussian_filter(np.pad(np.full((40, 40), 0.2), 30, constant_values=1), blur)
        exif, file = Image.Exif(), io.BytesIO()
        exif.update({ExifTags.Base.Make: "Canon", ExifTags.Base.Model: "Canon EOS 5D"})
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "2019:07:04 10:00:00"
        Image.fromarray((grey[..., None] * (118, 118, 200)).round().astype(np.uint8)).save(
            file, "PNG", exif=exif
        )
        photo = Photo.from_bytes(file.getvalue(), "")
        return measure_capture_conditions(photo, photo.decode_rgba())

    sharp = measure_conditions(0)
    assert (sharp["camera"], sharp["date"], sharp["backdrop_blue"]) == (
        "Canon EOS 5D",
        "2019-07-04",
        200,
    )
    assert sharp["sharpness"] == 1 and measure_conditions(3)["sharpness"] < 0.3


def test_colour_cast_is_detected_and_adjustment_controls_false_positives():
    outcomes = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        has_cast = rng.random(IMAGE_COUNT) < 0.2 + 0.6 * CLASSES
        codes = rng.normal(0, 1, (IMAGE_COUNT, 1, 5)) + 2 * has_cast[:, None, None]
        cast_analysis = analyse_confounding(
            build_comparison(),
            extract_imaging_conditions(
                build_conditions_table(rng, backdrop_blue=200.0 - 30 * has_cast)
            ),
        )
        comparisons = (
            build_comparison(),
            build_comparison().add_covariates(cast_analysis.adjustment_covariates),
        )
        null_analysis = analyse_confounding(
            build_comparison(), extract_imaging_conditions(build_conditions_table(rng))
        )
        significant = [
            candidate.compute_association(codes, 199, False).level_statistics[0, 3] <= 0.05
            for candidate in comparisons
        ]
        outcomes.append(
            [
                *significant,
                "light" in cast_analysis.warning_message,
                bool(null_analysis.warning_message),
            ]
        )
    unadjusted_rate, adjusted_rate, warning_rate, false_warning_rate = np.mean(outcomes, 0)
    assert (
        min(unadjusted_rate, warning_rate) > 0.9 and max(adjusted_rate, false_warning_rate) <= 0.125
    )


def test_batch_nested_in_label_is_collinear():
    nested = Variable("museum", CLASSES + 2.0 * (ROWS < 40), tuple("abcd"))
    analysis = analyse_confounding(
        build_comparison(), extract_imaging_conditions(pa.table({}), nested)
    )
    assert (
        "“kind” and the batch (“museum”) cannot be told apart" in analysis.warning_message
        and not analysis.adjustment_covariates
    )
    crossed = analyse_confounding(
        build_comparison(),
        extract_imaging_conditions(pa.table({}), Variable("day", ROWS // 20 * 1.0)),
    )
    assert not crossed.warning_message and len(crossed.adjustment_covariates[0].classes) == 4


def test_contrast_matches_welch_interval_and_hedges_g():
    values = np.random.default_rng(0).normal(0.8 * CLASSES, 1 + CLASSES)
    first, second = values[CLASSES == 0], values[CLASSES == 1]
    welch = stats.ttest_ind(second, first, equal_var=False)
    g = (
        (second.mean() - first.mean())
        / np.sqrt((first.var(ddof=1) + second.var(ddof=1)) / 2)
        * (1 - 3 / 311)
    )
    contrast = compute_contrasts(build_comparison(), values[:, None])[0]
    assert contrast[[0, 3]] == pytest.approx([second.mean() - first.mean(), g])
    assert contrast[[1, 2]] == pytest.approx(welch.confidence_interval(), abs=0.02)


def test_trait_association_ignores_missing_values():
    values = np.random.default_rng(0).normal(0, 1, (IMAGE_COUNT, 4)) * [1, 1e-6, 1, 1]
    values[:, 1] += 2e-6 * CLASSES
    values[:30, 1], values[2:, 3] = np.nan, np.nan
    statistics = compute_trait_associations(build_comparison(), values, 999)
    assert statistics[1, :2] == pytest.approx([50, stats.pearsonr(values[30:, 1], CLASSES[30:])[0]])
    assert (statistics[:, 5] <= 0.05).tolist() == [False, True, False, False]


def test_repeatability_matches_simulated_variance_fraction():
    rng, specimens = np.random.default_rng(0), np.repeat(np.arange(600), np.arange(600) % 4 + 1)
    values = rng.normal(0, 0.8**0.5, 600)[specimens] + rng.normal(0, 0.2**0.5, len(specimens))
    ((repeatability, low, high),) = compute_repeatability(values[:, None], specimens)
    assert low < 0.8 < high and low < repeatability < high < low + 0.07


def test_pixelwise_test_detects_effect_and_controls_false_positives():
    false_positives = []
    for seed in range(40):
        colours = np.random.default_rng(seed).normal(0, 5, (IMAGE_COUNT // 2, 60, 3)).repeat(2, 0)
        classes = ROWS // 2 % 2
        colours[:, :5, 1] += 20 * classes[:, None]
        is_significant = (
            run_pixelwise_test(build_comparison(classes, ROWS // 2), colours, 199).p_values <= 0.05
        )
        assert is_significant[:5].all()
        false_positives.append(is_significant[5:].any())
    assert np.mean(false_positives) <= 0.125


def test_small_single_class_dates_are_collinear():
    days = [f"2020-01-{1 + row % 2 + 2 * (row // 6):02}" for row in ROWS]
    analysis = analyse_confounding(
        build_comparison(),
        extract_imaging_conditions(build_conditions_table(np.random.default_rng(0), date=days)),
    )
    assert "“kind” and date cannot be told apart" in analysis.warning_message


@pytest.mark.parametrize("diameter", [6, 14, 30])
def test_spot_diameter_is_recovered_despite_noise_and_covariate(diameter):
    rng, body_mask = np.random.default_rng(0), np.full((48, 64), True)
    spot = np.hypot(*(np.indices(body_mask.shape) - 23.5)) < diameter / 2
    illumination = CLASSES + rng.normal(size=IMAGE_COUNT)
    images = rng.normal(0, 2, (IMAGE_COUNT, body_mask.size, 3)) + 5 * illumination[:, None, None]
    images[CLASSES == 1, :, 0] += 60 / diameter * spot.ravel()
    adjusted_comparison = build_comparison().add_covariates([Variable("lamp", illumination)])
    assert estimate_spot_diameter(adjusted_comparison, images, body_mask) == pytest.approx(
        diameter, rel=0.15
    )
