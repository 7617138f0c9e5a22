"""Build the segmenter that separates specimens from the background."""

from pathlib import Path

from catalog.annotations.discovery import find_masks
from catalog.annotations.shapes import ImageAnnotation
from catalog.labels.items import TEST
from catalog.runtime.fingerprints import get_file_signature
from cluster.pipeline.context import FitContext
from cluster.pipeline.segmenter import build_segmenter
from cluster.pipeline.stage import Stage, StageCost, Workload
from cluster.presets.config import RunConfig
from cluster.tracking.events import RunTracker
from serving.model.manifest import SEGMENTER_DIRECTORY
from trainers.backbones.registry import find_backbone

TRAINING_SECONDS = 150
"""Approximate, on two cores."""


class SegmentStage(Stage):
    name, version = "segment", 1
    required_outputs = published = (SEGMENTER_DIRECTORY,)

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.is_enabled, self.mask_path = bool(config.data.masks), config.mask_path
        if self.mask_path:
            self.setting_names = ("segment", "seed")
            self.networks = (find_backbone(config.segment.backbone, "segment.backbone"),)

    def estimate_cost(self, workload: Workload) -> StageCost:
        return (
            StageCost(seconds=TRAINING_SECONDS, disk_bytes=1e8) if self.mask_path else StageCost()
        )

    def get_cache_inputs(self, fit: FitContext) -> dict[str, object]:
        if not self.mask_path:
            return {}
        test_files = self._find_masked_test_files(fit)
        return {
            "the photographs": fit.inputs.images.signature,
            "the test split": fit.inputs.test_split_fingerprint,
            **({"the masked test images": sorted(test_files)} if test_files else {}),
            "the masks": [
                (file, get_file_signature(mask.path))
                for file, mask in self._find_masks(fit).items()
            ],
        }

    def write_outputs(self, fit: FitContext, directory: Path, tracker: RunTracker) -> None:
        config, items = self.config, fit.inputs.dataset.items
        test_files = self._find_masked_test_files(fit)
        pairs = zip(items.files, items.split, strict=True)
        files = [file for file, split in pairs if split != TEST or file in test_files]
        images, output_path = fit.inputs.images, directory / SEGMENTER_DIRECTORY
        build_segmenter(
            images,
            files,
            self.mask_path,
            config.segment,
            output_path,
            config.seed,
            fit.progress,
            test_files,
        )

    def _find_masked_test_files(self, fit: FitContext) -> set[str]:
        items, masks = fit.inputs.dataset.items, self._find_masks(fit)
        return {file for file in items.files.take(items.get_split_rows(TEST)) if file in masks}

    def _find_masks(self, fit: FitContext) -> dict[str, ImageAnnotation]:
        """Return the annotations in data.masks by file name, or {} if it names no path."""
        return (
            find_masks(self.mask_path, fit.inputs.dataset.items.files)[0] if self.mask_path else {}
        )
