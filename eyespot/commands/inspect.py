"""`eyespot inspect`: summarise the inputs of a fit."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from eyespot import options
from eyespot.terminal import ProgressBars, print_table


def inspect_images(
    images: options.ImageSourceArgument,
    labels: options.LabelLocationOption = None,
    label_columns: options.LabelColumnsOption = None,
    group_column: options.GroupColumnOption = None,
    id_column: options.IdColumnOption = None,
    sheet: Annotated[Path | None, Option(metavar="PNG", help="Write a contact sheet.")] = None,
    as_json: options.JsonOption = False,
    batch_column: options.BatchColumnOption = None,
) -> None:
    """Summarise the inputs of a fit: images, skipped files, labels and warnings."""
    from catalog.preprocessing.inspection import inspect_dataset, write_inspection_sheet
    from catalog.sources.dataset import LabelSettings
    from studies.statistics.comparison.confounds import list_confound_warnings

    settings = LabelSettings(
        table=str(labels or ""),
        columns=tuple(label_columns or ()),
        group_column=group_column or "",
        id_column=id_column or "",
        batch_column=batch_column or "",
    )
    with ProgressBars() as progress:
        result = inspect_dataset(images, settings, progress)
        confounds = list_confound_warnings(result.items, result.conditions, settings.batch_column)
        for warning in result.warnings + [f"Warning: {text}" for text in confounds]:
            progress.log_message(warning)
    if sheet:
        write_inspection_sheet(result, sheet)
    summary: dict = result.build_summary() | {"confounds": confounds, "notes": result.warnings}
    if as_json:
        print(json.dumps(summary))
        return
    print(
        f"{summary['images']:,} images, {summary['unlabelled']:,} of them unlabelled; "
        f"{len(result.skipped):,} skipped."
    )
    if result.skipped:
        print_table(["skipped", "reason"], result.skipped)
    if summary["labels"]:
        print_table(["label", "images"], summary["labels"].items())
