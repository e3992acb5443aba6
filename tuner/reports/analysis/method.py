"""A method: the scored runs of one objective with one set of parameters, one per seed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Self

from tuner.config.catalog import DETECTORS
from tuner.core.run import Run
from tuner.reports.analysis.sample import Sample

PAPER_SCORE_TITLES = {
    "confidence": "Confidence",
    "entropy": "Entropy",
    "mutual_information": "Mutual information",
}
SCORE_TITLES = {**PAPER_SCORE_TITLES, "energy": "Energy", **DETECTORS}
MC_DROPOUT_SUFFIX = "_mcd"


def get_score_title(score: str) -> str:
    return SCORE_TITLES.get(score) or score.replace("_", " ").capitalize()


@dataclass(frozen=True)
class Method:
    objective: str
    objective_title: str
    runs: Sequence[Run] = ()
    # How its recipe differs from the winner's, such as "λ=0". Empty for the winner's own.
    variation: str = ""
    is_below_floor: bool = False
    uses_mc_dropout: bool = False

    @property
    def suffix(self) -> str:
        """The suffix of its metrics' and score arrays' names."""
        return MC_DROPOUT_SUFFIX if self.uses_mc_dropout else ""

    @property
    def key(self) -> tuple[str, str, bool]:
        """Identifies the same method in several studies."""
        return self.objective, self.variation, self.uses_mc_dropout

    @property
    def title(self) -> str:
        title = self.objective_title
        if self.uses_mc_dropout:
            title += "+MCD"
        if self.variation:
            title += f" ({self.variation})"
        return title

    @property
    def tuned_score(self) -> str:
        return self.runs[0].tags["score"] if self.runs else "entropy"

    @property
    def scores(self) -> list[str]:
        """Every score that its runs were evaluated with, the built-in ones first."""
        found = {
            name.rpartition("/")[2].removesuffix(MC_DROPOUT_SUFFIX)
            for run in self.runs
            for name in run.test_metrics
            if name.startswith("test_auroc/")
        }
        built_in = [score for score in SCORE_TITLES if score in found]
        return built_in + sorted(found - set(SCORE_TITLES))

    def select_mc_dropout(self) -> Self:
        return replace(self, uses_mc_dropout=True)

    def get_sample(self, *metrics: str) -> Sample:
        """Return each run's mean of the test `metrics`, such as `auroc/svhn/entropy`."""
        names = [f"test_{metric}{self.suffix}" for metric in metrics]
        return Sample.from_fractions(
            (fmean(run.test_metrics[name] for name in names), run)
            for run in self.runs
            if names and all(name in run.test_metrics for name in names)
        )
