"""Out-of-distribution verdicts for segmented images. test_http.py covers unsegmented ones."""

import numpy as np
import pytest

from catalog.preprocessing.preprocessor import PreprocessedImage
from serving.model.ood_detection import _assess_image


@pytest.mark.parametrize(
    ("atlas_fit", "failed", "verdict"),
    [(0.9, False, "like"), (0.5, False, "unlike"), (0.5, True, "blank")],
)
def test_black_shape_verdict_depends_on_segmentation_and_atlas_fit(atlas_fit, failed, verdict):
    rgba = np.zeros((60, 80, 4), np.uint8)
    rgba[20:40, 10:70, 3] = 255
    image = PreprocessedImage(rgba, {"atlas_fit": atlas_fit}, segmentation_failed=failed)
    assert _assess_image("moth.png", image, rarity=1.0, min_atlas_fit=0.65)[0] == verdict
