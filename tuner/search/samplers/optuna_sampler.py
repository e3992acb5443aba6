"""Optuna's samplers, which learn from one ranking of the completed, pruned and running trials."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import optuna
from optuna.samplers import BaseSampler, GPSampler, RandomSampler, TPESampler
from optuna.trial import TrialState as OptunaState
from optuna.trial import create_trial
from scipy.stats import norm

from tuner.config.ranges import Space, from_optuna_params, to_optuna_distributions
from tuner.config.values import Value
from tuner.core.halving import HalvingSchedule
from tuner.core.selection import get_completed
from tuner.core.state import TrialState
from tuner.core.trial import Trial
from tuner.search.schedulers.successive_halving import (
    SuccessiveHalvingScheduler,
    compute_rung_scores,
)

# Selected with benchmarks/replay.py.
STARTUP_TRIAL_COUNT = 10
# A sampler sees this many of the best trials and as many of the latest, so that a suggestion takes
# no longer late in a search than early.
WINDOW_SIZE = 50
# By the values of `search.sampler`. Each takes a seed.
SAMPLER_FACTORIES: dict[str, Callable[[int], BaseSampler]] = {
    "tpe": lambda seed: TPESampler(n_startup_trials=STARTUP_TRIAL_COUNT, seed=seed),
    "gp": lambda seed: GPSampler(n_startup_trials=STARTUP_TRIAL_COUNT, seed=seed),
    "random": RandomSampler,
}


@dataclass(frozen=True)
class OptunaSampler:
    """Each suggestion uses a new in-memory study, because ranks and the accuracy floor change."""

    name: str
    schedule: HalvingSchedule

    def suggest_values(
        self, space: Space, trials: Sequence[Trial], accuracy_floor: float, seed: int
    ) -> dict[str, Value]:
        distributions = to_optuna_distributions(space)
        sampler = SAMPLER_FACTORIES[self.name](seed)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        observed = _select_window(trials, accuracy_floor)
        ranking = rank_trials(observed, self.schedule, accuracy_floor)
        # Normal scores, since a Gaussian process assumes normal values.
        quantiles = [(rank + 0.5) / len(ranking) for rank in range(len(ranking))]
        scores = dict(zip(ranking, norm.ppf(quantiles).tolist(), strict=True))
        for trial in observed:
            frozen_trial = create_trial(
                state=OptunaState.COMPLETE if trial in scores else OptunaState.RUNNING,
                value=scores.get(trial),
                params={name: trial.values[name] for name in distributions},
                distributions=distributions,
            )
            study.add_trial(frozen_trial)
        return from_optuna_params(space, study.ask(distributions).params)


def rank_trials(
    trials: Sequence[Trial], schedule: HalvingSchedule, accuracy_floor: float
) -> list[Trial]:
    """Worst first, without the trials that have no result yet.

    A trial outranks those that stopped at an earlier rung, unless it diverges or ends below the
    floor. The published values pass every rung, so only their first forecast counts.
    """
    scheduler = SuccessiveHalvingScheduler(schedule)
    keys: dict[Trial, tuple[int, float]] = {}
    for rung_index in range(len(schedule.rungs)):
        for trial, score in compute_rung_scores(
            scheduler.get_forecasts(trials, rung_index)
        ).items():
            if rung_index == 0 or not trial.is_published:
                keys[trial] = rung_index, score
    for trial in trials:
        if trial.state is TrialState.DIVERGED:
            keys[trial] = -2, 0
        elif trial.state is TrialState.COMPLETED and trial.accuracy < accuracy_floor:
            keys[trial] = -1, trial.accuracy
        elif trial.state is TrialState.COMPLETED and not (trial.is_published and trial in keys):
            keys[trial] = len(schedule.rungs), trial.utility
    return sorted(keys, key=keys.__getitem__)


def _select_window(trials: Sequence[Trial], accuracy_floor: float) -> list[Trial]:
    usable = [trial for trial in trials if trial.state is not TrialState.FAILED]
    feasible = [trial for trial in get_completed(usable) if trial.accuracy >= accuracy_floor]
    best = sorted(feasible, key=lambda trial: trial.utility)[-WINDOW_SIZE:]
    selected = {*best, *usable[-WINDOW_SIZE:]}
    return [trial for trial in usable if trial in selected]
