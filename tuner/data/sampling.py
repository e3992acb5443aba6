"""Stratified sampling. The result depends on the labels alone, never on a run's seed."""

import numpy as np

from tuner.data.dataset import Subset


def hold_out(subset: Subset, fraction: float, stratify: bool = True) -> tuple[Subset, Subset]:
    """Return the remaining and the held-out rows. Each stratum keeps at least one row."""
    strata = _shuffle_by_class(subset) if stratify else [_shuffle_rows(subset)]
    is_held_out = np.zeros(len(subset), bool)
    for rows in strata:
        held_out_count = max(1, round(len(rows) * fraction))
        is_held_out[rows[: min(held_out_count, len(rows) - 1)]] = True
    return subset[~is_held_out], subset[is_held_out]


def sample_rows(subset: Subset, max_count: int | None) -> Subset:
    """Return at most `max_count` rows, in their original order and class proportions."""
    if max_count is None or len(subset) <= max_count:
        return subset
    quantiles = np.empty(len(subset))
    for rows in _shuffle_by_class(subset):
        quantiles[rows] = np.arange(len(rows)) / len(rows)
    return subset[np.sort(quantiles.argsort(kind="stable")[:max_count])]


def compute_median_class_size(subset: Subset) -> float:
    if subset.labels is None or not len(subset):
        return len(subset)
    return float(np.median(np.unique(subset.labels, return_counts=True)[1]))


def _shuffle_rows(subset: Subset) -> np.ndarray:
    # RandomState's stream is the same in every NumPy release.
    return np.random.RandomState(0).permutation(len(subset))


def _shuffle_by_class(subset: Subset) -> list[np.ndarray]:
    shuffled_rows = _shuffle_rows(subset)
    labels = subset.labels
    if labels is None:
        return [shuffled_rows]
    _, class_indices, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    rows_by_class = shuffled_rows[class_indices[shuffled_rows].argsort(kind="stable")]
    return np.split(rows_by_class, class_sizes.cumsum()[:-1])
