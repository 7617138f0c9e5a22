"""Extract every image's features with a pretrained backbone, a fine-tuned one or the ladder."""

from abc import abstractmethod
from dataclasses import replace
from pathlib import Path

import numpy as np

from catalog.labels.items import TRAIN, VALIDATION
from catalog.preprocessing.dataset import PreprocessedDataset
from catalog.preprocessing.views import BACKBONE_VIEW, make_backbone_view_request
from catalog.runtime.parallel import Lazy
from catalog.runtime.progress import make_progress_callback
from catalog.runtime.shards import (
    SHARD_INDEX_FILE,
    has_completed_shards,
    open_sharded_array,
    write_sharded_arrays,
)
from cluster.pipeline.context import FitContext
from cluster.pipeline.parity import check_onnx_parity, quantise_and_validate
from cluster.pipeline.stage import Stage, StageCost, Workload
from cluster.pipeline.stages.dhrl import get_ladder_view_request
from cluster.pipeline.stages.ladder import get_guide_stage_name, load_finetuned_ladder
from cluster.pipeline.stages.text_encoder import write_text_encoder
from cluster.presets.config import RunConfig
from cluster.tracking.events import RunTracker
from serving.model.inference.graph import OnnxGraph
from serving.model.manifest import BACKBONE_GRAPH, TEXT_GRAPH, TOKENIZER_FILE
from trainers.backbones.export import export_backbone
from trainers.backbones.registry import find_backbone
from trainers.backbones.settings import LADDER_BACKBONE
from trainers.ladder.postprocess.export import export_ladder_features

CPU_BATCH_SIZE, GPU_BATCH_SIZE = 8, 64
FEATURES_FILE = "features.npy"
EXPORT_SECONDS, GRAPH_BYTES, FEATURE_BYTES = 10, 2e8, 8000


def load_features(directory: Path) -> np.ndarray:
    """Open the (item count, feature count) array in a feature stage's `directory`."""
    return open_sharded_array(directory / FEATURES_FILE)


def get_final_features_directory(fit: FitContext) -> Path:
    """Return the directory of the stage whose backbone is published in the model."""
    return fit.get_stage_directory(fit.published_files[BACKBONE_GRAPH].stage_name)


class _FeatureExtractionStage(Stage):
    """Extracts features with the exported ONNX graph, so that they match a query's exactly."""

    version = 1
    dependencies: tuple[str, ...] = ("pack",)
    setting_names: tuple[str, ...] = ("backbone",)
    required_outputs = (BACKBONE_GRAPH, SHARD_INDEX_FILE)
    published: tuple[str, ...] = (BACKBONE_GRAPH, TEXT_GRAPH, TOKENIZER_FILE)

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.views = {BACKBONE_VIEW: make_backbone_view_request(config.backbone.size)}
        self.uses_int8 = config.backbone.precision == "int8"

    @abstractmethod
    def export_network(
        self, fit: FitContext, examples: np.ndarray, path: Path, tracker: RunTracker
    ) -> None:
        """Export the network to `path` as ONNX, tracing it with the images in `examples`."""

    def estimate_cost(self, workload: Workload) -> StageCost:
        pixel_count = workload.image_count * self.config.backbone.size**2
        return StageCost(
            EXPORT_SECONDS,
            inference_flops=pixel_count * sum(source.flops_per_pixel for source in self.networks),
            disk_bytes=GRAPH_BYTES * len(self.networks) + FEATURE_BYTES * workload.image_count,
        )

    def get_cache_inputs(self, fit: FitContext) -> dict[str, object]:
        return (
            {"the test split": fit.items.get_split_rows(TRAIN, VALIDATION)}
            if self.uses_int8
            else {}
        )

    def write_outputs(self, fit: FitContext, directory: Path, tracker: RunTracker) -> None:
        pixels, path = fit.preprocessed.open_pixels(BACKBONE_VIEW), directory / BACKBONE_GRAPH
        on_progress = make_progress_callback(fit.progress, self.name, len(pixels))
        if not (has_completed_shards(directory) and path.exists()):
            on_progress(0)
            self.export_network(fit, pixels[np.arange(2) % len(pixels)], path, tracker)
            tracker.log_scores({"onnx_difference": check_onnx_parity(path)})
            if self.uses_int8:
                # Quantisation ranges are fitted to data, so the test split is excluded.
                fit_rows = fit.items.get_split_rows(TRAIN, VALIDATION)
                tracker.log_scores({"int8_cosine": quantise_and_validate(path, pixels, fit_rows)})
        graph = Lazy(OnnxGraph, path, thread_count=1, device=fit.inference_device)
        dataset = Lazy(PreprocessedDataset, fit.preprocessed.directory)

        def run_batch(rows: slice) -> dict[str, np.ndarray]:
            outputs = graph(dataset.value.read_network_inputs(BACKBONE_VIEW, rows))
            return dict(zip(graph.value.output_names, outputs, strict=True))

        batch_size = GPU_BATCH_SIZE if fit.uses_gpus else CPU_BATCH_SIZE
        mapper = fit.executor.create_mapper(runs_networks=True, max_batch_size=1)
        write_sharded_arrays(directory, len(pixels), batch_size, run_batch, mapper, on_progress)


class FeaturesStage(_FeatureExtractionStage):
    """Extracts features with the pretrained network in backbone.name."""

    name = "features"

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.is_enabled = config.backbone.name != LADDER_BACKBONE
        self.networks = (find_backbone(config.backbone.name, "backbone.name"),)

    def export_network(
        self, fit: FitContext, examples: np.ndarray, path: Path, tracker: RunTracker
    ) -> None:
        backbone = self.networks[0].load_network()
        source = replace(self.networks[0], build=lambda: backbone)
        # Export the text encoder first: `export_backbone` detaches it from `backbone`.
        if TEXT_GRAPH in self.published:
            write_text_encoder(source, path.parent, self.uses_int8, tracker)
        export_backbone(source, examples, path)


class GuideFeaturesStage(FeaturesStage):
    """Extracts features with ladder.guide, if that differs from backbone.name."""

    name, setting_names, published = "guide", ("ladder.guide", "backbone.size"), ()

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.is_enabled, self.uses_int8 = get_guide_stage_name(config) == self.name, False
        self.networks = (
            (find_backbone(config.ladder.guide, "ladder.guide"),) if self.is_enabled else ()
        )


class LadderFeaturesStage(_FeatureExtractionStage):
    """Extracts features with the ladder's encoder, for backbone.name=ladder."""

    name, dependencies = "features", ("pack", "finetune")

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.is_enabled = config.backbone.name == LADDER_BACKBONE
        self.views = {BACKBONE_VIEW: replace(get_ladder_view_request(config), alpha=False)}

    def should_run(self, fit: FitContext) -> bool:
        return fit.has_labels

    def export_network(
        self, fit: FitContext, examples: np.ndarray, path: Path, tracker: RunTracker
    ) -> None:
        export_ladder_features(load_finetuned_ladder(fit), examples, path)


class TrainedFeaturesStage(FeaturesStage):
    """Extracts features with the backbone that was fine-tuned together with the critics."""

    name, dependencies = "trained-features", ("pack", "critics")

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.is_enabled = config.templates.train_backbone

    def should_run(self, fit: FitContext) -> bool:
        return "critics" in fit.stage_outputs

    def export_network(
        self, fit: FitContext, examples: np.ndarray, path: Path, tracker: RunTracker
    ) -> None:
        source = fit.weight_cache.share_backbone(self.networks[0])
        export_backbone(source, examples, path, fit.get_training_log("critics").checkpoint_path)
