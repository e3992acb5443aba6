"""`search.budget`: how many trials a search can still finish before its deadline."""

import bisect
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tuner.core.makespan import Workload, estimate_makespan
from tuner.core.search_spec import SearchSpec
from tuner.core.trial import Trial

# To stop Ray, and to write the winners' models to MLflow.
SHUTDOWN_SECONDS = 4
# An epoch's seconds are the median over this many of an objective's latest trials.
TIMED_TRIAL_COUNT = 16
# A worker's first epoch includes imports and compilation, so fewer epochs give no estimate.
MIN_TIMED_EPOCH_COUNT = 5


class TimeBudget:
    """`deadline` is on the clock of `time.monotonic`. `trials` is the search's live mapping."""

    def __init__(
        self,
        deadline: float,
        specs: Mapping[str, SearchSpec],
        trials: Mapping[str, Sequence[Trial]],
    ) -> None:
        self._deadline, self._trials = deadline, trials
        self._requested_specs = dict(specs)

    @property
    def remaining_seconds(self) -> float:
        return self._deadline - SHUTDOWN_SECONDS - time.monotonic()

    def plan_specs(self, worker_count: int) -> dict[str, SearchSpec]:
        """The requested specs, with the largest common limit on their trials that fits.

        Each objective keeps its existing trials, and at least its first.
        """
        epoch_seconds = self._measure_epoch_seconds()
        if not epoch_seconds:
            return dict(self._requested_specs)

        def estimate_seconds(trial_limit: int) -> float:
            workloads = [
                Workload.from_spec(spec, epoch_seconds[name], self._trials[name])
                for name, spec in self._limit_specs(trial_limit).items()
            ]
            return estimate_makespan(workloads, worker_count)

        limits = range(1, 1 + max(spec.trial_count for spec in self._requested_specs.values()))
        trial_limit = bisect.bisect_right(limits, self.remaining_seconds, key=estimate_seconds)
        return self._limit_specs(max(1, trial_limit))

    def can_complete(self, trial: Trial) -> bool:
        spec = self._requested_specs[trial.objective]
        epoch_count = trial.recipe.training.own_stage.epochs - trial.epoch_count
        epoch_seconds = self._measure_epoch_seconds().get(trial.objective, 0)
        # The shutdown's margin is not subtracted: a finalist that is nearly on time is worth more.
        seconds = (epoch_count + spec.evaluation_epochs) * epoch_seconds
        return time.monotonic() + seconds <= self._deadline

    def _limit_specs(self, trial_limit: int) -> dict[str, SearchSpec]:
        specs = {}
        for name, spec in self._requested_specs.items():
            trial_count = min(spec.trial_count, max(trial_limit, len(self._trials[name])))
            epoch_budget = spec.schedule.compute_epoch_budget(trial_count)
            specs[name] = replace(spec, trial_count=trial_count, epoch_budget=epoch_budget)
        return specs

    def _measure_epoch_seconds(self) -> dict[str, float]:
        """An objective with no estimate yet is assumed to be as slow as the slowest."""
        measured = {}
        for name in self._requested_specs:
            trials = self._trials[name][-TIMED_TRIAL_COUNT:]
            seconds = [epoch.seconds for trial in trials for epoch in trial.history]
            if len(seconds) >= MIN_TIMED_EPOCH_COUNT:
                measured[name] = statistics.median(seconds)
        if not measured:
            return {}
        return dict.fromkeys(self._requested_specs, max(measured.values())) | measured
