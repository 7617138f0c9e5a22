"""The `segment` job: segment a directory of photographs and write the results for review."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np

from catalog.annotations.discovery import find_masks
from catalog.images.codec import Photo, encode_image
from catalog.labels.items import SkippedFile
from catalog.preprocessing.dataset import (
    add_local_retry,
    apply_or_skip,
    make_no_usable_images_error,
)
from catalog.runtime.atomic import PARTIAL_PREFIX, write_bytes, write_directory_atomically
from catalog.runtime.csv_writer import write_csv
from catalog.runtime.errors import UserError
from catalog.runtime.output_lock import (
    check_files_unmodified,
    check_output_directory,
    lock_output_directory,
    record_output_digests,
)
from catalog.runtime.parallel import Lazy
from catalog.runtime.progress import Progress
from catalog.segmentation.previews import (
    MaskContactSheet,
    MaskPreview,
    attach_segmentation_callback,
)
from catalog.segmentation.segmenters import Segmenter
from catalog.sources.directory import SEGMENTS_MARKER, find_photos, get_base_directory
from cluster.pipeline.segmenter import build_segmenter
from cluster.ray.executor import create_inference_config, open_executor
from serving.model.segmenter import load_segmenter
from trainers.segment.settings import SegmentSettings

_OUTPUT_SUBDIRECTORIES = ("masks", "images")


@dataclass(frozen=True)
class SegmentationSummary:
    segmented_count: int
    """The number of segmented photographs, including those with an annotated mask."""
    annotated_count: int
    skipped: list[SkippedFile]
    contact_sheet_path: Path
    table_path: Path


def segment_directory(
    image_directory: Path,
    mask_directory: Path | None,
    output_directory: Path,
    settings: SegmentSettings,
    progress: Progress,
    address: str | None = None,
) -> SegmentationSummary:
    """Write masks/, images/, a contact sheet and a table of certainties to `output_directory`.

    `mask_directory` holds masks to train on; without it, a plain background is assumed. Raise
    UserError if no image is usable, or if an input or an edited output would be overwritten.
    """
    check_output_directory(output_directory, SEGMENTS_MARKER, "segment")
    files, skipped = find_photos(image_directory, mask_directory, output_directory)
    masks = find_masks(mask_directory, files)[0] if mask_directory else {}
    _check_overwrite(output_directory, [image_directory, *(mask.path for mask in masks.values())])
    with (
        lock_output_directory(output_directory, SEGMENTS_MARKER, "segment"),
        open_executor(
            address, [image_directory], output_directory, progress, create_inference_config("cpu")
        ) as executor,
        tempfile.TemporaryDirectory(
            prefix=PARTIAL_PREFIX, dir=output_directory.absolute()
        ) as temporary_directory,
    ):
        segmenter_path = Path(temporary_directory, "cutter")
        build_segmenter(
            image_directory, files, mask_directory, settings, segmenter_path, 0, progress
        )
        segmenter = Lazy(load_segmenter, segmenter_path)
        names, sheet = _assign_output_names(files), MaskContactSheet()
        certainties: dict[str, float] = {}
        with (
            write_directory_atomically(output_directory / "masks") as mask_output,
            write_directory_atomically(output_directory / "images") as image_output,
        ):
            mapper = add_local_retry(
                executor.create_mapper(max_batch_size=4),
                lambda result: isinstance(result[0], SkippedFile),
            )
            root = get_base_directory(image_directory).absolute()
            results = mapper(partial(_segment_file, segmenter, root), files)
            for row, (pngs, preview) in enumerate(results):
                if preview:
                    sheet.add_preview(files[row], preview)
                if isinstance(pngs, SkippedFile):
                    skipped.append(pngs)
                elif preview:
                    certainties[files[row]] = preview.confidence
                    for directory, png in zip((mask_output, image_output), pngs, strict=True):
                        write_bytes(directory / names[files[row]], png)
                progress.update("Segmenting", row + 1, len(files))
            if not certainties:
                raise make_no_usable_images_error(image_directory, skipped)
            # Training takes minutes, during which the user may have edited an output mask.
            _check_overwrite(output_directory, [])
        record_output_digests(output_directory, SEGMENTS_MARKER, _OUTPUT_SUBDIRECTORIES)

        summary = SegmentationSummary(
            len(certainties),
            len(masks.keys() & certainties.keys()),
            sorted(skipped),
            output_directory / "sheet.png",
            output_directory / "certainty.csv",
        )
        sheet.write_image(summary.contact_sheet_path)
        rows: list[Sequence[object]] = [
            (file, f"masks/{names[file]}", round(certainties[file], 3), int(file in masks), None)
            for file in sorted(certainties, key=certainties.__getitem__)
        ]
        failures = [(file, None, None, None, reason) for file, reason in summary.skipped]
        write_csv(
            summary.table_path, ["file", "mask", "certainty", "drawn", "skipped"], rows + failures
        )
    return summary


def _segment_file(
    segmenter: Segmenter, root: Path, file: str
) -> tuple[list[bytes] | SkippedFile, MaskPreview | None]:
    """Return the mask and the RGBA image as PNG (or the reason for skipping), and a preview."""
    previews: list[MaskPreview] = []
    segment_with_preview = attach_segmentation_callback(
        segmenter, lambda rgba, result: previews.append(MaskPreview.from_segmentation(rgba, result))
    )

    def encode_pngs(photo: Photo) -> list[bytes]:
        rgba = photo.decode_rgba()
        alpha = segment_with_preview(photo, rgba).alpha
        # White in transparent pixels compresses well, and suits programs that ignore alpha.
        rgb = np.where(alpha[..., None] > 0, rgba[..., :3], np.uint8(255))
        return [encode_image(alpha), encode_image(np.dstack([rgb, alpha]))]

    outcome = apply_or_skip(encode_pngs, (file, partial(Photo.from_path, root / file)))
    return outcome, next(iter(previews), None)


def _assign_output_names(files: Sequence[str]) -> dict[str, str]:
    """Map each file to STEM.png, or to NAME.EXT.png if stems collide when case is ignored."""
    stems = {file: str(PurePosixPath(file).with_suffix("")) for file in files}
    stem_counts = Counter(stem.casefold() for stem in stems.values())
    used_stems, names = set(stem_counts), {}
    for file, stem in stems.items():
        if stem_counts[stem.casefold()] > 1:
            stem = file
            while stem.casefold() in used_stems:
                stem += "_"
            used_stems.add(stem.casefold())
        names[file] = f"{stem}.png"
    return names


def _check_overwrite(directory: Path, input_paths: list[Path]) -> None:
    """Raise UserError if the job would overwrite anything except its own unmodified outputs."""
    if not (directory / SEGMENTS_MARKER).exists():
        return
    for path in input_paths:
        is_output_root = path.resolve() == directory.resolve()
        for subdirectory in (directory / name for name in _OUTPUT_SUBDIRECTORIES):
            if is_output_root or path.resolve().is_relative_to(subdirectory.resolve()):
                raise UserError(
                    f"{path} is an input, and this job would replace {subdirectory}. "
                    "Copy it to a separate directory, or choose another --out."
                )
    check_files_unmodified(directory, SEGMENTS_MARKER, "segment", _OUTPUT_SUBDIRECTORIES)
