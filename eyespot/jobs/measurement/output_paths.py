"""Names of the files that `eyespot measure` writes beside its table of traits."""

from pathlib import Path

MARKS_SUFFIX, PALETTE_SUFFIX, OVERLAYS_SUFFIX = "marks.csv", "learned-palette.csv", "overlays.png"
OUTPUT_SUFFIXES = MARKS_SUFFIX, PALETTE_SUFFIX, OVERLAYS_SUFFIX


def get_sibling_path(table_path: Path, suffix: str) -> Path:
    """Return STEM-`suffix` in the directory of `table_path`."""
    return table_path.with_name(f"{table_path.stem}-{suffix}")
