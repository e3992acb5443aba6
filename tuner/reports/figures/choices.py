"""Each objective's validation metrics for each choice of its categorical parameters."""

from collections.abc import Iterator, Sequence

from matplotlib.axes import Axes

from tuner.core.run import Run
from tuner.reports.analysis.choices import ChoiceComparison, format_choice
from tuner.reports.analysis.results import StudyResults
from tuner.reports.figures.canvas import ORANGE, RenderedFigure, create_panels, render_figure
from tuner.reports.figures.fonts import escape_missing_characters
from tuner.reports.figures.search import (
    FLOOR_STYLE,
    describe_early_stopping,
    draw_trials,
    get_axis_labels,
)

# A choice's trials are spread over this many columns, each this far from the next.
COLUMN_COUNT, COLUMN_SPACING = 7, 0.05


def render_figures(results: StudyResults) -> Iterator[RenderedFigure]:
    for objective, progress in results.objectives.items():
        comparisons = [each for each in results.choice_comparisons if each.progress is progress]
        if comparisons:
            yield _render_objective(comparisons, results.study.parent_runs[objective])


def _render_objective(comparisons: Sequence[ChoiceComparison], parent_run: Run) -> RenderedFigure:
    progress = comparisons[0].progress
    figure, grid = create_panels(2, len(comparisons), 2.3, 1.9, sharex="col", sharey="row")
    for (utility_axes, accuracy_axes), comparison in zip(grid.T, comparisons, strict=True):
        _draw_metric(utility_axes, comparison, "utility")
        _draw_metric(accuracy_axes, comparison, "accuracy")
        if progress.selection:
            accuracy_axes.axhline(100 * progress.selection.accuracy_floor, **FLOOR_STYLE)
        labels = [escape_missing_characters(format_choice(each)) for each in comparison.choices]
        rotation = 45 if sum(map(len, labels)) > 20 else 0
        accuracy_axes.set_xticks(range(len(labels)), labels, rotation=rotation)
        accuracy_axes.set_xlim(-0.5, len(labels) - 0.5)
        accuracy_axes.set_xlabel(escape_missing_characters(comparison.symbol))
    for axes, label in zip(grid[:, 0], get_axis_labels(progress).values(), strict=True):
        axes.set_ylabel(label)
    caption = "The search varies all parameters at once, and stopped trials had less training."
    caption += describe_early_stopping(progress.spec)
    name, title = f"choices_{progress.spec.objective}", f"Choices: {progress.spec.title}"
    return render_figure(figure, name, title, caption, [parent_run])


def _draw_metric(axes: Axes, comparison: ChoiceComparison, metric: str) -> None:
    """`metric` is the name of an attribute of both `Run` and `SweepPoint`."""
    choices = comparison.choices

    def get_point(run: Run) -> tuple[float, float]:
        offset = (run.number % COLUMN_COUNT - COLUMN_COUNT // 2) * COLUMN_SPACING
        return choices.index(run.values[comparison.parameter]) + offset, 100 * getattr(run, metric)

    draw_trials(axes, comparison.progress, get_point)
    points = [point for point in comparison.sweep if point.utility]
    if points:
        positions = [choices.index(point.value) for point in points]
        means = [getattr(point, metric).mean for point in points]
        axes.scatter(positions, means, s=20, color=ORANGE, marker="s", zorder=4, label="sweep")
