"""Sample environments: the unions of labels against which each class is compared (§3.1)."""

import numpy as np

from catalog.labels.label_matrix import LabelMatrix
from trainers.wdvec.settings import TemplateSettings


def select_environments(
    labels: LabelMatrix, rows: np.ndarray, settings: TemplateSettings, seed: int
) -> np.ndarray:
    """Return (classes + 1, environments) bool, sampled from the attributes present in `rows`."""
    is_present = labels.build_attribute_matrix()[rows].sum(0) > 0
    count = int(is_present.sum())
    subsets = sample_environments(count, settings.environments, settings.attributes or count, seed)
    environments = np.zeros((len(is_present), subsets.shape[1]), bool)
    environments[is_present] = subsets
    return environments


def sample_environments(
    label_count: int, environment_count: int, max_size: int, seed: int
) -> np.ndarray:
    """Return (label_count, ≤ environment_count) bool: distinct sets of 1 to `max_size` labels."""
    rng = np.random.default_rng(seed)
    subsets: dict[bytes, np.ndarray] = {}
    # Limit the attempts, because few labels may have fewer than `environment_count` subsets.
    for _ in range(20 * environment_count):
        members = np.zeros(label_count, bool)
        size = rng.integers(1, min(max_size, label_count) + 1)
        members[rng.choice(label_count, size, replace=False)] = True
        subsets[members.tobytes()] = members
        if len(subsets) == environment_count:
            break
    return np.stack(list(subsets.values()), axis=1)
