"""One objective's search as a series in a plot, which may overlay several studies."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tuner.core.progress import ObjectiveProgress
from tuner.core.run import Run
from tuner.core.selection import BELOW_FLOOR
from tuner.core.state import TrialState
from tuner.reports.analysis.results import StudyResults
from tuner.reports.figures.canvas import COLORS, get_line_style

MARKERS = "os^DvP<X>h"


class Series(NamedTuple):
    results: StudyResults
    progress: ObjectiveProgress
    # The study's name, if the plot has several.
    prefix: str
    line_style: dict[str, Any]
    marker: str

    @property
    def label(self) -> str:
        label = self.prefix + self.progress.spec.title
        if self.progress.selection and self.progress.selection.is_below_baseline:
            return f"{label} ({BELOW_FLOOR})"
        return label

    @property
    def accuracy_floor(self) -> float:
        return self.progress.selection.accuracy_floor if self.progress.selection else 0

    @property
    def parent_run(self) -> Run:
        return self.results.study.parent_runs[self.progress.spec.objective]


def list_series(studies: Sequence[StudyResults]) -> list[Series]:
    """Of the objectives with a completed trial. An objective has one color in all studies."""
    objectives = list(dict.fromkeys(name for results in studies for name in results.objectives))
    series = []
    for study_index, results in enumerate(studies):
        prefix = f"{results.name}: " if len(studies) > 1 else ""
        for objective, progress in results.objectives.items():
            if progress.state_counts[TrialState.COMPLETED]:
                index = get_style_index(objectives, objective, study_index)
                marker = MARKERS[index // len(COLORS) % len(MARKERS)]
                series.append(Series(results, progress, prefix, get_line_style(index), marker))
    return series


def get_style_index[K](keys: Sequence[K], key: K, study_index: int) -> int:
    """Return an index for `get_line_style`. Each study starts a new cycle of the colors."""
    cycle_count = (len(keys) - 1) // len(COLORS) + 1
    return keys.index(key) + study_index * cycle_count * len(COLORS)
