"""Define the findings and warnings that an audit returns."""

from dataclasses import dataclass, field
from typing import NamedTuple

FINDING_KINDS = LEAK, DUPLICATE, LABEL, OUTLIER = "leak", "duplicate", "label", "outlier"
PAIR_KINDS = LEAK, DUPLICATE
NO_ROW = -1


class AuditFinding(NamedTuple):
    """One suspect item, with a `kind` from `FINDING_KINDS`."""

    row: int
    kind: str
    score: float
    """In 0..1, higher if more suspect. Scores are comparable only within a kind."""
    reason: str
    other_row: int = NO_ROW
    """The row of the other image of a pair, or of a reference image for comparison."""
    suggested_label: str = ""
    """A label that the item should probably have, or ""."""


@dataclass
class AuditResult:
    findings: list[AuditFinding] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """One message for each check that was skipped or ran with incomplete data."""

    def list_findings(self, kind: str) -> list[AuditFinding]:
        """Return the findings of `kind`, highest score first."""
        matches = (finding for finding in self.findings if finding.kind == kind)
        return sorted(matches, key=lambda finding: (-finding.score, finding.row, finding.other_row))
