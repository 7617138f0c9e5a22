"""Check the reference pages and interface snapshots against the code."""

import json
from pathlib import Path

import pytest

import public
import reference
import snapshot


def test_reference_pages_are_current():
    for file, text in reference.render_pages().items():
        actual = Path(reference.__file__).with_name(file).read_text("utf-8")
        assert actual == text, f"{file} is out of date: run `make docs`."


def test_public_docstrings_describe_every_parameter():
    for name, function in public.iter_functions():
        description, documented, *_ = reference.parse_docstring(function)
        expected = {parameter.name for parameter in public.get_parameters(function)}
        assert description and {key.lstrip("*") for key in documented} == expected, name


@pytest.fixture(scope="module")
def interface():
    return snapshot.describe_interface()


@pytest.mark.parametrize(
    "file",
    [snapshot.SNAPSHOT_PATH, *snapshot.RELEASE_SNAPSHOT_PATHS],
    ids=lambda file: file.parent.name,
)
def test_interface_is_backward_compatible(file, interface):
    recorded = json.loads(file.read_text("utf-8"))
    assert {"eyespot.fit", "model.search", "eyespot index add", "POST /v1/search"} <= set(recorded)
    # Only a stored config.toml may use these names; tests/format checks its migration.
    for old_name in ("ladder.plenty", "ladder.likeness_weight"):
        recorded["settings"].pop(old_name, None)
    assert list(snapshot.iter_breaking_changes(recorded, interface)) == []


def test_every_format_has_a_release_snapshot():
    formats = sorted(snapshot.TESTS_DIRECTORY.glob("format/[0-9]*"))
    assert [file.parent for file in snapshot.RELEASE_SNAPSHOT_PATHS] == formats


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a, b=1, c=2, *, d=3: 0, []),
        (lambda a=0, b=1: 0, []),
        (None, ["f was removed"]),
        (lambda a: 0, ["f no longer has b"]),
        (lambda a, b=2: 0, ["f: b is no longer by default 1"]),
        (lambda a, b: 0, ["f: b is no longer optional, by default 1"]),
        (lambda a, *, b=1: 0, ["f: b is no longer in place 1"]),
        (lambda a, b=1, *, c: 0, ["f now requires c"]),
    ],
)
def test_snapshot_distinguishes_breaking_changes_from_additions(function, expected):
    old = {"f": snapshot.describe_parameters(lambda a, b=1: 0)}
    new = {"f": snapshot.describe_parameters(function)} if function else {}
    assert list(snapshot.iter_breaking_changes(old, new)) == expected
