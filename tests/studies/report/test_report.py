"""End-to-end tests of the report, from the command line to a browser."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from html import unescape
from types import SimpleNamespace
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pytest
from playwright.sync_api import sync_playwright
from scipy import stats
from typer.testing import CliRunner

from catalog.labels.label_matrix import LabelMatrix
from catalog.runtime.errors import UserError
from catalog.runtime.progress import NullProgress
from cluster.pipeline.stages.report import ReportStage
from eyespot.command import app
from serving.model.report_inputs import build_report_inputs
from studies.report.build import write_report
from studies.report.context import ReportContext, ReportOptions
from studies.report.inputs import ReplicateFit

TORCH_IMPORT_PROBE = (
    "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); "
    "from eyespot.command import main; main()"
)
SPECIAL_VALUES = ("<b>x</b>", "=1+1", "$a^$ 蝶")


def read_table_rows(directory, name):
    with (directory / "tables" / f"{name}.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_page_text(directory):
    return unescape((directory / "index.html").read_text("utf-8"))


@pytest.fixture(scope="module")
def label_table(model, tmp_path_factory):
    """An extra label table for the fitted images, in which `success` is correlated with z1_0."""
    path = tmp_path_factory.mktemp("study") / "mating.csv"
    items, codes = model.collection.items, model.collection.arrays["codes"]
    noise = np.random.default_rng(0).normal(size=(len(items), 2))
    lines = [
        f"{file},{codes[row, 0, 0] / codes[:, 0, 0].std() + noise[row, 0] / 2:.4f},"
        f"{noise[row, 1]:.4f},{SPECIAL_VALUES[row % 3]},pond {row // 8},{row // 8 % 2}"
        for row, file in enumerate(items.files)
    ]
    header = "file,success,length,<i>site</i>,pond,treated"
    path.write_text("\n".join([header, *reversed(lines)]), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def full_report(run, label_table, tmp_path_factory):
    """The full report of a copied model directory, built without importing torch."""
    model_directory = shutil.copytree(run / "model", tmp_path_factory.mktemp("shared") / "moths")
    arguments = ["--labels", label_table, "--label-column", "<i>site</i>", "--test", "Success"]
    arguments += ["--covariate", "length", "--factor", "span", "--factor", "hue", "--sample", "40"]
    arguments += ["--replicate", run]
    command = [sys.executable, "-c", TORCH_IMPORT_PROBE, "report", model_directory, *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    assert process.stdout.endswith("index.html\nFalse\n")
    return model_directory / "report"


def test_code_descriptions_and_self_replicate_stability(full_report, model):
    first_row = read_table_rows(full_report, "meanings-of-z1")[0]
    assert (first_row["code"], first_row["a higher value"]) == ("z1_0", model.meanings()[0].change)
    assert float(first_row["r"]) ** 2 > 0.7
    levels = read_table_rows(full_report, "stability-of-the-levels")
    assert [(row["images"], row["found again"]) for row in levels] == [("160", "10")] * 4
    assert "has identical codes" in read_page_text(full_report)


def test_replicate_with_different_images_is_rejected(model, tmp_path):
    replicate = ReplicateFit("other", ["a.png", "moth0000.png"], np.zeros((2, 4, 10)))
    with pytest.raises(UserError, match="other shares 1 file names with this model"):
        write_report(
            build_report_inputs(model),
            ReportOptions(replicates=[replicate]),
            tmp_path,
            NullProgress(),
        )


def test_page_loads_all_figures_offline_and_escapes_labels(full_report):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("There is no chromium on PATH.")
    page_url, requests, errors = (full_report / "index.html").as_uri(), [], []
    with sync_playwright() as playwright:
        browser_flags = ["--disable-background-networking"]
        page = playwright.chromium.launch(executable_path=chromium, args=browser_flags).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(page_url)
        widths = page.locator("img").evaluate_all(
            "images => images.map(image => image.naturalWidth)"
        )
        links = page.locator(".files a").evaluate_all(
            "links => links.map(a => a.getAttribute('href'))"
        )
        cells = page.locator("td").all_text_contents()
        assert page.locator("i, td b").count() == 0
        assert not page.locator("#maps-by-i-site-i").is_visible()
        page.locator("label").get_by_text("<i>site</i>", exact=True).last.click()
        assert page.locator("#maps-by-i-site-i").is_visible()
    assert ([url for url in requests if not url.startswith("data:")], errors) == ([page_url], [])
    assert len(widths) == len(list(full_report.glob("figures/[!.]*"))) > 40
    assert min(widths) > 0
    assert {full_report / unquote(link) for link in links} == set(full_report.glob("*/[!.]*"))
    assert {"<b>spotted</b>", "<i>site</i>", "moth0004b.png"} <= set(cells)
    legend = (full_report / "figures" / "maps-by-i-site-i.svg").read_text("utf-8")
    assert ">&lt;b&gt;x&lt;/b&gt;<" in legend
    assert ">$a^$ 蝶<" in legend
    sites = {row["<i>site</i>"] for row in read_table_rows(full_report, "maps-by-i-site-i")}
    assert sites == {"<b>x</b>", "'=1+1", "$a^$ 蝶"}


def test_extra_column_is_joined_by_file_and_tested(full_report):
    code_rows = read_table_rows(full_report, "test-of-success-by-code")
    assert max(code_rows, key=lambda row: abs(float(row["correlation"])))["code"] == "z1_0"
    assert float(code_rows[0]["low"]) < 2 / np.sqrt(5) < float(code_rows[0]["high"])
    assert float(read_table_rows(full_report, "test-of-success-by-level")[0]["p"]) == 1e-4
    assert "random sample of 40 of the 160" in read_page_text(full_report)


def test_attributions_sum_to_code_change(full_report):
    rows = read_table_rows(full_report, "completeness-of-the-evidence")
    sums, changes = np.array([list(row.values())[1:] for row in rows], float).T
    assert np.abs(sums - changes).sum() < 0.02 * np.abs(changes).sum()


def test_fit_report_is_brief_and_history_omits_paths(run, specimens):
    page = read_page_text(run / "report")
    assert "This is the brief report" in page
    assert "Training curves of finetune" in page
    assert str(specimens[1].parent) not in (run / "model" / "training.json").read_text("utf-8")


def test_verdict_precedes_overview_and_reconstructions_are_named(run, model):
    checks = {
        check["check"]: check for check in json.loads((run / "report/verdict.json").read_text())
    }
    assert (checks["detail"]["status"], checks["files"]["status"]) == ("warning", "warning")
    assert "cannot compare small markings" in checks["detail"]["message"]
    assert "larger ladder.size" in checks["detail"]["message"]
    verdict, body = read_page_text(run / "report").split(">Overview</h2>")
    assert all(phrase in verdict for phrase in ("trusted for", "Warning (detail)", "to do next"))
    assert "<dt>Codes:" in verdict and "<dt>Codes:" not in body
    items = model.collection.items
    files = [
        row["file"] for row in read_table_rows(run / "report", "originals-and-reconstructions")
    ]
    assert [items.split[items.files.index(file)] for file in files] == ["validation"] * 4
    for name in ("originals-and-reconstructions", "reconstructions"):
        assert files[0] in (run / "report" / "figures" / f"{name}.svg").read_text("utf-8")


def test_differences_are_localised_to_the_correct_wing(run):
    def read_y_positions(label):
        rows = read_table_rows(run / "report", f"differences-in-{label}-where")[:10]
        assert max(float(row["p_corrected"]) for row in rows) <= 0.05
        return [float(row["atlas_y"]) for row in rows]

    assert max(read_y_positions("colour")) < 0.5 < min(read_y_positions("band"))
    verdict = (run / "report" / "verdict.json").read_text("utf-8")
    sizes = {
        label: int(size)
        for label, size in re.findall(r"For “(\w+)”.*?scale of spots (\d+)%", verdict)
    }
    assert sizes["spots"] < 10 < sizes["band"] < sizes["colour"]


def test_methods_describe_the_analysis_with_citations(full_report):
    methods = read_page_text(full_report).split(">Methods</h2>")[1].split("Versions.")[0]
    description, references = methods.split("References")
    for phrase in (
        "“success” (numeric) was tested on 160 images, adjusting for “length”",
        "9,999 permutations",
        "InfoGAN (Chen et al. 2016) with 4 categories was trained for 20 steps",
        "pretrained for 10 steps",
        "trained for 200 steps on the real images",
        "instead of 256 × 256",
    ):
        assert phrase in description
    assert "group" not in description and "guide" not in description
    citations = set(re.findall(r"([A-Z][\w-]+)(?: and \w+| et al\.)? (\d{4})", description))
    assert len(citations) > 10
    assert all(re.search(rf"{name} [^<]*\({year}\)", references) for name, year in citations)


def test_quality_without_history_is_measured_on_thumbnails(model):
    inputs = build_report_inputs(model)
    quality = ReportContext(
        replace(inputs, training_history=None), ReportOptions()
    ).reconstruction_quality
    assert quality.validation_psnr == pytest.approx(
        inputs.training_history.quality.validation_psnr, abs=1
    )


@pytest.fixture(scope="module")
def pond_report(run, label_table, tmp_path_factory):
    """A report in which `treated` is constant per pond, and pond is both group and batch."""
    output_directory = tmp_path_factory.mktemp("ponds")
    arguments = ["--labels", label_table, "--test", "treated", "--group-column", "pond", "--brief"]
    arguments += ["--batch-column", "pond", "--out", output_directory]
    return output_directory, CliRunner().invoke(app, ["report", *map(str, [run, *arguments])])


def test_report_and_fit_warn_of_confound(pond_report):
    output_directory, result = pond_report
    warning = "Warning: “treated” and the batch (“pond”) cannot be told apart"
    assert any(line.startswith(warning) for line in result.stderr.splitlines())
    messages = []
    ReportStage.after_run(
        None,
        SimpleNamespace(progress=SimpleNamespace(log_message=messages.append)),
        output_directory,
    )
    assert [message.startswith(warning) for message in messages] == [True]


def test_group_column_tests_group_means(pond_report, model):
    output_directory, result = pond_report
    assert "on 20 group means" in result.stdout
    assert "Images were grouped by “pond”" in read_page_text(output_directory)
    means = model.collection.arrays["codes"][:, 2, 5].reshape(20, 8).mean(1)
    row = read_table_rows(output_directory, "test-of-treated-by-code")[25]
    expected = stats.pearsonr(means, np.arange(20) % 2).statistic
    assert float(row["correlation"]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--test", "spann"], "Did you mean 'span'"),
        (["--test", "id"], "too many classes"),
        (["--test", "span", "--covariate", "span"], "does not vary"),
        (["--covariate", "span"], "--test"),
        (["--specimen", "moth0001.jpg"], "moth0001.png"),
        (["--factor", "colour"], "must be a numeric column"),
        (["--sample", "1000000"], "20,000"),
    ],
)
def test_invalid_option_exits_before_writing_output(run, tmp_path, arguments, message):
    result = CliRunner().invoke(
        app, ["report", str(run), "--out", str(tmp_path / "out"), *arguments]
    )
    assert (result.exit_code, message in result.stderr) == (2, True)
    assert not (tmp_path / "out").exists()


def test_foreign_directory_is_not_overwritten(run, tmp_path):
    (tmp_path / "index.html").write_text("custom")
    assert CliRunner().invoke(app, ["report", str(run), "--out", str(tmp_path)]).exit_code == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["custom"]


def test_copied_report_is_replaced_unless_modified(model, tmp_path):
    inputs, options = (
        replace(build_report_inputs(model), ladder=None, generator=None),
        ReportOptions(brief=True),
    )
    write_report(inputs, options, tmp_path / "first", NullProgress())
    copy = shutil.copytree(tmp_path / "first", tmp_path / "copy", copy_function=shutil.copyfile)
    (copy / "notes.txt").write_text("unrelated file")
    write_report(inputs, options, copy, NullProgress())
    (copy / "figures" / "custom.svg").write_text("custom")
    with pytest.raises(UserError, match=r"figures/custom\.svg changed"):
        write_report(inputs, options, copy, NullProgress())
    assert (copy / "figures" / "custom.svg").read_text() == "custom"


def test_small_report_without_labels_ladder_or_history(model, tmp_path):
    inputs = build_report_inputs(model)
    items = replace(
        inputs.items.take(np.arange(30)), labels=LabelMatrix.create_empty(30), columns=pa.table({})
    )
    minimal_inputs = replace(
        inputs,
        items=items,
        conditions=inputs.conditions.slice(0, 30),
        ladder=None,
        generator=None,
        class_distances=None,
        training_history=None,
    )
    write_report(minimal_inputs, ReportOptions(), tmp_path, NullProgress())
    page = read_page_text(tmp_path)
    assert all(
        phrase in page
        for phrase in (
            "ladder autoencoder was disabled",
            "have no labels",
            "has no training history",
        )
    )
    assert len(read_table_rows(tmp_path, "map-of-perceptual-with-thumbnails")) > 20
    assert not (tmp_path / "codes.csv").exists()
