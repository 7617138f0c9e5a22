"""The summary, warnings and contact sheet of `eyespot inspect`."""

import numpy as np
import pytest
from PIL import Image

from catalog.preprocessing import inspection
from catalog.preprocessing.duplicates import find_cross_split_duplicates
from catalog.preprocessing.inspection import inspect_dataset, write_inspection_sheet
from catalog.runtime.errors import UserError
from catalog.runtime.progress import NullProgress
from catalog.sources.dataset import LabelSettings
from image_encoders import SAMPLE_RGB, encode_all_formats, encode_tiff


def write_random_image(path, seed, side=96):
    path.parent.mkdir(parents=True, exist_ok=True)
    blobs = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    Image.fromarray(blobs).resize((side, side), Image.Resampling.BICUBIC).save(path)


def test_summary_warnings_and_contact_sheet(tmp_path, monkeypatch):
    root = tmp_path / "images"
    for seed in range(5):
        write_random_image(root / f"train/cat/{seed}.png", seed)
    write_random_image(root / "train/dog/5.png", 5)
    write_random_image(root / "train/loose.png", 6)
    write_random_image(root / "test/cat/same.png", 0)
    write_random_image(root / "test/cat/smaller.jpg", 1, side=64)
    write_random_image(root / "test/dog/new.png", 7)
    (root / "test/cat/empty.png").touch()
    result = inspect_dataset(root, LabelSettings(), NullProgress())
    assert result.build_summary() == {
        "images": 10,
        "skipped": [{"file": "test/cat/empty.png", "reason": "the file is empty"}],
        "labels": {"cat": 7, "dog": 2},
        "unlabelled": 1,
    }
    duplicate_warning, rare_label_warning = result.warnings[-2:]
    assert (
        "(2): test/cat/same.png (test) and train/cat/0.png (train), test/cat/smaller"
        in duplicate_warning
    )
    assert "specimens: dog (1)." in rare_label_warning
    write_inspection_sheet(result, tmp_path / "all.png")
    monkeypatch.setattr(inspection, "MAX_CONTACT_SHEET_IMAGES", 3)
    write_inspection_sheet(result, tmp_path / "few.png")
    with (
        Image.open(tmp_path / "all.png") as full_sheet,
        Image.open(tmp_path / "few.png") as sampled_sheet,
    ):
        assert sampled_sheet.height < 0.6 * full_sheet.height


def test_single_unlabelled_image(tmp_path):
    write_random_image(tmp_path / "a.png", 0)
    result = inspect_dataset(tmp_path / "a.png", LabelSettings(), NullProgress())
    assert result.build_summary() == {"images": 1, "skipped": [], "labels": {}, "unlabelled": 1}
    write_inspection_sheet(result, tmp_path / "sheet.png")
    (tmp_path / "a.png").write_text("not an image")
    with pytest.raises(UserError, match="None of the images"):
        inspect_dataset(tmp_path / "a.png", LabelSettings(), NullProgress())


def test_injected_cross_split_duplicates_are_found():
    rng = np.random.default_rng(0)
    thumbnails = rng.integers(5, 250, (2000, 16, 16, 3), np.uint8)
    thumbnails[1500:1520] = thumbnails[:20] + rng.integers(0, 5, (20, 16, 16, 3), np.uint8)
    thumbnails[30] = thumbnails[31]
    split = np.array(["train"] * 1500 + ["test"] * 500)
    assert find_cross_split_duplicates(thumbnails, split) == [
        (1500 + row, row) for row in range(20)
    ]


def test_all_formats_are_read_and_unused_data_is_reported(tmp_path):
    infrared = encode_tiff(
        SAMPLE_RGB[..., [0, 1, 2, 0]], photometric="rgb", extrasamples=["unspecified"]
    )
    for name, data in (encode_all_formats() | {"ir1.tif": infrared, "ir2.tif": infrared}).items():
        (tmp_path / name).write_bytes(data)
    result = inspect_dataset(tmp_path, LabelSettings(), NullProgress())
    assert (len(result.items), result.skipped) == (12, [])
    assert result.warnings == [
        "Each of ir1.tif, ir2.tif: channels that are neither colour nor alpha are not used (4).",
        "j.dng: raw is developed without auto-brightness, so it is darker than the camera's JPEG.",
    ]
