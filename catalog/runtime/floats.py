"""Convert narrow NumPy floats to Python floats without spurious digits."""

import numpy as np


def widen_float(value: np.floating) -> float:
    """Return `value` by its shortest decimal form: np.float32(0.1) gives 0.1, not 0.10000000149.

    Unlike `str`, this does not depend on NumPy's print options.
    """
    return float(np.format_float_scientific(value))
