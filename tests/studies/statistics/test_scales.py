"""Tests of level scales and code effects, on a decoder of cosines with known frequencies."""

import numpy as np

from studies.statistics.scales import find_dead_codes, measure_code_effects, measure_level_effects

FREQUENCIES = np.array([12, 8, 4, 1]) / 32
AMPLITUDES = np.array([1.0, 1.0, 2.0, 2.0])


def decode_waves(codes):
    """Decode only the first code of each level; the others have no effect."""
    rows = np.cos(2 * np.pi * FREQUENCIES[:, None] * np.arange(32)) * AMPLITUDES[:, None]
    return np.broadcast_to((codes[:, :, 0] @ rows)[:, None, :, None], (len(codes), 8, 32, 3))


def test_level_frequencies_and_variance_fractions_are_recovered():
    codes = np.random.default_rng(0).standard_normal((2000, 4, 10))
    frequencies, variance_fractions = measure_level_effects(decode_waves, codes)
    np.testing.assert_allclose(frequencies, FREQUENCIES, atol=1e-9)
    np.testing.assert_allclose(variance_fractions, [0.1, 0.1, 0.4, 0.4], atol=0.03)


def test_codes_without_effect_are_dead():
    effects = measure_code_effects(
        decode_waves, np.random.default_rng(0).standard_normal((500, 4, 10))
    )
    np.testing.assert_allclose(effects[:, 0], AMPLITUDES**2, rtol=0.2)
    assert (find_dead_codes(effects) == (np.arange(10) > 0)).all()
