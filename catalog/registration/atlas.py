"""The atlas (a collection's common body map) and its JSON and safetensors files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel
from safetensors.numpy import load_file

from catalog.images.codec import encode_image
from catalog.images.pixels import composite_uint8_on_white
from catalog.registration.planes import Box, Extent
from catalog.registration.settings import WarpFreedom
from catalog.registration.solver.features import FeatureSpec
from catalog.registration.solver.gauss_newton import CostTerm, PyramidLevel
from catalog.registration.solver.localiser import AtlasMatcher
from catalog.runtime.atomic import write_arrays, write_bytes

ATLAS_MANIFEST_FILE, ATLAS_ARRAYS_FILE = "atlas.json", "atlas.safetensors"
ATLAS_IMAGE_FILE, PATCH_GRAPH_FILE = "atlas.png", "patches.onnx"
"""The mean image, for painting regions, and the patch feature graph, if the atlas uses one."""


class AtlasMetadata(BaseModel, frozen=True):
    """The parameters that were chosen or measured when the atlas was trained."""

    box: Box
    """The part of the canvas (the atlas's coordinate space) that the atlas image shows."""
    resolution: float
    """The length of the atlas image's long side, in pixels of a typical photograph."""
    freedom: WarpFreedom
    remove_light: bool
    colour: tuple[float, float, float]
    """The mean body colour of the collection, as RGB in 0..1."""
    least_score: float
    """A registration with a lower score is marked as failed."""
    shared_markings: float
    """The fraction of the markings' variance that their mean explains. It determines `freedom`."""


class _LevelManifest(BaseModel):
    cues: tuple[FeatureSpec, ...]
    cells: tuple[int, int] | None
    stiffness: float
    steps: int


class _Manifest(BaseModel):
    facts: AtlasMetadata
    extent: Extent
    mirror: bool
    levels: tuple[_LevelManifest, ...]
    """The outline level, followed by `AtlasMatcher.levels`."""


@dataclass(frozen=True)
class Atlas:
    """A trained atlas: the templates to register to, the mean image and the shape model."""

    matcher: AtlasMatcher
    metadata: AtlasMetadata
    mean_image: np.ndarray
    """(h, w, 4) uint8: the mean registered specimen, also called the atlas image."""
    shape_modes: np.ndarray
    """(k + 1, 2, m, n): the mean shape, then the displacement per unit of each shape score."""

    @property
    def aspect_ratio(self) -> float:
        """The atlas image's width divided by its height."""
        left, top, right, bottom = self.metadata.box
        return (right - left) / (bottom - top)

    @property
    def shape_mode_count(self) -> int:
        return len(self.shape_modes) - 1

    @property
    def uses_features(self) -> bool:
        """Whether registration needs a network's patch features."""
        return self.matcher.anatomy_projection is not None

    def save(self, directory: Path) -> None:
        """Write the arrays, the mean image and the manifest to `directory`."""
        matcher, levels = self.matcher, []
        arrays = {"picture": self.mean_image, "modes": self.shape_modes, "body": matcher.mean_mask}
        optional = {"projection": matcher.anatomy_projection, "head": matcher.mask_head}
        arrays |= {name: array for name, array in optional.items() if array is not None}
        for level_index, level in enumerate((matcher.outline_level, *matcher.levels)):
            feature_specs = tuple(term.feature_spec for term in level.terms)
            levels.append(
                _LevelManifest(
                    cues=feature_specs,
                    cells=level.spline_cells,
                    stiffness=level.stiffness,
                    steps=level.max_iterations,
                )
            )
            for term in level.terms:
                prefix = f"{level_index}.{term.feature_spec.kind}"
                arrays[f"{prefix}.template"] = term.template
                arrays[f"{prefix}.precision"] = term.precision
                if term.modes is not None:
                    arrays[f"{prefix}.modes"] = term.modes
        manifest = _Manifest(
            facts=self.metadata,
            extent=matcher.extent,
            mirror=matcher.allow_mirroring,
            levels=tuple(levels),
        )
        write_arrays(directory / ATLAS_ARRAYS_FILE, arrays)
        write_bytes(
            directory / ATLAS_IMAGE_FILE, encode_image(composite_uint8_on_white(self.mean_image))
        )
        write_bytes(directory / ATLAS_MANIFEST_FILE, manifest.model_dump_json(indent=1).encode())

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read the atlas that `save` wrote to `directory`."""
        manifest = _Manifest.model_validate_json((directory / ATLAS_MANIFEST_FILE).read_bytes())
        arrays = load_file(directory / ATLAS_ARRAYS_FILE)

        def load_term(level_index: int, spec: FeatureSpec) -> CostTerm:
            prefix = f"{level_index}.{spec.kind}"
            template, precision = arrays[f"{prefix}.template"], arrays[f"{prefix}.precision"]
            return CostTerm(spec, template, precision, arrays.get(f"{prefix}.modes"))

        outline_level, *levels = (
            PyramidLevel(
                tuple(load_term(level_index, spec) for spec in level.cues),
                manifest.extent,
                level.cells,
                level.stiffness,
                level.steps,
            )
            for level_index, level in enumerate(manifest.levels)
        )
        height, width = arrays["body"].shape
        matcher = AtlasMatcher(
            (height, width),
            arrays["body"],
            manifest.mirror,
            outline_level,
            tuple(levels),
            arrays.get("projection"),
            arrays.get("head"),
        )
        return cls(matcher, manifest.facts, arrays["picture"], arrays["modes"])
