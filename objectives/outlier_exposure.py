"""Outlier Exposure: L = CE + λ·mean(logsumexp − mean logit), the last over outliers.

Hendrycks, Mazeika and Dietterich, "Deep Anomaly Detection with Outlier Exposure" (2019).
"""

from torch import Tensor
from torch.nn import functional as F

from objectives.base import LogitObjective, Parameter
from objectives.terms import uniform_cross_entropy


class OutlierExposure(LogitObjective):
    title = "Outlier Exposure"
    parameters = {"lambda": Parameter(0.5, low=0.05, high=4, log=True, minimum=0)}

    def logit_loss(self, logits: Tensor, labels: Tensor, outlier_logits: Tensor) -> Tensor:
        uniform_loss = uniform_cross_entropy(outlier_logits).mean()
        return F.cross_entropy(logits, labels) + self.values["lambda"] * uniform_loss
