"""Define the model directory format: its file names and its manifest."""

from pathlib import Path, PurePath
from typing import Any, Self

from pydantic import BaseModel, PositiveInt, model_validator

from catalog.labels.label_matrix import LabelColumn
from catalog.preprocessing.preprocessor import PreprocessingPlan
from catalog.preprocessing.views import BACKBONE_VIEW, LADDER_VIEW
from catalog.runtime.atomic import restore_directory
from catalog.runtime.errors import UserError
from catalog.runtime.fingerprints import compute_fingerprint
from catalog.sources.directory import OUTPUT_MARKER
from serving.collection.manifest import MANIFEST_FILE, ChecksumManifest
from serving.collection.versions import COLLECTION_DIRECTORY

FORMAT_VERSION = 2
TEMPLATES_FILE, TYPICALITY_FILE = "templates.safetensors", "typicality.safetensors"
LADDER_WEIGHTS_FILE, FITTED_DIGESTS_FILE = "ladder.safetensors", "fitted.txt"
SEGMENTER_DIRECTORY = "cutter"
ATLAS_DIRECTORY, REGION_FILE, CALIBRATION_FILE = "atlas", "region.png", "calibration.json"
TOKENIZER_FILE, TEXT_CALIBRATION_FILE = "tokenizer.json", "lexicon.safetensors"


class GraphEntry(BaseModel, frozen=True):
    """How to run one ONNX graph. Entries are keyed by the graph's file name."""

    view: str | None = None
    """The image view that the graph takes as input; None if it does not take images."""
    batch: PositiveInt = 32
    on_demand: bool = False
    """Whether the graph is loaded on first use instead of with the model."""


ENCODER_GRAPH, DECODER_GRAPH, GENERATOR_GRAPH = "encoder.onnx", "decoder.onnx", "generator.onnx"
BACKBONE_GRAPH, GRADIENT_GRAPH, TEXT_GRAPH = "backbone.onnx", "gradient.onnx", "text.onnx"
GRAPH_ENTRIES = {
    ENCODER_GRAPH: GraphEntry(view=LADDER_VIEW),
    DECODER_GRAPH: GraphEntry(),
    GENERATOR_GRAPH: GraphEntry(),
    BACKBONE_GRAPH: GraphEntry(view=BACKBONE_VIEW, batch=8),
    GRADIENT_GRAPH: GraphEntry(batch=1, on_demand=True),
    TEXT_GRAPH: GraphEntry(batch=8, on_demand=True),
}


class GeneratorInputs(BaseModel, frozen=True):
    """The sizes of the generator's noise, categorical and continuous inputs."""

    noise: int
    categories: int
    continuous: int
    gan: bool = True
    """False if the generator blends real specimens' codes; a category then selects a specimen."""


class ModelManifest(ChecksumManifest, frozen=True):
    """The contents of a model directory's manifest.json."""

    format: int = FORMAT_VERSION
    eyespot: str
    """The Eyespot version that wrote the model."""
    preparation: PreprocessingPlan
    graphs: dict[str, GraphEntry]
    columns: tuple[LabelColumn, ...]
    no_labels_because: str
    no_atlas_because: str = "it was fitted by an older Eyespot. Fit it again in a new directory"
    generator: GeneratorInputs | None
    backbone: str | None
    design: dict[str, bool | int | str | tuple[int, ...]] | None = None
    """The ladder settings that a fit must match to initialise from LADDER_WEIGHTS_FILE."""
    effects: list[list[float]] | None = None
    """Each code's effect on the decoded image, by level."""
    pretraining: str = ""
    """A note on whether the weights pretrained on GAN samples were used, and why."""

    @model_validator(mode="before")
    @classmethod
    def _upgrade_format_1(cls, fields: Any) -> Any:
        """Infer `graphs`, which format 1 did not store, from the checksummed files."""
        if not isinstance(fields, dict) or "graphs" in fields:
            return fields
        graphs = {n: entry for n, entry in GRAPH_ENTRIES.items() if n in fields["checksums"]}
        return fields | {"graphs": graphs}

    @model_validator(mode="after")
    def _check_graphs(self) -> Self:
        for name, entry in self.graphs.items():
            if name not in self.checksums or entry.view not in (None, *self.preparation.views):
                raise ValueError(f"The graph {name} has no checksum, or an unknown view.")
        return self

    @property
    def no_labels_message(self) -> str:
        return f"This model has no labels: {self.no_labels_because}. Fit it again with --labels."

    @property
    def features_version(self) -> str:
        """A fingerprint that is equal for models that compute the same backbone features."""
        names = BACKBONE_GRAPH, ATLAS_DIRECTORY, SEGMENTER_DIRECTORY, CALIBRATION_FILE, REGION_FILE
        files = {name: digest for name, digest in self.checksums.items() if name.startswith(names)}
        plan = self.preparation
        return compute_fingerprint(files, plan.views.get(BACKBONE_VIEW), plan.cut, plan.reference)


def is_registry_uri(run: str | Path) -> bool:
    """Return whether `run` names a model in the MLflow registry."""
    return format_model_uri(run).startswith("models:/")


def format_model_uri(run: str | PurePath) -> str:
    """Return `run` as a string with forward slashes, which a Windows path would reverse."""
    return run.as_posix() if isinstance(run, PurePath) else run


def find_model_directory(run: Path) -> Path:
    """Return `run` if it is a model directory, or else its `model` subdirectory.

    Raise UserError if neither holds a model.
    """
    for directory in (run, run / "model"):
        restore_directory(directory)
        if (directory / MANIFEST_FILE).exists() or (directory / COLLECTION_DIRECTORY).is_dir():
            return directory
    if (run / OUTPUT_MARKER).exists():
        raise UserError(f"The fit in {run} has not finished. Repeat its command to resume it.")
    raise UserError(f"There is no model at {run}. Pass an output directory of `eyespot fit`.")
