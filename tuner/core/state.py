"""The states of a trial, and the transitions between them."""

import enum


class TrialState(enum.StrEnum):
    """The values are stored in `record.db` and in MLflow's tag `outcome`."""

    # Queued for a worker, or paused at a rung.
    WAITING = "waiting"
    RUNNING = "running"
    COMPLETED = "completed"
    PRUNED = "pruned"
    DIVERGED = "diverged"
    FAILED = "failed"
    INTERRUPTED = "interrupted"

    @property
    def is_active(self) -> bool:
        return self in (TrialState.WAITING, TrialState.RUNNING)

    @property
    def is_final(self) -> bool:
        """A failed or interrupted trial is not final: the next command retries it."""
        return self in (TrialState.COMPLETED, TrialState.PRUNED, TrialState.DIVERGED)

    @property
    def has_ended(self) -> bool:
        """Whether the current command is done with the trial."""
        return self.is_final or self is TrialState.FAILED

    def can_change_to(self, state: "TrialState") -> bool:
        if self.is_final:
            return False
        return self.is_active or state.is_active
