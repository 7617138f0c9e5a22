"""Adjusted tests and maps on simulated photographs whose illuminant is correlated with a class."""

from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from catalog.images.capture_conditions import BACKGROUND_COLOUR_COLUMNS, CONDITIONS_SCHEMA
from catalog.images.colours import linear_to_srgb
from catalog.images.pixels import float_to_uint8
from catalog.labels.items import TRAIN, Items
from catalog.labels.label_matrix import LabelMatrix
from studies.report.comparison.column_tests import add_difference_map, run_column_test
from studies.report.context import ReportContext, ReportOptions

IMAGE_COUNT, SIDE = 300, 16
ROWS = np.arange(IMAGE_COUNT)
CLASSES = ROWS % 2
MARKING, MARKING_WITH_BLUR = np.s_[4:7, 4:7], np.s_[2:9, 2:9]
MOUNT_STDS = [pytest.param(0, marks=pytest.mark.long), 0.15]


def run_simulation(mount_std, marking_gain=1.0, body_gain=(1, 1, 1), seed=0):
    """Test two classes, of which the second is under warmer light and has the given gains.

    `mount_std` is the standard deviation of the background's log reflectance.
    """
    rng = np.random.default_rng(seed)
    light = np.exp(CLASSES[:, None] * (0.2, 0.05, -0.15) + rng.normal(0, 0.15, (IMAGE_COUNT, 3)))
    pattern = rng.uniform(0.5, 1.5, (SIDE, SIDE, 1)) * (0.25, 0.15, 0.08)
    reflectance = pattern * rng.lognormal(0, 0.1, (IMAGE_COUNT, SIDE, SIDE, 3))
    reflectance *= rng.lognormal(0, 0.05, (IMAGE_COUNT, 1, 1, 3))
    reflectance[1::2] *= body_gain
    reflectance[1::2, *MARKING] *= marking_gain
    images = float_to_uint8(linear_to_srgb(reflectance * light[:, None, None]))
    background = 0.3 * light * rng.lognormal(0, mount_std, light.shape)
    conditions = dict.fromkeys(CONDITIONS_SCHEMA.names, [None] * IMAGE_COUNT) | {
        **dict(zip(BACKGROUND_COLOUR_COLUMNS, 255 * linear_to_srgb(background).T, strict=True)),
        "exposure": np.log2(background @ (0.2126, 0.7152, 0.0722) / 0.18),
        "has_backdrop": [True] * IMAGE_COUNT,
    }
    pixels = images.reshape(IMAGE_COUNT, -1) / 255
    codes = np.linalg.svd(pixels - pixels.mean(0), full_matrices=False).U[:, :40]
    inputs = SimpleNamespace(
        items=Items(
            [f"{row}.png" for row in ROWS],
            LabelMatrix.create_empty(IMAGE_COUNT),
            pa.table({"kind": np.take(["a", "b"], CLASSES)}),
            ROWS,
            np.full(IMAGE_COUNT, TRAIN),
        ),
        ladder=SimpleNamespace(
            codes=codes.reshape(-1, 4, 10),
            code_effects=None,
            networks=SimpleNamespace(decode=lambda *_, alpha: np.ones((1, SIDE, SIDE, 4), "f4")),
        ),
        preprocessor=SimpleNamespace(registrar=None),
        load_tiles=lambda rows, _: images[rows],
        training_history=None,
        traits=pa.table({}),
        conditions=pa.table(conditions, CONDITIONS_SCHEMA),
    )
    context = ReportContext(inputs, ReportOptions(tests=["kind"]))
    result = run_column_test(context, context.test_variables[0], [], (199, IMAGE_COUNT))
    return add_difference_map(context, result)


def is_significant(association):
    return association.level_statistics[:, 4].min() <= 0.05


@pytest.mark.parametrize("mount_std", MOUNT_STDS)
def test_illuminant_alone_gives_no_adjusted_difference(mount_std):
    result = run_simulation(mount_std)
    assert is_significant(result.association) and not is_significant(result.adjusted_association)
    assert result.difference_map.significant_fraction == 0
    assert ("overall colour" in result.confound_warning) == bool(mount_std)


@pytest.mark.parametrize("mount_std", MOUNT_STDS)
def test_adjusted_map_contains_only_the_marking(mount_std):
    result = run_simulation(mount_std, marking_gain=0.6)
    significant_mask = result.difference_map.pixel_test.p_values.reshape(SIDE, SIDE) <= 0.05
    assert is_significant(result.adjusted_association) and significant_mask[MARKING].all()
    # A family-wise error rate of 5% allows an occasional isolated position.
    assert significant_mask.sum() - significant_mask[MARKING_WITH_BLUR].sum() <= 1


@pytest.mark.parametrize(("mount_std", "body_gain"), [(0, (1, 1.1, 1)), (0.15, (1, 0.2, 1))])
def test_pigment_that_light_cannot_explain_is_kept(mount_std, body_gain):
    result = run_simulation(mount_std, body_gain=body_gain)
    assert is_significant(result.adjusted_association)
    assert result.difference_map.significant_fraction > 0.9
