"""The coarse-to-fine schedule of pyramid levels for fitting a warp."""

from dataclasses import dataclass

from catalog.registration.planes import Extent
from catalog.registration.solver.features import FeatureKind, FeatureSpec

PATCH_SIDE, MIN_CELL_SIDE = 14, 10
MAX_PATCH_COUNT, MIN_PATCH_COUNT = 252, 48


@dataclass(frozen=True)
class LevelSpec:
    """The parameters of a pyramid level. Sizes are geometric means of rows and columns."""

    features: dict[FeatureKind, tuple[int, float]]
    """The size and the weight of each kind of feature."""
    cells_per_side: int | None = None
    stiffness: float = 0
    max_iterations: int = 8
    round_count: int = 3
    """How many times training re-estimates the templates."""
    mode_count: int = 0
    """The maximum number of principal components of the markings template."""

    def compute_spline_cells(self, view_shape: tuple[int, int]) -> tuple[int, int] | None:
        """Return the spline's rows and columns, or None if the level is affine.

        The count is limited by MIN_CELL_SIDE, so that a few pixels cannot move a cell.
        """
        max_cells = max(4, (view_shape[0] * view_shape[1]) ** 0.5 / MIN_CELL_SIDE)
        if not self.cells_per_side:
            return None
        return compute_grid_shape(min(self.cells_per_side, max_cells), view_shape[::-1], 2)

    def build_feature_specs(
        self, view_shape: tuple[int, int], has_anatomy: bool
    ) -> list[FeatureSpec]:
        """Return the features, no finer than the view or, for anatomy, 1.5 samples per patch."""
        side = (view_shape[0] * view_shape[1]) ** 0.5
        specs = []
        for kind, (size, weight) in self.features.items():
            if has_anatomy or kind != "anatomy":
                max_size = side / (PATCH_SIDE / 1.5 if kind == "anatomy" else 1)
                shape = compute_grid_shape(min(size, max_size), view_shape[::-1], 4)
                specs.append(FeatureSpec(kind=kind, shape=shape, weight=weight))
        return specs


OUTLINE_LEVEL = LevelSpec({"outline": (20, 1), "shading": (20, 0.5)}, max_iterations=6)
AFFINE_LEVEL = LevelSpec(
    {"anatomy": (16, 3), "outline": (20, 1), "shading": (20, 0.3)}, max_iterations=6
)
COARSE_LEVELS = (
    LevelSpec({"anatomy": (24, 3), "outline": (32, 1)}, 4, 0.1),
    LevelSpec({"anatomy": (24, 1), "outline": (64, 2)}, 7, 0.2),
)
THIN_MARKINGS_LEVEL = LevelSpec(
    {"anatomy": (24, 1), "outline": (64, 2), "markings": (200, 8)}, 12, 0.08, max_iterations=10
)
"""Matches only thin markings, such as veins and rings.

Broad markings would pull the bands of one pattern onto those of another, distorting the anatomy.
"""
FINE_LEVEL = LevelSpec(
    THIN_MARKINGS_LEVEL.features | {"markings": (200, 10)}, 20, 0.02, round_count=2, mode_count=8
)


def compute_grid_shape(size: float, extent: Extent, min_side: int) -> tuple[int, int]:
    """Return the rows and columns of about `size`² nearly square cells that cover `extent`."""
    root = (extent[0] / extent[1]) ** 0.5
    return max(min_side, round(size / root)), max(min_side, round(size * root))


def choose_view_shape(aspect: float, side: float, uses_features: bool) -> tuple[int, int]:
    """Return a view's height and width, in whole patches, for `side`² photograph pixels.

    With `uses_features`, small photographs are enlarged to at least MIN_PATCH_COUNT patches.
    """
    patch_count = min(
        max((side / PATCH_SIDE) ** 2, MIN_PATCH_COUNT if uses_features else 12), MAX_PATCH_COUNT
    )
    rows, columns = compute_grid_shape(patch_count**0.5, (aspect, 1), 3)
    return PATCH_SIDE * rows, PATCH_SIDE * columns
