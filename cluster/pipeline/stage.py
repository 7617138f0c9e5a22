"""Define the stage interface, on which fits, resumption, sweeps and dry runs depend."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from catalog.labels.label_matrix import LabelMatrix
from catalog.preprocessing.views import ViewRequest
from catalog.runtime.resources import get_thread_count
from cluster.pipeline.context import FitContext
from cluster.presets.config import RunConfig
from cluster.tracking.events import RunTracker
from serving.model.manifest import GraphEntry
from trainers.backbones.registry import BackboneSource
from trainers.jobs import TrainingJob
from trainers.log import TrainingLog


@dataclass(frozen=True)
class Workload:
    """The size of a fit, as known before any image is opened."""

    image_count: int
    labels: LabelMatrix
    """The labels of the train and validation images."""


@dataclass(frozen=True)
class StageCost:
    """The estimated compute, memory and disk usage of one stage."""

    seconds: float = 0
    """The duration of work that the FLOP counts do not cover."""
    training_flops: float = 0
    inference_flops: float = 0
    memory_bytes: float = 0
    disk_bytes: float = 0


class Stage(ABC):
    """One step of a fit. It writes its outputs to the run's subdirectory called `name`.

    A stage reruns when its version, settings, inputs or dependencies change. Attributes that depend
    on the configuration are set in `__init__`.
    """

    name: str
    version: int
    """Increment it whenever the same inputs would produce different files."""
    is_enabled: bool = True
    """Whether a fit with this configuration includes the stage."""
    dependencies: tuple[str, ...] = ()
    """The names of earlier stages whose outputs it reads, if the fit includes them."""
    setting_names: tuple[str, ...] = ()
    """The settings that it reads: dotted names, or whole groups."""
    ignored_setting_names: tuple[str, ...] = ()
    """Settings within those groups that do not affect its outputs."""
    views: Mapping[str, ViewRequest] = {}
    """The image views that it reads. The `pack` stage writes the views of all stages."""
    networks: tuple[BackboneSource, ...] = ()
    """The pretrained networks that it loads."""
    required_outputs: tuple[str, ...] = ()
    """The file names that must exist in its directory after it runs."""
    published: tuple[str, ...] = ()
    """Outputs copied to the model directory if present, replacing an earlier one of that name."""
    artifact_directories: tuple[str, ...] = ()
    """Subdirectories of the run that a fit with --register logs to MLflow after the stage."""
    graphs: Mapping[str, GraphEntry] = {}
    """The input specification of each published ONNX graph that is not in GRAPH_ENTRIES."""
    runs_as_task: bool = False
    """Whether a cluster runs it as one Ray task, because its memory grows with the dataset."""

    def __init__(self, config: RunConfig) -> None:
        self.config = config

    @abstractmethod
    def write_outputs(self, fit: FitContext, directory: Path, tracker: RunTracker) -> None:
        """Write the outputs to `directory`.

        It may contain the partial outputs of an interrupted attempt with the same inputs.
        """

    def list_required_networks(self, workload: Workload) -> tuple[BackboneSource, ...]:
        """Return the networks to fetch before the first stage runs."""
        return self.networks

    def estimate_cost(self, workload: Workload) -> StageCost:
        """Return the estimated cost, for the dry run and the memory check."""
        return StageCost(seconds=1)

    def suggest_memory_fix(self, available_bytes: float) -> str:
        """Return advice for the user when the stage needs more than `available_bytes`."""
        return "Use a larger machine."

    def should_run(self, fit: FitContext) -> bool:
        """Return whether the stage is needed, given the results of earlier stages."""
        return True

    def get_cache_inputs(self, fit: FitContext) -> dict[str, object]:
        """Return the inputs, besides settings and dependencies, that determine the outputs.

        The keys are stored in the run and shown to the user, so renaming one invalidates the cache.
        """
        return {}

    def get_dependency_key(self, fit: FitContext, consumer: Stage) -> object:
        """Return the value that the dependent stage `consumer` includes in its cache key."""
        return fit.stage_outputs[self.name].cache_key

    def runs_on_workers(self, fit: FitContext) -> bool:
        """Return whether the stage runs on Ray Train workers."""
        return False

    def has_valid_external_outputs(self, fit: FitContext) -> bool:
        """Return whether the outputs that it wrote outside its directory are still valid."""
        return True

    def before_run(self, fit: FitContext, directory: Path) -> None:  # noqa: B027
        """Back up any files in `directory` that must survive its deletion before a rerun."""

    def after_run(self, fit: FitContext, directory: Path) -> None:  # noqa: B027
        """Update `fit` and report the results. Called whether the stage ran or was cached."""

    @property
    def setting_values(self) -> dict[str, Any]:
        """The values of the settings that affect its outputs, by dotted name."""
        return {
            name: value
            for name, value in self.config.to_flat_dict().items()
            if {name, name.partition(".")[0]} & set(self.setting_names)
            and name not in self.ignored_setting_names
        }


class TrainingStage(Stage):
    """A stage that runs a TrainingJob. Consecutive training stages share one worker group."""

    steps: int

    @abstractmethod
    def create_job(self, fit: FitContext) -> TrainingJob: ...

    def runs_on_workers(self, fit: FitContext) -> bool:
        return True

    def write_outputs(self, fit: FitContext, directory: Path, tracker: RunTracker) -> None:
        """Run the job in this process, without Ray Train, as a sweep's trial does."""
        self.create_job(fit).run_in_process(get_thread_count())

    def get_common_job_fields(self, fit: FitContext) -> dict[str, Any]:
        """Return the keyword arguments that every TrainingJob takes, except `canvas`."""
        log = TrainingLog(fit.get_stage_directory(self.name))
        return {
            "log": log,
            "steps": self.steps,
            "seed": self.config.seed,
            "loop": fit.loop_settings,
        }
