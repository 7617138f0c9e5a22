"""Present the results of the model checks, as the report's first section and as JSON."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import BaseModel, TypeAdapter

from catalog.runtime.atomic import write_bytes
from studies.report.blocks import HeadingBlock, ListBlock, ReportBlock, TextBlock
from studies.report.checks import CONFOUND_CHECK, CheckResult, CheckStatus
from studies.report.context import ReportContext
from studies.report.sections.quality import build_reconstruction_examples

VERDICT_FILE = "verdict.json"
_STATUS_ORDER = ("failed", "warning", "ok")


class VerdictEntry(BaseModel, frozen=True):
    """One check's entry in VERDICT_FILE."""

    check: str
    status: CheckStatus
    message: str


_VERDICT_ADAPTER = TypeAdapter(list[VerdictEntry])


def write_verdict(directory: Path, check_results: Mapping[str, CheckResult]) -> None:
    """Write VERDICT_FILE. A message starts with the limitations unless its status is "ok"."""
    entries = []
    for name, result in check_results.items():
        sentences = (
            (*result.capabilities, *result.limitations)
            if result.status == "ok"
            else (*result.limitations, *result.capabilities)
        )
        message = " ".join([*sentences, *result.recommendations])
        entries.append(VerdictEntry(check=name, status=result.status, message=message))
    write_bytes(directory / VERDICT_FILE, _VERDICT_ADAPTER.dump_json(entries, indent=1))


def read_confound_warning(directory: Path) -> str:
    """Return the confound check's message from the report in `directory`, or "" if it passed."""
    for entry in _VERDICT_ADAPTER.validate_json((directory / VERDICT_FILE).read_bytes()):
        if entry.check == CONFOUND_CHECK and entry.status != "ok":
            return entry.message
    return ""


def build_verdict_section(
    context: ReportContext, check_results: Mapping[str, CheckResult]
) -> Iterator[ReportBlock]:
    """Yield the capabilities, limitations and recommendations, then example reconstructions."""
    by_severity = sorted(
        check_results.items(), key=lambda item: _STATUS_ORDER.index(item[1].status)
    )
    capabilities = [
        TextBlock(text) for result in check_results.values() for text in result.capabilities
    ]
    limitations = [
        TextBlock(text)
        if result.status == "ok"
        else TextBlock(f"{result.status.title()} ({name}): {text}", True)
        for name, result in by_severity
        for text in result.limitations
    ]
    advice = [TextBlock(text) for _, result in by_severity for text in result.recommendations]
    for title, entries in (
        ("What this model can be trusted for", capabilities or [TextBlock("Nothing yet.")]),
        ("Limitations", limitations),
        ("What to do next", advice),
    ):
        yield from (HeadingBlock(title), ListBlock(entries))
    if context.inputs.ladder:
        yield from build_reconstruction_examples(context)
