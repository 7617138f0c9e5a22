"""Plot the scores of a hyperparameter sweep."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes

from studies.report.figures.legend import assign_class_styles
from studies.report.figures.style import create_figure, render_svg, truncate_text, use_report_style


@dataclass(frozen=True)
class SweepPoint:
    """The settings and scores of one trial."""

    settings: dict[str, Any]
    scores: dict[float, float]
    """Keyed by the percentage of training completed. May be empty if the trial failed."""


def plot_sweep(points: Sequence[SweepPoint], metric_name: str) -> bytes:
    """Return an SVG of the score against the last setting, with a line per value of the others.

    If trials were scored during training, a second panel shows their learning curves.
    """
    *series_keys, x_key = points[0].settings
    x_values = list(dict.fromkeys(point.settings[x_key] for point in points))
    series: dict[str, list[SweepPoint]] = {}
    for point in points:
        name = ", ".join(
            f"{key} = {truncate_text(str(point.settings[key]))}" for key in series_keys
        )
        trials = series.setdefault(name, [])
        if point.scores:
            trials.append(point)
    with use_report_style():
        figure = create_figure(4.3 + 0.1 * len(series))
        has_curves = any(len(point.scores) > 1 for point in points)
        score_axes, *curve_axes = figure.subplots(1, 2 if has_curves else 1, squeeze=False)[0]
        for (name, trials), (colour, marker) in zip(
            series.items(), assign_class_styles([*series]), strict=True
        ):
            style: dict = {"color": colour, "marker": marker}
            x_trials = [(x_values.index(trial.settings[x_key]), trial) for trial in trials]
            _plot_final_scores(score_axes, x_trials, style, name)
            for axes in curve_axes:
                for point in trials:
                    axes.plot(*zip(*point.scores.items(), strict=True), markersize=4, **style)
        score_axes.set_xticks(range(len(x_values)), [truncate_text(str(x), 16) for x in x_values])
        score_axes.set(xlabel=x_key, ylabel=metric_name)
        for axes in curve_axes:
            axes.set(xlabel="% of training steps", ylabel=metric_name)
            score_axes.set_title("Hollow points are trials that were stopped early")
        if series_keys:
            figure.legend(loc="outside lower center", ncols=2)
        return render_svg(figure)


def _plot_final_scores(
    axes: Axes, x_trials: list[tuple[int, SweepPoint]], style: dict, label: str
) -> None:
    """Plot (x, trial) pairs: completed trials as a line, and the others as hollow points."""
    final_scores = [(x, trial.scores[100]) for x, trial in x_trials if 100 in trial.scores]
    axes.plot([x for x, _ in final_scores], [y for _, y in final_scores], label=label, **style)
    for x, trial in x_trials:
        if 100 not in trial.scores:
            axes.plot(x, trial.scores[max(trial.scores)], ls="", mfc="none", **style)
