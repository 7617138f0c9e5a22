"""Edits to an earlier output are never overwritten, and damage to a manifest is detected."""

import shutil
from pathlib import Path

import pytest

import eyespot
from catalog.runtime.errors import UserError
from catalog.runtime.output_lock import check_files_unmodified
from serving.collection.manifest import write_manifest
from studies.report.build import MARKER_FILE, list_user_modified_files

STORED_DIRECTORY = Path(__file__).parents[2] / "format" / "2"


@pytest.fixture
def stored_model(tmp_path):
    return eyespot.load(shutil.copytree(STORED_DIRECTORY / "model", tmp_path / "model"))


def test_edited_palette_is_renamed_before_it_is_rewritten(stored_model, tmp_path):
    def measure_image():
        image_path = STORED_DIRECTORY / "moth0024.png"
        eyespot.measure(stored_model, image_path, tmp_path / "t.csv", quiet=True)
        return [path.read_text() for path in sorted(tmp_path.glob("t-learned-palette*.csv"))]

    [original] = measure_image()
    assert measure_image() == [original]
    (tmp_path / "t-learned-palette.csv").write_text(edited := original.replace("brown", "rust"))
    assert measure_image() == [edited, original]


@pytest.mark.parametrize("marker", [None, b"", b'{"index.html": '])
def test_report_without_checksums_counts_as_edited(tmp_path, marker):
    (tmp_path / "index.html").write_text("edited")
    if marker is not None:
        (tmp_path / MARKER_FILE).write_bytes(marker)
    assert list_user_modified_files(tmp_path) == ["index.html"]
    with pytest.raises(UserError, match="no recorded checksum"):
        check_files_unmodified(tmp_path, MARKER_FILE, "report", ["index.html"])


def test_interrupted_report_protects_only_added_files(tmp_path):
    for name in (MARKER_FILE, "index.html", ".partial-1-codes.csv", "notes.txt"):
        (tmp_path / name).write_text("incomplete")
    assert list_user_modified_files(tmp_path) == ["notes.txt"]


def test_changed_value_in_manifest_is_detected(stored_model):
    write_manifest(stored_model.directory, stored_model.manifest)
    assert eyespot.load(stored_model.directory).version == stored_model.version
    path = stored_model.directory / "manifest.json"
    path.write_bytes(path.read_bytes().replace(b'"green"', b'"greem"'))
    with pytest.raises(UserError, match=r"manifest\.json is missing or damaged"):
        eyespot.load(stored_model.directory)
