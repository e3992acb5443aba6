"""No early stopping: every trial trains to its last epoch."""

from collections.abc import Sequence

from tuner.core.trial import Trial
from tuner.search.schedulers.base import Decision


class FifoScheduler:
    def get_rungs(self, trial: Trial) -> Sequence[int]:
        return ()

    def decide(
        self,
        trials: Sequence[Trial],
        peers: Sequence[Trial],
        trial_count: int,
        accuracy_floor: float | None = None,
    ) -> dict[Trial, Decision]:
        return dict.fromkeys(trials, Decision.CONTINUE)
