"""`eyespot segment`: segment specimens from their backgrounds."""

from pathlib import Path
from typing import Annotated

from typer import Option

from catalog.runtime.progress import log_skipped_files
from eyespot import fit_options, options
from eyespot.terminal import ProgressBars, print_escaped


def segment_images(
    images: options.ImageDirectoryArgument,
    out: Annotated[Path, Option(metavar="DIR", help="The output directory for masks and images.")],
    masks: Annotated[
        Path | None,
        Option(metavar="DIR", help="A few masks to train on. Omit for a plain background."),
    ] = None,
    overrides: options.OverridesOption = None,
    address: options.AddressOption = None,
) -> None:
    """Segment each specimen from its background."""
    from cluster.presets.loader import load_run_config
    from eyespot.jobs import segmentation

    config = load_run_config(
        "quick", None, fit_options.parse_overrides(overrides) | {"data.masks": str(masks or "")}
    )
    with ProgressBars() as progress:
        summary = segmentation.segment_directory(
            images, config.mask_path, out, config.segment, progress, address
        )
        log_skipped_files(progress, summary.skipped)
    print_escaped(
        f"Segmented {summary.segmented_count:,} photographs and skipped {len(summary.skipped):,}. "
        f"Check the least certain in {summary.contact_sheet_path}, and draw their masks next."
    )
