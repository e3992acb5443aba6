"""A trial's mean metrics over its own seed and those of its repeats."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from tuner.core.run import REPEAT_ROLE, REPEATED_TRIAL_TAG, Run
from tuner.core.state import TrialState


class SeedMean(NamedTuple):
    accuracy: float
    utility: float
    seed_count: int = 1


def link_repeats(runs: Sequence[Run]) -> None:
    """Set the `repeats` of each trial in `runs`."""
    repeats = defaultdict(list)
    for run in runs:
        if run.role == REPEAT_ROLE:
            repeats[run.tags[REPEATED_TRIAL_TAG]].append(run)
    for run in runs:
        if run.name in repeats:
            run.repeats = repeats[run.name]


def compute_seed_means[R: Run](trials: Sequence[R]) -> dict[R, SeedMean]:
    """Of the repeated trials, over the seeds that all of them have finished; empty if none has.

    A diverged repeat counts as 0 in both metrics.
    """
    repeated = [trial for trial in trials if trial.repeats]
    if len(repeated) < 2:
        return {}
    finished_seeds = [{run.seed for run in each.repeats if run.state.is_final} for each in repeated]
    common_seeds = set.intersection(*finished_seeds)
    if not common_seeds:
        return {}
    return {
        trial: _compute_mean([trial, *(run for run in trial.repeats if run.seed in common_seeds)])
        for trial in repeated
    }


def _compute_mean(runs: Sequence[Run]) -> SeedMean:
    accuracies = [run.accuracy if run.state is TrialState.COMPLETED else 0 for run in runs]
    utilities = [run.utility if run.state is TrialState.COMPLETED else 0 for run in runs]
    return SeedMean(fmean(accuracies), fmean(utilities), len(runs))
