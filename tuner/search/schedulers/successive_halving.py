"""Synchronous successive halving, in brackets of consecutive trials.

A trial is promoted only once its rank in its bracket is certain. So, unlike with ASHA, none is
promoted because it arrived early, and a search's epoch budget is known before it starts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tuner.core.halving import HalvingSchedule, get_bracket
from tuner.core.selection import get_completed
from tuner.core.state import TrialState
from tuner.core.trial import Trial
from tuner.search.schedulers.base import Decision

# Accuracy above this fraction of the best at a rung is not penalized, since it tends to catch up.
UNPENALIZED_ACCURACY_FRACTION = 0.95
# The utility that a deficit of accuracy costs, for each unit. Both were selected by the replay.
ACCURACY_DEFICIT_WEIGHT = 3


class Forecast(NamedTuple):
    accuracy: float
    utility: float


class BracketState(NamedTuple):
    decisions: dict[Trial, Decision]
    # No trial can still become the finalist.
    is_decided: bool
    # For each rung, the best unpromoted trial that is more accurate than the leader and has had no
    # accuracy deficit. The last may replace the finalist.
    fallbacks: list[Trial]


@dataclass(frozen=True)
class SuccessiveHalvingScheduler:
    schedule: HalvingSchedule

    def get_rungs(self, trial: Trial) -> Sequence[int]:
        return self.schedule.scale_rungs(trial.recipe.training.own_stage.epochs)

    def decide(
        self,
        trials: Sequence[Trial],
        peers: Sequence[Trial],
        trial_count: int,
        accuracy_floor: float | None = None,
    ) -> dict[Trial, Decision]:
        decisions: dict[Trial, Decision] = {}
        states: dict[range, BracketState] = {}
        for trial in trials:
            bracket = get_bracket(peers.index(trial), trial_count)
            members = peers[bracket.start : bracket.stop]
            if bracket not in states:
                states[bracket] = self._rank_bracket(members, len(bracket))
            state = states[bracket]
            if trial is peers[0]:
                is_early = trial.epoch_count == self.get_rungs(trial)[-1] and not state.is_decided
                decisions[trial] = Decision.DEFER if is_early else Decision.CONTINUE
            elif trial in state.fallbacks:
                decisions[trial] = _decide_fallback(trial, state, members, accuracy_floor)
            else:
                decisions[trial] = state.decisions.get(trial, Decision.CONTINUE)
        return decisions

    def get_forecasts(self, trials: Sequence[Trial], rung_index: int) -> dict[Trial, Forecast]:
        """Of the trials that have one at this rung."""
        forecasts = {}
        for trial in trials:
            rung = self.get_rungs(trial)[rung_index]
            if trial.epoch_count >= rung and (forecast := trial.history[rung - 1].forecast):
                forecasts[trial] = Forecast(*forecast)
        return forecasts

    def _rank_bracket(self, members: Sequence[Trial], size: int) -> BracketState:
        """A trial that is missing from `decisions` has passed every rung that it has reached."""
        decisions: dict[Trial, Decision] = {}
        fallbacks: list[Trial] = []
        penalized: set[Trial] = set()
        promoted = list(members)
        # How many trials beyond `promoted` can still reach the next rung.
        uncertain_count = size - len(members)
        for rung_index, slot_count in enumerate(self.schedule.count_promotions(size)):
            forecasts = self.get_forecasts(members, rung_index)
            scores = compute_rung_scores(forecasts)
            candidates = [each for each in promoted if self._is_candidate(each, rung_index)]
            approaching = [
                each for each in candidates if each.epoch_count < self.get_rungs(each)[rung_index]
            ]
            ranking = [each for each in candidates if each in scores]
            ranking.sort(key=scores.__getitem__, reverse=True)
            pending_count = uncertain_count + len(approaching)
            certain_count = max(0, slot_count - pending_count)
            undecided = ranking[certain_count:slot_count]
            decisions |= dict.fromkeys(undecided, Decision.PAUSE)
            decisions |= dict.fromkeys(ranking[slot_count:], Decision.STOP)
            penalized |= {each for each in scores if scores[each] < forecasts[each].utility}
            fallbacks += [
                each
                for each in ranking[slot_count:]
                if each not in penalized
                and forecasts[each].accuracy > forecasts[ranking[0]].accuracy
            ][:1]
            promoted = ranking[:certain_count]
            uncertain_count = min(slot_count - len(promoted), pending_count + len(undecided))
        return BracketState(decisions, not uncertain_count, fallbacks)

    def _is_candidate(self, trial: Trial, rung_index: int) -> bool:
        """A trial that ended after a rung keeps its rank there, so that no other takes its slot."""
        if not trial.state.has_ended:
            return True
        is_last_rung = rung_index == len(self.schedule.rungs) - 1
        if is_last_rung and trial.state is TrialState.PRUNED:
            return False
        return trial.epoch_count > self.get_rungs(trial)[rung_index]


def compute_rung_scores(forecasts: dict[Trial, Forecast]) -> dict[Trial, float]:
    """Each forecast's utility, minus its accuracy deficit."""
    best_accuracy = max((forecast.accuracy for forecast in forecasts.values()), default=0)
    min_accuracy = UNPENALIZED_ACCURACY_FRACTION * best_accuracy
    return {
        trial: forecast.utility - ACCURACY_DEFICIT_WEIGHT * max(min_accuracy - forecast.accuracy, 0)
        for trial, forecast in forecasts.items()
    }


def _decide_fallback(
    trial: Trial, state: BracketState, members: Sequence[Trial], accuracy_floor: float | None
) -> Decision:
    if not state.is_decided:
        return Decision.FALLBACK
    if trial is not state.fallbacks[-1]:
        return Decision.STOP
    if accuracy_floor is None:
        return Decision.FALLBACK
    if any(each.accuracy >= accuracy_floor for each in get_completed(members)):
        return Decision.STOP
    finalists = [each for each in members if each not in state.decisions]
    if any(each.state.is_active for each in finalists):
        return Decision.FALLBACK
    return Decision.CONTINUE
