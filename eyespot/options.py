"""Arguments and options shared by several commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from catalog.runtime import devices

ImageDirectoryArgument = Annotated[
    Path, Argument(metavar="IMAGES", help="A directory of images, including subdirectories.")
]
ImageSourceArgument = Annotated[
    str,
    Argument(
        metavar="IMAGES",
        help="A directory of images, WebDataset tars or Parquet files: a path, URL or glob.",
    ),
]
RunArgument = Annotated[
    Path, Argument(metavar="RUN", help="A run or model directory, or models:/NAME@ALIAS.")
]
LabelFileOption = Annotated[
    Path | None,
    Option("--labels", metavar="FILE", help="A CSV, TSV, xlsx, Parquet, JSONL or COCO file."),
]
LabelLocationOption = Annotated[
    str | None,
    Option(
        "--labels", metavar="FILE", help="A CSV, TSV, xlsx, Parquet, JSONL or COCO file or URL."
    ),
]
LabelColumnsOption = Annotated[
    list[str] | None,
    Option("--label-column", metavar="NAME", help="A column of labels. Repeatable."),
]
GroupColumnOption = Annotated[
    str | None, Option(metavar="NAME", help="Keep images with equal values in the same split.")
]
IdColumnOption = Annotated[
    str | None,
    Option(metavar="NAME", help="Join each row to the images whose names contain its id."),
]
OverridesOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a setting. Repeatable.")
]
CollectionOption = Annotated[
    Path | None, Option(metavar="DIR", help="Use a collection stored here, not the model's.")
]
OutputCsvOption = Annotated[Path, Option("--out", metavar="FILE", help="The CSV file to write.")]
OutputDirectoryOption = Annotated[Path, Option(metavar="DIR", help="The output directory.")]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]
DeviceOption = Annotated[
    devices.Device, Option(help="auto uses a GPU if one is available; cuda requires one.")
]
AddressOption = Annotated[
    str | None,
    Option(metavar="HOST:PORT|auto", help="Run on the Ray cluster that this machine belongs to."),
]
BatchColumnOption = Annotated[
    str | None, Option(metavar="NAME", help="A known batch, such as the museum, to adjust for.")
]
StandardOption = Annotated[
    str | None,
    Option(metavar="colorchecker|FILE", help="Correct colours with a chart or known patches."),
]
PatchesOption = Annotated[
    Path | None, Option(metavar="FILE|DIR", help="Landmarks on the patches of --standard FILE.")
]
ScaleOption = Annotated[
    str | None,
    Option(
        metavar="PX_PER_MM|COLUMN|ruler:TICK|FILE.tps:UNIT",
        help="Pixels per mm, a column of such values, a ruler's smallest tick, or TPS's SCALE.",
    ),
]
