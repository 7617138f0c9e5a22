"""Audit checks, on injected duplicates, label errors and outliers."""

import io

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from scipy import ndimage, sparse

from catalog.images.codec import encode_thumbnail
from catalog.labels.items import Items
from catalog.labels.label_matrix import LabelColumn, LabelMatrix
from catalog.runtime.errors import UserError
from catalog.runtime.progress import NullProgress
from index.audit import leaks
from index.audit.checks import AuditInputs, find_label_errors, run_audit_checks
from index.templates import l2_normalise


def make_texture(seed, sigmas=(2, 5, 12)):
    noise = np.random.default_rng(seed).standard_normal((len(sigmas), 96, 128))
    layers = zip(noise, sigmas, strict=True)
    return 6 * sum(10 * sigma * ndimage.gaussian_filter(layer, sigma) for layer, sigma in layers)


def make_image(grey):
    return Image.fromarray((128 + grey).clip(0, 255).astype(np.uint8)).convert("RGB")


def recompress_jpeg(image):
    image.resize((80, 60)).save(file := io.BytesIO(), "JPEG", quality=35)
    return Image.open(file)


def find_duplicates(images, splits=None):
    thumbnails = [encode_thumbnail(np.asarray(image)) for image in images]
    splits = np.zeros(len(images), int) if splits is None else np.array(splits)
    return {
        (finding.row, finding.other_row): finding
        for finding in leaks.find_duplicate_findings(
            thumbnails.__getitem__, splits, False, NullProgress()
        )
    }


def test_transformed_duplicates_are_found_and_crop_is_flagged():
    images = [make_image(make_texture(seed)) for seed in range(8)]
    duplicates = [
        images[1].crop((9, 22, 94, 88)),
        recompress_jpeg(images[2]),
        images[3].transpose(Image.Transpose.FLIP_LEFT_RIGHT).crop((0, 5, 110, 90)),
        images[4].transpose(Image.Transpose.ROTATE_90),
        images[5].point(lambda value: 30 + 0.7 * value),
        images[6],
    ]
    findings = find_duplicates([images[0].crop((20, 0, 128, 80)), *images, *duplicates])
    assert findings.keys() == {(0, 1), *((9 + index, 2 + index) for index in range(6))}
    assert findings[9, 2].reason == "One shows 46% of the other."
    assert "mirrored" in findings[11, 4].reason and findings[14, 7].score == 1


def test_similar_individuals_are_not_duplicates_but_crop_is():
    images = [
        make_image(make_texture(0) + 0.25 * make_texture(seed, [1.5])) for seed in range(1, 41)
    ]
    assert np.corrcoef(np.ravel(images[0]), np.ravel(images[1]))[0, 1] > 0.97
    assert find_duplicates([*images, images[7].crop((14, 4, 121, 83))]).keys() == {(40, 7)}


def test_blank_images_pair_with_training_image_of_same_colour():
    white, grey = (Image.new("RGB", (40, 30), colour) for colour in ("white", "grey"))
    findings = find_duplicates(
        [white] * 50 + [grey, Image.new("RGB", (1, 160))], [2] * 25 + [0] * 27
    )
    assert findings.keys() == {(row, 25) for row in range(50) if row != 25}
    assert [findings[row, 25].kind for row in (0, 26)] == ["leak", "duplicate"]


def make_label_matrix(present, exclusive=True):
    column = LabelColumn(
        name="kind", labels=tuple("abcdef"[: present.shape[1]]), exclusive=exclusive
    )
    return LabelMatrix((column,), sparse.csr_array(present), np.ones((len(present), 1), bool))


def rank_label_errors(features, labels, groups):
    warnings = []
    findings = [
        *find_label_errors(l2_normalise(features.astype(np.float32)), labels, 0, groups, warnings)
    ]
    return sorted(findings, key=lambda finding: -finding.score), warnings


def test_label_error_is_found_despite_other_views_of_specimen():
    # With more features than specimens, a model could memorise a label from another view.
    rng, groups, true_labels = np.random.default_rng(0), np.arange(240) // 4, np.arange(60) % 3
    features = (rng.standard_normal((3, 100))[true_labels] + rng.standard_normal((60, 100)))[groups]
    noisy_labels = np.where(np.arange(60) < 3, (true_labels + 1) % 3, true_labels)[groups]
    noisy_labels[-4:] = 3
    findings, warnings = rank_label_errors(
        features, make_label_matrix(np.eye(4, dtype=bool)[noisy_labels]), groups
    )
    assert {(finding.row, finding.suggested_label) for finding in findings} == {
        (row, "abc"[row // 4]) for row in range(12)
    }
    assert all(
        true_labels[groups[finding.other_row]] == true_labels[groups[finding.row]]
        for finding in findings
    )
    assert warnings[0].endswith("may be misspelt: d.")


def test_missing_and_spurious_tags_rank_first():
    rng = np.random.default_rng(0)
    present = rng.random((400, 5)) < 0.3
    present[:2] = [[1, 1, 0, 0, 0], [1, 0, 0, 0, 0]]
    features = (present - 0.3) @ rng.standard_normal((5, 30)) + 0.5 * rng.standard_normal((400, 30))
    present[0, 1], present[1, 4] = False, True
    findings, _ = rank_label_errors(features, make_label_matrix(present, False), np.arange(400))
    reasons = {finding.row: finding.reason for finding in findings[:2]}
    assert "lacks b" in reasons[0] and "has e" in reasons[1]


def test_unpredictable_labels_are_not_checked():
    rng = np.random.default_rng(0)
    labels = make_label_matrix(np.eye(3, dtype=bool)[rng.choice(3, 150, p=[0.8, 0.15, 0.05])])
    assert rank_label_errors(rng.standard_normal((150, 200)), labels, np.arange(150)) == (
        [],
        ["'kind' was not checked: its labels are not predictable."],
    )


def run_audit(columns, split, group_column=None):
    count, rng = len(split), np.random.default_rng(0)
    files = [f"{'test/' * (name == 'test')}{row}.png" for row, name in enumerate(split)]
    items = Items(
        files, LabelMatrix.create_empty(count), pa.table(columns), np.arange(count), split
    )
    features = 3 + rng.standard_normal((count, 50), np.float32)
    features[-3:] *= np.sign(rng.standard_normal(50))

    def get_thumbnail(row):
        return encode_thumbnail(np.full((8, 8, 3), 4 * row, np.uint8))

    return run_audit_checks(
        AuditInputs(items, get_thumbnail, False, lambda: l2_normalise(features)),
        group_column,
        NullProgress(),
    )


def test_cross_split_specimen_and_clustered_outliers_are_found():
    specimen_ids = ["x", "X", "y", "y", "z", "z", *[None] * 54]
    split = ["test", "train", "train", "validation", "test", "test", *["train", "test"] * 27]
    audit = run_audit({"Specimen ID": specimen_ids}, split)
    assert [(finding.row, finding.other_row) for finding in audit.list_findings("leak")] == [(0, 1)]
    assert "separates 1 images" in audit.warnings[0] and "'Specimen ID'" in audit.warnings[0]
    assert {finding.row for finding in audit.list_findings("outlier")} == {57, 58, 59}


def test_table_splits_are_used_and_skipped_checks_are_reported():
    table = {"fish": ["x", "x", "y"], "split": ["Val", "train", "train"]}
    split = ["validation", "validation", "train"]
    assert [finding.row for finding in run_audit(table, split, "fish").findings] == [0]
    ungrouped = run_audit(table, split)
    assert not ungrouped.findings and "give it as --group-column" in ungrouped.warnings[0]
    assert [warning.split(":")[0] for warning in run_audit({}, split).warnings] == [
        "Leaks were not checked",
        "Labels and outliers were not checked",
    ]
    with pytest.raises(UserError, match="Did you mean 'fish'"):
        run_audit(table, split, "fsh")
