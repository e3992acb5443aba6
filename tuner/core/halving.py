"""The arithmetic of successive halving: brackets, rungs, and how many trials pass each rung."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

# Later brackets are sampled with the final results of earlier ones.
BRACKET_SIZE = 32


class Stage(NamedTuple):
    """`trial_count` trials train from epoch `start` to epoch `end`."""

    trial_count: int
    start: int
    end: int


@dataclass(frozen=True)
class HalvingSchedule:
    """Without `rungs`, every trial trains to the end. The published values always do."""

    epoch_count: int
    rungs: tuple[int, ...] = ()
    # How many trials of each bracket pass the last rung.
    finalist_count: int = 1

    def scale_rungs(self, epoch_count: int) -> Sequence[int]:
        """The rungs of a trial whose own length is `epoch_count`, as when epochs are searched."""
        if epoch_count == self.epoch_count:
            return self.rungs
        return [math.ceil(rung * epoch_count / self.epoch_count) for rung in self.rungs]

    def count_promotions(self, candidate_count: int) -> list[int]:
        """For each rung. The counts fall geometrically, to `finalist_count`."""
        counts = []
        for later_rung_count in reversed(range(len(self.rungs))):
            count = int(candidate_count ** (later_rung_count / len(self.rungs)))
            # With fewer than two trials, a later rung would have nothing to compare.
            min_count = max(self.finalist_count, 2 if later_rung_count else 1)
            counts.append(min(candidate_count, max(count, min_count)))
        return counts

    def list_stages(self, candidate_count: int) -> list[Stage]:
        counts = [candidate_count, *self.count_promotions(candidate_count)]
        intervals = itertools.pairwise([0, *self.rungs, self.epoch_count])
        return [Stage(count, *interval) for count, interval in zip(counts, intervals, strict=True)]

    def count_bracket_epochs(self, candidate_count: int) -> int:
        stages = self.list_stages(candidate_count)
        return sum(stage.trial_count * (stage.end - stage.start) for stage in stages)

    def compute_epoch_budget(self, trial_count: int) -> int:
        """The epochs of a search of `trial_count` trials, without fallback or speculative ones."""
        if not trial_count:
            return 0
        last_bracket = get_bracket(trial_count - 1, trial_count)
        full_bracket_count = last_bracket.start // BRACKET_SIZE
        epoch_count = full_bracket_count * self.count_bracket_epochs(BRACKET_SIZE)
        return self.epoch_count + epoch_count + self.count_bracket_epochs(len(last_bracket))


def get_bracket(index: int, trial_count: int) -> range:
    """The indices of the trials that compete with trial `index`.

    Trial 0 has the published values, and is in no bracket; it gets the first. A remainder of
    under half a bracket joins the bracket before it.
    """
    bracket_count = max(1, (trial_count - 1 + BRACKET_SIZE // 2) // BRACKET_SIZE)
    number = min(max(0, index - 1) // BRACKET_SIZE, bracket_count - 1)
    start = 1 + number * BRACKET_SIZE
    return range(start, trial_count if number == bracket_count - 1 else start + BRACKET_SIZE)
