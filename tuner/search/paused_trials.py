"""The unfinished trials of a search that no worker has, and the decisions about them."""

from collections.abc import Callable, Mapping, Sequence

from tuner.core.run import BASELINE
from tuner.core.search_spec import SearchSpec
from tuner.core.selection import FLOOR_FRACTION, get_best_accuracy
from tuner.core.trial import Trial
from tuner.search.schedulers import create_scheduler
from tuner.search.schedulers.base import Decision


class PausedTrials:
    """`specs` and `trials` are the search's live mappings, by objective.

    `is_out_of_time` says whether the time budget overrules the scheduler, and stops a trial.
    """

    def __init__(
        self,
        specs: Mapping[str, SearchSpec],
        trials: Mapping[str, Sequence[Trial]],
        is_out_of_time: Callable[[Trial], bool] = lambda trial: False,
    ) -> None:
        self._specs, self._trials, self._is_out_of_time = specs, trials, is_out_of_time
        self.trials: list[Trial] = []
        self._deferred_trials: set[Trial] = set()

    def get_rungs(self, trial: Trial) -> Sequence[int]:
        return create_scheduler(self._specs[trial.objective].schedule).get_rungs(trial)

    def should_pause(self, trial: Trial, worker_count: int) -> bool:
        """Deferred trials give the other workers something to train beside the last finalist."""
        decision = self._decide([trial])[trial]
        if decision is not Decision.DEFER:
            return decision is not Decision.CONTINUE
        if len(self._select(Decision.DEFER)) >= worker_count - 1:
            return False
        self._deferred_trials.add(trial)
        return True

    def should_evict(self, speculative_trial: Trial) -> bool:
        decision = self._decide([speculative_trial])[speculative_trial]
        if decision is Decision.CONTINUE:
            return False
        return decision is Decision.STOP or bool(self._select(Decision.CONTINUE))

    def take_trial(self, decision: Decision) -> Trial | None:
        """Of several, the one with the fewest epochs: the others' next rung waits for it."""
        trial = min(self._select(decision), key=lambda trial: trial.epoch_count, default=None)
        if trial:
            self.trials.remove(trial)
        return trial

    def take_speculative_trial(self) -> Trial | None:
        if trial := self.take_trial(Decision.PAUSE):
            return trial
        fallbacks = self._select(Decision.FALLBACK)
        trial = max(fallbacks, key=lambda trial: trial.epoch_count, default=None)
        if trial:
            self.trials.remove(trial)
        return trial

    def _select(self, decision: Decision) -> list[Trial]:
        decisions = self._decide(self.trials)
        # A resumed search finds trials at the rung where they can be deferred, but were not.
        for trial in set(self.trials) - self._deferred_trials:
            if decisions[trial] is Decision.DEFER:
                decisions[trial] = Decision.CONTINUE
        return [trial for trial in self.trials if decisions[trial] is decision]

    def _decide(self, trials: Sequence[Trial]) -> dict[Trial, Decision]:
        decisions: dict[Trial, Decision] = {}
        for objective in {trial.objective for trial in trials}:
            spec = self._specs[objective]
            decisions |= create_scheduler(spec.schedule).decide(
                [trial for trial in trials if trial.objective == objective],
                self._trials[objective],
                spec.trial_count,
                self._get_final_floor(spec),
            )
        return decisions | dict.fromkeys(filter(self._is_out_of_time, trials), Decision.STOP)

    def _get_final_floor(self, spec: SearchSpec) -> float | None:
        if spec.min_accuracy is not None:
            return spec.min_accuracy
        if spec.objective == BASELINE:
            return 0
        baseline_trials = self._trials[BASELINE]
        ended_count = sum(trial.state.has_ended for trial in baseline_trials)
        if ended_count < self._specs[BASELINE].trial_count:
            return None
        return FLOOR_FRACTION * (get_best_accuracy(baseline_trials) or 0)
