"""Print benchmark results and write them as CSV, with a description of the hardware."""

import platform
import re
from pathlib import Path

from catalog.runtime.csv_writer import write_csv
from catalog.runtime.resources import get_cpu_count

RESULTS_DIRECTORY, LABELS_DIRECTORY = (
    Path(__file__).parents[1] / name for name in ("results", "labels")
)


def describe_hardware() -> str:
    """Return the CPU count, the CPU model and its most capable SIMD extension."""
    cpuinfo_path = Path("/proc/cpuinfo")
    text = cpuinfo_path.read_text() if cpuinfo_path.exists() else ""
    model_match = re.search(r"model name\s*: (.*)", text)
    simd_flag = next((flag for flag in ("avx512_bf16", "avx512f", "avx2") if flag in text), "")
    cpu_model = model_match[1] if model_match else platform.processor()
    return f"{get_cpu_count()} cores {cpu_model} {simd_flag}".strip()


def write_results(name: str, rows: list[dict]) -> None:
    """Print `rows` as a table and write them to results/`name`.csv, rounded to three decimals."""
    header = list(dict.fromkeys(key for row in rows for key in row))
    value_rows = [[_round_float(row.get(key)) for key in header] for row in rows]
    lines = [
        header,
        *[["" if value is None else str(value) for value in row] for row in value_rows],
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(value.ljust(width) for value, width in zip(line, widths, strict=True)))
    path = RESULTS_DIRECTORY / f"{name}.csv"
    write_csv(path, [*header, "hardware"], ([*row, describe_hardware()] for row in value_rows))


def _round_float(value: object) -> object:
    return round(float(value), 3) if isinstance(value, float) else value
