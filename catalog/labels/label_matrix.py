"""The sparse matrix of each image's labels: yes, no or unknown."""

from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel
from scipy import sparse

YES, NO, UNKNOWN = 1, 0, -1


class LabelColumn(BaseModel, frozen=True):
    """A group of labels that, for each image, are either all known or all unknown."""

    name: str
    labels: tuple[str, ...]
    exclusive: bool
    """Whether an image has exactly one of these labels, as in a column of classes."""


@dataclass(frozen=True)
class LabelMatrix:
    """The labels of n images, indexed in the order of `columns`. Label names are unique."""

    columns: tuple[LabelColumn, ...]
    present: sparse.csr_array
    """(n, labels) bool."""
    known: np.ndarray
    """(n, columns) bool; False where the value is empty."""

    @classmethod
    def create_empty(cls, row_count: int) -> "LabelMatrix":
        """Return a matrix of `row_count` rows and no labels."""
        return cls((), sparse.csr_array((row_count, 0), dtype=bool), np.zeros((row_count, 0), bool))

    @property
    def names(self) -> list[str]:
        return [label for column in self.columns for label in column.labels]

    @property
    def column_indices(self) -> np.ndarray:
        """(labels,) index of each label's column."""
        label_counts = np.array([len(column.labels) for column in self.columns], int)
        return np.repeat(np.arange(len(label_counts)), label_counts)

    def to_dense(self, label_indices: np.ndarray | list[int] | slice = slice(None)) -> np.ndarray:
        """Return the labels at `label_indices` as (n, k) int8 of YES, NO and UNKNOWN."""
        known = self.known[:, self.column_indices[label_indices]]
        return np.where(known, self.present[:, label_indices].toarray(), UNKNOWN).astype(np.int8)

    def build_attribute_matrix(self) -> sparse.csr_array:
        """Return `present` with an extra last column, as (n, labels + 1) bool.

        The extra column is True for an image that has known labels, all of them negative.
        """
        is_negative = self.known.any(1) & (self.present.sum(1) == 0)
        return sparse.hstack([self.present, sparse.csr_array(is_negative[:, None])], format="csr")

    @property
    def fingerprint_parts(self) -> tuple:
        """The complete contents, in a form that `compute_fingerprint` accepts."""
        return self.columns, self.present.indptr, self.present.indices, self.known

    def has_multiple_classes(self) -> bool:
        """Return whether at least two columns of the attribute matrix have a positive example."""
        return int(np.count_nonzero(self.build_attribute_matrix().sum(0))) > 1

    def take(self, rows: np.ndarray | slice) -> "LabelMatrix":
        """Return the labels of the images at `rows`."""
        return LabelMatrix(self.columns, self.present[rows], self.known[rows])

    def overlay_labels(self, other: "LabelMatrix") -> "LabelMatrix":
        """Return the labels overwritten where `other`, of the same shape, has known values."""
        retained = self.present.tocoo(copy=True)
        retained.data &= ~other.known[retained.row, self.column_indices[retained.col]]
        return LabelMatrix(self.columns, other.present + retained.tocsr(), self.known | other.known)
