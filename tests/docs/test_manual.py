"""Check the manual's commands, Python and R examples, and links."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from typer.testing import CliRunner

from catalog.synthetic.demo import write_specimens
from eyespot.command import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "deploy" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
GUIDES = ["README.md", "docs/tutorials.md"]
CODE_BLOCK_PATTERN = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
# These start Ray or download weights, and have tests of their own.
PARSE_ONLY_COMMANDS = {"demo", "open", "segment", "serve", "submit", "sweep"}
FAST_ARGUMENTS = {
    "fit": "--dry-run --set backbone.name=ladder",
    "report": "--brief",
    "evolve": "--generations 2 --population 20 --drift 1",
}


def find_code_blocks(page, *languages):
    blocks = CODE_BLOCK_PATTERN.findall((ROOT / page).read_text("utf-8"))
    return [code for language, code in blocks if language in languages]


def find_commands(page):
    text = "".join(find_code_blocks(page, "", "sh", "bash")).replace("\\\n", " ")
    return re.findall(r"(?:^ *|\s-- )(?:[A-Z_]+=\S+ +)*(eyespot [^|>&\n]*)", text, re.MULTILINE)


@pytest.fixture
def working_directory(run, specimens, tmp_path, monkeypatch):
    """The current directory, with the files that the guides refer to."""
    shutil.copytree(specimens[0], tmp_path / "photos")
    shutil.copy(specimens[1], tmp_path / "labels.csv")
    shutil.copytree(run, tmp_path / "runs" / "a")
    write_specimens(tmp_path / "more-photos", 2, seed=1)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run_command(line):
    _, name, *arguments = shlex.split(line, comments=True)
    arguments += shlex.split(FAST_ARGUMENTS.get(name, ""))
    result = CliRunner().invoke(app, [name, *arguments], catch_exceptions=False)
    assert result.exit_code == 0, f"{line}\n{result.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_command_parses(page, parse_command):
    for line in find_commands(page):
        parse_command(line.replace("fit …", "fit photos --out runs/a"))


@pytest.mark.long
def test_guide_commands_run(working_directory):
    lines = dict.fromkeys(" ".join(line.split()) for page in GUIDES for line in find_commands(page))
    runnable_lines = [
        line
        for line in lines
        if line.split()[1] not in PARSE_ONLY_COMMANDS and "models:/" not in line
    ]
    assert len(runnable_lines) >= 12
    for line in runnable_lines:
        run_command(line)


def test_python_example_runs(working_directory):
    [code], namespace = find_code_blocks("docs/python.md", "python"), {}
    exec(code, namespace)
    assert [hit.columns["colour"] for hit in namespace["hits"]] == ["red"] * 5


@pytest.mark.skipif(not shutil.which("Rscript"), reason="R is not installed.")
def test_r_example_writes_figure(working_directory):
    [encode_command] = [line for line in find_commands("docs/tutorials.md") if " encode " in line]
    run_command(encode_command)
    (working_directory / "figure.R").write_text(
        "".join(find_code_blocks("docs/tutorials.md", "r")), "utf-8"
    )
    subprocess.run(["Rscript", "figure.R"], check=True)
    assert (working_directory / "figure.pdf").stat().st_size > 5_000


def test_links_resolve_and_readme_links_every_page():
    def find_anchors(page):
        headings = re.findall(
            r"^#+ (.*)", CODE_BLOCK_PATTERN.sub("", page.read_text("utf-8")), re.MULTILINE
        )
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    readme_targets, broken_links = set(), []
    for page in PAGES:
        prose = CODE_BLOCK_PATTERN.sub("", page.read_text("utf-8"))
        for file, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
            target = (page.parent / file).resolve() if file else page
            readme_targets |= {target} if page == PAGES[0] else set()
            if not target.exists() or (anchor and anchor not in find_anchors(target)):
                broken_links.append(f"{page.name}: {file}#{anchor}")
    assert broken_links == []
    assert set(PAGES[1:]) - readme_targets == set()
