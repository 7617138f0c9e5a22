"""Load a model's segmenter, atlas registrar and preprocessor.

Every graph loaded here uses one thread per call, because callers process images in parallel.
"""

from pathlib import Path

from catalog.calibration.calibrator import Calibrator
from catalog.preprocessing.preprocessor import PreprocessingPlan, Preprocessor
from catalog.registration.atlas import PATCH_GRAPH_FILE, Atlas
from catalog.registration.region import AtlasRegion
from catalog.registration.registrar import AtlasRegistrar
from catalog.registration.solver.views import PatchFeatureExtractor
from catalog.runtime.parallel import Lazy
from catalog.segmentation.background import segment_plain_background
from catalog.segmentation.segmenters import (
    SEGMENTER_CONFIG_FILE,
    SEGMENTER_GRAPH_FILE,
    USER_MASKS_DIRECTORY,
    MaskLookupSegmenter,
    NeuralSegmenter,
    Segmenter,
    SegmenterConfig,
)
from serving.model.inference.graph import OnnxGraph
from serving.model.manifest import (
    ATLAS_DIRECTORY,
    CALIBRATION_FILE,
    REGION_FILE,
    SEGMENTER_DIRECTORY,
)


def load_segmenter(directory: Path) -> Segmenter:
    """Return a segmenter that uses the user's mask for a photograph if `directory` has one.

    Other photographs go to the trained network, or without one to plain-background segmentation.
    """
    config = _read_segmenter_config(directory)
    masks = {digest: directory / USER_MASKS_DIRECTORY / f"{digest}.png" for digest in config.drawn}
    if config.size is None:
        return MaskLookupSegmenter(masks, segment_plain_background)
    graph = OnnxGraph(directory / SEGMENTER_GRAPH_FILE, batch_size=1, thread_count=1)
    return MaskLookupSegmenter(masks, NeuralSegmenter(lambda images: graph(images)[0], config.size))


def load_trained_segmenter(directory: Path | None) -> Segmenter | None:
    """Return the segmenter in `directory` if it was trained on masks, and otherwise None."""
    if directory and _read_segmenter_config(directory).size:
        return load_segmenter(directory)
    return None


def _read_segmenter_config(directory: Path) -> SegmenterConfig:
    return SegmenterConfig.model_validate_json((directory / SEGMENTER_CONFIG_FILE).read_bytes())


def load_patch_feature_extractor(path: Path, device: str) -> PatchFeatureExtractor:
    """Return a function that runs the patch feature graph at `path` on one image."""
    graph = OnnxGraph(path, batch_size=1, thread_count=1, device=device)
    return lambda image: graph(image[None])[0][0]


def load_registrar(
    atlas_directory: Path, segmenter_directory: Path | None, region_path: Path | None, device: str
) -> AtlasRegistrar:
    """Return a registrar for the atlas, with the trained segmenter and region if there are any."""
    atlas, graph_path = Atlas.load(atlas_directory), atlas_directory / PATCH_GRAPH_FILE
    extractor = load_patch_feature_extractor(graph_path, device) if atlas.uses_features else None
    segmenter = load_trained_segmenter(segmenter_directory)
    region = AtlasRegion.load(region_path) if region_path else None
    return AtlasRegistrar(atlas, extractor, segmenter, region)


def load_preprocessor(
    model_directory: Path, config: PreprocessingPlan, device: str
) -> Preprocessor:
    """Return the preprocessor that `config` describes, with its files from `model_directory`."""
    segmenter_directory = model_directory / SEGMENTER_DIRECTORY if config.cut else None
    calibration_path = model_directory / CALIBRATION_FILE
    calibrator = Calibrator.load(calibration_path if calibration_path.exists() else None)
    if not config.atlas:
        segmenter = load_segmenter(segmenter_directory) if segmenter_directory else None
        return Preprocessor(config, segmenter, calibrator=calibrator)
    atlas_directory, region_path = model_directory / ATLAS_DIRECTORY, model_directory / REGION_FILE
    existing_region = region_path if region_path.exists() else None
    registrar = Lazy(load_registrar, atlas_directory, segmenter_directory, existing_region, device)
    # Loaded eagerly, because a later fit may replace the directory.
    registrar.set_value(registrar.value)
    return Preprocessor(config, registrar=registrar, calibrator=calibrator)
