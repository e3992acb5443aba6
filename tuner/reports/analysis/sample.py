"""One metric over several runs."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev
from typing import Self

from scipy.stats import ttest_ind_from_stats

from tuner.core.run import Run

SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True)
class Sample:
    """`values` are in percent, one for each of `runs`."""

    values: tuple[float, ...] = ()
    runs: tuple[Run, ...] = ()

    @classmethod
    def from_fractions(cls, fractions: Iterable[tuple[float, Run]]) -> Self:
        pairs = list(fractions)
        return cls(tuple(100 * value for value, _ in pairs), tuple(run for _, run in pairs))

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def mean(self) -> float:
        return fmean(self.values)

    @cached_property
    def standard_deviation(self) -> float | None:
        return stdev(self.values) if len(self) > 1 else None

    def is_within_noise_of(self, other: "Sample") -> bool | None:
        """Apply Welch's t-test. Return None if either sample has fewer than two values."""
        if self.standard_deviation is None or other.standard_deviation is None:
            return None
        if not self.standard_deviation and not other.standard_deviation:
            return self.mean == other.mean
        statistics = [(each.mean, each.standard_deviation, len(each)) for each in (self, other)]
        result = ttest_ind_from_stats(*statistics[0], *statistics[1], equal_var=False)
        return bool(result.pvalue >= SIGNIFICANCE_LEVEL)


def select_best_samples(samples: Iterable[Sample], is_minimized: bool) -> list[Sample]:
    """Return the best, and those tied with it: equal to two decimals, or within seed noise.

    No sample is tied if a better one differs significantly from the best. Otherwise a poor sample
    would be tied by its large variance.
    """
    ranking = sorted(filter(None, samples), key=lambda each: each.mean, reverse=not is_minimized)
    selected = []
    for sample in ranking:
        is_within_noise = sample.is_within_noise_of(ranking[0])
        if is_within_noise or round(sample.mean, 2) == round(ranking[0].mean, 2):
            selected.append(sample)
        elif is_within_noise is not None:
            break
    return selected
