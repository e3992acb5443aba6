"""Detects a run of failures that shows that every trial will fail."""

from collections.abc import Collection

from tuner.core.state import TrialState
from tuner.core.trial import Trial

# Work stops after this many failures of one error type, with no trial getting further between them.
MAX_CONSECUTIVE_FAILURES = 5


class FailureTracker:
    """`retried_keys` are the trials that failed in an earlier command. They run first, so if they
    counted toward the limit, they would stop every later command before it began a new trial.
    """

    def __init__(self, retried_keys: Collection[str]) -> None:
        self._retried_keys = retried_keys
        self.failures: list[tuple[Trial, str]] = []
        self._error_type: str | None = None
        self._consecutive_count = 0
        # The most epochs that one of the consecutive failures had trained.
        self._max_epoch_count = 0

    @property
    def is_limit_exceeded(self) -> bool:
        return self._consecutive_count >= MAX_CONSECUTIVE_FAILURES

    def record_failure(self, trial: Trial, error_type: str | None, reason: str) -> None:
        self.failures.append((trial, reason))
        if trial.key in self._retried_keys:
            return
        if error_type != self._error_type:
            self._error_type = error_type
            self._reset_count()
        self._consecutive_count += 1
        self._max_epoch_count = max(self._max_epoch_count, trial.epoch_count)

    def record_success(self, trial: Trial) -> None:
        if trial.epoch_count > self._max_epoch_count or trial.state is TrialState.COMPLETED:
            self._reset_count()

    def _reset_count(self) -> None:
        self._consecutive_count = self._max_epoch_count = 0
