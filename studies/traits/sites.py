"""Find and match sites: atlas positions at which a kind of mark recurs across specimens."""

from collections.abc import Sequence

import numpy as np
import scipy

MAX_SITES = 30
NO_SITE = 0


def find_sites(positions_by_side: Sequence[np.ndarray], max_distance: float) -> np.ndarray:
    """Cluster the (m, 2) mark positions of each side into (sites, 2), sorted along their axis.

    Two marks of one side never share a site. Return no sites if there are more than MAX_SITES.
    """
    positions = np.concatenate(positions_by_side)
    if not 1 < len(positions) <= 100 * MAX_SITES:
        return positions[: int(len(positions) == 1)]
    side_indices = np.repeat(np.arange(len(positions_by_side)), [*map(len, positions_by_side)])
    pdist = scipy.spatial.distance.pdist
    distances = pdist(positions) + 1e6 * (pdist(side_indices[:, None]) == 0)
    hierarchy = scipy.cluster.hierarchy
    clusters = hierarchy.fcluster(hierarchy.linkage(distances, "average"), max_distance, "distance")
    if clusters.max() > MAX_SITES:
        return positions[:0]
    sites = np.array([positions[clusters == cluster].mean(0) for cluster in np.unique(clusters)])
    axis = np.linalg.svd(sites - sites.mean(0))[2][0]
    axis *= np.sign(axis[int(abs(axis[1]) > 0.5)])
    return sites[np.argsort(sites @ axis)]


def match_sites(positions: np.ndarray, sites: np.ndarray, max_distance: float) -> np.ndarray:
    """Return the (m,) 1-based site of one side's marks, or NO_SITE beyond `max_distance`."""
    site_numbers = np.full(len(positions), NO_SITE)
    distances = scipy.spatial.distance.cdist(positions, sites)
    rows, columns = scipy.optimize.linear_sum_assignment(np.minimum(distances, max_distance) ** 2)
    is_near = distances[rows, columns] < max_distance
    site_numbers[rows[is_near]] = columns[is_near] + 1
    return site_numbers
