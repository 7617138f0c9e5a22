"""Tests of the report's handling of edge-case columns and directories, without a fitted model."""

import re
import shutil
from types import SimpleNamespace
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pytest

from catalog.labels.items import TRAIN, Items
from catalog.labels.label_matrix import LabelMatrix
from catalog.runtime.errors import UserError
from catalog.runtime.output_lock import (
    check_files_unmodified,
    list_entry_names,
    record_output_digests,
)
from catalog.sources.dataset import LabelSettings
from studies.report.blocks import TableBlock, TableData
from studies.report.comparison.column_tests import run_column_test
from studies.report.context import ReportContext, ReportOptions
from studies.report.page import write_page
from studies.report.sections.quality import build_reconstruction_section
from studies.report.training_history import (
    RECONSTRUCTIONS_FILE,
    TRAINING_FILE,
    ReconstructionQuality,
    TrainingHistory,
)

ROWS = np.arange(120)
COLUMNS = {
    "length": np.sin(ROWS // 2),
    "side": ROWS % 2,
    "temperature": np.full(120, 25.3),
    "tank": [f"tank {row // 10}" if row >= 20 else None for row in ROWS],
}
TRAINING_HISTORY = TrainingHistory(
    splits={TRAIN: 5000},
    skipped=[],
    settings={},
    versions={},
    curves={},
    classification=None,
    labels_from_gan=False,
    quality=ReconstructionQuality(
        validation_psnr=25,
        pca_psnr=20,
        images=50,
        pca_images=122,
        examples=np.zeros((3, 2, 8, 8, 3), np.uint8),
    ),
)


def build_context(specimens=ROWS, group="", **options):
    files = [f"{row}.png" for row in ROWS]
    items = Items(
        files, LabelMatrix.create_empty(120), pa.table(COLUMNS), specimens, np.full(120, TRAIN)
    )
    codes = np.random.default_rng(0).normal(size=(120, 4, 10))
    ladder = SimpleNamespace(codes=codes, networks=None, code_effects=None)
    inputs = SimpleNamespace(items=items, ladder=ladder, training_history=TRAINING_HISTORY)
    inputs.traits = inputs.conditions = pa.table({})
    inputs.preprocessor = SimpleNamespace(registrar=None, recolouring_notice="")
    return ReportContext(
        inputs, ReportOptions(label_settings=LabelSettings(group_column=group), **options)
    )


def get_method_text(column, **options):
    context = build_context(tests=[column], **options)
    return run_column_test(
        context, context.test_variables[0], context.covariates, (19, 5000)
    ).method_text


def test_constant_covariate_or_factor_is_named_in_error():
    with pytest.raises(UserError, match=r"does not vary among these images\. Remove 'temperature'"):
        get_method_text("length", covariates=["side", "temperature"])
    with pytest.raises(UserError, match=r"must not be a constant column\. Remove temperature"):
        build_context(factors=["length", "temperature"])


def test_images_without_group_are_excluded_and_counted():
    method_text = get_method_text("length", specimens=ROWS // 2, group="tank")
    assert "tested on 100 images" in method_text
    assert "excluded 20 images with no group" in method_text
    assert "50 specimen means were compared" in method_text


@pytest.mark.parametrize(
    ("name", "values", "expected_classes"),
    [
        ("Site no.", ROWS % 3 * 5, ("0", "5", "10")),
        ("host_id", ROWS % 3, ("0", "1", "2")),
        ("site", ROWS / 2, ()),
        ("eggs_per_tank", ROWS % 3, ()),
        ("humid", ROWS % 3, ()),
    ],
)
def test_numbered_classes_are_not_continuous(monkeypatch, name, values, expected_classes):
    monkeypatch.setitem(COLUMNS, name, values)
    context = build_context(tests=[name], covariates=[name])
    for variable in (*context.test_variables, *context.covariates):
        assert variable.classes == expected_classes
        assert [*map(float, variable.list_values())] == values.tolist()


def test_singleton_groups_are_excluded_and_counted():
    method_text = get_method_text("side", specimens=np.where(ROWS < 100, ROWS // 2, ROWS))
    assert "tested on 100 images" in method_text
    assert "excluded 20 images for lack of a comparison" in method_text


def test_page_reports_pca_subsampling():
    texts = [getattr(block, "text", "") for block in build_reconstruction_section(build_context())]
    assert any("only 122 of the 5,000" in text for text in texts)


def test_reconstructions_file_has_default_permissions(tmp_path):
    TRAINING_HISTORY.save_history(tmp_path)
    assert (tmp_path / RECONSTRUCTIONS_FILE).stat().st_mode == (
        tmp_path / TRAINING_FILE
    ).stat().st_mode


def test_table_file_names_preserve_unicode_and_match_links(tmp_path):
    titles = ["By 性別", "By लिंग", "By ../#%?x", "蝶" * 200, "蝶" * 201]
    tables = [TableBlock(title, "", TableData(["a"], [[1]])) for title in titles]
    write_page("moths", [("Tables", tables)], "", tmp_path)
    links = re.findall('href="tables/([^"]+)"', (tmp_path / "index.html").read_text("utf-8"))
    stems = ["by-性別", "by-लिंग", "by-x", "蝶" * 40, "蝶" * 40 + "-2"]
    assert all(map(str.isascii, links))
    assert [*map(unquote, links)] == [f"{stem}.csv" for stem in stems]
    assert list_entry_names(tmp_path / "tables") == sorted(map(unquote, links))


def test_modification_check_detects_edits_but_not_copies(tmp_path):
    (tmp_path / "first" / "tables").mkdir(parents=True)
    (tmp_path / "first" / "tables" / "a.csv").write_text("1")
    record_output_digests(tmp_path / "first", ".marker", ["tables"])
    copy = shutil.copytree(tmp_path / "first", tmp_path / "copy", copy_function=shutil.copyfile)
    (copy / "tables" / ".DS_Store").touch()
    check_files_unmodified(copy, ".marker", "report", list_entry_names(copy))
    (copy / "tables" / "a.csv").write_text("2")
    with pytest.raises(UserError, match=r"tables/a\.csv changed"):
        check_files_unmodified(copy, ".marker", "report", list_entry_names(copy))
