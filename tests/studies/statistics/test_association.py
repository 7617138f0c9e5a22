"""Tests of the permutation tests against closed forms and synthetic effects."""

import numpy as np
import pytest
from scipy import stats

from catalog.runtime.errors import UserError
from studies.statistics.association import compute_association, compute_trait_angles


def run_association(codes, design, covariates=None, groups=None, **options):
    count = len(codes)
    return compute_association(
        codes,
        np.reshape(design, (count, -1)).astype(float),
        np.zeros((count, 0)) if covariates is None else np.reshape(covariates, (count, -1)),
        np.arange(count) if groups is None else groups,
        **{"permutation_count": 99} | options,
    )


def compute_residuals(values, *columns):
    inputs = np.column_stack([np.ones(len(values)), *columns])
    return values - inputs @ np.linalg.lstsq(inputs, values)[0]


def test_numeric_variable_matches_least_squares_and_f_test():
    rng = np.random.default_rng(0)
    codes, length = rng.normal(size=(80, 2, 10)), rng.normal(size=80)
    success = 0.4 * codes[:, 1, 3] + length + rng.normal(size=80)
    result = run_association(codes, success, length, permutation_count=4999)
    for level in range(2):
        reduced_rss, full_rss = (
            np.square(compute_residuals(success, length, *predictors)).sum()
            for predictors in ([], [codes[:, level]])
        )
        adjusted_r2 = 1 - (full_rss / 68) / (reduced_rss / 78)
        assert result.level_statistics[level, 0] == pytest.approx(max(adjusted_r2, 0), abs=1e-6)
        p = stats.f.sf((reduced_rss - full_rss) / 10 / (full_rss / 68), 10, 68)
        assert result.level_statistics[level, 3] == pytest.approx(p, abs=0.025)
    partial = stats.pearsonr(
        compute_residuals(success, length), compute_residuals(codes[:, 1, 3], length)
    )
    assert result.code_statistics[13, 0] == pytest.approx(partial.statistic)
    np.testing.assert_allclose(
        result.code_statistics[13, 1:3], partial.confidence_interval(), atol=0.08
    )
    assert (result.code_statistics[:, 4] >= result.code_statistics[:, 3]).all()
    assert result.code_statistics[:, 4].argmin() == 13


def test_classes_match_anova_and_dead_code_has_no_effect():
    rng = np.random.default_rng(1)
    codes, classes = rng.normal(size=(90, 2, 10)), np.arange(90) % 3
    codes[:, 0, 2] += classes == 1
    codes[:, 1, 9] = 0.5
    result = run_association(codes, np.eye(3)[classes], permutation_count=1999)
    f, p = stats.f_oneway(*(codes[classes == label].reshape(30, 20)[:, :19] for label in range(3)))
    np.testing.assert_allclose(result.code_statistics[:19, 3], p, atol=0.04)
    assert result.code_statistics[2, 0] == pytest.approx(2 * (f[2] - 1) / (2 * f[2] + 87))
    assert result.code_statistics[19].tolist() == [0, 0, 0, 1, 1]


def test_covariate_removes_confounded_association():
    rng = np.random.default_rng(2)
    codes, length = rng.normal(size=(200, 1, 10)), rng.normal(size=200)
    codes[:, 0, 0] += 2 * length
    success = length + rng.normal(size=200)
    assert run_association(codes, success).level_statistics[0, 3] == 0.01
    assert run_association(codes, success, length).level_statistics[0, 3] > 0.05


def test_grouping_controls_false_positives_of_repeated_photographs():
    rng, groups = np.random.default_rng(3), np.arange(120) // 4
    grouped, naive = [], []
    for _ in range(60):
        codes = rng.normal(size=(30, 1, 4))[groups] + 0.3 * rng.normal(size=(120, 1, 4))
        sex = rng.permutation(np.arange(30) % 2)[groups]
        grouped.append(run_association(codes, sex, groups=groups).level_statistics[0, 3])
        naive.append(run_association(codes, sex).level_statistics[0, 3])
    assert stats.kstest(grouped, "uniform").pvalue > 0.05
    assert np.mean(np.less_equal(naive, 0.05)) > 0.5


def test_within_group_variable_matches_paired_t_test():
    rng, groups, side = np.random.default_rng(4), np.arange(60) % 30, np.arange(60) // 30
    codes = 5 * rng.normal(size=(30, 1, 2))[groups] + rng.normal(size=(60, 1, 2))
    codes[:, 0, 0] += 0.5 * side
    result = run_association(codes, side, groups=groups, permutation_count=3999)
    assert result.is_within_groups
    paired = stats.ttest_rel(codes[30:, 0], codes[:30, 0]).pvalue
    np.testing.assert_allclose(result.code_statistics[:, 3], paired, atol=0.025)


def test_specimen_is_the_unit_within_groups():
    rng, fish = np.random.default_rng(5), np.arange(120) // 3
    codes, length = rng.normal(size=(120, 1, 10)), rng.normal(size=40)[fish]
    result = run_association(codes, length, groups=fish // 10, specimens=fish)
    assert (result.unit_count, result.is_within_groups) == (40, True)


def test_constant_covariate_does_not_affect_result():
    rng = np.random.default_rng(7)
    codes, length = rng.normal(size=(160, 1, 10)), rng.normal(size=160)
    codes[:, 0, 0] += 2 * length
    success = length + rng.normal(size=160)
    for constant in (25.3, 0.1, 7.7, 22.1):
        result = run_association(codes, success, np.column_stack([length, np.full(160, constant)]))
        np.testing.assert_allclose(
            result.code_statistics,
            run_association(codes, success, length).code_statistics,
            atol=1e-9,
        )


def test_specimen_is_the_unit_when_groups_cross_or_split_it():
    rng, (fish, day) = np.random.default_rng(8), np.divmod(np.arange(240), 4)
    codes = rng.normal(size=(60, 1, 4))[fish] + 0.4 * rng.normal(size=(240, 1, 4))
    expected = run_association(codes.reshape(60, 4, 1, 4).mean(1), np.arange(60) % 2)
    for groups in (day, np.arange(240) // 2):
        result = run_association(codes, fish % 2, groups=groups, specimens=fish)
        assert (result.unit_count, result.is_within_groups) == (60, False)
        np.testing.assert_allclose(result.code_statistics, expected.code_statistics, atol=1e-9)


def test_specimen_in_two_groups_is_rejected_unless_paired():
    codes, fish = np.random.default_rng(9).normal(size=(240, 1, 4)), np.arange(240) // 4
    tank = np.where(np.arange(240) == 6, 5, fish // 10)
    names = [f"{row}.png" for row in range(240)]
    with pytest.raises(UserError, match=r"^4\.png and 6\.png show one specimen"):
        run_association(codes, fish % 2, groups=tank, specimens=fish, image_names=names)
    result = run_association(codes, np.arange(240) % 2, groups=tank, specimens=fish)
    assert (result.image_count, result.is_within_groups) == (239, True)


@pytest.mark.parametrize("has_tanks", [False, True])
def test_false_positive_rate_with_unbalanced_photograph_counts(has_tanks):
    rng, fish = np.random.default_rng(10), np.repeat(np.arange(60), [1] * 30 + [8] * 30)
    groups, p_values = fish % 3 if has_tanks else fish, []
    for seed in range(100):
        codes = rng.normal(size=(270, 4, 10)) + 0.5 * rng.normal(size=(60, 4, 10))[fish]
        p_values += (
            run_association(codes, fish < 15, groups=groups, specimens=fish, seed=seed)
            .level_statistics[:, 3]
            .tolist()
        )
    assert 0.02 < np.mean(np.less_equal(p_values, 0.05)) < 0.08


def test_small_groups_are_dropped_unless_they_form_a_class():
    fish = np.repeat(np.arange(60), [1] * 3 + [4] * 57)
    codes = np.random.default_rng(11).normal(size=(len(fish), 1, 4))
    balanced, rare = (
        run_association(codes, design, groups=fish) for design in (fish % 2, fish < 3)
    )
    assert (balanced.unit_count, balanced.image_count, rare.unit_count, rare.image_count) == (
        57,
        228,
        60,
        60,
    )


def test_few_groups_reduce_dimensions_or_raise():
    codes = np.random.default_rng(6).normal(size=(40, 4, 10))
    tank = np.arange(40) // 4
    assert run_association(codes, tank % 2, groups=tank).dimension_count == 4
    with pytest.raises(UserError, match="too few"):
        run_association(codes, tank // 3 % 2, groups=tank // 3)
    with pytest.raises(UserError, match="does not vary"):
        run_association(codes, tank, 2.0 * tank + 1)


def test_trait_angles_match_code_directions():
    first, second = np.indices((2, 2)).reshape(2, 4).astype(float)
    codes = np.outer(first, [1, 0]) + np.outer(second, [1, 1]) + 7
    traits = np.column_stack([first, second, [np.nan, 1, np.nan, 0]])
    np.testing.assert_allclose(compute_trait_angles(codes, traits)[0], [0, 45, 180], atol=1e-5)
