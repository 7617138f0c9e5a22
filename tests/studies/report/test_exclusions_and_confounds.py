"""Tests of excluded images and confound adjustment in a report, without a fitted model."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from catalog.labels.items import TRAIN, Items
from catalog.labels.label_matrix import LabelMatrix
from catalog.runtime.errors import UserError
from catalog.sources.dataset import LabelSettings
from studies.report.comparison import phylogeny
from studies.report.comparison.column_tests import run_column_test
from studies.report.context import ReportContext, ReportOptions
from studies.report.exclusions import find_unreliable_rows

ROWS = np.arange(120)
SPECIES = ROWS // 10


def build_context(columns, traits=None, batch_column="", **options):
    files = [f"{row}.png" for row in ROWS]
    items = Items(
        files, LabelMatrix.create_empty(120), pa.table(columns), ROWS, np.full(120, TRAIN)
    )
    codes = np.random.default_rng(0).normal(size=(120, 4, 10))
    inputs = SimpleNamespace(
        items=items,
        ladder=SimpleNamespace(codes=codes, code_effects=None),
        preprocessor=SimpleNamespace(plan=SimpleNamespace(shape_names=[]), registrar=None),
        training_history=None,
        traits=pa.table(traits or {}),
        conditions=pa.table({}),
    )
    settings = LabelSettings(batch_column=batch_column)
    return ReportContext(inputs, ReportOptions(label_settings=settings, **options))


def run_first_test(context):
    return run_column_test(context, context.test_variables[0], context.covariates, (19, 5000))


@pytest.fixture
def build_tree_blocks(tmp_path, monkeypatch):
    """Return a function that builds the phylogenetic section for an `area` trait."""
    tree_path = tmp_path / "tree.tre"
    clades = (f"(s{tip}:1,s{tip + 1}:1):1" for tip in range(0, 12, 2))
    tree_path.write_text(f"[&R]({','.join(clades)});")
    monkeypatch.setattr(phylogeny, "MAX_PERMUTATIONS", 999)
    for name in ("build_phylomorphospace_blocks", "build_convergence_blocks"):
        monkeypatch.setattr(phylogeny, name, lambda *_: [])

    def build_blocks(tested, batch, area):
        columns = {"species": [f"s{tip}" for tip in SPECIES], "tested": tested, "box": batch}
        context = build_context(
            columns, {"area": area}, "box", tests=["tested"], tree_path=tree_path
        )
        return [*phylogeny.build_phylogeny_section(context, [run_first_test(context)])]

    return build_blocks


def get_area_slope(blocks, title):
    data = next(block.data for block in blocks if getattr(block, "title", "") == title)
    return next(row for row in data.rows if row[0] == "area")[data.header.index("slope")]


def test_doubtful_images_are_excluded_and_counted():
    traits = {"area": np.sin(ROWS), "doubtful": (ROWS < 7).astype(int)}
    result = run_first_test(build_context({"side": ROWS % 2}, traits, tests=["side"]))
    assert result.rows.tolist() == ROWS[7:].tolist()
    assert "excluded 7 images with doubtful measurements" in result.method_text


def test_error_counts_doubtful_images():
    traits = {"area": np.sin(ROWS), "doubtful": np.ones(120, int)}
    with pytest.raises(UserError, match="120 images with doubtful measurements"):
        run_first_test(build_context({"side": ROWS % 2}, traits, tests=["side"]))


def test_uncorrected_colours_are_excluded_only_if_others_are_corrected():
    inputs = build_context({"side": ROWS % 2}).inputs
    inputs.conditions = pa.table({"colours_corrected": ROWS >= 3})
    masks = find_unreliable_rows(inputs, inputs.traits)
    assert np.flatnonzero(masks["uncalibrated colours"]).tolist() == [0, 1, 2]
    inputs.conditions = pa.table({"colours_corrected": np.zeros(120, bool)})
    assert not find_unreliable_rows(inputs, inputs.traits)


def test_batches_that_share_no_species_are_removed_from_signal(build_tree_blocks):
    batch = SPECIES // 3
    tables = [
        next(
            block.data.rows[0]
            for block in build_tree_blocks(SPECIES % 2, batch, np.sin(SPECIES) + offset * batch)
            if getattr(block, "title", "") == "Phylogenetic signal by measure"
        )
        for offset in (0, 10)
    ]
    assert tables[0][0] == "area" and tables[1][2] == pytest.approx(tables[0][2])


def test_missing_covariate_is_counted_and_preserves_confound_warning():
    columns = {
        "side": ROWS % 2,
        "box": np.where(ROWS < 40, ROWS // 2 % 2, ROWS % 2),
        "length": np.where(ROWS < 40, np.sin(ROWS), np.nan),
    }
    context = build_context(columns, batch_column="box", tests=["side"], covariates=["length"])
    result = run_first_test(context)
    assert "excluded 80 images with a missing value in “length”" in result.method_text
    assert "the batch (“box”) is correlated with “side”" in result.confound_warning


def test_pgls_is_adjusted_for_batch(build_tree_blocks):
    tested, batch = SPECIES.astype(float), np.isin(SPECIES, [2, 6, 8, 9, 11]).astype(int)
    blocks = build_tree_blocks(tested, batch, 0.5 * tested + 10 * batch)
    assert get_area_slope(blocks, "PGLS of tested by measure") == pytest.approx(0.5)


def test_dimorphism_is_adjusted_for_batch(build_tree_blocks):
    sex, batch = ROWS % 2, np.where(ROWS % 10 < 2, 1 - ROWS % 2, ROWS % 2)
    blocks = build_tree_blocks(np.array(["f", "m"])[sex], batch, 2.0 * sex + 10 * batch)
    assert get_area_slope(blocks, "Dimorphism in tested by measure") == pytest.approx(2)


def test_tree_tests_are_withheld_if_each_species_is_a_batch(build_tree_blocks):
    blocks = build_tree_blocks(SPECIES % 2, SPECIES, np.sin(ROWS))
    texts = " ".join(getattr(block, "text", "") for block in blocks)
    assert "Cannot estimate signal" in texts and "Cannot test “tested” across the tree" in texts
    assert [block.title for block in blocks if hasattr(block, "title")] == ["Means of each species"]


def test_large_calibration_residual_is_excluded_and_counted():
    residuals = np.where(ROWS < 20, 9.0, 1.5)
    context = build_context({"x": np.sin(ROWS)}, {"colour_residual": residuals}, tests=["x"])
    result = run_first_test(context)
    assert result.rows.tolist() == [*range(20, 120)]
    assert "excluded 20 images with a colour calibration residual over 6" in result.method_text
    context = build_context({"x": np.sin(ROWS)}, {"colour_residual": residuals + 9}, tests=["x"])
    with pytest.raises(UserError, match="every image has a colour calibration residual over 6"):
        run_first_test(context)


@pytest.mark.parametrize("is_in_extra_table", [False, True])
def test_specimen_column_is_the_unit_of_tests_without_fitted_groups(is_in_extra_table, tmp_path):
    columns, table_path = {"x": np.sin(ROWS // 4)}, tmp_path / "specimens.csv"
    specimen_ids = [f"m{row // 4}" for row in ROWS]
    rows = (f"{row}.png,{specimen_id}" for row, specimen_id in enumerate(specimen_ids))
    table_path.write_text("\n".join(["file,specimen", *rows]))
    inputs = build_context(
        columns | ({} if is_in_extra_table else {"specimen": specimen_ids})
    ).inputs
    settings = LabelSettings(table=str(table_path) if is_in_extra_table else "")
    context = ReportContext(inputs, ReportOptions(label_settings=settings, tests=["x"]))
    assert context.specimens.tolist() == (ROWS // 4).tolist()
    assert "the test is on 30 group means" in run_first_test(context).method_text


def test_duplicate_in_another_group_is_excluded_and_named():
    inputs = build_context({"x": np.sin(SPECIES), "tank": SPECIES}).inputs
    inputs.items = replace(inputs.items, groups=np.where(ROWS == 119, 0, ROWS))
    options = ReportOptions(label_settings=LabelSettings(group_column="tank"), tests=["x"])
    context = ReportContext(inputs, options)
    assert run_first_test(context).rows.tolist() == [*range(119)]
    assert context.warnings == [
        "Excluded from tests, as duplicates of an image with another 'tank' (1): 119.png."
    ]
