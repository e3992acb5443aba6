"""Whether collapsed trials can be attributed to one end of one parameter's range."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from tuner.core.run import Run
from tuner.reports.analysis.sample import SIGNIFICANCE_LEVEL

MIN_TRIAL_COUNT = 3
# Another parameter is a confounder if it separates the same trials with at least this AUROC.
CONFOUNDER_AUROC = 0.8


@dataclass(frozen=True)
class CollapsedEnd:
    """The trials at one end of a parameter's range, which all collapsed; the outermost is first."""

    is_upper: bool
    trials: Sequence[Run]
    # The other parameters that would explain these collapses too.
    confounders: Sequence[str]
    # Whether so many collapses at one end are unlikely by chance.
    is_significant: bool

    @property
    def is_attributed(self) -> bool:
        return self.is_significant and not self.confounders


def find_collapsed_ends(
    trials: Sequence[Run], collapsed: Collection[Run], parameter: str, searched: Sequence[str]
) -> list[CollapsedEnd]:
    """`collapsed` is a subset of `trials`, and `searched` names all parameters that vary."""
    sound = [trial for trial in trials if trial not in collapsed]
    if not sound:
        return []
    ends = []
    for is_upper in False, True:
        # At a tied value the sound trials come first, so that the value is outside the result.
        sign = -1 if is_upper else 1
        ordered = sorted(
            trials, key=lambda run: (sign * float(run.values[parameter]), run in collapsed)
        )
        end_trials = list(itertools.takewhile(collapsed.__contains__, ordered))
        if not end_trials:
            continue
        count = len(end_trials)
        p_value = stats.hypergeom.pmf(count, len(trials), len(collapsed), count)
        corrected_level = SIGNIFICANCE_LEVEL / (2 * len(searched))
        confounders = [
            name
            for name in searched
            if name != parameter
            and _compute_separation(end_trials, sound, name) >= CONFOUNDER_AUROC
        ]
        is_significant = count >= MIN_TRIAL_COUNT and bool(p_value < corrected_level)
        ends.append(CollapsedEnd(is_upper, end_trials, confounders, is_significant))
    return ends


def _compute_separation(first: Sequence[Run], second: Sequence[Run], parameter: str) -> float:
    """Return the AUROC with which `parameter` separates two groups, in either direction."""
    first_values = [run.values[parameter] for run in first]
    second_values = [run.values[parameter] for run in second]
    if any(isinstance(value, str) for value in [*first_values, *second_values]):
        # Choices have no order, so each is compared with all the others.
        share_differences = [
            first_values.count(value) / len(first) - second_values.count(value) / len(second)
            for value in first_values
        ]
        return (1 + max(share_differences)) / 2
    differences = np.subtract.outer(np.array(first_values), np.array(second_values))
    return float(1 + abs(np.sign(differences).mean())) / 2
