"""The audit of a collection with injected duplicates and outliers, and its review page."""

import csv

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect

import eyespot
from browser_helpers import assert_passes_axe
from catalog.images.codec import Photo, encode_image
from catalog.images.pixels import composite_uint8_on_white
from eyespot import audit

CROP_FILE_NAME = '=<b>"crop".jpg'


@pytest.fixture(scope="module")
def output_path(tmp_path_factory):
    return tmp_path_factory.mktemp("audit") / "findings.csv"


@pytest.fixture(scope="module")
def findings(run, paths, output_path):
    (added_directory := output_path.with_name("added")).mkdir()
    for name, index in [(CROP_FILE_NAME, 0), ("again.jpg", 7)]:
        moth = Image.fromarray(
            composite_uint8_on_white(Photo.from_path(paths[index]).decode_rgba())
        )
        moth.crop((8 * (index == 0), 0, *moth.size)).save(added_directory / name, quality=60)
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 96, 3), np.uint8)).save(
        added_directory / "noise.png"
    )
    model = eyespot.load(run, collection=output_path.with_name("collection"))
    model.index.add(added_directory)
    return audit(model, output_path, quiet=True)


def test_findings_match_injected_errors_without_false_duplicates(findings, output_path):
    assert findings.iloc[:2, :3].to_numpy().tolist() == [
        ["moth0007.png", "leak", "again.jpg"],
        [CROP_FILE_NAME, "duplicate", "moth0000.png"],
    ]
    assert set(findings.kind[2:]) <= {"label", "outlier"}
    assert findings.file[findings.kind == "outlier"].iloc[0] == "noise.png"
    assert "--group-column" in findings.attrs["notes"][0]
    assert not any("inflates" in note for note in findings.attrs["notes"])
    csv_table = pd.read_csv(output_path)
    assert [*csv_table.columns[:4]] == ["file", "kind", "other", "score"]
    assert csv_table.file[1] == f"'{CROP_FILE_NAME}" and csv_table.score.equals(findings.score)


def test_original_photographs_reveal_duplicates_that_thumbnails_miss(
    findings, run, paths, output_path, monkeypatch
):
    model = eyespot.load(run, collection=output_path.with_name("collection"))
    noise_images = np.random.default_rng(0).integers(
        0, 255, (len(model.collection), 32, 32, 3), np.uint8
    )
    monkeypatch.setattr(
        model.collection, "get_thumbnail", lambda row: encode_image(noise_images[row], ".jpg")
    )
    photo_findings = audit(
        model, images=[paths[0].parent, output_path.with_name("added")], quiet=True
    )
    assert photo_findings.iloc[:2, :3].equals(findings.iloc[:2, :3])


def test_format_1_audit_overwrites_only_audit_outputs(tmp_path, pytestconfig):
    model = eyespot.load(pytestconfig.rootpath / "tests" / "format" / "1" / "model")
    for _ in range(2):
        audit(model, tmp_path / "a.csv", quiet=True)
    for existing_name, output_name in [("b.csv", "b.csv"), ("c.html", "c.csv")]:
        (tmp_path / existing_name).write_text("file,species\n")
        with pytest.raises(
            eyespot.UserError, match=f"{existing_name} exists and is not an audit's output"
        ):
            audit(model, tmp_path / output_name, quiet=True)
        assert (tmp_path / existing_name).read_text() == "file,species\n"


def test_keyboard_decisions_persist_and_download_on_mobile_viewport(page, findings, output_path):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(output_path.with_suffix(".html").as_uri())
    for key in "jfd":
        page.keyboard.press(key)
    page.reload()
    expect(page.get_by_role("status")).to_contain_text("2 to drop")
    crop_choices = page.get_by_role("radiogroup", name=CROP_FILE_NAME).first
    expect(crop_choices.get_by_label("Drop")).to_be_checked()
    page.get_by_role("radiogroup", name="moth0007.png").first.get_by_text("Drop").click()
    with page.expect_download() as download:
        page.get_by_role("button", name="Download decisions").click()
    rows = [*csv.reader(download.value.path().read_text().splitlines())]
    assert {row[2] for row in rows[1:]} == {*findings.id[:2], *findings.other_id[:2]}
    assert {file: decision for file, decision, _ in rows} == {
        "file": "decision",
        "moth0007.png": "drop",
        "again.jpg": "drop",
        f"'{CROP_FILE_NAME}": "drop",
        "moth0000.png": "keep",
    }
    assert page.locator("img").first.evaluate("image => image.naturalWidth") > 50
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert_passes_axe(page)
