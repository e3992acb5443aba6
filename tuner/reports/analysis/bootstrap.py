"""A paired bootstrap over test images: both runs are evaluated on the same resamples."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

RESAMPLE_COUNT = 1000
# Resamples are drawn in batches of about this many elements, which stay in the CPU's cache.
BATCH_ELEMENT_COUNT = 2**17
PERCENTILES = (2.5, 97.5)
TRUE_POSITIVE_RATE = 0.95

type Interval = tuple[float, float]


class SetScores(NamedTuple):
    """One run's scores. Higher is more out-of-distribution."""

    in_distribution: np.ndarray
    ood_sets: Sequence[np.ndarray]


class RankedScores:
    """Ranks the scores once, so that a resample's metric needs no sorting.

    A resample is a row of weights: how often each image was drawn.
    """

    def __init__(self, id_scores: np.ndarray, ood_scores: np.ndarray) -> None:
        self._id_order, self._ood_order = id_scores.argsort(), ood_scores.argsort()
        sorted_id, sorted_ood = id_scores[self._id_order], ood_scores[self._ood_order]
        self._id_below = np.searchsorted(sorted_id, ood_scores, "left")
        self._id_not_above = np.searchsorted(sorted_id, ood_scores, "right")
        self._ood_below = np.searchsorted(sorted_ood, ood_scores, "left")

    def compute_auroc(self, id_weights: np.ndarray, ood_weights: np.ndarray) -> np.ndarray:
        id_counts = _accumulate_weights(id_weights, self._id_order)
        doubled_ranks = id_counts.take(self._id_below, 1) + id_counts.take(self._id_not_above, 1)
        pair_count = id_weights.shape[1] * ood_weights.shape[1]
        return np.asarray(np.vecdot(doubled_ranks, ood_weights) / (2 * pair_count))

    def compute_aupr(self, id_weights: np.ndarray, ood_weights: np.ndarray) -> np.ndarray:
        id_counts = _accumulate_weights(id_weights, self._id_order)
        ood_counts = _accumulate_weights(ood_weights, self._ood_order)
        false_positives = id_weights.shape[1] - id_counts.take(self._id_below, 1)
        true_positives = ood_weights.shape[1] - ood_counts.take(self._ood_below, 1)
        precisions = true_positives / np.maximum(true_positives + false_positives, 1)
        return np.asarray(np.vecdot(precisions, ood_weights) / ood_weights.shape[1])

    def compute_fpr95(self, id_weights: np.ndarray, ood_weights: np.ndarray) -> np.ndarray:
        """With ID as the positive class, as `search.metric` defines it."""
        id_counts = _accumulate_weights(id_weights, self._id_order)
        accepted_counts = (id_counts / id_weights.shape[1] >= TRUE_POSITIVE_RATE).argmax(1)
        is_accepted = self._id_below < accepted_counts[:, None]
        return np.asarray(np.vecdot(is_accepted, ood_weights) / ood_weights.shape[1])


METRIC_FUNCTIONS: Mapping[str, Callable[[RankedScores, np.ndarray, np.ndarray], np.ndarray]] = {
    "auroc": RankedScores.compute_auroc,
    "aupr": RankedScores.compute_aupr,
    "fpr95": RankedScores.compute_fpr95,
}


def bootstrap_detection_gain(before: SetScores, after: SetScores, metric: str) -> Interval:
    """Return the 95% percentile interval of the change in `metric`'s mean over the OOD sets."""
    generator, compute_metric = np.random.default_rng(0), METRIC_FUNCTIONS[metric]
    rankings = [
        [RankedScores(scores.in_distribution, ood_scores) for ood_scores in scores.ood_sets]
        for scores in (before, after)
    ]
    id_count, ood_counts = len(before.in_distribution), list(map(len, before.ood_sets))
    batch_size = max(1, BATCH_ELEMENT_COUNT // max(id_count, *ood_counts))
    gains = np.zeros(RESAMPLE_COUNT)
    for start in range(0, RESAMPLE_COUNT, batch_size):
        batch_gains = gains[start : start + batch_size]
        id_weights = draw_weights(generator, len(batch_gains), id_count)
        for ood_count, ranked_before, ranked_after in zip(ood_counts, *rankings, strict=True):
            ood_weights = draw_weights(generator, len(batch_gains), ood_count)
            batch_gains += compute_metric(ranked_after, id_weights, ood_weights)
            batch_gains -= compute_metric(ranked_before, id_weights, ood_weights)
    return _compute_interval(gains / len(ood_counts))


def bootstrap_accuracy_gain(before: np.ndarray, after: np.ndarray) -> Interval:
    """`before` and `after` say whether each image was classified correctly."""
    changes, counts = np.unique(after.astype(int) - before, return_counts=True)
    resampled = np.random.default_rng(0).multinomial(
        len(before), counts / len(before), RESAMPLE_COUNT
    )
    return _compute_interval(resampled @ changes / len(before))


def draw_weights(generator: np.random.Generator, resample_count: int, size: int) -> np.ndarray:
    indices = generator.integers(size, size=(resample_count, size))
    indices += size * np.arange(resample_count)[:, None]
    return np.bincount(indices.ravel(), minlength=indices.size).reshape(indices.shape)


def _accumulate_weights(weights: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Column k of the result is the total weight of the k lowest scores."""
    return np.cumulative_sum(weights.take(order, 1), axis=1, include_initial=True)


def _compute_interval(gains: np.ndarray) -> Interval:
    low, high = np.percentile(gains, PERCENTILES)
    return float(low), float(high)
