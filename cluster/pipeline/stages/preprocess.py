"""Preprocess the photographs into pixel arrays, one for each view that later stages read."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from pathlib import Path

import numpy as np

from catalog.labels.items import TEST, TRAIN, VALIDATION, SkippedFile, SplitArray
from catalog.preprocessing.dataset import MASK_CONTACT_SHEET_FILE, plan_from_sample
from catalog.preprocessing.inspection import find_rare_label_warnings
from catalog.preprocessing.preprocessor import Preprocessor, plan_atlas_preprocessing
from catalog.preprocessing.shard_writer import preprocess_dataset
from catalog.preprocessing.views import ViewRequest
from catalog.registration.registrar import AtlasRegistrar
from catalog.runtime.parallel import Lazy
from catalog.runtime.progress import log_skipped_files
from cluster.pipeline.context import FitContext
from cluster.pipeline.stage import Stage, StageCost, Workload
from cluster.pipeline.stages.atlas import estimate_registration_flops
from cluster.tracking.events import RunTracker
from serving.model.manifest import ATLAS_DIRECTORY, REGION_FILE, SEGMENTER_DIRECTORY
from serving.model.segmenter import load_registrar, load_segmenter

DECODE_SECONDS_PER_PHOTO, SEGMENT_SECONDS_PER_PHOTO = 0.007, 0.25
REGISTER_SECONDS_PER_PHOTO, THUMBNAIL_BYTES = 0.15, 6000
"""Approximate costs per photograph, on two cores."""


class PreprocessStage(Stage):
    name, version = "pack", 3
    dependencies = ("calibrate", "segment", "atlas", "region")
    setting_names = ("data.align", "data.stretch")
    required_outputs = ("contents.json",)
    view_requests: Mapping[str, ViewRequest]
    """The views that the fit's stages request. `create_stages` sets it."""

    def estimate_cost(self, workload: Workload) -> StageCost:
        pixel_bytes = sum(
            prod(view.resolve_view(1, np.inf).shape) for view in self.view_requests.values()
        )
        seconds = SEGMENT_SECONDS_PER_PHOTO if self.config.data.masks else DECODE_SECONDS_PER_PHOTO
        flops = 0.0
        if self.config.is_atlas_enabled:
            seconds = REGISTER_SECONDS_PER_PHOTO + SEGMENT_SECONDS_PER_PHOTO * bool(
                self.config.mask_path
            )
            flops = estimate_registration_flops(self.config)
        count = workload.image_count
        return StageCost(
            seconds * count, 0, flops * count, disk_bytes=(pixel_bytes + THUMBNAIL_BYTES) * count
        )

    def get_cache_inputs(self, fit: FitContext) -> dict[str, object]:
        return {
            "the photographs": fit.inputs.images.signature,
            "the test split": fit.inputs.test_split_fingerprint,
            "the pictures' sizes": {name: vars(view) for name, view in self.view_requests.items()},
        }

    def write_outputs(self, fit: FitContext, directory: Path, tracker: RunTracker) -> None:
        preprocessor = self._plan_registered(fit) if fit.has_atlas else self._plan_plain(fit)
        preprocess_dataset(
            fit.inputs.images,
            preprocessor,
            directory,
            fit.progress,
            fit.executor.create_mapper(max_batch_size=1),
        )

    def _plan_plain(self, fit: FitContext) -> Preprocessor:
        """Return a preprocessor that uses no atlas, planned from a sample of photographs."""
        inputs, data = fit.inputs, self.config.data
        segmenter = (
            Lazy(load_segmenter, fit.get_published_path(SEGMENTER_DIRECTORY))
            if data.masks
            else None
        )
        plan = plan_from_sample(
            inputs.images,
            inputs.non_test_files,
            segmenter,
            data,
            self.view_requests,
            fit.progress,
            fit.calibrator,
        )
        return Preprocessor(plan, segmenter, calibrator=fit.calibrator)

    def _plan_registered(self, fit: FitContext) -> Preprocessor:
        """Return a preprocessor that registers each photograph to the atlas."""
        atlas_paths = map(fit.get_published_path, (ATLAS_DIRECTORY, REGION_FILE))
        registrar = create_lazy_registrar(fit, *atlas_paths)
        plan = plan_atlas_preprocessing(
            registrar.value, bool(self.config.data.masks), self.view_requests
        )
        return Preprocessor(plan, registrar=registrar, calibrator=fit.calibrator)

    def after_run(self, fit: FitContext, directory: Path) -> None:
        config, progress, skipped = self.config, fit.progress, list_skipped_files(fit)
        log_skipped_files(progress, skipped)
        for warning in fit.preprocessed.manifest.notes:
            progress.log_message(warning)
        fit.items = items = fit.inputs.select_usable_items(fit.preprocessed, config, progress)
        unit = "objects" if config.calibration.objects == "each" else "images"
        counts = (
            f"{len(items.get_split_rows(name)):,} {name}" for name in (TRAIN, VALIDATION, TEST)
        )
        progress.log_message(
            f"{len(items):,} {unit} ({', '.join(counts)}), {len(skipped):,} skipped."
        )
        merged_split = np.where(items.split == TEST, TEST, TRAIN)
        for warning in find_rare_label_warnings(replace(items, split=SplitArray(merged_split))):
            progress.log_message(warning)
        if config.data.masks or fit.has_atlas:
            progress.log_message(
                f"Check the masks, least confident first: {directory / MASK_CONTACT_SHEET_FILE}"
            )

    def get_dependency_key(self, fit: FitContext, consumer: Stage) -> object:
        """Return the digests of the views that `consumer` reads.

        They cover pixels rather than files, so copying the photographs triggers no retraining. A
        consumer that declares no view depends on all views, the splits and the labels.
        """
        manifest = fit.preprocessed.manifest
        views = manifest.preparation.views
        return [
            (views[name], manifest.digests[name]) for name in consumer.views
        ] or fit.data_fingerprint


def create_lazy_registrar(
    fit: FitContext, atlas_directory: Path | None, region_path: Path | None
) -> Lazy[AtlasRegistrar]:
    """Return a registrar that each worker loads on first use, with the segmenter of `fit`."""
    # Half of registration is CPU-bound, so one task per GPU would leave most cores idle.
    device = "cpu" if fit.executor.ray_data_progress else fit.inference_device
    segmenter_directory = fit.get_published_path(SEGMENTER_DIRECTORY)
    return Lazy(load_registrar, atlas_directory, segmenter_directory, region_path, device)


def list_skipped_files(fit: FitContext) -> list[SkippedFile]:
    return sorted([*fit.inputs.dataset.skipped, *fit.preprocessed.manifest.skipped])
