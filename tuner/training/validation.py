"""The result of a validation pass, and the standard error of its AUROC."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Validation(NamedTuple):
    accuracy: float
    auroc: float
    auroc_standard_error: float | None
    fpr95: float
    set_aurocs: list[float]
    tuned_utility: tuple[float, float] | None = None

    @property
    def utility(self) -> float:
        return self.tuned_utility[0] if self.tuned_utility else self.auroc


def compute_auroc_standard_error(
    id_scores: np.ndarray, ood_score_sets: Sequence[np.ndarray]
) -> float:
    """DeLong's standard error of the mean AUROC over OOD sets that share their ID images.

    It is at least the AUROC that one image of the smaller side is worth, since DeLong's estimate
    is 0 when the samples happen to be separated perfectly.
    """
    set_count = len(ood_score_sets)
    id_placements = np.mean([_compute_placements(id_scores, each) for each in ood_score_sets], 0)
    variance = id_placements.var() / len(id_scores)
    for ood_scores in ood_score_sets:
        ood_placements = _compute_placements(ood_scores, id_scores)
        variance += ood_placements.var() / len(ood_scores) / set_count**2
    smaller_count = min(len(id_scores), sum(map(len, ood_score_sets)))
    return max(math.sqrt(variance), 1 / smaller_count)


def _compute_placements(scores: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """For each score, the fraction of `reference` below it. Ties count as half."""
    ordered = np.sort(reference)
    ranks = np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")
    return ranks / (2 * len(reference))
