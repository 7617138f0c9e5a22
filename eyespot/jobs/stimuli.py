"""Build stimuli from a photograph, with one trait or region changed, at a known physical scale."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from catalog.calibration.scales import read_scale
from catalog.preprocessing.inputs import ImageInput, load_photo
from catalog.registration.rectify import rectify_image
from catalog.runtime.errors import UserError
from catalog.runtime.progress import NullProgress, Progress
from serving.model.model import Model
from serving.model.specimens import SpecimenExtractor
from studies.stimuli import trait_edits
from studies.stimuli.originals import OriginalPhoto, apply_local_edits, get_atlas_region
from studies.stimuli.series import StimulusSeries
from studies.traits.measurement import SpecimenMeasurement


def load_original_photo(
    model: Model,
    image: ImageInput,
    scale: str | None,
    progress: Progress,
    cache: SpecimenExtractor | None = None,
) -> OriginalPhoto:
    """Load and measure a photograph. `cache` retains its mask and registration between calls."""
    calibrator, raw_photo = model.preprocessor.calibrator, load_photo(image)
    photo = calibrator(raw_photo)
    if scale is not None:
        path, warnings = Path(raw_photo.name), list[str]()
        rows = model.collection.find_rows_by_digest(photo.digest)
        values = model.collection.get_row_values(rows[0]) if rows else {}
        columns = {name: [value] for name, value in values.items()}
        scale_rule, scales_by_file = read_scale(scale, path.parent, [path.name], columns, warnings)
        scales_by_digest = {raw_photo.digest: scales_by_file[path.name]} if scales_by_file else {}
        calibrator = calibrator.model_copy(update={"scale": scale_rule, "scales": scales_by_digest})
    extractor = SpecimenExtractor(model.preprocessor, calibrator)
    location = (cache or extractor).locate_specimen(photo, cache_result=True)
    if photo.quality_warning or location.is_unreliable:
        reason = photo.quality_warning or "its mask is unreliable"
        progress.log_message(f"Check the stimuli of {raw_photo.name}: {reason}.")
    specimen = extractor.extract_specimen(photo, location)
    if calibrator.scale and not specimen.px_per_mm:
        cause = "no ruler was detected" if calibrator.scale.tick_mm else "its scale is not listed"
        progress.log_message(f"{raw_photo.name} has no sizes in millimetres, as {cause}.")
    origin = tuple(np.subtract(specimen.window_origin, photo.crop_origin).tolist())
    specimen = replace(specimen, window_origin=origin)

    def rectify_photo(rgba: np.ndarray) -> np.ndarray:
        """Warp `rgba` to the atlas or, without a registration, crop it to the specimen."""
        if location.registration and model.preprocessor.registrar:
            atlas = model.preprocessor.registrar.value.atlas
            width = round(atlas.metadata.resolution * min(1, atlas.aspect_ratio))
            height = max(1, round(width / atlas.aspect_ratio))
            return rectify_image(atlas, location.registration, rgba, height, width)
        return np.dstack([rgba[specimen.photo_window][..., :3], specimen.alpha])

    measurement = SpecimenMeasurement(specimen, model.trait_store.load_config())
    return OriginalPhoto(Path(raw_photo.name).name, photo.decode_rgba(), measurement, rectify_photo)


def build_trait_series(
    model: Model,
    images: Sequence[ImageInput],
    trait: str | None,
    region: str | None,
    on_photograph: bool,
    scale: str | None,
    progress: Progress,
) -> list[StimulusSeries]:
    """Return one series per image: the `trait` edit, or the unchanged image if `trait` is None."""
    if trait and not model.palette:
        raise UserError("This model has no traits yet. Run `eyespot measure` on its photographs.")

    cache = SpecimenExtractor(model.preprocessor, model.preprocessor.calibrator)
    loaded_indices = set[int]()

    @lru_cache(1)
    def load_series(index: int) -> StimulusSeries:
        # A photograph is decoded again when it is rendered; its warnings are logged only once.
        load_progress = NullProgress() if index in loaded_indices else progress
        loaded_indices.add(index)
        original = load_original_photo(model, images[index], scale, load_progress, cache)
        name = f"specimen{index + 1}"
        if trait:
            return trait_edits.build_trait_series(
                original, trait, region, on_photograph, name, progress
            )
        return trait_edits.build_original_series(original, on_photograph, name)

    def build_lazy_series(index: int) -> StimulusSeries:
        """Return a series that loads pixels on demand, so only one photograph is in memory."""
        columns = dict(load_series(index).columns)

        def render_step(step: int) -> np.ndarray:
            loaded_series = load_series(index)
            assert loaded_series.render_step
            columns.update(loaded_series.columns)
            return loaded_series.render_step(step)

        return replace(load_series(index), render_step=render_step, columns=columns)

    return [*map(build_lazy_series, range(len(images)))]


def anchor_series_to_photo(
    model: Model,
    series: Sequence[StimulusSeries],
    image: ImageInput | None,
    region: str | None,
    on_photograph: bool,
    scale: str | None,
    progress: Progress,
) -> list[StimulusSeries]:
    """Return code series that start from `image`, with its physical scale attached.

    The change is restricted to `region` if that is set, and applied to the photograph's pixels if
    `on_photograph`. Raise UserError if `image` is None.
    """
    if image is None:
        raise UserError("--region, --on-photograph and --dpi require a specimen. Pass an IMAGE.")
    original, start_codes = (
        load_original_photo(model, image, scale, progress),
        model.encode([image]),
    )
    if region or on_photograph:
        box = model.inference.require_atlas().registrar.box
        mask = get_atlas_region(original.measurement.config, region) if region else None
        series = apply_local_edits(
            model, series, start_codes, box, mask, original if on_photograph else None
        )
    specimen, px_per_mm = original.measurement.specimen, original.compute_px_per_mm(True)
    if px_per_mm and not on_photograph:
        registrar = model.preprocessor.registrar
        visible_mask = (
            specimen.project_atlas_mask(registrar.value.region.mask) & specimen.body_mask
            if registrar and registrar.value.region
            else specimen.body_mask
        )
        decoded_mask = model.decode(start_codes, alpha=True)[0, ..., 3] > 0.5
        px_per_mm = (
            None
            if decoded_mask.all()
            else px_per_mm * float(decoded_mask.sum() / visible_mask.sum()) ** 0.5
        )
    return [replace(entry, px_per_mm=px_per_mm) for entry in series]
