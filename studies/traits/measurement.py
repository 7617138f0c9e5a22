"""Measure one specimen's traits with a palette, regions and a mark detector."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from catalog.runtime.errors import UserError
from studies.traits.colours import ColourPattern, NamedTrait
from studies.traits.marks import Mark, MarkDetector, MarkKind
from studies.traits.palette import Palette
from studies.traits.specimen import Specimen, compute_feret_diameter

MARK_COLUMNS = ("kind", "site", "side", "area_px", "length_px", "width_px", "x", "y")
MARK_COLUMNS_IN_MM = ("area_mm2", "length_mm", "width_mm")
MARK_ATLAS_COLUMNS = ("atlas_x", "atlas_y")
SITE_METRICS = ("area_px", "share", "length_px", "width_px", "elongation", *MARK_ATLAS_COLUMNS)


@dataclass(frozen=True)
class MeasurementConfig:
    """What to measure: colour classes, atlas regions and kinds of mark."""

    palette: Palette | None = None
    regions: Mapping[str, np.ndarray] = field(default_factory=dict)
    """(h, w) bool masks over the atlas image, by name."""
    mark_detector: MarkDetector | None = None

    @property
    def mark_kinds(self) -> list[MarkKind]:
        return self.mark_detector.metadata.kinds if self.mark_detector else []

    def describe_config(self) -> Iterator[str]:
        """Yield progress lines that list the palette, regions and kinds of mark."""
        if self.palette:
            yield f"The palette, {self.palette.origin}: {', '.join(self.palette.class_names)}."
        if self.regions:
            yield f"Regions: {', '.join(self.regions)}."
        for kind in self.mark_kinds:
            sites = f", at {len(kind.sites)} numbered sites" if len(kind.sites) > 1 else ""
            yield f"Marks: {kind.name}{sites}."


@dataclass(frozen=True)
class SpecimenMeasurement:
    """The traits of one specimen, computed on first use."""

    specimen: Specimen
    config: MeasurementConfig

    @cached_property
    def colour_pattern(self) -> ColourPattern:
        assert self.config.palette
        return ColourPattern(self.specimen, self.config.palette)

    @cached_property
    def detected_marks(self) -> list[Mark]:
        return self.config.mark_detector(self.specimen) if self.config.mark_detector else []

    @cached_property
    def region_masks(self) -> dict[str, np.ndarray]:
        """(h, w) bool masks over the specimen's pixels, by region name."""
        specimen = self.specimen
        return {
            name: specimen.project_atlas_mask(mask) & specimen.body_mask
            for name, mask in self.config.regions.items()
        }

    @cached_property
    def trait_values(self) -> dict[str, float]:
        """Every trait by name, NaN if it cannot be measured. Millimetre traits need a scale."""
        traits = [*self._measure_region(self.specimen.body_mask)]
        traits += [*self._measure_area_asymmetry(), *self._measure_sites()]
        for region, mask in self.region_masks.items():
            traits += [(f"{region}_{name}", value) for name, value in self._measure_region(mask)]
        name, count = Counter(name for name, _ in traits).most_common(1)[0]
        if count > 1:
            raise UserError(
                f"Two traits would be called {name}. Give each colour, region and kind of mark a "
                "unique name."
            )
        return dict(self._add_millimetres(traits))

    def iter_mark_rows(self) -> Iterator[dict[str, object]]:
        """Yield a table row per mark.

        `x` and `y` are in the photograph's pixels. `atlas_x` and `atlas_y` are fractions of the
        atlas image's width and height.
        """
        for mark in self.detected_marks:
            sizes = {"area_px": mark.pixel_area, "length_px": mark.length, "width_px": mark.width}
            row: dict[str, object] = {
                "kind": mark.kind,
                "site": mark.site or None,
                "side": mark.side,
            }
            row |= dict(self._add_millimetres([*sizes.items()]))
            row |= dict(zip("xy", mark.centroid + self.specimen.window_origin, strict=True))
            position = () if mark.atlas_position is None else mark.atlas_position
            yield row | dict(zip(MARK_ATLAS_COLUMNS, position, strict=False))

    def _measure_region(self, mask: np.ndarray) -> Iterator[NamedTrait]:
        area = int(mask.sum())
        yield "area_px", area
        yield "length_px", compute_feret_diameter(mask) if area else np.nan
        for kind in self.config.mark_kinds:
            marks = [mark for mark in self.detected_marks if mark.kind == kind.name]
            overlaps = [int((mask[mark.window] & mark.mask).sum()) for mark in marks]
            pairs = zip(overlaps, marks, strict=True)
            yield (
                f"{kind.name}_count",
                sum(2 * overlap > mark.pixel_area for overlap, mark in pairs),
            )
            yield f"{kind.name}_share", sum(overlaps) / (area or np.nan)
            yield f"{kind.name}_area_px", sum(overlaps)
        if self.config.palette:
            yield from self.colour_pattern.measure_colour_traits(mask)

    def _measure_area_asymmetry(self) -> Iterator[NamedTrait]:
        specimen = self.specimen
        if specimen.atlas and (geometry := specimen.atlas.geometry).midline is not None:
            xs = np.arange(4 * geometry.image.shape[1]) + 0.5
            right_mask = specimen.project_atlas_mask(xs[None] / len(xs) > geometry.midline)
            right_area = (right_mask & specimen.body_mask).sum()
            yield "area_asymmetry", 2 * right_area / specimen.body_area - 1

    def _measure_sites(self) -> Iterator[NamedTrait]:
        """Yield each site's traits, averaged over the sides with a mark. With none, area is 0."""
        for kind in self.config.mark_kinds:
            for site in range(1, len(kind.sites) + 1):
                marks = [m for m in self.detected_marks if (m.kind, m.site) == (kind.name, site)]
                rows = [self._measure_mark(mark) for mark in marks] or [[0, 0, *[np.nan] * 5]]
                names = (f"{kind.name}_{site}_{metric}" for metric in SITE_METRICS)
                yield from zip(names, np.mean(rows, 0), strict=True)

    def _measure_mark(self, mark: Mark) -> list[float]:
        """Return a mark's area, fraction of the body, length, width, elongation and atlas x, y."""
        assert self.specimen.atlas and mark.atlas_position is not None
        sizes = mark.pixel_area, mark.pixel_area / self.specimen.body_area, mark.length, mark.width
        position = self.specimen.atlas.geometry.mirror_to_left(mark.atlas_position)
        return [*sizes, mark.length / mark.width, *position]

    def _add_millimetres(self, traits: list[NamedTrait]) -> Iterator[NamedTrait]:
        """Yield `traits`, and after each `_px` one the same in mm or mm² if there is a scale."""
        for name, value in traits:
            yield name, value
            if (scale := self.specimen.px_per_mm) and name.endswith("_px"):
                is_area = name.endswith("area_px")
                yield name[:-2] + ("mm2" if is_area else "mm"), value / scale ** (1 + is_area)
