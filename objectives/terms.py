"""Terms that several losses share. `p` and `q` are softmax rows: in-distribution and outlier."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def pair_rows(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Repeat the rows of the shorter tensor, in order, up to the length of the longer."""
    if len(first) == len(second):
        return first, second
    indices = torch.arange(max(len(first), len(second)), device=first.device)
    return first[indices % len(first)], second[indices % len(second)]


def uniform_cross_entropy(logits: Tensor) -> Tensor:
    """Each row's cross-entropy with the uniform distribution: logsumexp − mean logit."""
    return logits.logsumexp(1) - logits.mean(1)


def mean_cosine(p: Tensor, q: Tensor) -> Tensor:
    """The mean over rows of cos(pᵢ, qᵢ)."""
    return F.cosine_similarity(*pair_rows(p, q), dim=1).mean()


def l1_from_uniform(q: Tensor) -> Tensor:
    """Σ|q − 1/k|, over rows and classes, so its weight depends on the batch size."""
    return (q - 1 / q.shape[1]).abs().sum()


def probe_loss(layer: nn.Module, features: Tensor, labels: Tensor) -> Tensor:
    """The cross-entropy of a linear probe: it trains `layer`, and not the features."""
    return F.cross_entropy(layer(features.detach()), labels)
