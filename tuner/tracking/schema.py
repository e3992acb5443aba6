"""How trials and searches are laid out in MLflow, in both directions. See docs/tracking.md."""

import contextlib
import json
import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tuner.config.catalog import DETECTORS, RECIPE_PARAMS
from tuner.config.metrics import DEFAULT_METRIC, METRICS
from tuner.config.values import parse_value
from tuner.core.epoch import EpochMetrics
from tuner.core.progress import ObjectiveProgress
from tuner.core.run import REPEAT_ROLE, Run
from tuner.core.state import TrialState
from tuner.core.trial import Trial
from tuner.hashing import compute_digest
from tuner.tracking.recipe_fields import (
    RECIPE_PREFIX,
    DatasetReference,
    flatten_recipe,
    list_datasets,
)

if TYPE_CHECKING:
    from mlflow import entities

FORMAT_TAG, FORMAT = "ood_tuner_format", "1"
# Of every run and logged model that ood-tuner creates.
SOURCE_TAGS = {"mlflow.source.name": "ood-tuner"}
COLOR_TAG = "mlflow.runColor"
# A pruned run has the status of a completed one. Its marker and curves have this color in the UI.
PRUNED_COLOR = "#c8ccd2"
# A run loses these tags again when it is resumed or evaluated anew.
REMOVABLE_TAGS = {"outcome", "reason", "corruptions", "step_mode_reason"}
RUN_STATUSES = {
    TrialState.WAITING: "SCHEDULED",
    TrialState.RUNNING: "RUNNING",
    TrialState.COMPLETED: "FINISHED",
    TrialState.PRUNED: "FINISHED",
    TrialState.DIVERGED: "FAILED",
    TrialState.FAILED: "FAILED",
    TrialState.INTERRUPTED: "KILLED",
}


class MetricPoint(NamedTuple):
    name: str
    value: float
    step: int
    time: float

    @property
    def timestamp(self) -> int:
        return to_milliseconds(self.time)


@dataclass(frozen=True)
class RunSnapshot:
    """Everything that one MLflow run should hold."""

    key: str
    name: str
    status: str
    start_time: float
    end_time: float | None
    tags: dict[str, str]
    parent_key: str | None = None
    params: dict[str, str] = field(default_factory=dict)
    metrics: list[MetricPoint] = field(default_factory=list)
    datasets: list[DatasetReference] = field(default_factory=list)
    # Text artifacts, by path.
    texts: dict[str, str] = field(default_factory=dict)
    # Yields a directory of artifacts that have not been uploaded, or None.
    open_artifacts: Callable[[], AbstractContextManager[Path | None]] = contextlib.nullcontext

    @property
    def revision(self) -> str:
        content = [self.status, self.tags, self.metrics, self.texts, self.params, self.datasets]
        return compute_digest(content)


def to_milliseconds(seconds: float) -> int:
    return round(seconds * 1000)


def create_trial_snapshot(trial: Trial, plugin_sources: dict[str, str]) -> RunSnapshot:
    recipe = trial.recipe
    tags = {"role": trial.role, "objective": trial.objective, "number": str(trial.number)}
    tags |= trial.tags
    tags["outcome"] = trial.outcome.value if trial.outcome else ""
    tags["reason"] = trial.reason or ""
    tags["metric"] = recipe.metric or ""
    if trial.state is TrialState.PRUNED:
        tags[COLOR_TAG] = PRUNED_COLOR
    params = {name: str(value) for name, value in trial.values.items()}
    params["model"] = recipe.model.name
    params["epochs"] = str(recipe.training.own_stage.epochs)
    params["batch_size"] = str(recipe.training.batch_size)
    params["seed"] = str(recipe.seed)
    texts = {"recipe.yaml": recipe.to_yaml()} | trial.logs
    texts |= {f"code/{path}": source for path, source in plugin_sources.items()}
    is_nested = trial.role in ("trial", REPEAT_ROLE, "sweep")
    return RunSnapshot(
        key=trial.key,
        name=trial.name,
        parent_key=get_parent_key(trial.objective) if is_nested else None,
        status=RUN_STATUSES[trial.state],
        start_time=trial.start_time,
        end_time=trial.end_time,
        tags={name: value for name, value in tags.items() if value},
        params=params | flatten_recipe(recipe),
        datasets=list_datasets(recipe.data, is_evaluated=trial.evaluation is not None),
        metrics=_create_metric_points(trial),
        texts=texts,
    )


def create_parent_snapshot(
    objective: ObjectiveProgress, tags: dict[str, str], study_yaml: str, is_running: bool
) -> RunSnapshot:
    """The run under which one objective's trials are nested."""
    now, name = time.time(), objective.spec.objective
    tags = tags | objective.spec.serialize() | {"role": "search"}
    if is_running:
        status, end_time = "RUNNING", None
        tags |= {"winner": "pending", "heartbeat": f"{now:.0f}"}
    else:
        status = "KILLED" if objective.remaining_count else "FINISHED"
        end_time = max((run.end_time or run.start_time for run in objective.runs), default=now)
        winner = objective.winner.name if objective.winner else "none"
        if objective.selection and objective.selection.caveat:
            winner += f", {objective.selection.caveat}"
        tags |= {"winner": winner, "heartbeat": "0"}
    texts = {"study.yaml": study_yaml}
    return RunSnapshot(get_parent_key(name), name, status, now, end_time, tags, texts=texts)


def get_parent_key(objective: str) -> str:
    return f"search/{objective}"


def parse_run(study: str, run: "entities.Run") -> Run:
    tags = run.data.tags
    params = {
        name: value for name, value in run.data.params.items() if not name.startswith(RECIPE_PREFIX)
    }
    metrics = {name: value for name, value in run.data.metrics.items() if not math.isnan(value)}
    if "outcome" in tags:
        state = TrialState(tags["outcome"])
    elif run.info.status == RUN_STATUSES[TrialState.WAITING]:
        state = TrialState.WAITING
    else:
        state = TrialState.RUNNING
    first_rung_metrics = None
    metric = tags.get("metric", DEFAULT_METRIC)
    convert_utility = METRICS[metric].convert_utility
    if f"early_{metric}" in metrics:
        first_rung_metrics = metrics["early_accuracy"], convert_utility(metrics[f"early_{metric}"])
    tuned_utility = None
    if metric != DEFAULT_METRIC and f"best_val_{metric}_standard_error" in metrics:
        utility = convert_utility(metrics[f"best_val_{metric}"])
        tuned_utility = utility, metrics[f"best_val_{metric}_standard_error"]
    has_end_time = run.info.end_time and not state.is_active
    return Run(
        study=study,
        name=run.info.run_name,
        role=tags["role"],
        objective=tags["objective"],
        number=int(tags["number"]),
        values={name: parse_value(params[name]) for name in params if name not in RECIPE_PARAMS},
        start_time=run.info.start_time / 1000,
        end_time=run.info.end_time / 1000 if has_end_time else None,
        state=state,
        reason=tags.get("reason"),
        accuracy=metrics.get("best_val_accuracy", 0.0),
        auroc=metrics.get("best_val_auroc", 0.0),
        auroc_standard_error=metrics.get("best_val_auroc_standard_error"),
        tuned_utility=tuned_utility,
        best_epoch_number=int(metrics["best_epoch"]) if "best_epoch" in metrics else None,
        first_rung_metrics=first_rung_metrics,
        epoch_count=int(metrics.get("epoch", 0)),
        seconds=metrics.get("seconds", 0.0),
        run_id=run.info.run_id,
        tags=tags | {name: params[name] for name in RECIPE_PARAMS if name in params},
        test_metrics=_parse_test_metrics(metrics, tags),
    )


def _create_metric_points(trial: Trial) -> list[MetricPoint]:
    points: list[MetricPoint] = []

    def add_points(epoch: EpochMetrics, /, **values: float | None) -> None:
        for name, value in values.items():
            if value is not None:
                points.append(MetricPoint(name, value, epoch.number, epoch.end_time))

    metric, convert_utility = trial.metric, METRICS[trial.metric].convert_utility
    set_metric_names = [f"val_auroc/{each.label}" for each in trial.recipe.data.validation_sets]
    total_seconds, is_first_rung = 0.0, True
    for epoch in trial.history:
        total_seconds += epoch.seconds
        add_points(
            epoch,
            epoch=epoch.number,
            train_loss=epoch.loss,
            val_accuracy=epoch.accuracy,
            val_auroc=epoch.auroc,
            learning_rate=epoch.learning_rate,
            seconds=total_seconds,
            images_per_second=epoch.images_per_second,
            concurrent_trials=epoch.concurrent_trials,
            peak_memory_bytes=epoch.peak_memory_bytes,
        )
        for name, value in (epoch.loss_terms or {}).items():
            add_points(epoch, **{f"train/{name}": value})
        add_points(epoch, **dict(zip(set_metric_names, epoch.set_aurocs or (), strict=False)))
        other_values = {"val_fpr95": epoch.fpr95}
        if epoch.tuned_utility:
            other_values[f"val_{metric}"] = convert_utility(epoch.utility)
        add_points(epoch, **other_values)
        if epoch.forecast:
            accuracy, utility = epoch.forecast
            value = convert_utility(utility)
            add_points(epoch, forecast_accuracy=accuracy, **{f"forecast_{metric}": value})
            if is_first_rung:
                add_points(epoch, early_accuracy=accuracy, **{f"early_{metric}": value})
            is_first_rung = False
    if trial.best_epoch:
        add_points(
            trial.best_epoch,
            best_epoch=trial.best_epoch.number,
            best_val_accuracy=trial.accuracy,
            best_val_auroc=trial.auroc,
            best_val_auroc_standard_error=trial.auroc_standard_error,
        )
    if trial.best_epoch and trial.tuned_utility:
        best_values = {
            f"best_val_{metric}": trial.metric_value,
            f"best_val_{metric}_standard_error": trial.utility_standard_error,
        }
        add_points(trial.best_epoch, **best_values)
    if trial.evaluation:
        for name, value in trial.evaluation.metrics.items():
            points.append(MetricPoint(name, value, 0, trial.evaluation.time))
    return points


def _parse_test_metrics(metrics: dict[str, float], tags: dict[str, str]) -> dict[str, float]:
    """Those of the latest evaluation. MLflow cannot delete the metrics of an earlier one."""
    if "test_ood" not in tags:
        return {}
    test_sets = json.loads(tags["test_ood"])
    unused_detectors = set(DETECTORS) - set(json.loads(tags["detectors"]))

    def is_current(name: str) -> bool:
        parts = name.split("/")
        if parts[-1] in unused_detectors:
            return False
        if name.startswith("detector_"):
            return True
        if name.startswith(("test_mce", "test_corruption")):
            return "corruptions" in tags
        return name.startswith("test_") and (len(parts) == 1 or parts[1] in test_sets)

    return {name: value for name, value in metrics.items() if is_current(name)}
