"""A search's trials: their markers, and the best utility against compute."""

from collections.abc import Callable, Sequence
from typing import Any

from matplotlib.axes import Axes

from tuner.config.metrics import METRICS
from tuner.core.progress import ObjectiveProgress
from tuner.core.run import Run
from tuner.core.search_spec import SearchSpec
from tuner.core.state import TrialState
from tuner.reports.analysis.best_so_far import compute_improvements
from tuner.reports.analysis.early_rung import describe_early_rung
from tuner.reports.figures.canvas import (
    BLUE,
    GRAY,
    RED,
    RenderedFigure,
    create_panels,
    format_legend_label,
    render_figure,
)
from tuner.reports.figures.series import Series

FLOOR_STYLE: dict[str, Any] = {"color": RED, "ls": "--", "lw": 1, "label": "accuracy floor"}
TRIAL_STYLES: dict[str, dict[str, Any]] = {
    "stopped early": {"s": 14, "facecolors": "none", "edgecolors": GRAY, "lw": 0.7},
    "completed": {"s": 14, "color": BLUE, "lw": 0},
    "winner": {"s": 110, "marker": "*", "color": "gold", "edgecolors": "black", "lw": 0.6},
}


def get_axis_labels(progress: ObjectiveProgress) -> dict[str, str]:
    title = METRICS[progress.spec.metric].utility_title
    return {"utility": f"Validation {title} (%)", "accuracy": "Validation accuracy (%)"}


def describe_early_stopping(spec: SearchSpec) -> str:
    """Return a sentence to append to a caption, or ""."""
    early_rung = describe_early_rung(spec)
    return f" Trials stopped {early_rung} show early training only." if early_rung else ""


def draw_trials(
    axes: Axes, progress: ObjectiveProgress, get_point: Callable[[Run], tuple[float, float]]
) -> None:
    groups = {
        "stopped early": [run for run in progress.runs if run.state is TrialState.PRUNED],
        "completed": [run for run in progress.runs if run.state is TrialState.COMPLETED],
        "winner": [progress.winner] if progress.winner else [],
    }
    labels = {}
    if early_rung := describe_early_rung(progress.spec):
        labels["stopped early"] = f"stopped {early_rung}, or later"
    for kind, runs in groups.items():
        if runs:
            x, y = zip(*map(get_point, runs), strict=True)
            axes.scatter(x, y, label=labels.get(kind, kind), zorder=3, **TRIAL_STYLES[kind])


def render_best_so_far(series: Sequence[Series]) -> RenderedFigure:
    """All of `series` were tuned on one metric."""
    figure, ((axes,),) = create_panels(1, 1, 5.2, 2.8)
    for each in series:
        results, progress = each.results, each.progress
        improvements = compute_improvements(progress, results.load_epoch_times)
        if not improvements:
            continue
        total_seconds = sum(run.seconds for run in progress.runs)
        points = [*improvements, improvements[-1]._replace(seconds=total_seconds)]
        axes.step(
            [(point.seconds + results.warm_start_seconds) / 60 for point in points],
            [100 * point.utility for point in points],
            where="post",
            marker=each.marker,
            markersize=3,
            markevery=slice(len(improvements)),
            label=format_legend_label(each.label),
            **each.line_style,
        )
    axes.set_xlabel("Training time of the objective's trials (minutes)")
    axes.set_ylabel(get_axis_labels(series[0].progress)["utility"])
    title = METRICS[series[0].results.metric].utility_title
    axes.set_xlim(left=0)
    caption = (
        f"The highest {title} of a completed trial within the final accuracy floor. Each dot is at "
        "the training time that the objective had used when that result arrived."
    )
    runs = [each.parent_run for each in series]
    return render_figure(figure, "best_so_far", "Best so far, against compute", caption, runs)
