"""`eyespot sweep`: run a hyperparameter sweep."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from catalog.runtime.urls import redact_urls
from eyespot import api, fit_options, options
from eyespot.terminal import print_escaped, print_table

MAX_PRINTED_TRIALS = 20


def sweep_settings(
    study: Annotated[
        str, Argument(metavar="bandwidths|templates|FILE", help="A built-in or TOML search space.")
    ],
    images: options.ImageSourceArgument,
    out: Annotated[Path, Option(metavar="DIR", help="The sweep directory, new or to resume.")],
    labels: options.LabelLocationOption = None,
    label_columns: options.LabelColumnsOption = None,
    group_column: options.GroupColumnOption = None,
    id_column: options.IdColumnOption = None,
    masks: fit_options.MasksOption = None,
    preset: fit_options.PresetOption = "quick",
    config: fit_options.ConfigOption = None,
    overrides: options.OverridesOption = None,
    workers: Annotated[int | None, Option(metavar="N", min=1, help="Concurrent trials.")] = None,
    device: options.DeviceOption = "auto",
    address: options.AddressOption = None,
) -> None:
    """Compare settings on validation data. Run the same command again to resume."""
    result = api.sweep(
        study,
        images,
        out,
        labels=labels,
        label_columns=label_columns or (),
        group_column=group_column,
        id_column=id_column,
        masks=masks,
        preset=preset,
        config=config,
        settings=fit_options.parse_overrides(overrides),
        workers=workers,
        device=device,
        address=address,
    )
    columns = [name for name in result.rows[0] if name != "failure"]
    print_table(
        columns, ([row[name] for name in columns] for row in result.rows[:MAX_PRINTED_TRIALS])
    )
    command = shlex.join(
        ["eyespot", "fit", redact_urls(images), "--out", "RUN", "--config", str(result.best)]
    )
    print_escaped(f"All trials are in {result.table} and {result.plot.name}. Try next: {command}")
