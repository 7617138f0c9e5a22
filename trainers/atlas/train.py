"""Train an atlas on a sample of photographs, without labels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from catalog.registration.atlas import Atlas
from catalog.registration.settings import AtlasSettings, WarpFreedom
from catalog.registration.solver import localiser
from catalog.registration.solver.localiser import AtlasMatcher, Detection
from catalog.registration.solver.views import PatchFeatureExtractor
from catalog.runtime.blas import limit_blas_threads
from catalog.runtime.progress import NullProgress, Progress
from catalog.runtime.resources import map_threaded
from trainers.atlas import body_plan, probes, schedule
from trainers.atlas.assembly import assemble_atlas, compute_failure_threshold
from trainers.atlas.congealing import compute_mean_mask, congeal_level, map_specimens
from trainers.atlas.initial_alignment import build_initial_matcher, initialise_coarse_detections

PROGRESS_TASK, PROGRESS_TOTAL = "atlas", 100
MAX_MOUNT_FREQUENCY, MIN_BODY_FREQUENCY = 0.5, 0.8
"""A position inside a smaller fraction of the masks may be a mount; inside a larger, it is body."""
MAX_BODY_FRACTION_REMOVED = 0.05
"""The limit on body lost to mask refinement. Shadows and blurred edges are about half of it."""


@dataclass(frozen=True)
class NoBodyPlan:
    """The result of training on photographs that have no common body plan."""

    reason: str
    """A lower-case clause that tells the user why no atlas was trained."""


@limit_blas_threads()
def train_atlas(
    images: Sequence[np.ndarray],
    extract_features: PatchFeatureExtractor | None,
    settings: AtlasSettings,
    *,
    masks_trusted: Sequence[bool] | None = None,
    landmarks: Mapping[int, np.ndarray] | None = None,
    downscale_factor: float = 1,
    progress: Progress | None = None,
) -> Atlas | NoBodyPlan:
    """Train an atlas on (h, w, 4) uint8 `images`, or return the reason why none is possible.

    Each alpha channel is an initial mask, which may be refined unless its entry in `masks_trusted`
    is true. `landmarks` maps an index into `images` to (m, 2) x and y. `downscale_factor` is the
    number of pixels of a typical original photograph along one pixel of `images`.
    """
    progress, landmarks = progress or NullProgress(), landmarks or {}
    rows = [row for row, image in enumerate(images) if localiser.has_outline(image)]
    if reason := body_plan.check_sample_size(len(rows), len(images)):
        return NoBodyPlan(reason)
    sample = [images[row] for row in rows]
    trusted = [bool(masks_trusted and masks_trusted[row]) for row in rows]

    matcher = build_initial_matcher(sample, trusted, extract_features is not None)
    matrices = map_specimens(partial(localiser.locate_by_outline, matcher), sample, trusted)
    if reason := body_plan.check_outline_agreement(
        initialise_coarse_detections(matcher.view_shape, sample, matrices, trusted), matcher
    ):
        return NoBodyPlan(reason)

    def create_detection(row: int) -> Detection:
        return localiser.initialise_detection(
            matcher, sample[row], matrices[row], extract_features, trusted[row]
        )

    # Run the first image alone, because `extract_features` may initialise, or fail, on first use.
    detections = [create_detection(0)]
    for detection in map_threaded(create_detection, range(1, len(sample))):
        detections.append(detection)
        progress.update(PROGRESS_TASK, 10 + 40 * len(detections) // len(sample), PROGRESS_TOTAL)

    matcher, detections = _train_localiser(matcher, detections)
    realign_view = partial(localiser.realign_view, matcher, extract_features=extract_features)
    detections = map_specimens(realign_view, sample, detections)
    scores = np.array([localiser.score_detection(matcher, item) for item in detections])
    if reason := body_plan.check_anatomy_agreement(detections, matcher, scores):
        return NoBodyPlan(reason)
    inliers = np.flatnonzero(scores >= compute_failure_threshold(scores)).tolist()
    inlier_landmarks = {
        index: np.asarray(landmarks[rows[k]], float).T
        for index, k in enumerate(inliers)
        if rows[k] in landmarks
    }
    if skipped := len(landmarks) - len(inlier_landmarks):
        progress.log_message(f"Ignored the landmarks of {skipped} badly registered photographs.")
    matcher, detections, freedom, shared_markings = _train_levels(
        matcher,
        [detections[k] for k in inliers],
        settings,
        inlier_landmarks,
        lambda level_count: progress.update(PROGRESS_TASK, 60 + 6 * level_count, PROGRESS_TOTAL),
    )
    sample = [sample[k] for k in inliers]
    atlas = assemble_atlas(
        matcher, detections, sample, settings, freedom, shared_markings, downscale_factor
    )
    progress.update(PROGRESS_TASK, PROGRESS_TOTAL, PROGRESS_TOTAL)
    return atlas


def _update_features(matcher: AtlasMatcher, detections: Sequence[Detection]) -> list[Detection]:
    """Return `detections` with feature maps recomputed by the current probes of `matcher`."""
    compute_maps = partial(localiser.compute_feature_maps, matcher)
    return [
        replace(item, feature_maps=compute_maps(item.view, item.patch_features, item.mask_trusted))
        for item in detections
    ]


def _train_localiser(
    matcher: AtlasMatcher, detections: list[Detection]
) -> tuple[AtlasMatcher, list[Detection]]:
    """Train the linear probes on a preliminary alignment, and then the affine level."""
    shape, coarse_spec = matcher.view_shape, replace(schedule.COARSE_LEVELS[0], round_count=1)
    if detections[0].patch_features is not None:
        detections = [localiser.fit_level(matcher.outline_level, item) for item in detections]
        projection = probes.fit_anatomy_projection(detections, matcher.mean_mask)
        matcher = replace(matcher, anatomy_projection=projection)
        affine_spec = replace(schedule.AFFINE_LEVEL, round_count=1)
        detections = _update_features(matcher, detections)
        _, affine_fits = congeal_level(affine_spec, detections, shape, matcher.symmetric)
        _, detections = congeal_level(
            replace(coarse_spec, round_count=2), affine_fits, shape, matcher.symmetric
        )
        mean_mask = compute_mean_mask(detections, shape)
        projection = probes.fit_anatomy_projection(detections, mean_mask)
        matcher = replace(matcher, anatomy_projection=projection)
        # Views with a trusted mask have no background, so they cannot train the mask head.
        untrusted = [item for item in detections if not item.mask_trusted]
        if len(untrusted) > len(detections) / 2:
            matcher = replace(matcher, mask_head=_train_mask_head(matcher, untrusted, mean_mask))
        detections = _update_features(matcher, affine_fits)
    level, detections = congeal_level(schedule.AFFINE_LEVEL, detections, shape, matcher.symmetric)
    mean_mask = compute_mean_mask(detections, shape)
    return replace(matcher, levels=(level,), mean_mask=mean_mask), detections


def _train_mask_head(
    matcher: AtlasMatcher, untrusted: list[Detection], mean_mask: np.ndarray
) -> np.ndarray | None:
    """Train the mask head that separates body from mount. Return None if it removes much body.

    In a collection without mounts, the head would mistake fins and wing tips for them.
    """
    shape, spec = matcher.view_shape, replace(schedule.COARSE_LEVELS[0], round_count=1)
    before = untrusted[:: len(untrusted) // 48 or 1]
    matcher = replace(matcher, mask_head=probes.fit_initial_mask_head(untrusted, mean_mask))
    for _ in range(2):
        _, untrusted = congeal_level(
            spec, _update_features(matcher, untrusted), shape, matcher.symmetric
        )
        matcher = replace(matcher, mean_mask=compute_mean_mask(untrusted, shape))
        refined = map_specimens(
            partial(localiser.refine_outline, matcher), untrusted[:: len(untrusted) // 48 or 1]
        )
        matcher = replace(matcher, mask_head=probes.fit_mask_head(refined))
    after = [
        replace(old, feature_maps=new.feature_maps)
        for old, new in zip(before, refined, strict=True)
    ]
    frequency = compute_mean_mask(before, shape)
    removed = np.maximum(frequency - compute_mean_mask(after, shape), 0)
    mount_loss, body_loss = (
        removed[region].sum() / frequency.sum()
        for region in (frequency < MAX_MOUNT_FREQUENCY, frequency > MIN_BODY_FREQUENCY)
    )
    return matcher.mask_head if body_loss < min(mount_loss, MAX_BODY_FRACTION_REMOVED) else None


def _train_levels(
    matcher: AtlasMatcher,
    detections: list[Detection],
    settings: AtlasSettings,
    landmarks: Mapping[int, np.ndarray],
    on_level: Callable[[int], None],
) -> tuple[AtlasMatcher, list[Detection], WarpFreedom, float]:
    """Train every level's templates, in the order that `localiser.refine_detection` fits them.

    Returns the matcher, the fitted detections, the warp freedom and the fraction of shared
    markings. `on_level` receives the number of levels trained so far.
    """
    levels = []

    def congeal_levels(level_specs: Sequence[schedule.LevelSpec]) -> None:
        nonlocal detections, matcher
        for level_spec in level_specs:
            level, detections = congeal_level(
                level_spec, detections, matcher.view_shape, matcher.symmetric, landmarks
            )
            levels.append(level)
            on_level(len(levels))
        mean_mask = compute_mean_mask(detections, matcher.view_shape)
        matcher = replace(matcher, levels=tuple(levels), mean_mask=mean_mask)

    coarse = () if settings.freedom == "affine" else schedule.COARSE_LEVELS
    congeal_levels([replace(schedule.AFFINE_LEVEL, round_count=1), *coarse[:1]])
    detections = map_specimens(partial(localiser.refine_outline, matcher), detections)
    congeal_levels(coarse[1:])
    shared_markings = body_plan.measure_shared_markings(detections, matcher)
    auto_freedom: WarpFreedom = (
        "fine" if shared_markings >= body_plan.SHARED_MARKINGS_THRESHOLD else "coarse"
    )
    freedom = auto_freedom if settings.freedom == "auto" else settings.freedom
    if freedom != "affine":
        fine_levels = [schedule.FINE_LEVEL] if freedom == "fine" else []
        congeal_levels([schedule.THIN_MARKINGS_LEVEL, *fine_levels])
    return matcher, detections, freedom, shared_markings
