"""Each objective's validation utility and accuracy against each of its parameters."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from tuner.core.run import Run
from tuner.core.state import TrialState
from tuner.reports.analysis.findings import format_importance
from tuner.reports.analysis.results import StudyResults
from tuner.reports.analysis.strength import ParameterStrength
from tuner.reports.figures.canvas import (
    GRAY,
    GREEN,
    ORANGE,
    RED,
    RenderedFigure,
    create_panels,
    render_figure,
)
from tuner.reports.figures.fonts import escape_missing_characters
from tuner.reports.figures.search import (
    FLOOR_STYLE,
    describe_early_stopping,
    draw_trials,
    get_axis_labels,
)

# The height of the markers of diverged runs, as a fraction of the panel's.
DIVERGED_MARKER_HEIGHT = 0.03


def render_figures(results: StudyResults) -> Iterator[RenderedFigure]:
    for objective, progress in results.objectives.items():
        strengths = [
            strength
            for strength in results.strengths
            if strength.progress is progress and (strength.sweep or strength.trials)
        ]
        if strengths:
            yield _render_objective(strengths, results.study.parent_runs[objective])


def _render_objective(strengths: Sequence[ParameterStrength], parent_run: Run) -> RenderedFigure:
    figure, grid = create_panels(2, len(strengths), 2.3, 1.9, sharex="col", sharey="row")
    for (utility_axes, accuracy_axes), strength in zip(grid.T, strengths, strict=True):
        _draw_metric(utility_axes, strength, "utility")
        _draw_metric(accuracy_axes, strength, "accuracy")
        baseline = strength.baseline_winner
        if baseline and baseline is not strength.progress.winner:
            utility_axes.axhline(100 * baseline.utility, color=GRAY, lw=1, label="cross-entropy")
        accuracy_axes.axhline(100 * strength.accuracy_floor, **FLOOR_STYLE)
        if strength.collapsed_trials:
            collapse_level = 100 * strength.collapse_accuracy
            accuracy_axes.axhline(collapse_level, color=RED, ls=":", lw=1, label="collapse")
        if strength.importance:
            importance = format_importance(strength.importance, strength.progress.spec)
            utility_axes.set_title("importance " + importance.replace(" (after", "\n(after"))
        _format_parameter_axis(accuracy_axes, strength)
    axis_labels = get_axis_labels(strengths[0].progress)
    for axes, label in zip(grid[:, 0], axis_labels.values(), strict=True):
        axes.set_ylabel(label)
    caption = (
        "The search varies all parameters at once, and stopped trials had less training. "
        "A sweep varies one; its band is the standard deviation over seeds."
    )
    spec = strengths[0].progress.spec
    caption += describe_early_stopping(spec)
    runs = [parent_run, *(run for strength in strengths for run in strength.sweep_runs)]
    title = f"Strength: {spec.title}"
    return render_figure(figure, f"strength_{spec.objective}", title, caption, runs)


def _draw_metric(axes: Axes, strength: ParameterStrength, metric: str) -> None:
    """`metric` is the name of an attribute of both `Run` and `SweepPoint`."""

    def get_point(run: Run) -> tuple[float, float]:
        return strength.get_value(run), 100 * getattr(run, metric)

    if strength.trials:
        draw_trials(axes, strength.progress, get_point)
    if strength.best_region:
        low, high = strength.get_interval(strength.best_region)
        axes.axvspan(low, high, color=GREEN, alpha=0.15, zorder=0, label="best region")
    diverged_values = [
        strength.get_value(run)
        for run in [*strength.trials, *strength.sweep_runs]
        if run.state is TrialState.DIVERGED
    ]
    if diverged_values:
        heights = [DIVERGED_MARKER_HEIGHT] * len(diverged_values)
        transform = axes.get_xaxis_transform()
        axes.scatter(
            diverged_values, heights, c=RED, marker="x", transform=transform, label="diverged"
        )
    points = [point for point in strength.sweep if point.utility]
    if points:
        values = [float(point.value) for point in points]
        samples = [getattr(point, metric) for point in points]
        means = np.array([sample.mean for sample in samples])
        deviations = np.array([sample.standard_deviation or 0 for sample in samples])
        axes.plot(values, means, color=ORANGE, marker="s", markersize=3, label="sweep")
        lower, upper = means - deviations, means + deviations
        axes.fill_between(values, lower, upper, color=ORANGE, alpha=0.25, lw=0)


def _format_parameter_axis(axes: Axes, strength: ParameterStrength) -> None:
    searched = strength.searched_range
    values = [searched.low, searched.high, *(float(point.value) for point in strength.sweep)]
    axes.set_xlabel(escape_missing_characters(strength.symbol))
    axes.update_datalim([(value, 0) for value in values], updatey=False)
    if searched.log and min(values) > 0 and max(values) >= 10 * min(values):
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(numticks=5))
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.locator_params("x", nbins=3)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}".replace("-", "−")))
    axes.autoscale_view()
