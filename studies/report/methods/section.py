"""Build the methods section, with its references, package versions and settings."""

from collections.abc import Iterator, Sequence
from importlib.metadata import version

from catalog.version import VERSION
from studies.report.blocks import (
    HeadingBlock,
    ListBlock,
    ReportBlock,
    TableBlock,
    TableData,
    TextBlock,
)
from studies.report.comparison.column_tests import ColumnTestResult
from studies.report.context import ReportContext
from studies.report.methods.analysis import describe_analysis
from studies.report.methods.citations import CITATIONS
from studies.report.methods.fitting import describe_fit

REPORTED_PACKAGES = ("numpy", "scipy", "scikit-learn", "openTSNE")


def build_methods_section(
    context: ReportContext, test_results: Sequence[ColumnTestResult]
) -> Iterator[ReportBlock]:
    """Yield the methods paragraphs, the works that they cite, and the versions and settings."""
    history = context.inputs.training_history
    paragraphs = [
        " ".join(sentences)
        for sentences in (describe_fit(context.inputs), describe_analysis(context, test_results))
    ]
    yield from map(TextBlock, filter(None, paragraphs))
    text = " ".join(paragraphs)
    if works := sorted((work for key, work in CITATIONS.items() if key in text), key=str.casefold):
        yield from (HeadingBlock("References"), ListBlock([*map(TextBlock, works)]))
    rows = [["fit", *entry] for entry in history.versions.items()] if history else []
    rows.append(["report", "eyespot", VERSION])
    rows += [["report", name, version(name)] for name in REPORTED_PACKAGES]
    data = TableData(["used by", "package", "version"], rows)
    yield TableBlock("Versions", "", data, is_collapsed=True)
    if history:
        rows = [[name, str(value)] for name, value in history.settings.items()]
        data = TableData(["setting", "value"], rows)
        yield TableBlock("Settings of the fit", "", data, is_collapsed=True)
