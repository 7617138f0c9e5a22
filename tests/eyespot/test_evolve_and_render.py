"""The evolve and render commands."""

import subprocess
import sys

import pytest
from typer.testing import CliRunner

from eyespot.command import app


def invoke_cli(*arguments):
    return CliRunner().invoke(
        app, [str(argument) for argument in arguments], catch_exceptions=False
    )


def test_evolve_and_render_import_neither_torch_nor_ray(run, tmp_path):
    script = (
        "import sys; from eyespot.command import app\n"
        "for line in sys.argv[2:]:\n"
        "    name, *flags = line.split(); app([name, sys.argv[1], *flags], standalone_mode=False)\n"
        "assert not {'torch', 'ray'} & set(sys.modules)"
    )
    lines = [
        "evolve --fitness label:=plain --population 40 --generations 4 --drift 2 --selection 20",
        "render --codes evolution/1-label-plain/last-1.csv",
    ]
    result = subprocess.run(
        [sys.executable, "-c", script, run, *lines], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    row = result.stdout.splitlines()[1].split()
    assert (row[0], row[4]) == ("label:=plain", "yes")
    assert "table_" not in (tmp_path / "stimuli" / "stimuli.csv").read_text()


@pytest.mark.parametrize(
    ("image_count", "arguments", "expected_stems"),
    [
        (0, "--traverse z1_0,z4_9 --steps 2 --film none", "z1_0_0 z1_0_1 z4_9_0 z4_9_1"),
        (2, "--interpolate --steps 2", "interpolation interpolation_0 interpolation_1"),
        (2, "--mix z1 --mix z2", "mixture_0 mixture_1 mixture_2"),
        (1, "--swap <b>spotted</b> =plain", "swap1_0 swap1_1"),
        (1, "", "redrawn_0"),
    ],
)
def test_render_modes_write_expected_files(
    run, paths, tmp_path, image_count, arguments, expected_stems
):
    result = invoke_cli("render", run, *paths[:image_count], *arguments.split(), "--out", tmp_path)
    assert result.exit_code == 0, result.stderr
    assert {path.stem for path in tmp_path.glob("[!.]*")} == {
        *expected_stems.split(),
        "sheet",
        "stimuli",
    }


@pytest.mark.parametrize(
    ("image_count", "arguments", "message"),
    [
        (0, "", "Nothing to render"),
        (2, "--interpolate --mix z1", "cannot be combined"),
        (1, "--mix z1", "takes two IMAGEs"),
        (1, "--strength 2", "It applies to --swap"),
        (0, "--traverse z5", "Unknown code or level"),
        (0, "--traverse z1 --steps 1000000000", "exceed the limit of"),
        (1, "--swap red red", "two different labels"),
        (1, "--swap red bleu", "Did you mean 'blue'"),
        (1, "--background reddish", "not a colour"),
        (1, "--film avi", "Unknown video format"),
    ],
)
def test_invalid_render_input_exits_2_and_writes_nothing(
    run, paths, tmp_path, image_count, arguments, message
):
    result = invoke_cli(
        "render", run, *paths[:image_count], *arguments.split(), "--out", tmp_path / "out"
    )
    assert result.exit_code == 2 and message in result.stderr
    assert not (tmp_path / "out").exists()
