"""A run with its recipe and epoch history, as the driver holds it. Its state changes only here."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from tuner.config.metrics import DEFAULT_METRIC
from tuner.config.recipe import Recipe
from tuner.core.epoch import EpochMetrics
from tuner.core.run import Run
from tuner.core.state import TrialState


class EvaluationRecord(NamedTuple):
    """Test metrics, with tags that identify the data and the set-up that they were measured on."""

    metrics: dict[str, float]
    tags: dict[str, str]
    time: float


@dataclass(kw_only=True, eq=False, repr=False)
class Trial(Run):
    # Identifies it in `record.db`, in checkpoint storage and in MLflow.
    key: str
    recipe: Recipe
    history: list[EpochMetrics] = field(default_factory=list)
    best_epoch: EpochMetrics | None = None
    evaluation: EvaluationRecord | None = None
    # See `core.trial_logs`.
    logs: dict[str, str] = field(default_factory=dict)

    @property
    def seed(self) -> int:
        return self.recipe.seed

    @property
    def metric(self) -> str:
        return self.recipe.metric or DEFAULT_METRIC

    def set_state(
        self,
        state: TrialState,
        reason: str | None = None,
        best_epoch: EpochMetrics | None = None,
        end_time: float | None = None,
    ) -> None:
        """`best_epoch` counts only in a final state: a trial that will be retried has no value."""
        if not self.state.can_change_to(state):
            raise ValueError(f"trial {self.name} cannot change from {self.state} to {state}")
        self.state, self.reason = state, reason
        self.end_time = None if state.is_active else end_time or time.time()
        if state.is_final and best_epoch:
            self.best_epoch, self.best_epoch_number = best_epoch, best_epoch.number
            self.accuracy, self.auroc = best_epoch.accuracy, best_epoch.auroc
            self.auroc_standard_error = best_epoch.auroc_standard_error
            self.tuned_utility = best_epoch.tuned_utility

    def add_epoch(self, epoch: EpochMetrics) -> None:
        self.history.append(epoch)
        self.epoch_count = epoch.number
        self.seconds += epoch.seconds
        if epoch.forecast and not self.first_rung_metrics:
            accuracy, utility = epoch.forecast
            self.first_rung_metrics = accuracy, utility

    def clear_evaluation(self) -> None:
        if self.evaluation:
            for name in self.evaluation.tags:
                del self.tags[name]
        self.evaluation, self.test_metrics = None, {}

    def set_evaluation(self, evaluation: EvaluationRecord) -> None:
        self.clear_evaluation()
        self.evaluation, self.test_metrics = evaluation, evaluation.metrics
        self.tags |= evaluation.tags
