"""Identify the items whose measurements are too unreliable to enter a statistical test."""

import numpy as np
import pyarrow as pa

from catalog.preprocessing.batch_calibration import RESIDUAL_WARNING_THRESHOLD
from studies.report.inputs import ReportInputs

DOUBTFUL_COLUMN, RESIDUAL_COLUMN = "doubtful", "colour_residual"


def find_unreliable_rows(inputs: ReportInputs, traits: pa.Table) -> dict[str, np.ndarray]:
    """Map each reason for exclusion that occurs to its (n,) mask. The masks are disjoint.

    Uncorrected colours count only if other items were corrected, as without a standard none is.
    """
    conditions = inputs.conditions
    is_uncorrected = is_miscalibrated = is_doubtful = np.zeros(len(inputs.items), bool)
    if conditions.num_columns and any(conditions["colours_corrected"].to_pylist()):
        is_uncorrected = ~conditions["colours_corrected"].fill_null(True).to_numpy()
    for table in (conditions, traits):
        if RESIDUAL_COLUMN in table.column_names and table[RESIDUAL_COLUMN].type != pa.string():
            residuals = table[RESIDUAL_COLUMN].cast(pa.float64()).to_numpy()
            is_miscalibrated = is_miscalibrated | (residuals > RESIDUAL_WARNING_THRESHOLD)
    if DOUBTFUL_COLUMN in traits.column_names:
        flags = traits[DOUBTFUL_COLUMN].cast(pa.string()).fill_null("").to_pylist()
        is_doubtful = np.array([flag.lower() in ("1", "true", "yes") for flag in flags])
    if registrar := inputs.preprocessor.registrar:
        min_score = registrar.value.atlas.metadata.least_score
        is_doubtful = is_doubtful | (inputs.get_measure("atlas_fit") < min_score)
    masks = {
        "uncalibrated colours": is_uncorrected,
        f"a colour calibration residual over {RESIDUAL_WARNING_THRESHOLD:g} ΔE00": (
            is_miscalibrated & ~is_uncorrected
        ),
        "doubtful measurements": is_doubtful & ~is_uncorrected & ~is_miscalibrated,
    }
    return {reason: mask for reason, mask in masks.items() if mask.any()}
