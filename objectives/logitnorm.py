"""LogitNorm: L = CE(logits / (τ·‖logits‖)). Predictions use the logits themselves.

Wei, Xie, Cheng, Feng, An and Li, "Mitigating Neural Network Overconfidence with Logit
Normalization" (2022).
"""

from torch import Tensor
from torch.nn import functional as F

from objectives.base import LogitObjective, Parameter

NORM_EPSILON = 1e-7


class LogitNorm(LogitObjective):
    title = "LogitNorm"
    score = "confidence"
    uses_outliers = False
    parameters = {"tau": Parameter(0.04, low=0.01, high=0.5, log=True, minimum=1e-4)}

    def logit_loss(self, logits: Tensor, labels: Tensor, outlier_logits: Tensor) -> Tensor:
        norms = logits.norm(dim=1, keepdim=True) + NORM_EPSILON
        return F.cross_entropy(logits / (self.values["tau"] * norms), labels)
