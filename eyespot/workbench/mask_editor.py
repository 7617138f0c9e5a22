"""Keep each photograph's segmentation up to date with the masks that the user has corrected."""

import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from catalog.annotations.raster import RasterAnnotation
from catalog.images.codec import Photo, encode_image, resample_planes
from catalog.runtime.atomic import write_bytes
from catalog.runtime.errors import UserError, get_first_line
from catalog.segmentation.interactive import (
    EditablePhoto,
    PatchClassifier,
    PatchExample,
    PatchFeatureFunction,
    Stroke,
    correct_mask,
)
from catalog.segmentation.mask_geometry import refine_mask_edges
from catalog.segmentation.previews import render_outlined_image
from catalog.segmentation.segmenters import Segmentation
from eyespot.workbench.project import MASKS_DIRECTORY, Project

MAX_PREVIEW_COUNT, SAVED_MASK_SIDE, PREVIEW_SIDE = 500, 1024, 256


@dataclass
class _MaskEntry:
    photo: EditablePhoto
    segmentation: Segmentation
    version: int = 0
    """The version of the classifier that produced `segmentation`."""
    patches: np.ndarray | None = None
    has_mask: bool = False
    """Whether the user has saved a mask for this photograph."""
    base_mask: np.ndarray | None = None
    """The mask to which the user's strokes are applied."""
    edited_mask: np.ndarray | None = None
    """The result of the latest strokes."""


class MaskEditor:
    """Interactive mask correction.

    A background thread segments each photograph, computes its patch features, and segments it again
    whenever a mask is saved or deleted.
    """

    def __init__(
        self,
        project: Project,
        files: Sequence[str],
        load_feature_extractor: Callable[[], PatchFeatureFunction],
        is_busy: Callable[[], bool],
    ) -> None:
        """Start the thread. It pauses while `is_busy` returns True, to leave the CPU to a job."""
        self.files, self.warning = files, ""
        self._project, self._image_directory = project, project.image_directory
        self._load_extractor: Callable[[], PatchFeatureFunction] | None = load_feature_extractor
        self._is_busy = is_busy
        masked_files = [file for file in files if self._get_mask_path(file).exists()]
        sampled_files = np.random.default_rng(0).permutation(files)[:MAX_PREVIEW_COUNT].tolist()
        ordered_files = list(dict.fromkeys([*masked_files, *sampled_files]))
        # A stack: files with a saved mask are popped first.
        self._pending_files = ordered_files[: max(MAX_PREVIEW_COUNT, len(masked_files))][::-1]
        self._entries: dict[str, _MaskEntry] = {}
        self._extractor: PatchFeatureFunction | None = None
        self._classifier: PatchClassifier | None = None
        self._version, self._trained_version, self._is_editing = int(bool(masked_files)), 0, False
        self.visible_files: Collection[str] = ()
        """The files that the page displays, which are processed first."""
        self._lock, self._wake_event, self._is_closed = threading.RLock(), threading.Event(), False
        self._thread = threading.Thread(target=self._run_worker, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_closed = True
        self._wake_event.set()
        self._thread.join()

    def get_status(self) -> dict[str, object]:
        """Return the page's JSON: least certain photographs first, those with a mask last."""
        entries = sorted([*self._entries.items()], key=lambda pair: _get_sort_key(pair[1]))
        stale_count = sum(
            entry.version < self._version and not entry.has_mask for _, entry in entries
        )
        return {
            "cutouts": [
                {
                    "file": file,
                    "certainty": entry.segmentation.confidence,
                    "drawn": entry.has_mask,
                    "version": entry.version,
                }
                for file, entry in entries
            ],
            "unseen": len(self._pending_files),
            "behind": stale_count,
            "photographs": len(self.files),
            "warning": self.warning,
        }

    def render_preview(self, file: str) -> bytes:
        """Return a JPEG of `file` with its mask outlined."""
        entry = self._get_entry(file)
        return encode_image(
            render_outlined_image(entry.photo.rgb, entry.segmentation.alpha, PREVIEW_SIDE), ".jpg"
        )

    def apply_strokes(self, file: str, strokes: Sequence[Stroke]) -> np.ndarray:
        """Return the (h, w) bool mask after `strokes`. No strokes resets it to the current mask."""
        entry = self._get_entry(file)
        if not strokes or entry.base_mask is None:
            entry.base_mask = entry.segmentation.alpha > 127
        mask = entry.base_mask
        if strokes:
            try:
                self._is_editing = True
                patches, examples = self._get_patches(entry), self._collect_examples(entry)
                mask = correct_mask(entry.photo.rgb, patches, mask, strokes, examples)
            finally:
                self._is_editing = False
        entry.edited_mask = mask
        return mask

    def save_mask(self, file: str) -> None:
        """Save the last result of `apply_strokes`. Raise UserError if it is empty or full."""
        if (mask := self._get_entry(file).edited_mask) is None or not 1e-3 < mask.mean() < 0.99:
            raise UserError("The mask is empty or full. Mark both the specimen and the background.")
        rgb = Photo.from_path(self._image_directory / file).decode_rgba(SAVED_MASK_SIDE)[..., :3]
        refined_mask = refine_mask_edges(mask, rgb) > 127 if rgb.shape[:2] != mask.shape else mask
        write_bytes(self._get_mask_path(file), encode_image(np.uint8(255) * refined_mask))
        self._update_entry(
            self._get_entry(file), Segmentation(np.uint8(255) * mask, 1.0), has_mask=True
        )

    def delete_mask(self, file: str) -> None:
        """Delete the saved mask of `file`, and restore its automatic segmentation."""
        entry = self._get_entry(file)
        self._get_mask_path(file).unlink(missing_ok=True)
        self._update_entry(entry, entry.photo.initial_segmentation, has_mask=False)

    def _update_entry(self, entry: _MaskEntry, segmentation: Segmentation, has_mask: bool) -> None:
        with self._lock:
            entry.segmentation, entry.has_mask = segmentation, has_mask
            entry.version = self._version + has_mask
            self._version += 1
        self._wake_event.set()

    def _get_mask_path(self, file: str) -> Path:
        return self._project.resolve_work_path(f"{MASKS_DIRECTORY}/{file}.png")

    def _get_entry(self, file: str) -> _MaskEntry:
        if file not in self._entries:
            raise UserError(f"{file} is not loaded in the mask editor.")
        return self._entries[file]

    def _get_patches(self, entry: _MaskEntry) -> np.ndarray:
        """Return the entry's cached patch features, loading the extractor on first use."""
        with self._lock:
            if load_extractor := self._load_extractor:
                self._load_extractor = None
                try:
                    self._extractor = load_extractor()
                except UserError as error:
                    self.warning = f"Mask correction uses colour only. {get_first_line(error)}"
        if entry.patches is None:
            entry.patches = entry.photo.compute_patch_features(self._extractor)
        return entry.patches

    def _collect_examples(self, excluded: _MaskEntry | None = None) -> list[PatchExample]:
        entries = [entry for entry in [*self._entries.values()] if entry is not excluded]
        entries = [entry for entry in entries if entry.has_mask]
        return [(self._get_patches(entry), entry.segmentation.alpha > 127) for entry in entries]

    def _run_worker(self) -> None:
        while not self._is_closed:
            if self._is_editing or self._is_busy() or not self._run_next_task():
                self._wake_event.wait(1)
                self._wake_event.clear()

    def _run_next_task(self) -> bool:
        """Run the task with the highest priority. Return False if there is none."""
        if self._trained_version < (version := self._version) and not self._has_pending_mask():
            examples = self._collect_examples()
            self._classifier = PatchClassifier.fit_examples(examples) if examples else None
            self._trained_version = version
            return True
        visible = [self._entries[file] for file in self.visible_files if file in self._entries]
        all_entries = sorted(self._entries.values(), key=_get_sort_key)
        for entries in (visible, [] if self._pending_files else all_entries):
            stale = (
                entry
                for entry in entries
                if entry.version < self._trained_version and not entry.has_mask
            )
            if entry := next(stale, None):
                self._resegment_entry(entry)
                return True
        if self._pending_files:
            self._load_entry(self._pending_files[-1])
            self._pending_files.pop()
        elif entry := next(
            (entry for entry in visible + all_entries if entry.patches is None), None
        ):
            self._get_patches(entry)
        else:
            return False
        return True

    def _has_pending_mask(self) -> bool:
        return bool(self._pending_files) and self._get_mask_path(self._pending_files[-1]).exists()

    def _resegment_entry(self, entry: _MaskEntry) -> None:
        segmentation = entry.photo.initial_segmentation
        if self._classifier and not entry.photo.has_alpha:
            segmentation = self._classifier.segment_image(entry.photo.rgb, self._get_patches(entry))
        with self._lock:
            if not entry.has_mask:
                entry.segmentation, entry.version = segmentation, self._trained_version

    def _load_entry(self, file: str) -> None:
        try:
            editable = EditablePhoto.from_photo(
                photo := Photo.from_path(self._image_directory / file)
            )
            entry = _MaskEntry(editable, editable.initial_segmentation)
            if (path := self._get_mask_path(file)).exists():
                mask = RasterAnnotation(path, file).rasterise_mask(photo)
                alpha = resample_planes(mask, *editable.rgb.shape[:2])
                entry.segmentation, entry.has_mask = Segmentation(alpha, 1.0), True
            self._entries[file] = entry
        except UserError as error:
            self.warning = str(error)


def _get_sort_key(entry: _MaskEntry) -> tuple[bool, float]:
    return entry.has_mask, entry.segmentation.confidence
