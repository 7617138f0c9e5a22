"""The shape, names and validation of an image's latent codes."""

import numpy as np
from numpy.typing import ArrayLike

from catalog.runtime.errors import UserError

LEVEL_COUNT = 4
CODES_PER_LEVEL = 10
LEVEL_NAMES = tuple(f"z{level + 1}" for level in range(LEVEL_COUNT))
CODE_NAMES = tuple(f"{level}_{code}" for level in LEVEL_NAMES for code in range(CODES_PER_LEVEL))
MAX_CODE_MAGNITUDE = 1e6


def parse_codes(codes: ArrayLike) -> np.ndarray:
    """Return `codes` as float32 of shape (n, LEVEL_COUNT, CODES_PER_LEVEL).

    Also accept flat rows of 40 values, and the codes of a single image. Raise UserError for any
    other shape, and for values that are not finite or exceed MAX_CODE_MAGNITUDE.
    """
    requirement = f"Codes must be a numeric array of shape (n, {LEVEL_COUNT}, {CODES_PER_LEVEL})"
    try:
        array = np.asarray(codes, np.float64)
    except (TypeError, ValueError):
        raise UserError(f"{requirement}.") from None
    is_flat = array.shape[-1:] == (len(CODE_NAMES),)
    if array.shape[-2:] != (LEVEL_COUNT, CODES_PER_LEVEL) and not is_flat:
        raise UserError(f"{requirement}, not {array.shape}.")
    if not (np.abs(array) <= MAX_CODE_MAGNITUDE).all():
        raise UserError(
            f"Codes must be finite and within ±{MAX_CODE_MAGNITUDE:g}; most lie within ±3."
        )
    return array.astype(np.float32).reshape(-1, LEVEL_COUNT, CODES_PER_LEVEL)
