"""The masks that select each critic's class and environment images (§3.3, Algorithm A1)."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from catalog.labels.label_matrix import LabelMatrix


@dataclass(frozen=True)
class CriticMasks:
    """Computes the class, environment and known-cell masks for rows of `labels`."""

    labels: LabelMatrix
    environments: np.ndarray
    """(classes + 1, environments) bool."""
    uses_counts: bool
    """Whether an image is weighted by the number of labels that it shares with an environment."""

    @cached_property
    def _attributes(self) -> csr_array:
        return self.labels.build_attribute_matrix().astype(np.float32)

    def compute_environment_mask(self, rows: np.ndarray) -> np.ndarray:
        """Return the (n, environments) float32 weight of each of `rows` in each environment."""
        counts = self._attributes[rows] @ self.environments
        return counts if self.uses_counts else np.minimum(counts, 1)

    def compute_masks(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return float32 masks: class (n, classes), environment (n, e) and known (n, classes).

        An image whose cell for a class is empty is excluded from both sides of that class's
        critics.
        """
        class_mask = self.labels.present[rows].toarray().astype(np.float32)
        known = self.labels.known[rows][:, self.labels.column_indices]
        return class_mask, self.compute_environment_mask(rows), known.astype(np.float32)
