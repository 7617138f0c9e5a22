"""Load a sweep's grid of settings and select the metric that ranks its trials."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from catalog.runtime.errors import UserError, format_list, make_unknown_name_error
from catalog.runtime.paths import expand_user
from cluster.presets.config import RunConfig, iter_setting_fields, read_flat_toml
from cluster.presets.loader import check_setting_name

BUILTIN_STUDY_DIRECTORY = Path(str(resources.files("cluster.sweeps")))
MAX_TRIAL_COUNT = 1000
LADDER_METRICS, TEMPLATE_METRICS = ("validation_psnr", "prior_psnr"), ("mAP", "F1")
_EVALUATION_SETTINGS = {
    LADDER_METRICS: ("seed", "labels.", "data.", "segment.", "atlas.", "ladder.size"),
    TEMPLATE_METRICS: ("seed", "labels.", "data.validation", "templates.solver", "templates.folds"),
}


@dataclass(frozen=True)
class TrialConfig:
    swept_values: dict[str, Any]
    """The values of the swept settings, by dotted name."""
    config: RunConfig


@dataclass(frozen=True)
class SearchSpace:
    metric_name: str
    """Higher is better."""
    trials: list[TrialConfig]

    @property
    def swept_names(self) -> list[str]:
        return list(self.trials[0].swept_values)

    @property
    def comparability_warning(self) -> str:
        """A warning if a swept setting changes the evaluation itself, otherwise ""."""
        metrics = LADDER_METRICS if self.metric_name in LADDER_METRICS else TEMPLATE_METRICS
        prefixes = _EVALUATION_SETTINGS[metrics]
        if keys := [key for key in self.swept_names if key.startswith(prefixes)]:
            return f"{format_list(keys)} changes the evaluation, so scores may not be comparable."
        return ""


def load_search_space(
    name: str, create_config: Callable[[Mapping[str, Any]], RunConfig]
) -> SearchSpace:
    """Load the built-in study or the TOML file `name`. Raise UserError if it is invalid.

    `create_config` returns the run's configuration with one trial's overrides applied.
    """
    builtin_paths = {path.stem: path for path in BUILTIN_STUDY_DIRECTORY.glob("*.toml")}
    path = builtin_paths.get(name) or expand_user(name)
    if not (path.suffix or path.exists()):
        raise make_unknown_name_error("study", name, builtin_paths)
    grid = read_flat_toml(path)
    metric, fields = grid.pop("score", None), dict(iter_setting_fields())
    for key, values in grid.items():
        check_setting_name(key, [*fields, "score"])
        if key == "workers" or key.startswith("cluster.") or key == "loop.device":
            raise UserError(f"{key} selects the trials' hardware and cannot be swept.")
        if not (isinstance(values, list) and values):
            raise UserError(
                f"In {name}, {key} must be a non-empty list of values, such as [1, 2]. Use --set "
                "for a fixed setting."
            )
    if not grid:
        raise UserError(f"{name} sweeps no settings. Add a line such as: ladder.batch = [16, 32]")
    if (trial_count := math.prod(map(len, grid.values()))) > MAX_TRIAL_COUNT:
        raise UserError(f"{name} has {trial_count:,} trials; the limit is {MAX_TRIAL_COUNT:,}.")
    # GAN settings affect the ladder only through pretraining, which requires gan.enabled=true.
    defaults = {"gan.enabled": True} if any(key.startswith("gan.") for key in grid) else {}
    trials = []
    for values in itertools.product(*grid.values()):
        config = create_config(defaults | dict(zip(grid, values, strict=True)))
        settings = config.to_flat_dict()
        trials.append(TrialConfig({key: settings[key] for key in grid}, config))
    return SearchSpace(_select_metric(metric, trials), trials)


def _select_metric(requested: object, trials: list[TrialConfig]) -> str:
    """Validate and return the `requested` metric, or a default that suits the swept settings."""
    has_ladder = all(trial.config.ladder.enabled for trial in trials)
    sweeps_templates = any(
        key.startswith(("templates.", "backbone.")) for key in trials[0].swept_values
    )
    metrics = LADDER_METRICS if has_ladder and not sweeps_templates else TEMPLATE_METRICS
    metric = str(requested or metrics[0])
    if metric not in LADDER_METRICS + TEMPLATE_METRICS:
        raise make_unknown_name_error("score", metric, LADDER_METRICS + TEMPLATE_METRICS)
    if metric in LADDER_METRICS and not has_ladder:
        raise UserError(f"{metric} requires ladder.enabled=true. Enable it, or use mAP or F1.")
    return metric
