"""Sample the colour at a point of a photograph, as `eyespot measure` would measure it."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from catalog.images.codec import Photo
from catalog.runtime.errors import UserError
from catalog.runtime.fingerprints import get_file_signature
from serving.collection.manifest import verify_manifest
from serving.model.manifest import MANIFEST_FILE, ModelManifest
from serving.model.segmenter import load_preprocessor
from serving.model.specimens import SpecimenExtractor
from studies.traits.specimen import Specimen


def sample_colour(model_directory: Path, photo_path: Path, x: float, y: float) -> str:
    """Return the mean #rrggbb of the 3 × 3 pixels at (`x`, `y`).

    Calibration and illumination correction are applied. Raise UserError outside every specimen.
    """
    signatures = get_file_signature(model_directory / MANIFEST_FILE), get_file_signature(photo_path)
    for specimen in _load_specimens(model_directory, photo_path, signatures):
        column, row = int(x - specimen.window_origin[0]), int(y - specimen.window_origin[1])
        height, width = specimen.alpha.shape
        if 0 <= row < height and 0 <= column < width and specimen.alpha[row, column]:
            neighbourhood = specimen.rgb[max(0, row - 1) : row + 2, max(0, column - 1) : column + 2]
            colour = np.rint(neighbourhood.mean((0, 1)) * specimen.gains).clip(0, 255)
            return f"#{colour.astype(np.uint8).tobytes().hex()}"
    raise UserError("That point is outside the specimen's mask. Click further inside.")


@lru_cache(2)
def _load_specimens(model_directory: Path, path: Path, signatures: tuple) -> list[Specimen]:
    """Return the photograph's specimens. The model's and file's `signatures` key the cache."""
    extractor = _load_extractor(model_directory, signatures[0])
    crops = extractor.calibrator.extract_objects(Photo.from_path(path))
    return [
        extractor.extract_specimen(crop, extractor.locate_specimen(crop), measure_scale=False)
        for crop in crops
    ]


@lru_cache(1)
def _load_extractor(model_directory: Path, signature: tuple) -> SpecimenExtractor:
    """Return the model's specimen extractor. The manifest's `signature` keys the cache."""
    preprocessor = load_preprocessor(
        model_directory, verify_manifest(model_directory, ModelManifest).preparation, "cpu"
    )
    return SpecimenExtractor(preprocessor, preprocessor.calibrator)
