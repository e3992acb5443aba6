"""Mixture Outlier Exposure, with linear mixing and m ~ Beta(α, α):

    L = CE + λ·CE(f(m·image + (1 − m)·outlier), m·onehot + (1 − m)·uniform)

Zhang, Inkawhich, Linderman, Chen and Li, "Mixture Outlier Exposure: Towards Out-of-Distribution
Detection in Fine-grained Environments" (2023).
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from objectives.base import Batch, Objective, Parameter
from objectives.network import Network
from objectives.terms import pair_rows, uniform_cross_entropy


class MixOE(Objective):
    title = "MixOE"
    score = "confidence"
    parameters = {
        "lambda": Parameter(1, low=0.2, high=5, log=True, minimum=0),
        "alpha": Parameter(1, low=0.2, high=5, log=True, minimum=0.05),
    }

    def loss(self, model: Network, batch: Batch) -> Tensor:
        images, outliers = pair_rows(batch.images, batch.outliers)
        labels, _ = pair_rows(batch.labels, batch.outliers)
        weights = draw_mixing_weights(labels, self.values["alpha"])
        row_weights = weights.view(-1, *[1] * (images.ndim - 1)).to(images.dtype)
        mixed = torch.lerp(outliers, images, row_weights)
        logits = model(torch.cat([batch.images, mixed]))
        id_logits, mixed_logits = logits[: len(batch.labels)], logits[len(batch.labels) :]
        label_losses = F.cross_entropy(mixed_logits, labels, reduction="none")
        mixed_loss = torch.lerp(uniform_cross_entropy(mixed_logits), label_losses, weights).mean()
        return F.cross_entropy(id_logits, batch.labels) + self.values["lambda"] * mixed_loss


def draw_mixing_weights(labels: Tensor, alpha: float | Tensor) -> Tensor:
    """One draw of Beta(α, α) for each label, from uniform draws, with no rejection sampling.

    If T has Student's t distribution with 2α degrees of freedom, (1 + T / √(2α + T²)) / 2 is
    Beta(α, α). `t_squared` is T² / 2α, by the polar method.
    """
    first, second = torch.rand(2, len(labels), device=labels.device)
    cosine = torch.cos(2 * torch.pi * second)
    t_squared = ((1 - first).pow(-1 / alpha) - 1) * cosine.square()
    return (1 + cosine.sign() * (1 + 1 / t_squared).rsqrt()) / 2
