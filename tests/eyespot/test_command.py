"""Output and error handling of the command line."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import eyespot
from eyespot.command import app


def invoke_cli(*arguments):
    return CliRunner().invoke(
        app, [str(argument) for argument in arguments], catch_exceptions=False
    )


def read_csv_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.reader(file))


def test_encode_writes_codes_and_metadata_columns(run, model, specimens, paths, tmp_path):
    result = invoke_cli("encode", run, specimens[0], "--out", tmp_path / "codes.csv")
    header, *rows = read_csv_rows(tmp_path / "codes.csv")
    assert "moth0004b.png" in result.stderr
    assert header[:2] + header[40:44] == ["file", "z1_0", "z4_9", "likelihood", "rarity", "colour"]
    assert [(row[0], row[-1]) for row in rows] == [(p.name, f"m{n}") for n, p in enumerate(paths)]
    codes = np.array([row[1:41] for row in rows], float)
    np.testing.assert_allclose(codes, model.encode(paths).reshape(160, 40), atol=1e-5)
    stored_header, *stored_rows = read_csv_rows(run / "report" / "codes.csv")
    assert (stored_header, stored_rows[5][43:]) == (header, rows[5][43:])


def test_classify_writes_label_columns_with_formulas_escaped(run, model, paths, tmp_path):
    invoke_cli("classify", run, paths[2], "--out", tmp_path / "scores.csv")
    header, row = read_csv_rows(tmp_path / "scores.csv")
    assert header == ["file", *model.labels[:-1], "'=plain"]
    np.testing.assert_allclose(np.array(row[1:], float), model.classify(paths[2])[0], atol=1e-6)


def test_search_prints_a_table_or_json(run, paths):
    arguments = ["search", run / "model", paths[0], "-k", 3, "--swap", "green", "red"]
    hits = json.loads(invoke_cli(*arguments, "--json").stdout)
    assert [hit["colour"] for hit in hits] == ["red"] * 3
    lines = invoke_cli(*arguments).stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["file", *(hit["file"] for hit in hits)]


def test_evaluate_scores_the_test_rows(run, specimens):
    scores = json.loads(
        invoke_cli("evaluate", run, specimens[0], "--labels", specimens[1], "--json").stdout
    )
    assert (scores["images"], scores["trained_on"]) == (20, 0)
    assert scores["columns"]["colour"]["images"] == 16
    assert scores["mAP"] > scores["mAP_by_chance"] + 0.3
    assert (
        "commonest_class"
        in invoke_cli("evaluate", run, specimens[0], "--labels", specimens[1]).stdout
    )


def test_inspect_summarises_dataset_and_writes_contact_sheet(specimens, tmp_path):
    arguments = ["inspect", specimens[0], "--labels", specimens[1], "--label-column", "colour"]
    summary = json.loads(invoke_cli(*arguments, "--json").stdout)
    assert (summary["images"], summary["unlabelled"], len(summary["skipped"])) == (160, 16, 1)
    assert "160 images" in invoke_cli(*arguments, "--sheet", tmp_path / "sheet.png").stdout
    assert (tmp_path / "sheet.png").stat().st_size > 10_000


def test_dry_run_writes_nothing(specimens, tmp_path):
    result = invoke_cli(
        "fit", specimens[0], "--out", tmp_path / "run", "--set", "seed=5", "--dry-run"
    )
    assert result.stdout.startswith("seed = 5")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit absent --out new", "no directory"),
        ("fit empty --out new", "no images"),
        ("fit IMAGES --out new --labels TABLE --label-column color", "'colour'"),
        ("fit IMAGES --out new --labels TABLE --group-column tank", "'tank'"),
        ("fit IMAGES --out new --labels absent.csv", "absent.csv"),
        ("fit IMAGES --out new --set ladder.step=1", "'ladder.steps'"),
        ("fit IMAGES --out new --set ladder.steps", "KEY=VALUE"),
        ("fit IMAGES --out new --preset quik", "'quick'"),
        ("fit IMAGES --out new --masks empty", "empty"),
        ("fit IMAGES --out occupied", "thesis.txt"),
        ("fit IMAGES --out occupied/thesis.txt/run", "thesis.txt"),
        ("demo --out occupied", "thesis.txt"),
        ("demo --out RUN", "other images"),
        ("search RUN IMAGE --with gren", "'green'"),
        ("search RUN absent.png", "absent.png"),
        ("search occupied IMAGE", "no model"),
        ("encode RUN IMAGES --out empty", "is a directory"),
        ("serve absent", "no model"),
    ],
)
def test_invalid_input_exits_2_and_writes_nothing(
    arguments, message, run, specimens, paths, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "cluster.pipeline.runner", None)
    (tmp_path / "empty").mkdir()
    (tmp_path / "occupied").mkdir()
    (tmp_path / "occupied" / "thesis.txt").touch()
    placeholders = {"IMAGES": specimens[0], "TABLE": specimens[1], "RUN": run, "IMAGE": paths[0]}
    result = invoke_cli(*(placeholders.get(argument, argument) for argument in arguments.split()))
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["empty", "occupied", "thesis.txt"]


@pytest.mark.parametrize("arguments", [["--help"], ["fit", "absent", "--out", "new"]])
def test_help_and_errors_import_neither_torch_nor_ray(arguments, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "eyespot", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "ray", "mlflow"}


def test_studies_are_imported_lazily():
    script = "import sys, eyespot; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"studies.evolution", "studies.stimuli", "scipy", "matplotlib"} & set(loaded)

    from studies.evolution.experiment import evolve
    from studies.stimuli import series
    from studies.stimuli.render import Look, render

    exports = (eyespot.evolve, eyespot.render, eyespot.Look, eyespot.series)
    assert exports == (evolve, render, Look, series)
    assert set(eyespot.__all__) <= set(dir(eyespot))
    assert not hasattr(eyespot, "absent")


@pytest.mark.parametrize("arguments", [["search"], ["encode", "--out", "codes.csv"]])
def test_quick_commands_do_not_import_scipy_spatial_or_presets(arguments, tmp_path):
    fixture = Path(__file__).parents[1] / "format" / "1"
    arguments = [*arguments, str(fixture / "model"), str(fixture / "moth0000.png")]
    script = (
        f"import sys; from eyespot.command import app; app({arguments}, standalone_mode=False);"
        "assert not {'scipy.spatial', 'cluster.presets'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_sigint_in_c_callback_stops_command():
    script = """
import signal, time, cffi
from eyespot import command

def run_job():
    cffi.FFI().callback("void()", lambda: signal.raise_signal(signal.SIGINT))()
    for _ in range(1000):
        time.sleep(0.01)

job = command.Command("job", run_job)
command.app = lambda prog_name: command._wrap_with_error_handling(job)()
command.main()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (130, "Stopped.\n")
