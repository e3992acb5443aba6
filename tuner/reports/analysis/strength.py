"""The regularisation-strength study: each parameter's effect on utility and accuracy."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tuner.config.metrics import METRICS
from tuner.config.ranges import Range
from tuner.config.values import SYMBOLS
from tuner.core.progress import ObjectiveProgress
from tuner.core.run import BASELINE, Run
from tuner.core.selection import MIN_FLOOR_FRACTION, get_best_accuracy
from tuner.core.state import TrialState
from tuner.reports.analysis import evidence
from tuner.reports.analysis.collapse import CollapsedEnd, find_collapsed_ends
from tuner.reports.analysis.early_rung import describe_early_rung
from tuner.reports.analysis.evidence import Effect, Interval, Source, SweepPoint
from tuner.reports.analysis.importance import compute_importances
from tuner.tracking.reader import TrackedStudy

# The best region has the completed trials whose utility is within this much of the winner's.
BEST_REGION_TOLERANCE = 0.01
# A winner within this fraction of the searched range from one of its ends is at the edge.
EDGE_FRACTION = 0.05
# So is the outermost of this many values, if this fraction of the range beyond it has no trial.
MIN_VALUES_FOR_UNTRIED_EDGE = 8
UNTRIED_FRACTION = 0.25
# With fewer distinct values, a parameter does not count as searched.
MIN_DISTINCT_VALUES = 3
MEASURED_STATES = (TrialState.COMPLETED, TrialState.PRUNED, TrialState.DIVERGED)


class Importance(NamedTuple):
    share: float
    source: Source


class Edge(NamedTuple):
    side: str
    # Whether the study's present range has untried values beyond the winner.
    has_untried_values: bool


def get_symbol(parameter: str) -> str:
    return SYMBOLS.get(parameter, parameter.replace("_", " "))


@dataclass(frozen=True, eq=False)
class ParameterStrength:
    progress: ObjectiveProgress
    parameter: str
    requested_range: Range
    # A fully trained network below this accuracy has collapsed.
    collapse_accuracy: float
    baseline_winner: Run | None
    search_effects: Sequence[Effect]
    importance: Importance | None
    sweep: Sequence[SweepPoint]

    @property
    def symbol(self) -> str:
        return get_symbol(self.parameter)

    @property
    def searched_range(self) -> Range:
        """If choices were just replaced by a range, this is that range."""
        searched = self.progress.spec.searched_space.get(self.parameter)
        return searched if isinstance(searched, Range) else self.requested_range

    @property
    def utility_title(self) -> str:
        return METRICS[self.progress.spec.metric].utility_title

    @property
    def accuracy_floor(self) -> float:
        return self.progress.selection.accuracy_floor if self.progress.selection else 0.0

    @cached_property
    def trials(self) -> list[Run]:
        """The trials with a result, or none if they all have the same value."""
        trials = [run for run in self.progress.runs if run.state in MEASURED_STATES]
        return trials if len(set(map(self.get_value, trials))) > 1 else []

    @property
    def sweep_runs(self) -> list[Run]:
        return [run for point in self.sweep for run in point.runs]

    @cached_property
    def sweep_effect(self) -> Effect | None:
        return evidence.estimate_sweep_effect(self.sweep)

    @property
    def is_sweep_outdated(self) -> bool:
        winner_id = self.progress.winner.run_id if self.progress.winner else None
        return any(run.tags["source_run"] != winner_id for run in self.sweep_runs)

    def get_value(self, run: Run) -> float:
        return float(run.values[self.parameter])

    def get_interval(self, runs: Sequence[Run]) -> Interval:
        values = [self.get_value(run) for run in runs]
        return Interval(min(values), max(values))

    @cached_property
    def best_region(self) -> list[Run]:
        winner = self.progress.winner
        if not winner:
            return []
        return [
            run
            for run in self.trials
            if run.state is TrialState.COMPLETED
            and run.accuracy >= self.accuracy_floor
            and run.utility >= winner.utility - BEST_REGION_TOLERANCE
        ]

    @cached_property
    def inaccurate_pruned_trials(self) -> list[Run]:
        """A pruned trial is compared with its own objective, which may learn slowly at first."""
        forecasts = [run.first_rung_metrics[0] for run in self.trials if run.first_rung_metrics]
        min_forecast = MIN_FLOOR_FRACTION * max(forecasts, default=0)
        return [
            run
            for run in self.trials
            if run.state is TrialState.PRUNED
            and run.first_rung_metrics
            and run.first_rung_metrics[0] < min_forecast
        ]

    @cached_property
    def undecided_trials(self) -> list[Run]:
        """The inaccurate pruned trials, if their first rung was so early that they may recover."""
        return self.inaccurate_pruned_trials if describe_early_rung(self.progress.spec) else []

    @cached_property
    def collapsed_trials(self) -> list[Run]:
        collapsed_pruned_trials = set(self.inaccurate_pruned_trials) - set(self.undecided_trials)

        def has_collapsed(run: Run) -> bool:
            if run.state is TrialState.COMPLETED:
                return run.accuracy < self.collapse_accuracy
            if run.state is TrialState.PRUNED:
                return run in collapsed_pruned_trials
            return True

        return list(filter(has_collapsed, self.trials))

    @cached_property
    def collapsed_ends(self) -> list[CollapsedEnd]:
        searched = [
            name
            for name in self.progress.spec.space
            if len({run.values[name] for run in self.trials}) > 1
        ]
        collapsed = set(self.collapsed_trials)
        undecided = set(self.undecided_trials)
        trials = [run for run in self.trials if run not in undecided]
        return find_collapsed_ends(trials, collapsed, self.parameter, searched)

    def count_collapsed_runs(self, point: SweepPoint) -> int:
        inaccurate_count = sum(run.accuracy < self.collapse_accuracy for run in point.accuracy.runs)
        return point.diverged_count + inaccurate_count

    @cached_property
    def edge(self) -> Edge | None:
        """The end of the searched values that the winner is at, if any."""
        winner, searched = self.progress.winner, self.searched_range
        values = set(map(self.get_value, self.trials))
        if not winner or searched.is_fixed or len(values) < MIN_DISTINCT_VALUES:
            return None
        requested = self.requested_range
        sides = {
            "lower": (searched.low, min(values), requested.low),
            "upper": (searched.high, max(values), requested.high),
        }
        for side, (searched_end, outermost_value, requested_end) in sides.items():
            if self._compute_distance(self.get_value(winner), searched_end) <= EDGE_FRACTION:
                return Edge(side, has_untried_values=requested_end != searched_end)
            if (
                len(values) >= MIN_VALUES_FOR_UNTRIED_EDGE
                and self._compute_distance(self.get_value(winner), outermost_value) <= EDGE_FRACTION
                and self._compute_distance(outermost_value, searched_end) >= UNTRIED_FRACTION
            ):
                return Edge(side, has_untried_values=True)
        return None

    def _compute_distance(self, first: float, second: float) -> float:
        """Return the distance between two values as a fraction of the searched range."""
        searched = self.searched_range
        values = np.array([first, second, searched.low, searched.high])
        first, second, low, high = np.log(values) if searched.log else values
        return float(abs(first - second) / (high - low))


def analyze_strengths(study: TrackedStudy) -> list[ParameterStrength]:
    baseline_trials = [run for run in study.get_runs("trial") if run.objective == BASELINE]
    baseline_accuracy = get_best_accuracy(baseline_trials)
    strengths = []
    for progress in study.progress.objectives:
        space = progress.spec.space
        reference_accuracy = baseline_accuracy or get_best_accuracy(progress.runs) or 0
        effects, importances = analyze_search(progress)
        sweep_runs = [
            run for run in study.get_runs("sweep") if run.objective == progress.spec.objective
        ]
        for name, value_range in space.items():
            if not isinstance(value_range, Range):
                continue
            sweep = evidence.collect_sweep_points(sweep_runs, name, progress.winner)
            is_fixed_setting = value_range.is_fixed and (name == "lr" or "." in name)
            if not sweep and (not progress.runs or is_fixed_setting):
                continue
            strength = ParameterStrength(
                progress=progress,
                parameter=name,
                requested_range=value_range,
                collapse_accuracy=MIN_FLOOR_FRACTION * reference_accuracy,
                baseline_winner=study.progress.winners.get(BASELINE),
                search_effects=effects[name],
                importance=importances.get(name),
                sweep=sweep,
            )
            strengths.append(strength)
    return strengths


def analyze_search(
    progress: ObjectiveProgress,
) -> tuple[dict[str, list[Effect]], dict[str, Importance]]:
    space = progress.spec.space
    sources = evidence.collect_trial_metrics(progress.runs)
    if len(sources[Source.FIRST_RUNG]) <= len(sources[Source.COMPLETED]):
        del sources[Source.FIRST_RUNG]
    effects: dict[str, list[Effect]] = {name: [] for name in space}
    importance_source = None
    for source, metrics in sources.items():
        for name in space:
            if not isinstance(space[name], Range):
                continue
            effect = evidence.estimate_search_effect(source, metrics, name, space)
            if effect is None:
                continue
            effects[name].append(effect)
            # The first rung comes last, and takes precedence: it covers the whole range.
            if effect.utility and effect.utility.changes:
                importance_source = source
    if importance_source is None:
        return effects, {}
    shares = compute_importances(sources[importance_source], space)
    return effects, {name: Importance(share, importance_source) for name, share in shares.items()}
