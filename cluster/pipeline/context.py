"""Hold the state of a running fit: its inputs, its executor and its stages' outputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from catalog.calibration.calibrator import Calibrator
from catalog.labels.items import OBJECT_COLUMN, TRAIN, VALIDATION, Items
from catalog.labels.splits import ensure_validation_split
from catalog.labels.strings import StringArray
from catalog.preprocessing.dataset import PreprocessedDataset
from catalog.runtime.devices import Device
from catalog.runtime.fingerprints import compute_fingerprint
from catalog.runtime.progress import NullProgress, Progress
from catalog.sources.dataset import LoadedItems, read_items
from catalog.sources.source import ImageSource
from cluster.pipeline.duplicates import group_duplicates
from cluster.pipeline.run_directory import StageOutput
from cluster.pipeline.weights import WeightCache
from cluster.presets.config import RunConfig
from cluster.ray.capacity import wait_for_worker_group
from cluster.ray.executor import TaskExecutor
from cluster.ray.tasks import run_in_task
from cluster.tracking.events import RunTracker
from serving.model.manifest import ATLAS_DIRECTORY, CALIBRATION_FILE, GraphEntry
from trainers.log import TrainingLog
from trainers.settings import LoopSettings
from trainers.worker import get_gpu_count, has_apple_gpu


@dataclass
class FitInputs:
    """The images and their label table. A sweep's trials share one instance and its caches."""

    images: ImageSource
    dataset: LoadedItems
    _usable_items: dict[str, Items] = field(default_factory=dict)

    @property
    def non_test_files(self) -> StringArray:
        """The files in the train and validation splits, the only ones used for training."""
        items = self.dataset.items
        return items.files.take(items.get_split_rows(TRAIN, VALIDATION))

    @cached_property
    def test_split_fingerprint(self) -> str:
        return compute_fingerprint(self.dataset.items.get_split_rows(TRAIN, VALIDATION))

    def select_usable_items(
        self, preprocessed: PreprocessedDataset, config: RunConfig, progress: Progress
    ) -> Items:
        """Return the preprocessed items, with duplicates grouped and a validation split."""
        failed_files = [file for file, _ in preprocessed.manifest.skipped]
        validation, seed = config.data.validation, config.seed
        key = (
            compute_fingerprint(
                failed_files, validation, seed, config.calibration, config.labels.group_duplicates
            )
            + preprocessed.manifest.fingerprint
        )
        if key not in self._usable_items:
            items = self.dataset.items
            if config.calibration.objects == "each":
                usable_items = self._read_object_items(preprocessed, config, progress)
            else:
                usable_items = items.take(np.flatnonzero(~items.files.isin(failed_files)))
            if config.labels.group_duplicates:
                usable_items = group_duplicates(usable_items, preprocessed, progress)
            self._usable_items[key] = ensure_validation_split(usable_items, validation, seed)
        return self._usable_items[key]

    def _read_object_items(
        self, preprocessed: PreprocessedDataset, config: RunConfig, progress: Progress
    ) -> Items:
        """Return one item per detected object, rereading the label table by object number."""
        records = preprocessed.read_records(columns=["file", OBJECT_COLUMN])
        files, numbers = records.to_pydict().values()
        dataset = read_items(self.images, config.labels, (files, []), numbers)
        for message in dict.fromkeys(dataset.warnings):
            progress.log_message(message)
        return dataset.items.with_object_numbers(numbers)


class PublishedFile(NamedTuple):
    """A file of the model directory: the stage that wrote it and, for ONNX, its graph entry."""

    stage_name: str
    graph: GraphEntry | None


@dataclass
class FitContext:
    """The state that the runner passes to every stage."""

    inputs: FitInputs
    run_directory: Path
    config: RunConfig
    progress: Progress
    executor: TaskExecutor
    weight_cache: WeightCache
    items: Items
    """The items and their training labels. After the `pack` stage, rows match `preprocessed`."""
    stage_outputs: dict[str, StageOutput] = field(default_factory=dict)
    """The outputs of the stages planned so far, by stage name, in execution order."""
    published_files: dict[str, PublishedFile] = field(default_factory=dict)
    """The files that those stages contribute to the model directory, by file name."""

    def get_stage_directory(self, stage_name: str) -> Path:
        return self.stage_outputs[stage_name].directory

    def get_published_path(self, name: str) -> Path | None:
        """Return the path of the published file `name`, or None if no stage has published it."""
        return (
            self.get_stage_directory(self.published_files[name].stage_name) / name
            if name in self.published_files
            else None
        )

    def get_training_log(self, stage_name: str) -> TrainingLog:
        return TrainingLog(self.get_stage_directory(stage_name))

    def run_on_node(
        self, function: Callable[[FitContext, RunTracker], None], tracker: RunTracker
    ) -> None:
        """Call `function(fit, tracker)`, as a Ray task on a cluster and directly otherwise.

        A task's messages and scores are forwarded once it has finished.
        """
        if not self.executor.ray_data_progress:
            return function(self, tracker)
        cluster = self.config.cluster
        group = wait_for_worker_group([1], cluster.cores, False, cluster.wait, self.progress)
        task_fit = replace(self, progress=NullProgress(), executor=self.executor.disable_ray_data())
        log = run_in_task(partial(_run_buffered, function, task_fit), group.thread_count)
        for message in log.messages:
            self.progress.log_message(message)
        for scores in log.scores:
            tracker.log_scores(scores)

    @cached_property
    def preprocessed(self) -> PreprocessedDataset:
        return PreprocessedDataset(self.get_stage_directory("pack"))

    @cached_property
    def calibrator(self) -> Calibrator:
        return Calibrator.load(self.get_published_path(CALIBRATION_FILE))

    @property
    def has_atlas(self) -> bool:
        return ATLAS_DIRECTORY in self.published_files

    @property
    def has_labels(self) -> bool:
        """Whether the labels outside the test split distinguish at least two classes."""
        return self.items.labels.take(
            self.items.get_split_rows(TRAIN, VALIDATION)
        ).has_multiple_classes()

    @property
    def data_fingerprint(self) -> str:
        """A fingerprint of the preprocessed pixels, the splits and the labels."""
        items = self.items
        return compute_fingerprint(
            self.preprocessed.manifest.fingerprint, items.split, items.labels.fingerprint_parts
        )

    @property
    def uses_gpus(self) -> bool:
        """Whether training uses GPUs."""
        executor = self.executor
        return (
            executor.uses_gpus if executor.is_remote else get_gpu_count(self.config.loop.device) > 0
        )

    @property
    def loop_settings(self) -> LoopSettings:
        """The loop settings with an explicit device, so that a missing GPU is an error."""
        loop = self.config.loop
        if not self.executor.is_remote and has_apple_gpu():
            return loop
        return loop.model_copy(update={"device": "cuda" if self.uses_gpus else "cpu"})

    @property
    def inference_device(self) -> Device:
        """The device for ONNX inference in the executor's tasks."""
        return self.executor.resolve_device(self.config.loop.inference_device)


class _BufferedLog(NullProgress, RunTracker):
    """A progress reporter and tracker that buffers a task's output for the driver."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []
        self.scores: list[Mapping[str, float]] = []

    def log_message(self, text: str) -> None:
        self.messages.append(text)

    def log_scores(self, values: Mapping[str, float]) -> None:
        self.scores.append(values)


def _run_buffered(func: Callable[[FitContext, RunTracker], None], fit: FitContext) -> _BufferedLog:
    """Call `func` and return the messages and scores that it logged."""
    func(replace(fit, progress=(log := _BufferedLog())), log)
    return log
