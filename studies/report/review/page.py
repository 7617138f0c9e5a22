"""Write an audit's findings as one self-contained HTML page."""

import hashlib
from base64 import b64encode
from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import Path

import pyarrow as pa
from jinja2 import Environment, PackageLoader, StrictUndefined

from catalog.labels.items import format_item_name
from catalog.runtime.atomic import write_text
from index.audit.findings import DUPLICATE, LABEL, LEAK, OUTLIER, PAIR_KINDS, AuditResult

MAX_FINDINGS_PER_KIND = 250
"""Keeps the page under about 20 MB."""
GENERATOR_TAG = '<meta name="generator" content="eyespot audit">'
SECTIONS = {
    LEAK: ("Leaks", "A held-out image that is effectively in the training set inflates scores."),
    DUPLICATE: ("Duplicates", "Each pair counts one subject twice, unless you grouped the two."),
    LABEL: (
        "Labels",
        "The other images contradict these labels. The score is the probability of an error.",
    ),
    OUTLIER: (
        "Outliers",
        "Each is an unrelated image, a damaged file, a failed segmentation or a true rarity.",
    ),
}
"""Maps each kind of finding to its section's (title, description)."""


def write_review_page(
    path: Path,
    name: str,
    audit: AuditResult,
    files: Sequence[str],
    ids: Sequence[str],
    objects: pa.ChunkedArray | None,
    get_thumbnail: Callable[[int], bytes],
) -> None:
    """Write the review page of the collection `name` to `path`.

    The rows in `audit` index `files`, `ids`, `objects` (each item's object number within its
    photograph, if any) and `get_thumbnail`, which returns JPEG data.
    """

    def get_item(row: int) -> dict[str, object]:
        file, number = files[row], None if objects is None else objects[row].as_py()
        jpeg = b64encode(get_thumbnail(row)).decode()
        item_name = format_item_name(file, number)
        return {"file": file, "id": ids[row], "object": number, "name": item_name, "jpeg": jpeg}

    script = resources.files(__package__).joinpath("review.js").read_text("utf-8")
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html").render(
        name=name,
        image_count=len(files),
        warnings=audit.warnings,
        sections=[(kind, *texts, audit.list_findings(kind)) for kind, texts in SECTIONS.items()],
        max_findings=MAX_FINDINGS_PER_KIND,
        pair_kinds=PAIR_KINDS,
        get_item=get_item,
        has_objects=objects is not None,
        generator_tag=GENERATOR_TAG,
        script=script,
        script_hash=b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    write_text(path, page)


def is_review_page(path: Path) -> bool:
    """Return whether `write_review_page` wrote the file at `path`."""
    with path.open(errors="replace") as file:
        return GENERATOR_TAG in file.read(1000)
