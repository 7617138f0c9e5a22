"""Image file discovery."""

import os

import pytest

from catalog.runtime.errors import UserError
from catalog.sources.directory import find_images, get_base_directory
from image_encoders import encode_with_pillow


def create_empty_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_images_are_listed_and_unsupported_formats_are_skipped(tmp_path):
    create_empty_files(
        tmp_path, "b.JPG", "a/蝶 1.tiff", "raw.CR2", "layers.psd", "labels.csv", "Thumbs.db"
    )
    create_empty_files(tmp_path, "._b.JPG", ".cache/c.png", "__MACOSX/d.png", "png")
    files, skipped = find_images(tmp_path)
    assert files == ["a/蝶 1.tiff", "b.JPG", "raw.CR2"]
    assert skipped == [("layers.psd", "PSD cannot be read; convert it to PNG")]


def test_format_is_detected_by_signature_without_known_suffix(tmp_path):
    for name in ("scan", "H.erato_12", "IMG.0012", "a.jpg_original", "b.THM", "c.jpg.part"):
        (tmp_path / name).write_bytes(encode_with_pillow("JPEG"))
    (tmp_path / "README").write_text("BM is the museum.")
    files, skipped = find_images(tmp_path)
    assert files == ["H.erato_12", "IMG.0012", "scan"]
    assert [file for file, reason in skipped if "is JPEG but ends in" in reason] == [
        "a.jpg_original",
        "b.THM",
        "c.jpg.part",
    ]


def test_broken_symlink_is_reported(tmp_path):
    create_empty_files(tmp_path, "sara/a.png")
    (tmp_path / "erato").symlink_to("../disk/erato")
    assert find_images(tmp_path)[1] == [("erato", "it is a broken link to ../disk/erato")]


def test_raw_and_jpeg_pair_counts_as_one_photograph(tmp_path):
    create_empty_files(
        tmp_path, "a.CR2", "A.JPG", "b.nef", "b.dng", "RAW/c.arw", "JPEGs/c.jpg", "x/a.cr2"
    )
    files, skipped = find_images(tmp_path)
    assert files == ["A.JPG", "JPEGs/c.jpg", "b.dng", "x/a.cr2"]
    assert [file for file, _ in skipped] == ["RAW/c.arw", "a.CR2", "b.nef"]
    assert "same shot as A.JPG" in skipped[1].reason


def test_single_file_and_run_directories(tmp_path):
    create_empty_files(tmp_path, "a.png", "run/.eyespot", "run/report/b.png")
    assert find_images(tmp_path)[0] == find_images(tmp_path / "a.png")[0] == ["a.png"]
    assert find_images(tmp_path / "run")[0] == ["report/b.png"]
    assert get_base_directory(tmp_path / "a.png") == get_base_directory(tmp_path) == tmp_path


def test_symlinks_are_followed_once(tmp_path):
    create_empty_files(tmp_path, "root/z/a.png", "elsewhere/b.png")
    for link, target in [("alias", "root/z"), ("out", "elsewhere"), ("z/loop", "root")]:
        (tmp_path / "root" / link).symlink_to(tmp_path / target)
    files, skipped = find_images(tmp_path / "root")
    assert files == ["out/b.png", "z/a.png"]
    assert [file for file, _ in skipped] == ["alias/", "z/loop/"]


def test_non_utf8_name_is_reported_escaped(tmp_path):
    create_empty_files(tmp_path, "a.png")
    try:
        create_empty_files(tmp_path, os.fsdecode(b"caf\xe9.png"))
    except OSError:
        pytest.skip("this file system accepts only UTF-8 names")
    assert find_images(tmp_path)[1] == [("caf\\xe9.png", "its name is not valid UTF-8; rename it")]


def test_missing_images_error_names_cause(tmp_path):
    with pytest.raises(UserError, match="no directory or image"):
        find_images(tmp_path / "absent")
    create_empty_files(tmp_path, "a.czi")
    with pytest.raises(UserError, match=r"no images.*a\.czi \(CZI cannot"):
        find_images(tmp_path)
