"""OOD scores. Higher always means more out-of-distribution.

They are computed in float64 from log-probabilities. A softmax rounds to 1 once its logit leads by
37, and would then give all confident inputs the same score.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# The score of an input whose own score is not finite.
MAX_SCORE = float(np.finfo(np.float32).max)
# Above this logit, `_compute_digamma_term` uses its asymptotic series.
MIN_SERIES_LOGIT = 8
# Below this log-odds, the mutual information uses a derivative instead of a difference.
MAX_DERIVATIVE_LOG_ODDS = -14


@dataclass(frozen=True)
class Prediction:
    probabilities: np.ndarray
    scores: dict[str, np.ndarray]

    @property
    def classes(self) -> np.ndarray:
        classes: np.ndarray = self.probabilities.argmax(1)
        return classes


def score_logits(logits: Tensor) -> Prediction:
    """Score one forward pass, of shape N×k."""
    logits = logits.double()
    prediction = _score_distribution(logits)
    prediction.scores["mutual_information"] = _to_numpy(_compute_dirichlet_information(logits))
    prediction.scores["energy"] = _to_numpy(compute_energy(logits))
    return prediction


def average_samples(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Reduce S×N×k logits to the log of the mean softmax, the mean entropy and the mean energy."""
    logits = logits.double()
    log_probabilities = logits.log_softmax(2).logsumexp(0) - math.log(len(logits))
    return (
        log_probabilities,
        compute_softmax_entropy(logits).mean(0),
        compute_energy(logits).mean(0),
    )


def score_samples(
    log_probabilities: Tensor, mean_entropy: Tensor, mean_energy: Tensor
) -> Prediction:
    """Score several forward passes, from the results of `average_samples`."""
    prediction = _score_distribution(log_probabilities)
    prediction.scores["mutual_information"] = prediction.scores["entropy"] - _to_numpy(mean_entropy)
    prediction.scores["energy"] = _to_numpy(mean_energy)
    return prediction


def compute_log_odds(logits: Tensor) -> Tensor:
    """Return log((1 − p) / p), where p is the largest softmax."""
    top_logits, top_indices = logits.double().max(-1, keepdim=True)
    other_logits = logits.double().scatter(-1, top_indices, -torch.inf)
    return other_logits.logsumexp(-1) - top_logits.squeeze(-1)


def compute_softmax_entropy(logits: Tensor) -> Tensor:
    """Return the softmax's entropy in nats, as a sum of terms that are all non-negative."""
    logits = logits.double()
    top_surprisal = compute_log_odds(logits).exp().log1p()
    surprisals = (logits.amax(-1, keepdim=True) - logits) + top_surprisal[..., None]
    # A class with a logit of −inf contributes 0.
    surprisals = surprisals.clamp(max=MAX_SCORE)
    return ((-surprisals).exp() * surprisals).sum(-1)


def compute_energy(logits: Tensor) -> Tensor:
    return -logits.double().logsumexp(-1)


def replace_non_finite(scores: np.ndarray) -> np.ndarray:
    """An input that cannot be scored, such as one that overflows, counts as OOD."""
    return np.where(np.isfinite(scores), scores, MAX_SCORE)


def _score_distribution(logits: Tensor) -> Prediction:
    scores = {"confidence": compute_log_odds(logits), "entropy": compute_softmax_entropy(logits)}
    return Prediction(
        _to_numpy(logits.softmax(1)), {name: _to_numpy(values) for name, values in scores.items()}
    )


def _compute_dirichlet_information(logits: Tensor) -> Tensor:
    """The mutual information of a Dirichlet with concentrations α = exp(logits), and α₀ = Σα:

        Σᵢ pᵢ·g(αᵢ) − g(α₀), where g(α) = ψ(α + 1) − log α

    For a confident input, the top class's term cancels g(α₀). So their difference is computed
    separately, to first order in the odds against that class.
    """
    top_logits, top_indices = logits.max(1)
    terms = logits.softmax(1) * _compute_digamma_term(logits)
    top_term = terms.gather(1, top_indices[:, None]).squeeze(1)
    difference = top_term - _compute_digamma_term(logits.logsumexp(1))
    log_odds = compute_log_odds(logits)
    approximation = -log_odds.exp() * _compute_digamma_slope(top_logits)
    difference = torch.where(log_odds < MAX_DERIVATIVE_LOG_ODDS, approximation, difference)
    return terms.scatter(1, top_indices[:, None], 0).sum(1) + difference


def _compute_digamma_term(logits: Tensor) -> Tensor:
    """g(α) = ψ(α + 1) − log α, at α = exp(logits)."""
    inverse = (-logits).exp()
    series = inverse / 2 - inverse.square() / 12
    return torch.where(logits > MIN_SERIES_LOGIT, series, (logits.exp() + 1).digamma() - logits)


def _compute_digamma_slope(logits: Tensor) -> Tensor:
    """The derivative of α·g(α), at α = exp(logits)."""
    alpha = logits.exp()
    exact = _compute_digamma_term(logits) + alpha * (alpha + 1).polygamma(1) - 1
    return torch.where(logits > MIN_SERIES_LOGIT, (-2 * logits).exp() / 12, exact)


def _to_numpy(values: Tensor) -> np.ndarray:
    return values.cpu().numpy()
