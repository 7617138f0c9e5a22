"""Measure confound warnings and adjusted tests when a colour cast correlates with a random group.

    python -m benchmarks.quality.confounds runs/confounds

Each moth is rendered with and without a cast, under randomly varying illumination. One model,
fitted with atlas.remove_light=false, encodes both images. Each trial samples one per moth.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import eyespot
from benchmarks.harness.results import write_results
from catalog.images.codec import encode_image
from catalog.images.colours import linear_to_srgb, srgb_to_linear
from catalog.images.pixels import float_to_uint8, uint8_to_float
from catalog.runtime.atomic import write_bytes
from catalog.synthetic.moths import render_specimen, sample_factors
from serving.model.report_inputs import build_report_inputs
from studies.report.comparison.column_tests import AUTOMATIC_TEST_BUDGET, run_column_test
from studies.report.context import ReportContext, ReportOptions
from studies.statistics.comparison.confounds import ALPHA
from studies.statistics.variables import Variable

MOTH_COUNT, TRIAL_COUNT = 150, 400
CAST_GAINS, LOG_GAIN_STD, BACKGROUND_COLOUR = (1.15, 1, 0.75), 0.03, (0.72, 0.76, 0.8)
CAST_PROBABILITIES = {"80% and 20%": (0.8, 0.2), "none": (0, 0), "all and none": (1, 0)}


def write_moth_photos(directory: Path, has_background: bool) -> None:
    """Write two images of each moth: without the colour cast, then with it."""
    rng = np.random.default_rng(0)
    for index, factors in enumerate(sample_factors(MOTH_COUNT, 0)):
        rgba = uint8_to_float(render_specimen(factors))
        if has_background:
            rgba = np.pad(rgba, ((12, 12), (12, 12), (0, 0)))
            rgba[..., :3] = BACKGROUND_COLOUR + rgba[..., 3:] * (rgba[..., :3] - BACKGROUND_COLOUR)
            rgba[..., 3] = 1
        for has_cast in (0, 1):
            gains = np.exp(
                has_cast * np.log(CAST_GAINS) * rng.uniform(0.7, 1.3)
                + rng.normal(0, LOG_GAIN_STD, 3)
            )
            image = np.dstack([linear_to_srgb(srgb_to_linear(rgba[..., :3]) * gains), rgba[..., 3]])
            write_bytes(
                directory / f"moth{index:03}-{has_cast}.png", encode_image(float_to_uint8(image))
            )


def iter_trial_outcomes(
    context: ReportContext, cast_probabilities: tuple[float, float]
) -> Iterator[list[bool]]:
    """Test random groups, whose images have the cast with `cast_probabilities`.

    Yield whether each trial is significant before adjustment, has a warning, is collinear with a
    condition, and is significant after adjustment.
    """
    rng, files = np.random.default_rng(0), context.inputs.items.files
    assert len(files) == 2 * MOTH_COUNT
    for _ in range(TRIAL_COUNT):
        groups = rng.permutation(MOTH_COUNT) % 2
        values = np.full(len(files), np.nan)
        has_cast = rng.random(MOTH_COUNT) < np.take(cast_probabilities, groups)
        values[2 * np.arange(MOTH_COUNT) + has_cast] = groups
        result = run_column_test(
            context, Variable("group", values, ("a", "b")), [], AUTOMATIC_TEST_BUDGET
        )
        is_significant, is_significant_adjusted = (
            association.level_statistics[:, 4].min() <= ALPHA
            for association in (
                result.association,
                result.adjusted_association or result.association,
            )
        )
        is_collinear = bool(result.confounding.collinear_conditions)
        yield [
            is_significant,
            bool(result.confounding.warning_message),
            is_collinear,
            is_significant_adjusted and not is_collinear,
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    output_directory, rows = parser.parse_args().output_directory, []
    for kind in ("backdrop", "cut-out"):
        if not (image_directory := output_directory / kind / "images").exists():
            write_moth_photos(image_directory, kind == "backdrop")
        settings = {"atlas.remove_light": False, "backbone.name": "ladder", "gan.enabled": False}
        context = ReportContext(
            build_report_inputs(
                eyespot.fit(image_directory, output_directory / kind / "run", settings=settings)
            ),
            ReportOptions(),
        )
        for name, cast_probabilities in CAST_PROBABILITIES.items():
            rates = np.mean([*iter_trial_outcomes(context, cast_probabilities)], 0)
            names = ("plain_significant", "warned", "called_inseparable", "significant_in_the_end")
            rows.append(
                {"moths": kind, "cast": name, "trials": TRIAL_COUNT}
                | dict(zip(names, rates, strict=True))
            )
    write_results("confounds", rows)


if __name__ == "__main__":
    main()
