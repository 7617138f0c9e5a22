"""Render the attribution maps shown above the explorer's code sliders."""

from weakref import WeakKeyDictionary

import numpy as np

from catalog.codes import CODES_PER_LEVEL, parse_codes
from catalog.images.pixels import float_to_uint8
from catalog.runtime.errors import UserError
from serving.explorer.overview import compute_max_abs_codes
from serving.explorer.schemas import AttributionRequest
from serving.model.model import Model
from studies.statistics.attribution import (
    EncoderGradient,
    compute_change_maps,
    decode_code_extremes,
    integrate_gradients_per_code,
    standardise_maps,
)

INTEGRATION_STEPS = 16
_GRADIENT_CACHE: WeakKeyDictionary[Model, tuple[EncoderGradient, np.ndarray]] = WeakKeyDictionary()


def render_attribution_maps(model: Model, request: AttributionRequest) -> np.ndarray:
    """Return (10, h, w, 3) uint8 maps of the codes of `request.level` over the decoded image."""
    # Imported lazily, here and below, because matplotlib would slow replica startup.
    from studies.report.overlays import overlay_attribution

    codes = parse_codes(request.codes)
    image = model.decode(codes)[0]
    level = slice(request.level * CODES_PER_LEVEL, (request.level + 1) * CODES_PER_LEVEL)
    if request.kind == "acts":
        maps = compute_change_maps(
            decode_code_extremes(model.decode, codes[0], compute_max_abs_codes(model), level)
        )
    else:
        gradient, baseline = _load_gradient_and_baseline(model)
        maps = integrate_gradients_per_code(gradient, image, baseline, INTEGRATION_STEPS, level)
    return float_to_uint8(overlay_attribution(image, request.kind, standardise_maps(maps)))


def _load_gradient_and_baseline(model: Model) -> tuple[EncoderGradient, np.ndarray]:
    from serving.model.report_inputs import build_report_inputs

    if model not in _GRADIENT_CACHE:
        inputs = build_report_inputs(model)
        if not (inputs.ladder and inputs.ladder.encoder_gradient):
            raise UserError("The model has no encoder gradient graph. Fit it again to add one.")
        rows = np.random.default_rng(0).permutation(len(inputs.items))
        _GRADIENT_CACHE[model] = inputs.ladder.encoder_gradient, inputs.compute_mean_image(rows)
    return _GRADIENT_CACHE[model]
