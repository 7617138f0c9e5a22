"""Separate a specimen from its mount by a graph cut, with appearance and position priors."""

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse import csgraph

from catalog.images.pixels import LOG_OFFSET
from catalog.registration.planes import blur_and_resize
from catalog.registration.solver.views import SpecimenView

CELLS_PER_PATCH_SIDE = 4
"""The mask head predicts a square grid with this many cells along each side of a patch."""
HISTOGRAM_BIN_COUNT = 12
EDGE_COST = 12.0


def apply_linear_probe(patches: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Map (rows, columns, dims) `patches` to (k, rows, columns).

    `weights` is (dims + 1, k), and its last row is the bias.
    """
    return np.moveaxis(patches @ weights[:-1] + weights[-1], -1, 0)


def predict_body_probability(
    patches: np.ndarray, head: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    """Return the (*shape) probability that each pixel is body, by the linear mask `head`."""
    rows, columns = patches.shape[:2]
    side = CELLS_PER_PATCH_SIDE
    cells = apply_linear_probe(patches, head).reshape(side, side, rows, columns)
    plane = cells.transpose(2, 0, 3, 1).reshape(rows * side, -1)
    return np.clip(blur_and_resize(plane, 0.7, shape), 0, 1)


def segment_by_graph_cut(
    view: SpecimenView, body_probability: np.ndarray, body_prior: np.ndarray
) -> np.ndarray:
    """Return the view's (h, w) float32 alpha, by a minimum cut (Boykov and Jolly 2001).

    `body_probability` comes from patch features and `body_prior` from the atlas's mean mask. Both
    are (h, w) in 0..1 and coarse, so the photograph's colours and edges decide the exact boundary.
    """
    probability = 0.6 * body_probability + 0.4 * body_prior
    body, background = probability > 0.8, probability < 0.25
    if not body.any() or not background.any():
        return view.alpha
    # Trust the initial mask's background only as far as that mask contains the body.
    mask_reliability = float(np.clip((view.alpha[body].mean() - 0.75) / 0.15, 0, 1))
    alpha = 1 - mask_reliability * (1 - view.alpha)
    colours = _compute_colour_features(view)
    log_odds = 8 * (probability - 0.5) - 4 * (1 - alpha)
    background = (background | (alpha < 0.5)) & view.valid_mask
    colour_odds = _compute_colour_log_odds(colours, body & (alpha > 0.5), background, alpha)
    log_odds += np.clip(colour_odds, -3, 1.5)
    log_odds[~view.valid_mask] = -20
    mask = _solve_minimum_cut(log_odds, colours[:3], alpha)

    components, count = ndimage.label(mask)
    overlaps = np.bincount(components[body], minlength=count + 1)
    mask = (overlaps > 0.02 * overlaps[1:].sum())[components] & mask
    holes, count = ndimage.label(~mask)
    # A hole that is inside both the initial mask and the atlas's body is a marking, so fill it.
    body_areas = np.bincount(holes.ravel(), (alpha * body_prior).ravel())
    is_marking = body_areas > 0.6 * np.bincount(holes.ravel())
    return blur_and_resize(mask | is_marking[holes], 0.6)


def _compute_colour_features(view: SpecimenView) -> np.ndarray:
    """Return (4, h, w): lightness, two opponent colours, and texture, which blurred mounts lack."""
    red, green, blue = logs = np.log(view.rgb + 2 * LOG_OFFSET)
    lightness = logs.mean(0)
    texture = np.log(
        blur_and_resize(np.abs(lightness - blur_and_resize(lightness, 1)), 1.5) + 0.003
    )
    opponents = [lightness, 2 * (red - green), red + green - 2 * blue]
    return np.concatenate([blur_and_resize(np.stack(opponents), 0.6), texture[None]])


def _compute_colour_log_odds(
    colours: np.ndarray, body: np.ndarray, background: np.ndarray, alpha: np.ndarray
) -> np.ndarray:
    """Return the (h, w) log likelihood ratio of `body` to `background`, from colour histograms."""
    if not body.any():
        return np.zeros(body.shape, np.float32)
    body_colours = colours[:, body][:, ::4]
    mean, std = body_colours.mean(1)[:, None, None], body_colours.std(1)[:, None, None] + 0.02
    bins = ((np.tanh((colours - mean) / (3 * std)) + 1) * (HISTOGRAM_BIN_COUNT / 2 - 1e-3)).astype(
        np.intp
    )
    bin_index = np.ravel_multi_index(tuple(bins), (HISTOGRAM_BIN_COUNT,) * len(bins))

    def estimate_density(weights: np.ndarray) -> np.ndarray:
        counts = np.bincount(bin_index.ravel(), weights.ravel(), HISTOGRAM_BIN_COUNT ** len(bins))
        counts = ndimage.gaussian_filter(
            counts.reshape((HISTOGRAM_BIN_COUNT,) * len(bins)), 0.6, truncate=2
        )
        return counts.ravel() / (counts.sum() + 200) + 1e-5

    # Mounts are small beside the background, but are the initial mask's main error. So background
    # inside that mask gets a histogram of its own.
    mount_density = estimate_density(background * alpha)
    background_density = np.maximum(mount_density, estimate_density(background))
    return np.log(estimate_density(body) / background_density).astype(np.float32)[bin_index]


def _solve_minimum_cut(log_odds: np.ndarray, colours: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Return the (h, w) bool labels that best follow `log_odds` and change only at colour edges."""
    fixed = np.abs(blur_and_resize(np.clip(log_odds, -4, 4), 2.5)) > 3.2
    mask, free = log_odds > 0, ~fixed
    count = int(free.sum())
    node = np.where(mask, count, count + 1)
    node[free] = np.arange(count)
    tails = [np.where(mask, count, node)[free]]
    heads = [np.where(mask, node, count + 1)[free]]
    capacities = [np.abs(log_odds[free])]
    for first, second in ((np.s_[:, 1:], np.s_[:, :-1]), (np.s_[1:, :], np.s_[:-1, :])):
        active = free[first] | free[second]
        contrast = sum((plane[first][active] - plane[second][active]) ** 2 for plane in colours)
        median = np.median(contrast) + 1e-4 if active.any() else 1
        edge_weights = (
            EDGE_COST
            / (1 + contrast / (2 * median))
            * (1 - np.abs(alpha[first] - alpha[second])[active])
        )
        tails += [node[first][active], node[second][active]]
        heads += [node[second][active], node[first][active]]
        capacities += [edge_weights, edge_weights]
    quantised = np.rint(4 * np.concatenate(capacities)).astype(np.int32)
    graph = sparse.csr_array(
        (quantised, (np.concatenate(tails), np.concatenate(heads))), (count + 2,) * 2
    )
    residual = graph - csgraph.maximum_flow(graph, count, count + 1).flow
    reached = np.zeros(count + 2, bool)
    reached[csgraph.breadth_first_order(residual > 0, count, return_predecessors=False)] = True
    mask[free] = reached[:count]
    return mask
