"""Paths through the latent space. One specimen's codes have shape (levels, codes)."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from catalog.codes import CODE_NAMES, CODES_PER_LEVEL, LEVEL_COUNT, LEVEL_NAMES
from catalog.runtime.errors import make_unknown_name_error


def parse_code_indices(names: Iterable[str]) -> list[int]:
    """Return the distinct flat indices of codes such as `z3_7`. A level such as `z3` gives ten.

    Raise UserError if a name is unknown.
    """
    indices: list[int] = []
    for name in names:
        if name in LEVEL_NAMES:
            start = LEVEL_NAMES.index(name) * CODES_PER_LEVEL
            indices += range(start, start + CODES_PER_LEVEL)
        elif name in CODE_NAMES:
            indices.append(CODE_NAMES.index(name))
        else:
            raise make_unknown_name_error("code or level", name, (*LEVEL_NAMES, *CODE_NAMES))
    return list(dict.fromkeys(indices))


def find_central_row(codes: np.ndarray) -> int:
    """Return the index of the row of (n, levels, codes) that is nearest to their mean."""
    return int(np.square(codes - codes.mean(0)).sum((1, 2)).argmin())


def traverse_code(base_codes: np.ndarray, code_index: int, values: ArrayLike) -> np.ndarray:
    """Return (m, levels, codes): `base_codes` with flat `code_index` set to each of m `values`."""
    values = np.asarray(values)
    path = np.tile(base_codes.astype(np.float32).ravel(), (len(values), 1))
    path[:, code_index] = values
    return path.reshape(-1, LEVEL_COUNT, CODES_PER_LEVEL)


def interpolate_codes(start: np.ndarray, end: np.ndarray, steps: int) -> np.ndarray:
    """Return (steps, levels, codes) evenly spaced from `start` to `end`, inclusive."""
    return np.linspace(start, end, steps, dtype=np.float32)


def mix_codes(base: np.ndarray, donor: np.ndarray, code_indices: Iterable[int]) -> np.ndarray:
    """Return `base` with the flat `code_indices` copied from `donor`. Either may be a batch."""
    donor_mask = np.isin(np.arange(LEVEL_COUNT * CODES_PER_LEVEL), list(code_indices))
    return np.where(donor_mask.reshape(LEVEL_COUNT, CODES_PER_LEVEL), donor, base)
