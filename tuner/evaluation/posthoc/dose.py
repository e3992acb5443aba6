"""Density of states estimation (Morningstar et al., 2021): how atypical an input's statistics are.

The published statistics are a generative model's. These are the classifier's.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.stats import gaussian_kde
from torch import Tensor, nn

from tuner.evaluation import scores
from tuner.evaluation.posthoc.base import (
    FeatureBatch,
    PosthocDetector,
    Settings,
    State,
    TrainingSet,
    select_indices,
)

MAX_KERNEL_COUNT = 2000


class DoSE(PosthocDetector):
    # Multiples of Scott's bandwidth.
    grid = [{"bandwidth": factor} for factor in (0.5, 1, 2, 4)]

    @classmethod
    def compute_state(cls, training_set: TrainingSet) -> State:
        features, head = training_set.features, training_set.extractor.network.head
        centers = features[select_indices(len(features), MAX_KERNEL_COUNT)]
        return {"statistics": torch.from_numpy(cls.compute_statistics(head, centers))}

    @staticmethod
    def compute_statistics(head: nn.Linear, features: Tensor) -> np.ndarray:
        """Return four rows: the largest logit, the logsumexp, the entropy and the feature norm."""
        logits = head(features).double()
        entropy = scores.compute_softmax_entropy(logits)
        rows = [logits.amax(1), logits.logsumexp(1), entropy, features.double().norm(dim=1)]
        return torch.stack(rows).cpu().numpy()

    def compute_scores(self, batch: FeatureBatch, grid: Sequence[Settings]) -> list[Tensor]:
        statistics = self.compute_statistics(self.extractor.network.head, batch.features)
        return [-self._sum_log_densities(statistics, settings["bandwidth"]) for settings in grid]

    def _sum_log_densities(self, statistics: np.ndarray, bandwidth_factor: float) -> Tensor:
        training_statistics = self.state["statistics"].cpu().numpy()
        scott_factor = training_statistics.shape[1] ** -0.2
        total = np.zeros(statistics.shape[1])
        for training_values, values in zip(training_statistics, statistics, strict=True):
            if training_values.std() > 0:
                density = gaussian_kde(training_values, scott_factor * bandwidth_factor)
                total += density.logpdf(values)
        return torch.from_numpy(total)
