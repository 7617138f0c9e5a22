"""Update items' column values and labels, and report which items change."""

from dataclasses import replace

import numpy as np

from catalog.labels.items import Items
from catalog.labels.label_matrix import LabelMatrix


def has_metadata(items: Items) -> np.ndarray:
    """Return an (n,) mask of the items that have any label or column value."""
    validity_masks = (column.is_valid().to_numpy() for column in items.columns.columns)
    return np.any([items.labels.known.any(1), *validity_masks], axis=0)


def merge_metadata(old_items: Items, new_items: Items) -> tuple[Items, np.ndarray]:
    """Overlay the non-empty values of `new_items` on `old_items`, row by row.

    Return the updated items and an (n,) mask of those that changed.
    """
    old_items, new_items = _unify_columns(old_items, new_items)
    items = old_items.overlay_values(new_items)
    return items, items.compute_changed_mask(old_items)


def overwrite_metadata(
    old_items: Items, new_items: Items, overwrite_mask: np.ndarray
) -> tuple[Items, np.ndarray]:
    """Replace all column values of `old_items` with those of `new_items`, row by row.

    Labels are replaced only where the (n, label column count) `overwrite_mask` is true. Return the
    updated items and an (n,) mask of those that changed.
    """
    old_items, new_items = _unify_columns(old_items, new_items)
    old_labels, new_labels = old_items.labels, new_items.labels
    present = new_labels.present.multiply(overwrite_mask[:, new_labels.column_indices]).tocsr()
    labels = old_labels.overlay_labels(LabelMatrix(new_labels.columns, present, overwrite_mask))
    labels = replace(labels, known=np.where(overwrite_mask, new_labels.known, old_labels.known))
    items = replace(old_items, labels=labels, columns=new_items.columns)
    return items, items.compute_changed_mask(old_items)


def _unify_columns(old_items: Items, new_items: Items) -> tuple[Items, Items]:
    """Return both sets of items, which have equal lengths, with the union of their columns."""
    all_items, rows = old_items.concat_items(new_items), np.arange(len(old_items))
    return all_items.take(rows), all_items.take(rows + len(old_items))
