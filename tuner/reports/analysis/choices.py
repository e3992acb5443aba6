"""Each categorical parameter's effect. Its choices are compared in pairs, and have no order."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tuner.config.metrics import METRICS
from tuner.config.ranges import DOMAIN_DIGITS, Choices
from tuner.config.values import Value, format_value
from tuner.core.progress import ObjectiveProgress
from tuner.core.run import Run
from tuner.reports.analysis import evidence
from tuner.reports.analysis.evidence import RunMetrics, Source, SweepPoint
from tuner.reports.analysis.findings import (
    EARLY_CAVEAT,
    describe_source,
    format_importance,
    is_early_source,
)
from tuner.reports.analysis.shapes import estimate_contrasts
from tuner.reports.analysis.strength import Importance, analyze_search, get_symbol
from tuner.tracking.reader import TrackedStudy


def format_choice(choice: Value) -> str:
    return format_value(choice, DOMAIN_DIGITS)


@dataclass(frozen=True, eq=False)
class ChoiceComparison:
    progress: ObjectiveProgress
    parameter: str
    domain: Choices
    importance: Importance | None
    sweep: Sequence[SweepPoint]

    @property
    def symbol(self) -> str:
        return get_symbol(self.parameter)

    @property
    def choices(self) -> list[Value]:
        """A sweep may add values that the search did not have."""
        return list(dict.fromkeys([*self.domain.choices, *(point.value for point in self.sweep)]))

    @cached_property
    def measurements(self) -> tuple[Source, RunMetrics]:
        """Equally trained runs: the sweep's, or else the largest group of trials."""
        sweep_runs = [run for point in self.sweep for run in point.utility.runs]
        if sweep_runs:
            return Source.SWEEP, {run: (run.accuracy, run.utility) for run in sweep_runs}
        sources = evidence.collect_trial_metrics(self.progress.runs)
        return max(sources.items(), key=lambda item: len(item[1]))

    def select_runs(self, runs: Sequence[Run], choice: Value) -> list[Run]:
        return [run for run in runs if run.values[self.parameter] == choice]

    def describe_finding(self) -> str:
        source, metrics = self.measurements
        runs = list(metrics)
        choices = [choice for choice in self.choices if self.select_runs(runs, choice)]
        contrasts = []
        if len(choices) > 1:
            levels = np.array([choices.index(run.values[self.parameter]) for run in runs])
            covariates = evidence.encode_parameters(runs, self.progress.spec.space)
            columns = [column for name, column in covariates if name != self.parameter]
            utilities = np.array([utility for _, utility in metrics.values()])
            contrasts = estimate_contrasts(levels, utilities, columns)
        if not contrasts:
            return "Too few trials to compare its choices; a sweep would show their effect."
        differences = []
        for contrast in contrasts:
            if not contrast.is_significant:
                continue
            worse, better = choices[contrast.start], choices[contrast.end]
            if contrast.difference < 0:
                worse, better = better, worse
            differences.append(
                f"{abs(contrast.difference):.1f} points higher with {format_choice(better)} than "
                f"with {format_choice(worse)} (CI {contrast.lower_bound:.1f} to "
                f"{contrast.upper_bound:.1f})"
            )
        title = METRICS[self.progress.spec.metric].utility_title
        result = (
            f"is {'; '.join(differences)}" if differences else "shows no significant difference"
        )
        spec = self.progress.spec
        finding = f"In {len(runs)} {describe_source(source, spec)}, {title} {result}."
        if is_early_source(source, spec):
            finding += f" {EARLY_CAVEAT}"
        if self.importance:
            finding += f" Importance {format_importance(self.importance, spec)}."
        return finding


def compare_choices(study: TrackedStudy) -> list[ChoiceComparison]:
    comparisons = []
    for progress in study.progress.objectives:
        space = progress.spec.space
        domains = {name: each for name, each in space.items() if isinstance(each, Choices)}
        if not domains or not progress.runs:
            continue
        _, importances = analyze_search(progress)
        sweep_runs = [
            run for run in study.get_runs("sweep") if progress.spec.objective == run.objective
        ]
        for name, domain in domains.items():
            sweep = evidence.collect_sweep_points(sweep_runs, name, progress.winner)
            if sweep or not domain.is_fixed:
                comparisons.append(
                    ChoiceComparison(progress, name, domain, importances.get(name), sweep)
                )
    return comparisons
