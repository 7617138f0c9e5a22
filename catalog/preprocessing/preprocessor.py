"""Calibrate, segment and register a photograph, identically for training and inference."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, model_validator

from catalog.calibration.calibrator import CalibratedPhoto, Calibrator
from catalog.images.capture_conditions import ANALYSIS_MAX_SIDE, measure_capture_conditions
from catalog.images.codec import Photo, encode_thumbnail, shrink_image
from catalog.images.frames import FrameSize, choose_frame_size, floor_frame_size
from catalog.images.pixels import composite_uint8_on_white
from catalog.preprocessing.views import BACKBONE_VIEW, LADDER_VIEW, InputView, ViewRequest
from catalog.registration.registrar import REGISTRATION_SIDE, AtlasRegistrar, RegisteredPhoto
from catalog.runtime.parallel import Lazy
from catalog.runtime.settings import Settings
from catalog.segmentation.align import (
    Pose,
    ReferencePose,
    align_to_reference,
    crop_to_specimen,
    estimate_pose,
    fit_reference_pose,
)
from catalog.segmentation.previews import SegmentationCallback, attach_segmentation_callback
from catalog.segmentation.segmenters import Segmentation, Segmenter

THUMBNAIL_SIDE = 160
SEGMENTATION_SIDE = 640
MIN_SEGMENTATION_CONFIDENCE = 0.01
"""Below this confidence, the segmenter has not found the specimen."""
ATLAS_MAX_STRETCH = 1.5
"""Enough stretch to fill any frame whose sides were rounded from the atlas's."""
SEGMENTATION_FAILURE_HINT = "check the photograph, or draw its mask and give --masks"
"""Do not reword: the report matches it against the skip reasons stored in training.json."""


class DataSettings(Settings):
    """How photographs are segmented, aligned and split."""

    masks: str = ""
    """A directory of masks to train a segmenter on, or `auto` for a plain background. If empty,
    specimens are segmented only by an atlas."""
    align: bool = True
    """Centre, scale and rotate segmented specimens. False only crops, and disables the atlas."""
    stretch: float = Field(1.35, ge=1)
    """The maximum factor by which an unsegmented image is stretched to fill the frame. 1 pads."""
    validation: float = Field(0.1, gt=0, lt=1)
    """The fraction of training images held out, unless the table marks validation images."""


class AtlasPlan(BaseModel, frozen=True):
    """The part of a `PreprocessingPlan` that applies to registered photographs."""

    frame: FrameSize
    """The size of a registered image: the ladder's frame, or an integer multiple of it."""
    shapes: int
    """The number of shape components."""


class PreprocessingPlan(BaseModel, frozen=True):
    """The preprocessing parameters that are fitted to a collection and stored with its model."""

    views: dict[str, InputView]
    decoded: int
    """The maximum side at which a photograph is decoded, in pixels."""
    stretch: float
    cut: bool
    """Whether a segmenter is used."""
    reference: ReferencePose | None
    """The pose to which specimens are aligned, if they are aligned without an atlas."""
    atlas: AtlasPlan | None = None

    @model_validator(mode="before")
    @classmethod
    def _upgrade_format_1(cls, fields: Any) -> Any:
        """Convert format 1, which stored a ladder frame and a backbone frame instead of `views`."""
        if not isinstance(fields, dict) or "views" in fields:
            return fields
        views = {
            name: {"frame": fields[name], "alpha": name == LADDER_VIEW}
            for name in (LADDER_VIEW, BACKBONE_VIEW)
            if fields[name]
        }
        return fields | {"views": views}

    @property
    def ladder_frame(self) -> FrameSize | None:
        return self.views[LADDER_VIEW].frame if LADDER_VIEW in self.views else None

    @property
    def shape_names(self) -> list[str]:
        return [f"shape_{index + 1}" for index in range(self.atlas.shapes if self.atlas else 0)]

    @property
    def measurement_names(self) -> list[str]:
        """The keys of `PreprocessedImage.measurements`: scores, and the variation that is removed.

        Lengths are in the photograph's pixels.
        """
        mask_names = ["cut_certainty", "specimen_size"]
        names = [*mask_names, "specimen_x", "specimen_y", "specimen_angle", "specimen_mirrored"]
        if self.atlas:
            illumination_names = ["light_red", "light_green", "light_blue"]
            return [*names, "atlas_fit", *illumination_names, *self.shape_names]
        return names if self.reference else mask_names if self.cut else []


@dataclass(frozen=True)
class PreprocessedImage:
    """One preprocessed item, from which every view is rendered."""

    rgba: np.ndarray
    """(h, w, 4) uint8, segmented and aligned as the plan requires, but not resized to a view."""
    measurements: dict[str, float]
    quality_warning: str = ""
    """Why the image may not show the specimen correctly, or ""."""
    segmentation_failed: bool = False
    """Whether the warning is a segmentation failure, which excludes the image from training."""
    digest: str = ""
    """The content digest. If set, a search excludes items with the same digest."""
    object_number: int | None = None
    """Its number among the photograph's objects, from 1."""
    conditions: dict[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Preprocessor:
    """Applies a plan, using `registrar` if there is one and otherwise `segmenter`, if any."""

    plan: PreprocessingPlan
    segmenter: Segmenter | None = None
    registrar: Lazy[AtlasRegistrar] | None = None
    calibrator: Calibrator = field(default_factory=Calibrator)

    @property
    def recolouring_notice(self) -> str:
        """The sentence that must accompany recoloured pixels, or "" if colours are unchanged."""
        if self.registrar and self.registrar.value.atlas.metadata.remove_light:
            return "The model recolours specimens (atlas.remove_light)."
        return ""

    def __call__(self, photo: Photo) -> PreprocessedImage:
        """Preprocess `photo`, or its largest object if objects are extracted."""
        return self._preprocess_photo(self.calibrator(photo))

    def preprocess_objects(
        self, photo: Photo, record_conditions: bool = False
    ) -> list[PreprocessedImage]:
        """Apply `preprocess_object` to every object of `photo`."""
        objects = self.calibrator.extract_objects(photo)
        return [self.preprocess_object(item, record_conditions) for item in objects]

    def preprocess_object(
        self,
        photo: CalibratedPhoto,
        record_conditions: bool = False,
        on_segmentation: SegmentationCallback | None = None,
    ) -> PreprocessedImage:
        """Preprocess one object, and attach its digest and object number.

        `record_conditions` also attaches the photograph's capture conditions and calibration.
        `on_segmentation` is called with any segmentation that is attempted.
        """
        image = self._preprocess_photo(photo, on_segmentation)
        image = replace(image, digest=photo.digest, object_number=photo.object_number)
        if not record_conditions:
            return image
        parent = photo.parent or photo
        is_unsegmented = not (self.registrar or self.segmenter or photo.object_region)
        if "conditions" not in parent.shared_cache:
            rgba = image.rgba if is_unsegmented else parent.decode_rgba(ANALYSIS_MAX_SIDE)
            parent.shared_cache["conditions"] = measure_capture_conditions(parent, rgba)
        calibration = {
            "colours_corrected": photo.correction is not None,
            "colour_residual": photo.correction and photo.correction.residual,
            "px_per_mm": self.calibrator.measure_px_per_mm(photo),
        }
        return replace(image, conditions=parent.shared_cache["conditions"] | calibration)

    def _preprocess_photo(
        self, photo: CalibratedPhoto, on_segmentation: SegmentationCallback | None = None
    ) -> PreprocessedImage:
        if self.registrar:
            result = self.registrar.value.register_photo(photo)
            if on_segmentation:
                segmentation = Segmentation(result.registration.alpha, result.registration.score)
                on_segmentation(result.initial_segmentation.rgba, segmentation)
            image = self._warp_to_atlas(result)
        elif segmenter := self.segmenter:
            if on_segmentation:
                segmenter = attach_segmentation_callback(segmenter, on_segmentation)
            image = self._segment_and_align(photo, segmenter)
        else:
            image = PreprocessedImage(photo.decode_rgba(self.plan.decoded), {})
        warning = image.quality_warning or photo.quality_warning or photo.decoder.integrity_warning
        return replace(image, quality_warning=warning)

    def _segment_and_align(self, photo: Photo, segmenter: Segmenter) -> PreprocessedImage:
        """Segment `photo`, then align it to the reference pose, or crop it if there is none."""
        rgba, confidence = decode_and_segment(photo, segmenter, self.plan.decoded)
        scale, reference = photo.width / rgba.shape[1], self.plan.reference
        if reference is None:
            image = crop_to_specimen(rgba)
            return self._build_result(image, confidence, [max(image.shape[:2]) * scale])
        pose = estimate_pose(rgba, reference)
        image = align_to_reference(rgba, pose, *self._choose_aligned_frame(reference))
        return self._build_result(image, confidence, _flatten_pose(pose.scale_by(scale), photo))

    def _warp_to_atlas(self, result: RegisteredPhoto) -> PreprocessedImage:
        """Resample a registered photograph into the atlas frame, and warn if it fits badly."""
        assert self.registrar and self.plan.atlas
        registrar, registration = self.registrar.value, result.registration
        values = [*_flatten_pose(registration.pose, result.photo), registration.score]
        values += [*registration.log_gains, *registration.shape_scores]
        rgba = registrar.rectify_photo(result, self.plan.atlas.frame)
        image = self._build_result(rgba, result.confidence, values)
        if not registration.failed:
            return image
        warning = (
            f"its atlas registration score is {registration.score:.2f}, where a good one is over "
            f"{registrar.atlas.metadata.least_score:.2f}; {SEGMENTATION_FAILURE_HINT}"
        )
        # An atypical specimen is still used for training if it is known to be well segmented.
        has_failed = image.segmentation_failed or result.initial_segmentation.confidence is None
        return replace(image, quality_warning=warning, segmentation_failed=has_failed)

    def _build_result(
        self, rgba: np.ndarray, confidence: float, values: list[float]
    ) -> PreprocessedImage:
        """Name `confidence` and `values` by `plan.measurement_names`, and flag low confidence."""
        values = [round(float(value), 3) for value in (confidence, *values)]
        measurements = dict(zip(self.plan.measurement_names, values, strict=True))
        if confidence < MIN_SEGMENTATION_CONFIDENCE:
            warning = f"segmentation failed; {SEGMENTATION_FAILURE_HINT}"
            return PreprocessedImage(rgba, measurements, warning, segmentation_failed=True)
        return PreprocessedImage(rgba, measurements)

    def _choose_aligned_frame(self, reference: ReferencePose) -> FrameSize:
        """Return a frame with the reference's aspect ratio and the area of the largest view."""
        frames = [view.frame for view in self.plan.views.values()]
        size = max(THUMBNAIL_SIDE, *((frame.height * frame.width) ** 0.5 for frame in frames))
        return choose_frame_size(size, reference.aspect, 1)

    def render_view(self, name: str, image: np.ndarray) -> np.ndarray:
        """Resize a preprocessed (h, w, 4) uint8 `image` to the shape of the view `name`."""
        return self.plan.views[name].fit_image(image, self.plan.stretch)

    def make_thumbnail(self, image: np.ndarray) -> bytes:
        """Return a JPEG. With an atlas it keeps the ladder's resolution, which the report needs."""
        frame = self.plan.ladder_frame
        side = max(THUMBNAIL_SIDE, *frame) if self.registrar and frame else THUMBNAIL_SIDE
        return encode_thumbnail(composite_uint8_on_white(shrink_image(image, side)))


def _flatten_pose(pose: Pose, photo: Photo) -> list[float]:
    """Return [size, x, y, angle, mirrored], with x and y in the uncropped photograph."""
    left, top = photo.crop_origin
    return [pose.size, pose.x + left, pose.y + top, pose.angle, pose.mirrored]


def decode_and_segment(
    photo: Photo, segmenter: Segmenter, side: int = SEGMENTATION_SIDE
) -> tuple[np.ndarray, float]:
    """Return (h, w, 4) uint8 of at most `side` pixels with the mask as alpha, and a confidence."""
    rgba = photo.decode_rgba(side)
    segmentation = segmenter(photo, rgba)
    return np.dstack([rgba[..., :3], segmentation.alpha]), segmentation.confidence


def plan_atlas_preprocessing(
    registrar: AtlasRegistrar, has_segmenter: bool, requests: Mapping[str, ViewRequest]
) -> PreprocessingPlan:
    """Plan the views for photographs that are registered to an atlas.

    A view exceeds the photographs' resolution only if its request sets `most_enlarged` or `frame`.
    """
    height, width = registrar.resolution
    aspect, resolution = width / height, (height * width) ** 0.5
    views = {name: request.resolve_view(aspect, resolution) for name, request in requests.items()}
    for name, request in requests.items():
        if math.isinf(request.most_enlarged) and not request.frame:
            sides = map(min, views[name].frame, floor_frame_size(height, width, request.multiple))
            views[name] = InputView(frame=FrameSize(*sides), alpha=request.alpha)
    ladder_frame = views[LADDER_VIEW].frame
    max_side = max(THUMBNAIL_SIDE, *(max(view.frame) for view in views.values()))
    scale = max(1, round(min(max_side, max(height, width)) / max(ladder_frame)))
    atlas_frame = FrameSize(scale * ladder_frame.height, scale * ladder_frame.width)
    return PreprocessingPlan(
        views=views,
        decoded=REGISTRATION_SIDE,
        stretch=ATLAS_MAX_STRETCH,
        cut=has_segmenter,
        reference=None,
        atlas=AtlasPlan(frame=atlas_frame, shapes=registrar.atlas.shape_mode_count),
    )


def plan_preprocessing(
    shapes: Sequence[tuple[int, ...]],
    segmented_images: Sequence[np.ndarray],
    settings: DataSettings,
    requests: Mapping[str, ViewRequest],
) -> PreprocessingPlan:
    """Plan the views without an atlas, from a sample's (height, width) `shapes`.

    If there are `segmented_images`, the aspect ratio comes from their specimens instead.
    """
    resolution = float(np.median([(shape[0] * shape[1]) ** 0.5 for shape in shapes]))
    is_segmented = bool(segmented_images)
    reference = fit_reference_pose(segmented_images) if is_segmented and settings.align else None
    if is_segmented and not reference:
        shapes = [crop_to_specimen(image).shape for image in segmented_images]
    aspect = reference.aspect if reference else float(np.median([w / h for h, w, *_ in shapes]))
    views = {name: request.resolve_view(aspect, resolution) for name, request in requests.items()}
    side = max(THUMBNAIL_SIDE, *(max(view.frame) for view in views.values()))
    return PreprocessingPlan(
        views=views,
        decoded=max(SEGMENTATION_SIDE, 2 * side)
        if is_segmented
        else round(side * settings.stretch),
        stretch=1.0 if is_segmented else settings.stretch,
        cut=is_segmented,
        reference=reference,
    )
