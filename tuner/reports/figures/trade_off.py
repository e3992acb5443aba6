"""Accuracy against utility, for the trials of all objectives, with floors and Pareto fronts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from matplotlib.axes import Axes

from tuner.config.metrics import METRICS
from tuner.config.values import format_values
from tuner.core.run import Run
from tuner.core.selection import get_pareto_front
from tuner.core.state import TrialState
from tuner.reports.figures.canvas import (
    GRAY,
    RenderedFigure,
    Tooltip,
    create_panels,
    format_legend_label,
    render_figure,
)
from tuner.reports.figures.search import FLOOR_STYLE, TRIAL_STYLES
from tuner.reports.figures.series import Series

TRIAL_DIAMETER, WINNER_DIAMETER = 5, 12
# A point is a trial's accuracy and utility, in percent.
type Point = tuple[float, float]


def render_trade_off(series: Sequence[Series], metric: str) -> RenderedFigure:
    """`metric` is AUROC, or else the metric that all of `series` were tuned on."""
    title = METRICS[metric].utility_title
    trials = {run: each for each in series for run in _list_measured_trials(each)}
    points = {run: _get_point(run, metric) for run in trials}
    contenders = [
        run
        for run, each in trials.items()
        if run.state is TrialState.COMPLETED and run.accuracy >= each.accuracy_floor
    ]
    panels = {"All trials": list(trials)}
    if 0 < len(contenders) < len(trials):
        panels["Completed, and within the floor"] = contenders
    figure, (row,) = create_panels(1, len(panels), 7.6 / len(panels), 3.6)
    tooltips = []
    for axes, (panel_title, runs) in zip(row, panels.items(), strict=True):
        shown = {run: points[run] for run in runs}
        for each in series:
            _draw_series(axes, each, shown)
        # Later tooltips cover earlier ones, as the markers do.
        for run in sorted(runs, key=lambda run: _get_layer(run, trials[run])):
            diameter = WINNER_DIAMETER if run is trials[run].progress.winner else TRIAL_DIAMETER
            lines = _describe_trial(run, trials[run], points[run], title)
            tooltips.append(Tooltip(axes, *points[run], diameter, lines, run))
        axes.set(title=panel_title, xlabel="Validation accuracy (%)")
        axes.autoscale_view()
        if runs is contenders:
            axes.autoscale(False)
        _draw_floors(axes, series)
        for study in dict.fromkeys(run.study for run in trials):
            _draw_front(axes, {run: points[run] for run in trials if run.study == study})
    row[0].set_ylabel(f"Validation {title} (%)")
    kinds = {_get_kind(run, each) for run, each in trials.items()} - {"completed"}
    for kind in sorted(kinds):
        row[0].scatter([], [], label=kind, **_recolor_style(TRIAL_STYLES[kind], GRAY))
    caption = (
        f"Of an objective's completed trials right of the floor, the winner is the most accurate "
        f"whose {title} is tied with the highest. No completed trial of its study beats one on the "
        "Pareto front in both. Point at a trial for its name and values."
    )
    name, runs = f"accuracy_against_{title.lower()}", [each.parent_run for each in series]
    return render_figure(figure, name, f"Accuracy against {title}", caption, runs, tooltips)


def _list_measured_trials(series: Series) -> list[Run]:
    states = TrialState.COMPLETED, TrialState.PRUNED
    return [run for run in series.progress.runs if run.state in states]


def _get_point(run: Run, metric: str) -> Point:
    return 100 * run.accuracy, 100 * (run.utility if run.metric == metric else run.auroc)


def _get_kind(run: Run, series: Series) -> str:
    """Return a key of `TRIAL_STYLES`."""
    if run is series.progress.winner:
        return "winner"
    return "completed" if run.state is TrialState.COMPLETED else "stopped early"


def _get_layer(run: Run, series: Series) -> int:
    return list(TRIAL_STYLES).index(_get_kind(run, series))


def _recolor_style(style: dict[str, Any], color: str) -> dict[str, Any]:
    return style | {"color" if "color" in style else "edgecolors": color}


def _draw_series(axes: Axes, series: Series, points: dict[Run, Point]) -> None:
    runs = [run for run in series.progress.runs if run in points]
    for layer, (kind, style) in enumerate(TRIAL_STYLES.items()):
        selected = [points[run] for run in runs if _get_kind(run, series) == kind]
        if not selected:
            continue
        style = {"marker": series.marker} | _recolor_style(style, series.line_style["color"])
        if kind != "winner":
            style["s"] = TRIAL_DIAMETER**2
        axes.scatter(*zip(*selected, strict=True), zorder=3 + layer, **style)
    winner = series.progress.winner
    if series.prefix and winner in points:
        # The star has no other mark of its study.
        axes.scatter(*points[winner], s=6, marker=series.marker, color="white", lw=0, zorder=6)
    label = format_legend_label(series.label)
    axes.scatter([], [], marker=series.marker, color=series.line_style["color"], label=label)


def _draw_floors(axes: Axes, series: Sequence[Series]) -> None:
    """An objective has a lower floor of its own if it cannot reach the baseline's."""
    for each in {(each.prefix, each.accuracy_floor): each for each in series}.values():
        style = dict(FLOOR_STYLE)
        style["label"] = format_legend_label(f"{each.prefix}accuracy floor")
        if each.prefix:
            style["ls"] = each.line_style["linestyle"]
        axes.axvline(100 * each.accuracy_floor, **style)


def _draw_front(axes: Axes, points: dict[Run, Point]) -> None:
    runs = [replace(run, tuned_utility=(y / 100, 0)) for run, (_, y) in points.items()]
    front = get_pareto_front(runs)
    x, y = [100 * run.accuracy for run in front], [100 * run.utility for run in front]
    style: dict[str, Any] = {"marker": "o", "markersize": 9, "markerfacecolor": "none", "mew": 0.7}
    axes.step(x, y, color="black", lw=0.8, label="Pareto front", **style)


def _describe_trial(run: Run, series: Series, point: Point, utility_title: str) -> list[str]:
    return [
        f"{series.prefix}{run.name} ({_get_kind(run, series)})",
        f"accuracy {point[0]:.2f}, {utility_title} {point[1]:.2f}",
        format_values(run.values),
    ]
