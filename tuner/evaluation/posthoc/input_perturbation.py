"""ODIN (Liang, Li and Srikant, 2018) and the input perturbation that Mahalanobis shares with it.

Both first move the input by ε against the sign of the score's gradient. pytorch-ood computes that
gradient again for each ε, and from a softmax that saturates, so the step is implemented here.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tuner.evaluation import scores
from tuner.evaluation.posthoc.base import FeatureBatch, FeatureExtractor, PosthocDetector, Settings


class ODIN(PosthocDetector):
    grid = [
        {"temperature": temperature, "epsilon": epsilon}
        for temperature in (1, 10, 100, 1000)
        for epsilon in (0, 0.001, 0.002, 0.004)
    ]

    def compute_scores(self, batch: FeatureBatch, grid: Sequence[Settings]) -> list[Tensor]:
        results = {}
        for temperature in {settings["temperature"] for settings in grid}:
            epsilons = [
                settings["epsilon"] for settings in grid if settings["temperature"] == temperature
            ]
            score_features = functools.partial(self._score_features, temperature=temperature)
            results[temperature] = score_perturbed(self.extractor, batch, epsilons, score_features)
        return [results[settings["temperature"]][settings["epsilon"]] for settings in grid]

    def _score_features(self, features: Tensor, temperature: float) -> Tensor:
        return scores.compute_log_odds(self.extractor.network.head(features).double() / temperature)


def score_perturbed(
    extractor: FeatureExtractor,
    batch: FeatureBatch,
    epsilons: Sequence[float],
    score_features: Callable[[Tensor], Tensor],
) -> dict[float, Tensor]:
    """Return the scores for each of `epsilons`, which share one gradient."""
    results = {0.0: score_features(batch.features)}
    chunks: dict[float, list[Tensor]] = {epsilon: [] for epsilon in epsilons if epsilon}
    if not chunks:
        return results

    def score_inputs(inputs: Tensor) -> Tensor:
        return score_features(extractor.network.features(inputs))

    for inputs in extractor.iterate_inputs(batch):
        variable = inputs.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(score_inputs(variable).sum(), variable)
        std = inputs.new_tensor(extractor.input_std).view(-1, *[1] * (inputs.ndim - 2))
        direction = -gradient.sign() / std
        for epsilon, epsilon_chunks in chunks.items():
            epsilon_chunks.append(score_inputs(inputs + epsilon * direction))
    return results | {epsilon: torch.cat(tensors) for epsilon, tensors in chunks.items()}
