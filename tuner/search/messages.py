"""The messages between the driver's `Coordinator` and a worker."""

from dataclasses import dataclass, field
from typing import Any

from tuner.config.plugins import ObjectivePlugin
from tuner.config.recipe import Recipe
from tuner.core.epoch import EpochMetrics
from tuner.core.state import TrialState


@dataclass(frozen=True, repr=False)
class WorkerConfig:
    """What every worker gets once. It travels in Ray's object store, which is never logged."""

    # References to the data sets, by their keys.
    dataset_references: dict[str, Any]
    checkpoint_root: str
    # The driver's credentials for the checkpoint bucket.
    credentials: dict[str, str]
    plugins: dict[str, ObjectivePlugin]


@dataclass(frozen=True, repr=False)
class TrialRequest:
    """Train, from the checkpoint if there is one; then evaluate, if `test_data_key` is given.

    The data keys index `WorkerConfig.dataset_references`.
    """

    key: str
    recipe: Recipe
    training_data_key: str
    test_data_key: str | None = None
    # The key of the run whose weights a warm start begins from.
    warm_start_key: str | None = None
    # The epochs after which the scheduler needs a forecast.
    rungs: frozenset[int] = frozenset()
    # A shared network is not rolled back to its best epoch: trials need all its training.
    keep_last: bool = False
    uses_format_1_metrics: bool = False
    # How many epochs with this trial's batch shape the worker can expect, over all its trials.
    expected_epochs: int = 0


@dataclass(frozen=True)
class TrialResult:
    """`epochs` are those since the last result; after a resume, all of them."""

    key: str
    epochs: list[EpochMetrics] = field(default_factory=list)
    best_epoch: EpochMetrics | None = None
    outcome: TrialState | None = None
    reason: str | None = None
    # Of a failure: the exception's class name, by which repeated failures are recognized.
    error_type: str | None = None
    test_metrics: dict[str, float] | None = None
    detectors: dict[str, dict[str, float]] = field(default_factory=dict)
    # Where and how it ran, as tags of its run.
    tags: dict[str, str] = field(default_factory=dict)
    # The output since the last result, and a failure's traceback. See `core.trial_logs`.
    logs: dict[str, str] = field(default_factory=dict)
    # The trial is at a rung, and waits to be continued or cancelled.
    awaits_decision: bool = False
    # The trial has saved its checkpoint and left the worker, as the driver asked.
    is_evicted: bool = False


@dataclass(frozen=True, repr=False)
class WorkerStatus:
    """The result of one Tune step. Only a worker's first has its `actor` handle."""

    results: list[TrialResult] = field(default_factory=list)
    # How many trials it can train at once; None until it has measured that.
    trial_limit: int | None = None
    messages: list[str] = field(default_factory=list)
    actor: Any = None


@dataclass(repr=False)
class Instructions:
    """The driver's reply to a `WorkerStatus`. All but `new_trials` are trial keys."""

    new_trials: list[TrialRequest] = field(default_factory=list)
    continued: list[str] = field(default_factory=list)
    cancelled: list[str] = field(default_factory=list)
    evicted: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return any(vars(self).values())
