"""Learn a collection's atlas, and load the atlas region to which a fit is restricted."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from catalog.annotations.discovery import find_annotations
from catalog.images.codec import Photo, encode_image
from catalog.preprocessing.dataset import map_photos
from catalog.registration.atlas import ATLAS_IMAGE_FILE, PATCH_GRAPH_FILE, Atlas
from catalog.registration.registrar import InitialSegmentation, compute_initial_segmentation
from catalog.registration.solver.views import PatchFeatureExtractor
from catalog.runtime.atomic import write_bytes, write_text
from catalog.runtime.errors import UserError
from catalog.runtime.output_lock import compute_file_digest
from catalog.runtime.paths import expand_user
from catalog.sources.landmarks import read_landmarks
from cluster.pipeline.context import FitContext
from cluster.pipeline.parity import check_onnx_parity
from cluster.pipeline.run_directory import read_stage_state
from cluster.pipeline.stage import Stage, StageCost, Workload
from cluster.presets.config import RunConfig
from cluster.tracking.events import RunTracker
from serving.model.manifest import ATLAS_DIRECTORY, REGION_FILE, SEGMENTER_DIRECTORY
from serving.model.segmenter import load_patch_feature_extractor, load_trained_segmenter
from trainers.atlas.schedule import MAX_PATCH_COUNT, PATCH_SIDE
from trainers.atlas.train import NoBodyPlan, train_atlas
from trainers.backbones.export import export_patch_features
from trainers.backbones.registry import DINO, BackboneSource, find_backbone, is_hub_name
from trainers.backbones.settings import LADDER_BACKBONE

NO_ATLAS_REASON_FILE = "reason.txt"
"""Contains the reason that no atlas was learned, or is empty if one was."""
RECOLOURING_CACHE_INPUT = "the meaning of atlas.remove_light=auto"
"""Invalidates the atlases of release 0.2.0, in which `auto` could enable recolouring."""
SECONDS_PER_PHOTO, EXPORT_SECONDS, GRAPH_BYTES = 0.3, 5, 3e8
"""Approximate costs: per sampled photograph, and of exporting and storing the network."""


def find_atlas_backbone(config: RunConfig) -> BackboneSource | None:
    """Return the network of atlas.backbone, or None.

    `auto` selects DINO if backbone.name is downloaded from the hub, and no network otherwise.
    """
    name = config.atlas.backbone
    if name == "auto":
        uses_hub = config.backbone.name != LADDER_BACKBONE and is_hub_name(config.backbone.name)
        name = DINO if uses_hub else "none"
    return None if name == "none" else find_backbone(name, "atlas.backbone")


def estimate_registration_flops(config: RunConfig) -> float:
    """Return the FLOPs needed to register one photograph to the atlas."""
    source = find_atlas_backbone(config)
    return source.flops_per_pixel * MAX_PATCH_COUNT * PATCH_SIDE**2 if source else 0


def get_no_atlas_reason(fit: FitContext) -> str:
    """Return why the fit has no atlas, as stored in the manifest, or "" if it has one."""
    if "atlas" in fit.stage_outputs:
        return (fit.get_stage_directory("atlas") / NO_ATLAS_REASON_FILE).read_text("utf-8")
    names, values = ("atlas.enabled", "ladder.enabled", "data.align"), fit.config.to_flat_dict()
    return f"it was fitted with {next(name for name in names if not values[name])}=false"


class AtlasStage(Stage):
    """Learns the atlas from a sample of photographs, or copies that of ladder.init."""

    name, version = "atlas", 1
    dependencies = ("calibrate", "segment")
    setting_names, ignored_setting_names = ("atlas", "seed"), ("atlas.region",)
    required_outputs, published = (NO_ATLAS_REASON_FILE,), (ATLAS_DIRECTORY,)

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.is_enabled, self.initial_model = config.is_atlas_enabled, config.initial_model
        self.backbone = None if self.initial_model else find_atlas_backbone(config)
        if self.backbone and config.atlas.backbone != "auto":
            self.networks = (self.backbone,)

    def list_required_networks(self, workload: Workload) -> tuple[BackboneSource, ...]:
        """Include the network of atlas.backbone=auto, which is fingerprinted by name only."""
        return (self.backbone,) if self.backbone else ()

    def estimate_cost(self, workload: Workload) -> StageCost:
        count = min(workload.image_count, self.config.atlas.sample)
        return StageCost(
            SECONDS_PER_PHOTO * count + (EXPORT_SECONDS if self.backbone else 0),
            inference_flops=count * estimate_registration_flops(self.config),
            disk_bytes=GRAPH_BYTES if self.backbone else 1e6,
        )

    def get_cache_inputs(self, fit: FitContext) -> dict[str, object]:
        if self.initial_model:
            return {"ladder.init": self.initial_model.checksum}
        inputs: dict[str, object] = {
            "the photographs": fit.inputs.images.signature,
            "the test split": fit.inputs.test_split_fingerprint,
            "the landmarks": [
                (file, points.tolist()) for file, points in self._read_landmarks(fit).items()
            ],
            "the atlas's network": self.backbone.name if self.backbone else None,
        }
        if self.config.atlas.remove_light == "auto" and not self._has_valid_legacy_atlas(fit):
            inputs[RECOLOURING_CACHE_INPUT] = False
        return inputs

    def _has_valid_legacy_atlas(self, fit: FitContext) -> bool:
        """Return whether the stage finished without RECOLOURING_CACHE_INPUT and does not recolour.

        Such a stage keeps its cache key, so that the stages trained on it are reused.
        """
        state = read_stage_state(directory := fit.run_directory / self.name)
        if "files" not in state or RECOLOURING_CACHE_INPUT in state["inputs"]:
            return False
        atlas_directory = directory / ATLAS_DIRECTORY
        return not (atlas_directory.exists() and Atlas.load(atlas_directory).metadata.remove_light)

    def write_outputs(self, fit: FitContext, directory: Path, tracker: RunTracker) -> None:
        shutil.rmtree(directory / ATLAS_DIRECTORY, ignore_errors=True)
        if self.initial_model and self.initial_model.atlas_directory:
            shutil.copytree(self.initial_model.atlas_directory, directory / ATLAS_DIRECTORY)
        elif isinstance(atlas := self._train_atlas(fit, directory / ATLAS_DIRECTORY), NoBodyPlan):
            shutil.rmtree(directory / ATLAS_DIRECTORY, ignore_errors=True)
            return write_text(directory / NO_ATLAS_REASON_FILE, atlas.reason)
        else:
            atlas.save(directory / ATLAS_DIRECTORY)
        write_text(directory / NO_ATLAS_REASON_FILE, "")

    def after_run(self, fit: FitContext, directory: Path) -> None:
        settings = self.config.atlas
        if reason := get_no_atlas_reason(fit):
            if settings.landmarks or settings.region:
                raise UserError(f"--landmarks and --region require an atlas, but {reason}.")
            return fit.progress.log_message(
                f"No atlas was learned: {reason}. Continuing without one."
            )
        metadata = Atlas.load(directory / ATLAS_DIRECTORY).metadata
        action = "removed from" if metadata.remove_light else "kept in"
        fit.progress.log_message(
            f"Atlas: {directory / ATLAS_DIRECTORY / ATLAS_IMAGE_FILE}. Warps are "
            f"{metadata.freedom} (atlas.freedom), and overall colour and illumination are "
            f"{action} the pattern (atlas.remove_light)."
        )

    def _read_landmarks(self, fit: FitContext) -> dict[str, np.ndarray]:
        """Return the points in atlas.landmarks by file name, or {} if it is unset."""
        if not (path := self.config.atlas.landmarks):
            return {}
        files = fit.inputs.dataset.items.files
        return read_landmarks(expand_user(path), fit.inputs.images, files).points

    def _select_landmarks(self, fit: FitContext) -> dict[str, np.ndarray]:
        """Return the landmarks of at most atlas.sample // 2 photographs outside the test split.

        The limit applies because the annotated photographs may all belong to one class.
        """
        landmarks, config = self._read_landmarks(fit), self.config
        candidates = sorted(landmarks.keys() & set(fit.inputs.non_test_files))
        files = np.random.default_rng(config.seed).permutation(candidates)
        files = files[: config.atlas.sample // 2]
        if len(files) < len(landmarks):
            fit.progress.log_message(
                f"The atlas uses the landmarks of {len(files):,} of {len(landmarks):,} "
                "photographs: none from the test split, and at most half of atlas.sample."
            )
        return {file: landmarks[file] for file in files.tolist()}

    def _train_atlas(self, fit: FitContext, directory: Path) -> Atlas | NoBodyPlan:
        """Train the atlas. With a backbone, export its patch feature graph to `directory`."""
        landmarks, source = self._select_landmarks(fit), self.backbone
        sample = [*self._sample_segmentations(fit, [*landmarks], coarse=source is not None)]
        files, segmentations, scales = ([entry[index] for entry in sample] for index in range(3))
        return train_atlas(
            [segmentation.rgba for segmentation in segmentations],
            _LazyPatchExtractor(
                source, directory / PATCH_GRAPH_FILE, self.config.loop.inference_device
            )
            if source
            else None,
            self.config.atlas,
            masks_trusted=[segmentation.confidence is not None for segmentation in segmentations],
            landmarks={
                row: landmarks[file] / scales[row]
                for row, file in enumerate(files)
                if file in landmarks
            },
            downscale_factor=float(np.median(scales or 1)),
            progress=fit.progress,
        )

    def _sample_segmentations(
        self, fit: FitContext, first_files: list[str], coarse: bool
    ) -> Iterator[tuple]:
        """Return up to atlas.sample tuples of (file, initial segmentation, downscale factor).

        Photographs in `first_files` are sampled first. The factor is the object's width in the
        photograph divided by its width in the segmentation.
        """
        config, inputs = self.config, fit.inputs
        segmenter = load_trained_segmenter(fit.get_published_path(SEGMENTER_DIRECTORY))
        calibrator = fit.calibrator
        shuffled_files = np.random.default_rng(config.seed).permutation(inputs.non_test_files)
        files = [*dict.fromkeys([*first_files, *shuffled_files[: config.atlas.sample].tolist()])]

        def segment_objects(photo: Photo) -> list[tuple[InitialSegmentation, float]]:
            pairs = [
                (crop, compute_initial_segmentation(crop, segmenter, coarse))
                for crop in calibrator.extract_objects(photo)
            ]
            return [(initial, crop.width / initial.rgba.shape[1]) for crop, initial in pairs]

        sample = sorted(files[: config.atlas.sample])
        file_results = map_photos(
            segment_objects, inputs.images, sample, [], fit.progress, "sample"
        )
        entries = [(file, *result) for file, results in file_results for result in results]
        rows = np.random.default_rng(config.seed).permutation(len(entries))[: config.atlas.sample]
        return (entries[row] for row in np.sort(rows))


class _LazyPatchExtractor:
    """Computes patch features with the ONNX graph that queries will use.

    The graph is exported on the first call, whose image fixes its input size and must not be
    concurrent with another call.
    """

    def __init__(self, source: BackboneSource, path: Path, device: str) -> None:
        self._source, self._path, self._device = source, path, device
        self._extractor: PatchFeatureExtractor | None = None

    def __call__(self, image: np.ndarray) -> np.ndarray:
        if self._extractor is None:
            self._path.parent.mkdir(exist_ok=True)
            export_patch_features(self._source, image, self._path)
            check_onnx_parity(self._path)
            self._extractor = load_patch_feature_extractor(self._path, self._device)
        return self._extractor(image)


class RegionStage(Stage):
    """Rasterises the mask in atlas.region, or that of ladder.init, at the atlas's size."""

    name, version = "region", 1
    dependencies = ("atlas",)
    required_outputs = published = (REGION_FILE,)

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        inherited_path = config.initial_model.region_path if config.initial_model else None
        self.mask_path = expand_user(config.atlas.region) if config.atlas.region else inherited_path
        self.is_enabled = config.is_atlas_enabled and self.mask_path is not None

    def get_cache_inputs(self, fit: FitContext) -> dict[str, object]:
        return {"the region": self.mask_path and compute_file_digest(self.mask_path)}

    def write_outputs(self, fit: FitContext, directory: Path, tracker: RunTracker) -> None:
        assert self.mask_path
        atlas_path = fit.get_stage_directory("atlas") / ATLAS_DIRECTORY / ATLAS_IMAGE_FILE
        warnings: list[str] = []
        annotation, *extra_annotations = find_annotations(self.mask_path, warnings)
        if extra_annotations:
            raise UserError(
                f"{self.mask_path} annotates several images. Annotate only {atlas_path}."
            )
        alpha = annotation.rasterise_mask(Photo.from_path(atlas_path))
        for warning in warnings + annotation.get_warnings():
            fit.progress.log_message(warning)
        if not (Atlas.load(atlas_path.parent).mean_image[alpha > 0, 3] > 127).any():
            raise UserError(
                f"The region in {self.mask_path} does not overlap the atlas's body. Paint it over "
                f"{atlas_path}."
            )
        write_bytes(directory / REGION_FILE, encode_image(alpha))
