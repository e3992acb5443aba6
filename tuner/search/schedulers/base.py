"""The scheduler interface. A scheduler is stateless: it decides from the trials' histories."""

import enum
from collections.abc import Sequence
from typing import Protocol

from tuner.core.trial import Trial


class Decision(enum.Enum):
    CONTINUE = enum.auto()
    # The trial will complete, but no other waits for it, so more urgent trials can go first.
    DEFER = enum.auto()
    # Its rank is not certain yet. A worker with nothing else to do may train it speculatively.
    PAUSE = enum.auto()
    # It was not promoted, but resumes if its bracket's finalist ends below the accuracy floor.
    FALLBACK = enum.auto()
    STOP = enum.auto()


class Scheduler(Protocol):
    def get_rungs(self, trial: Trial) -> Sequence[int]:
        """The epochs after which `trial` measures a forecast and waits for a decision."""

    def decide(
        self,
        trials: Sequence[Trial],
        peers: Sequence[Trial],
        trial_count: int,
        accuracy_floor: float | None = None,
    ) -> dict[Trial, Decision]:
        """`peers` are the objective's trials so far, `trials` included, of `trial_count` in all.

        `accuracy_floor` is None until the baseline has ended.
        """
