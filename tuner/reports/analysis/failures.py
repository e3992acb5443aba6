"""The test inputs that a method's score ranks worst, from its `scores.npz`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tuner.reports.analysis.comparison import Comparison
from tuner.reports.analysis.method import Method
from tuner.reports.analysis.results import ScoreArrays, StudyResults


class Failure(NamedTuple):
    name: str
    score: float
    predicted_class: str
    # None for an OOD input.
    true_class: str | None
    # None for a feature vector.
    image: np.ndarray | None


class FailureSet(NamedTuple):
    label: str
    is_ood: bool
    # The worst is first.
    failures: list[Failure]


def load_failures(
    results: StudyResults, comparison: Comparison, method: Method
) -> list[FailureSet]:
    """Of the method's first run. Empty if it was evaluated before failures were stored."""
    arrays = results.load_score_arrays(method.runs[0]) if method.runs else {}
    if "failures/id/indices" not in arrays:
        return []
    failure_sets = []
    for name, marks in comparison.set_marks.items():
        failures = list(_read_failures(arrays, f"ood/{name}", method.tuned_score))
        failure_sets.append(FailureSet(name + marks, True, failures))
    failures = list(_read_failures(arrays, "id", method.tuned_score))
    return [*failure_sets, FailureSet(comparison.get_tag("in_distribution"), False, failures)]


def _read_failures(arrays: ScoreArrays, key: str, score: str) -> Iterator[Failure]:
    classes, names, scores = arrays["classes"], arrays[f"names/{key}"], arrays[f"{key}/{score}"]
    predicted = arrays["predicted" if key == "id" else f"predicted/{key}"]
    labels = arrays["labels"] if key == "id" else None
    images = arrays.get(f"failures/{key}/images")
    for rank, index in enumerate(arrays[f"failures/{key}/indices"]):
        yield Failure(
            name=str(names[index]),
            score=float(scores[index]),
            predicted_class=str(classes[predicted[index]]),
            true_class=None if labels is None else str(classes[labels[index]]),
            image=None if images is None else images[rank],
        )
