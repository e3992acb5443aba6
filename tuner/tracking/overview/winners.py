"""Tags each winning trial, and copies its values and metrics to its parent run."""

import math
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from tuner.config.metrics import METRICS
from tuner.core.progress import ObjectiveProgress
from tuner.core.state import TrialState
from tuner.tracking.reader import TrackedStudy
from tuner.tracking.schema import COLOR_TAG, MetricPoint

if TYPE_CHECKING:
    from mlflow import MlflowClient, entities

WINNER_TAG = "is_winner"
# The winner's values are tags of the parent run: the winner changes, and MLflow's params cannot.
VALUE_PREFIX = "winner."
SUMMARY_PREFIXES = ("best_val_", "best_epoch", "test_")
# The colors of parent runs. MLflow's own are random, so two objectives' curves often share one.
PARENT_COLORS = (
    *("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd"),
    *("#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf"),
)


def get_curve_name(metric: str) -> str:
    return f"best_so_far_val_{metric}"


def update_winner_tags(study: TrackedStudy) -> None:
    client, winners = study.store.client, set(study.progress.winners.values())
    for run in [*study.runs, *study.superseded_runs]:
        if run in winners and WINNER_TAG not in run.tags:
            client.set_tag(str(run.run_id), WINNER_TAG, "true")
        elif run not in winners and WINNER_TAG in run.tags:
            client.delete_tag(str(run.run_id), WINNER_TAG)


def update_parent_runs(study: TrackedStudy, active_runs: Mapping[str, "entities.Run"]) -> None:
    """`active_runs` are by run id."""
    from mlflow.entities import Metric, RunTag

    client = study.store.client
    for index, objective in enumerate(study.progress.objectives):
        parent = active_runs.get(str(study.parent_runs[objective.spec.objective].run_id))
        if not parent:
            continue
        tags, summary = {}, {}
        if winner := objective.winner:
            source = active_runs[str(winner.run_id)].data
            tags = {VALUE_PREFIX + name: source.params[name] for name in winner.values}
            summary = {
                name: value for name, value in source.metrics.items() if name.startswith("best_")
            }
            summary |= _select_summary(winner.test_metrics)
        if COLOR_TAG not in parent.data.tags:
            tags[COLOR_TAG] = PARENT_COLORS[index % len(PARENT_COLORS)]
        for name in parent.data.tags.keys() - tags.keys():
            if name.startswith(VALUE_PREFIX):
                client.delete_tag(parent.info.run_id, name)
        points = _create_summary_points(summary, _select_summary(parent.data.metrics))
        points += _create_curve_points(client, parent.info.run_id, objective)
        metrics = [Metric(each.name, each.value, each.timestamp, each.step) for each in points]
        new_tags = [RunTag(*item) for item in tags.items() - parent.data.tags.items()]
        client.log_batch(parent.info.run_id, metrics, tags=new_tags)


def compute_best_so_far(objective: ObjectiveProgress) -> list[MetricPoint]:
    """At step n, the best result within the accuracy floor among the first n finished trials."""
    assert objective.selection
    metric, floor = objective.spec.metric, objective.selection.accuracy_floor
    finished_runs = [run for run in objective.runs if run.state.is_final]
    finished_runs.sort(key=lambda run: run.end_time or 0)
    points, best_utility = [], -math.inf
    for step, run in enumerate(finished_runs, 1):
        if run.state is TrialState.COMPLETED and run.accuracy >= floor:
            best_utility = max(best_utility, run.utility)
        if math.isfinite(best_utility):
            value = METRICS[metric].convert_utility(best_utility)
            points.append(MetricPoint(get_curve_name(metric), value, step, run.end_time or 0))
    return points


def _select_summary(metrics: Mapping[str, float]) -> dict[str, float]:
    return {
        name: value
        for name, value in metrics.items()
        if name.startswith(SUMMARY_PREFIXES) and not math.isnan(value)
    }


def _create_summary_points(
    summary: dict[str, float], logged_summary: dict[str, float]
) -> list[MetricPoint]:
    """At one step, MLflow shows the latest value. It cannot delete a metric, so NaN replaces it."""
    now = time.time()
    values = dict.fromkeys(logged_summary, math.nan) | summary
    return [
        MetricPoint(name, value, 0, now)
        for name, value in values.items()
        if logged_summary.get(name) != value
    ]


def _create_curve_points(
    client: "MlflowClient", run_id: str, objective: ObjectiveProgress
) -> list[MetricPoint]:
    """Logged points cannot change, so a deletion or a new floor corrects the curve's end only."""
    points = compute_best_so_far(objective)
    history = client.get_metric_history(run_id, get_curve_name(objective.spec.metric))
    if not history:
        return points
    last = max(history, key=lambda point: point.step)
    new_points = [point for point in points if point.step > last.step]
    if new_points or not points or points[-1].value == last.value:
        return new_points
    return [points[-1]._replace(step=last.step + 1, time=time.time())]
