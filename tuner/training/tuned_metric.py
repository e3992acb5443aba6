"""The validation AUPR or FPR95 as a utility, with its bootstrap standard error."""

from collections.abc import Sequence

import numpy as np

BOOTSTRAP_SAMPLE_COUNT = 64
TRUE_POSITIVE_RATE = 0.95


def compute_tuned_utility(
    metric: str | None, id_scores: np.ndarray, ood_score_sets: Sequence[np.ndarray]
) -> tuple[float, float] | None:
    """Return the mean over the OOD sets and its standard error, or None for AUROC.

    As for AUROC, the standard error is at least what one image of the smaller side is worth.
    """
    if metric is None or metric == "auroc":
        return None
    compute_utilities = {"aupr": _compute_aupr, "fpr95": _compute_tnr95}[metric]
    rng = np.random.default_rng(0)
    id_weights = _draw_weights(len(id_scores), rng)
    set_utilities = []
    for ood_scores in ood_score_sets:
        thresholds = np.unique(np.concatenate([id_scores, ood_scores]))
        ood_weights = _draw_weights(len(ood_scores), rng)
        id_counts = _count_at_most(id_scores, id_weights, thresholds)
        ood_counts = _count_at_most(ood_scores, ood_weights, thresholds)
        set_utilities.append(compute_utilities(id_counts, ood_counts))
    utilities = np.mean(set_utilities, 0)
    smaller_count = min(len(id_scores), sum(map(len, ood_score_sets)))
    return float(utilities[0]), max(float(utilities[1:].std(ddof=1)), 1 / smaller_count)


def compute_fpr95(id_scores: np.ndarray, ood_score_sets: Sequence[np.ndarray]) -> float:
    """The mean over the OOD sets, with ID as the positive class."""
    ranks = np.arange(1, len(id_scores) + 1)
    threshold = np.sort(id_scores)[np.argmax(ranks / len(id_scores) >= TRUE_POSITIVE_RATE)]
    return float(np.mean([np.mean(scores <= threshold) for scores in ood_score_sets]))


def _draw_weights(image_count: int, rng: np.random.Generator) -> np.ndarray:
    """Row 0 counts each image once. Each other row has the counts of one bootstrap sample."""
    samples = rng.integers(image_count, size=(BOOTSTRAP_SAMPLE_COUNT, image_count))
    counts = [np.bincount(sample, minlength=image_count) for sample in samples]
    return np.stack([np.ones(image_count, int), *counts])


def _count_at_most(scores: np.ndarray, weights: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """For each row of `weights`, the weight of the scores at or below each threshold."""
    order = np.argsort(scores)
    cumulative_weights = np.pad(weights[:, order].cumsum(1), ((0, 0), (1, 0)))
    return cumulative_weights[:, np.searchsorted(scores[order], thresholds, "right")]


def _compute_tnr95(id_counts: np.ndarray, ood_counts: np.ndarray) -> np.ndarray:
    """The fraction of OOD images above the lowest threshold that accepts 95% of the ID images."""
    columns = np.argmax(id_counts / id_counts[:, -1:] >= TRUE_POSITIVE_RATE, 1)
    accepted_counts = ood_counts[np.arange(len(columns)), columns]
    return np.asarray(1 - accepted_counts / ood_counts[:, -1])


def _compute_aupr(id_counts: np.ndarray, ood_counts: np.ndarray) -> np.ndarray:
    """The average precision, with OOD as the positive class."""
    id_ties, ood_ties = np.diff(id_counts, prepend=0), np.diff(ood_counts, prepend=0)
    false_positives = id_counts[:, -1:] - id_counts + id_ties
    true_positives = ood_counts[:, -1:] - ood_counts + ood_ties
    precisions = true_positives / np.maximum(true_positives + false_positives, 1)
    return np.asarray((ood_ties * precisions).sum(1) / ood_counts[:, -1])
