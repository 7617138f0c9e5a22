"""Text encoders and search galleries for CLIP and SigLIP on the COCO sample."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from benchmarks.harness import coco
from benchmarks.harness.templates import fit_coco_templates
from catalog.labels.label_matrix import LabelColumn, LabelMatrix
from catalog.runtime.atomic import write_arrays
from catalog.runtime.parallel import Lazy
from cluster.pipeline.parity import quantise_and_validate
from index.concepts import Concept, TextCalibration
from index.gallery import Gallery
from index.templates import Templates, l2_normalise
from index.vectors import compute_feature_arrays
from serving.model.inference.graph import OnnxGraph
from serving.model.labels.text_encoder import TextTower
from trainers.backbones.registry import find_backbone
from trainers.onnx_export import get_probe_path

CATEGORY_COUNT = 80
"""The number of COCO categories. They precede the supercategories in the label matrix."""


class CachedTextEncoder(TextTower):
    """The text tower that a fit would export, with its graph and embeddings cached on disk."""

    def __init__(self, backbone_name: str, precision: str, cache_directory: Path) -> None:
        stem = cache_directory / f"{Path(backbone_name).name}-{precision}-text"
        graph_path, tokenizer_path, self._cache_path = (
            Path(f"{stem}.{suffix}") for suffix in ("onnx", "json", "read")
        )
        if not graph_path.exists():
            _export_text_encoder(backbone_name, precision, graph_path, tokenizer_path)
        super().__init__(tokenizer_path, Lazy(OnnxGraph, graph_path, 8))
        self._embeddings = load_file(self._cache_path) if self._cache_path.exists() else {}

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        if uncached_texts := [text for text in texts if text not in self._embeddings]:
            self._embeddings |= zip(uncached_texts, super().__call__(uncached_texts), strict=True)
            write_arrays(self._cache_path, self._embeddings)
        return np.stack([self._embeddings[text] for text in texts])


def _export_text_encoder(
    backbone_name: str, precision: str, graph_path: Path, tokenizer_path: Path
) -> None:
    from trainers.backbones.export import export_text_tower

    graph_path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=graph_path.parent) as temp_directory:
        temp_path = Path(temp_directory, "text.onnx")
        export_text_tower(find_backbone(backbone_name, "backbone.name"), temp_path, tokenizer_path)
        if precision == "int8":
            tokens = load_file(get_probe_path(temp_path))["tokens"]
            quantise_and_validate(temp_path, tokens, np.arange(len(tokens)))
        temp_path.rename(graph_path)


@dataclass(frozen=True)
class TextSearchExperiment:
    """A model fitted on `train_split` that searches `search_split` without its labels."""

    text_encoder: CachedTextEncoder
    train_split: coco.CocoSplit
    search_split: coco.CocoSplit

    @cached_property
    def category_names(self) -> list[str]:
        return self.train_split.items.labels.names[:CATEGORY_COUNT]

    @cached_property
    def embedding_size(self) -> int:
        return self.text_encoder(self.category_names[:1]).shape[1]

    def get_image_embeddings(self, split: coco.CocoSplit) -> np.ndarray:
        return l2_normalise(split.features[:, : self.embedding_size])

    def get_label_matrix(self, split: coco.CocoSplit) -> np.ndarray:
        return split.items.labels.present.toarray()[:, :CATEGORY_COUNT]

    @cached_property
    def text_calibration(self) -> TextCalibration:
        return self.text_encoder.fit_calibration(self.get_image_embeddings(self.train_split))

    @cached_property
    def category_concepts(self) -> list[Concept]:
        return [
            self.text_calibration.build_concept(self.text_encoder.embed_with_prompt(name))
            for name in self.category_names
        ]

    def embed_prompts(self, prompts: Sequence[str]) -> np.ndarray:
        """Return each category's mean embedding over `prompts`, as (categories, d) unit vectors."""
        texts = [[prompt.format(name) for name in self.category_names] for prompt in prompts]
        return l2_normalise(np.mean([*map(self.text_encoder, texts)], 0))

    def build_gallery(self, trained_categories: np.ndarray | None = None) -> Gallery:
        """Return the gallery of a fit on `trained_categories` only, or on no labels if None."""
        image_count, labels = len(self.search_split.features), self.train_split.items.labels
        templates: Templates | None = None
        unknown_labels = LabelMatrix.create_empty(image_count)
        if trained_categories is not None:
            names = tuple(self.category_names[index] for index in trained_categories)
            column = LabelColumn(name="category", labels=names, exclusive=False)
            labels = LabelMatrix(
                (column,), labels.present[:, trained_categories], labels.known[:, :1]
            )
            templates = fit_coco_templates(
                replace(self.train_split, items=replace(self.train_split.items, labels=labels))
            )
            present = self.search_split.items.labels.present[:, trained_categories]
            unknown_labels = LabelMatrix((column,), present, np.zeros((image_count, 1), bool))
        arrays = compute_feature_arrays(
            self.search_split.features, templates, unknown_labels.columns, self.embedding_size
        )
        return Gallery(arrays, unknown_labels, templates)


def select_split_rows(split: coco.CocoSplit, rows: np.ndarray) -> coco.CocoSplit:
    return coco.CocoSplit(split.items.take(rows), split.features[rows])


def build_validation_experiment(
    text_encoder: CachedTextEncoder, train_split: coco.CocoSplit, validation_size: int
) -> TextSearchExperiment:
    """Return an experiment that searches `validation_size` held-out rows of `train_split`."""
    order = np.random.default_rng(0).permutation(len(train_split.items))
    validation_rows, train_rows = map(np.sort, np.split(order, [validation_size]))
    return TextSearchExperiment(
        text_encoder,
        select_split_rows(train_split, train_rows),
        select_split_rows(train_split, validation_rows),
    )
