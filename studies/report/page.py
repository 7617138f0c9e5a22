"""Write report sections as a self-contained HTML page, with a file for each figure and table."""

import math
import re
import unicodedata
from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from catalog.runtime.atomic import write_directory_atomically, write_text
from catalog.runtime.csv_writer import write_csv
from catalog.sources.directory import OUTPUT_MARKER
from studies.report.blocks import FigureBlock, ReportBlock, TableBlock, TabsBlock, format_p_value
from studies.report.figures.image_grid import append_svg_footer
from studies.report.figures.sizes import compute_screen_widths, upsample_for_print
from studies.report.glossary import find_first_uses

PAGE_FILE, FIGURES_DIRECTORY, TABLES_DIRECTORY = "index.html", "figures", "tables"
MAX_NAME_BYTES = 120
P_VALUE_COLUMNS = ("p", "p_corrected", "p_adjusted")


def write_page(
    name: str,
    sections: Sequence[tuple[str, Sequence[ReportBlock]]],
    codes_file: str,
    directory: Path,
) -> None:
    """Write the page titled `name`, its SVG figures and its CSV tables to `directory`.

    `sections` are (title, blocks) pairs. `codes_file` is linked from the page, unless it is "".
    """
    data_blocks = [block for _, blocks in sections for block in _iter_data_blocks(blocks)]
    stems: dict[int, str] = {}
    for block in data_blocks:
        stems[id(block)] = _make_file_stem(block.title, stems.values())
    terms = find_first_uses((block for _, blocks in sections for block in blocks), set())
    environment = Environment(
        loader=PackageLoader("studies.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html").render(
        name=name,
        sections=sections,
        codes_file=codes_file,
        get_type_name=lambda block: type(block).__name__,
        get_stem=lambda block: stems[id(block)],
        get_new_terms=lambda block: terms[id(block)],
        compute_screen_widths=compute_screen_widths,
        encode_base64=lambda svg: b64encode(svg).decode(),
        format_value=_format_value,
        next_tabs_id=count().__next__,
    )
    with (
        write_directory_atomically(directory / TABLES_DIRECTORY) as tables_directory,
        write_directory_atomically(directory / FIGURES_DIRECTORY) as figures_directory,
    ):
        (figures_directory / OUTPUT_MARKER).touch()
        for block in data_blocks:
            stem = stems[id(block)]
            write_csv(tables_directory / f"{stem}.csv", block.data.header, block.data.rows)
            if isinstance(block, FigureBlock):
                (figures_directory / f"{stem}.svg").write_bytes(upsample_for_print(block.svg))
    write_text(directory / PAGE_FILE, page)


def add_caption_notice(block: ReportBlock, notice: str) -> ReportBlock:
    """Append `notice` to each caption in `block`, and to each SVG, for standalone use."""
    if isinstance(block, TabsBlock):
        return TabsBlock(
            [
                (title, [add_caption_notice(child, notice) for child in panel])
                for title, panel in block.panels
            ]
        )
    if isinstance(block, FigureBlock):
        block = replace(block, svg=append_svg_footer(block.svg, notice))
    if isinstance(block, FigureBlock | TableBlock):
        return replace(block, caption=f"{block.caption} {notice}".lstrip())
    return block


def _iter_data_blocks(blocks: Iterable[ReportBlock]) -> Iterator[FigureBlock | TableBlock]:
    """Yield the figures and tables in `blocks`, including those inside tabs."""
    for block in blocks:
        if isinstance(block, TabsBlock):
            yield from _iter_data_blocks(child for _, panel in block.panels for child in panel)
        elif isinstance(block, FigureBlock | TableBlock):
            yield block


def _make_file_stem(title: str, used_stems: Iterable[str]) -> str:
    """Return a slug of any `title` that is valid on every file system and not in `used_stems`."""
    # Keep letters, numbers and marks: \w would drop the vowels of Devanagari, Thai and others.
    text = unicodedata.normalize("NFKC", title).casefold()
    slug = "".join(char if unicodedata.category(char)[0] in "LNM" else "-" for char in text)
    slug_bytes = re.sub("-+", "-", slug).encode()[:MAX_NAME_BYTES]
    stem = base = slug_bytes.decode(errors="ignore").strip("-")
    used_stems, suffix = set(used_stems), 1
    while stem in used_stems:
        stem = f"{base}-{(suffix := suffix + 1)}"
    return stem


def _format_value(value: object, column: str) -> str:
    """Format a table value for the page. NaN is left blank."""
    if isinstance(value, float | np.floating):
        if math.isnan(value):
            return ""
        decimals = 4 if 0 < abs(float(value)) < 0.001 else 3
        return format_p_value(value) if column in P_VALUE_COLUMNS else f"{value:.{decimals}f}"
    return f"{value:,}" if isinstance(value, int | np.integer) else str(value)
