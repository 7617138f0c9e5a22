"""Tests of the transport edits that swap a specimen's label."""

import numpy as np

from catalog.synthetic.moths import PATCH_COLOURS
from studies.stimuli import edits, series
from studies.stimuli.edits import TransportEdit


def test_transport_changes_only_the_differing_factor(monkeypatch):
    """Codes are rotated factors. Only the first factor differs, in mean and standard deviation."""
    monkeypatch.setattr(edits, "RIDGE_FRACTION", 0)
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.normal(size=(40, 40))).Q
    source, target = rng.normal(size=(2, 40_000, 40))
    target[:, 0] = 5 + 0.25 * target[:, 0]
    edited = TransportEdit.fit_transport(source @ rotation, target @ rotation)(
        (source[:9] @ rotation).reshape(9, 4, 10)
    )
    expected = np.column_stack([5 + 0.25 * source[:9, 0], source[:9, 1:]])
    np.testing.assert_allclose(edited.reshape(9, 40) @ rotation.T, expected, atol=0.15)


def test_reverse_edit_is_inverse_for_small_groups():
    source, target, codes = np.split(np.random.default_rng(0).normal(size=(9, 4, 10)), [1, 4])
    forward, reverse = (
        TransportEdit.fit_transport(source, target),
        TransportEdit.fit_transport(target, source),
    )
    np.testing.assert_allclose(reverse(forward(codes)), codes, atol=1e-4)
    np.testing.assert_allclose(forward(codes, 0.5), (codes + forward(codes)) / 2, atol=1e-5)
    np.testing.assert_allclose(
        TransportEdit.fit_transport(source, target[:1])(codes),
        codes + target[0] - source,
        atol=1e-5,
    )


def test_decoded_swap_has_target_colour(model, paths):
    colours = model.collection.items.columns["colour"].to_pylist()
    red_paths = [path for path, colour in zip(paths, colours, strict=True) if colour == "red"][:10]
    endpoints = np.array(
        [swap.codes[[0, -1]] for swap in series.build_swap_series(model, red_paths, "red", "blue")]
    )
    before, after = (model.decode(endpoints[:, end]) for end in (0, 1))
    towards_blue = np.subtract(PATCH_COLOURS["blue"], PATCH_COLOURS["red"])
    assert ((before - before.mean(-1, keepdims=True)).mean((1, 2)) @ towards_blue < 0).all()
    assert ((after - after.mean(-1, keepdims=True)).mean((1, 2)) @ towards_blue > 0).all()
