"""The segment job, from input photographs to output files."""

import csv
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from catalog.images.codec import Photo
from catalog.runtime.errors import UserError
from catalog.runtime.progress import NullProgress
from cluster.pipeline.segmenter import build_segmenter
from eyespot.jobs.segmentation import segment_directory
from serving.model.segmenter import load_segmenter
from trainers.segment.settings import SegmentSettings

MISSING_BACKBONE_SETTINGS = SegmentSettings(backbone="/no/such/backbone")


def write_photograph(path, seed, decoy=False):
    """Write an orange ellipse on grey and return its mask. `decoy` adds a larger blue one."""
    rng = np.random.default_rng(seed)
    y, x = np.indices((96, 144))
    row, column, radius_x, radius_y = rng.uniform((40, 35, 22, 12), (56, 45, 30, 20))
    true_mask = ((x - column) / radius_x) ** 2 + ((y - row) / radius_y) ** 2 < 1
    rgb = rng.normal(rng.uniform(170, 220), 2, (96, 144, 3))
    if decoy:
        rgb[((x - 107) / 27) ** 2 + ((y - 48) / 38) ** 2 < 1] = (40, 70, 200)
    rgb[true_mask] = (220, 110, 20)
    flip = slice(None, None, 1 if seed % 2 else -1)
    write_image(rgb[:, flip].astype(np.uint8), path)
    return true_mask[:, flip]


def write_image(pixels, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, quality=95)


def compute_iou(alpha, true_mask):
    mask = np.array(alpha) > 127
    return (mask & true_mask).sum() / (mask | true_mask).sum()


def segment_plain_background(image_directory, output_directory):
    return segment_directory(
        image_directory, None, output_directory, MISSING_BACKBONE_SETTINGS, NullProgress()
    )


def test_directory_is_segmented_from_plain_background(tmp_path):
    image_directory, output_directory = tmp_path / "photos", tmp_path / "photos" / "cut"
    names = {"a.jpg": "a.jpg.png", "a.png": "a.png.png", "tank 1/é.v2.TIF": "tank 1/é.v2.png"}
    true_masks = {
        file: write_photograph(image_directory / file, seed) for seed, file in enumerate(names)
    }
    write_image(np.full((40, 40, 3), 200, np.uint8), image_directory / "blank.png")
    (image_directory / "broken.jpg").write_bytes(b"not an image")
    segment_plain_background(image_directory, output_directory)
    result = segment_plain_background(image_directory, output_directory)
    assert (result.segmented_count, result.annotated_count) == (3, 0)
    assert [entry.file for entry in result.skipped] == ["blank.png", "broken.jpg"]
    for file, name in names.items():
        mask, rgba = (
            np.array(Image.open(output_directory / subdirectory / name))
            for subdirectory in ("masks", "images")
        )
        assert compute_iou(mask, true_masks[file]) > 0.97
        np.testing.assert_array_equal(rgba[..., 3], mask)
        assert np.median(rgba[true_masks[file]], 0) == pytest.approx((220, 110, 20, 255), abs=3)
    rows = list(csv.DictReader(result.table_path.read_text("utf-8").splitlines()))
    assert {row["file"]: row["mask"] for row in rows[:3]} == {
        file: f"masks/{name}" for file, name in names.items()
    }
    certainties = [float(row["certainty"]) for row in rows[:3]]
    assert certainties == sorted(certainties)
    assert "no specimen differs from the background" in rows[3]["skipped"]
    assert Image.open(result.contact_sheet_path).width > 4 * 160

    (image_directory / "a.png").unlink()
    segment_plain_background(image_directory, output_directory)
    assert [path.name for path in (output_directory / "masks").glob("*.png")] == ["a.png"]


def test_user_files_are_never_overwritten(tmp_path):
    image_directory, output_directory = tmp_path / "images", tmp_path / "out"
    true_mask = write_photograph(image_directory / "a.png", 0)
    for occupied_path, message in [
        (tmp_path, "did not write .images"),
        (image_directory / "a.png", "is a file"),
    ]:
        with pytest.raises(UserError, match=message):
            segment_plain_background(image_directory, occupied_path)
    segment_plain_background(image_directory, output_directory)
    with pytest.raises(UserError, match="is an input"):
        segment_directory(
            image_directory,
            output_directory / "masks",
            output_directory,
            MISSING_BACKBONE_SETTINGS,
            NullProgress(),
        )
    with pytest.raises(UserError, match="is an input"):
        segment_plain_background(output_directory / "images", output_directory)
    write_image(np.roll(true_mask, 3), output_directory / "masks" / "a.png")
    with pytest.raises(UserError, match=r"masks/a\.png changed"):
        segment_plain_background(image_directory, output_directory)
    np.testing.assert_array_equal(
        Image.open(output_directory / "masks" / "a.png"), np.roll(true_mask, 3)
    )
    (output_directory / "masks" / "a.png").rename(output_directory / "mine.png")
    assert segment_plain_background(image_directory, output_directory).segmented_count == 1
    assert (output_directory / "mine.png").exists()


def test_invalid_mask_is_rejected_before_backbone_loads(tmp_path):
    true_mask = write_photograph(tmp_path / "images" / "a.png", 0)
    for mask, message in [(true_mask.T, "a.png is 96 × 144"), (true_mask, "Cannot load")]:
        write_image(mask, tmp_path / "masks" / "a.png")
        with pytest.raises(UserError, match=message):
            segment_directory(
                tmp_path / "images",
                tmp_path / "masks",
                tmp_path / "out",
                MISSING_BACKBONE_SETTINGS,
                NullProgress(),
            )


def test_masks_of_test_images_are_stored_but_not_trained_on(tmp_path, monkeypatch):
    files, example_counts = ["a.png", "b.png", "c.png"], []
    for seed, file in enumerate(files):
        write_image(write_photograph(tmp_path / "images" / file, seed), tmp_path / "masks" / file)

    def train_segmenter(examples, *_):
        example_counts.append(len(examples))
        return SimpleNamespace(size=96)

    trainer = SimpleNamespace(train_segmenter=train_segmenter, export_segmenter=Mock())
    monkeypatch.setitem(sys.modules, "trainers.segment.train", trainer)
    monkeypatch.setitem(sys.modules, "cluster.pipeline.parity", Mock())
    arguments = tmp_path / "images", files, tmp_path / "masks", SegmentSettings(), tmp_path / "out"
    build_segmenter(*arguments, 0, NullProgress(), test_files={"b.png"})
    assert example_counts == [2] and len([*(tmp_path / "out").rglob("*.png")]) == 3
    with pytest.raises(UserError, match="belongs to a test image"):
        build_segmenter(*arguments, 0, NullProgress(), test_files=files)


def test_plain_background_does_not_import_torch(tmp_path):
    write_photograph(tmp_path / "images" / "a.png", 0)
    program = (
        "import sys, pathlib, catalog.runtime.progress, eyespot.jobs.segmentation as job;"
        "job.segment_directory(pathlib.Path('images'), None, pathlib.Path('out'),"
        " job.SegmentSettings(), catalog.runtime.progress.NullProgress());"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_trained_segmenter_ignores_decoy_and_is_relocatable(tmp_path):
    import torch
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    config = Dinov2Config(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=2, patch_size=8, image_size=64
    )
    Dinov2Model(config).save_pretrained(tmp_path / "backbone")
    image_directory = tmp_path / "images"
    true_masks = {
        f"{seed}.png": write_photograph(image_directory / f"{seed}.png", seed, True)
        for seed in range(9)
    }
    for file in list(true_masks)[:4]:
        write_image(true_masks[file], tmp_path / "masks" / file)
    settings = SegmentSettings(backbone=str(tmp_path / "backbone"), size=96, views=16, steps=80)
    build_segmenter(
        image_directory,
        list(true_masks),
        tmp_path / "masks",
        settings,
        tmp_path / "built",
        0,
        NullProgress(),
    )

    segmenter_directory = shutil.move(tmp_path / "built", tmp_path / "moved")
    for name in ("backbone", "masks"):
        shutil.rmtree(tmp_path / name)
    assert not any(
        str(tmp_path).encode() in path.read_bytes() for path in segmenter_directory.rglob("*.*")
    )
    segmenter = load_segmenter(segmenter_directory)
    photos = {file: Photo.from_path(image_directory / file) for file in true_masks}
    scores = [
        compute_iou(segmenter(photo, photo.decode_rgba()).alpha, true_masks[f])
        for f, photo in photos.items()
    ]
    assert scores[:4] == [1] * 4
    assert min(scores[4:]) > 0.9
