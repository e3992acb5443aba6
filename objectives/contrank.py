"""The contrastive ranking objective:

    L = max(0, γ + cos(p, q)) + λ₁·Σ|q − 1/k| + λ₂·Σ(p_y − α)²

Mitros and Mac Namee, "On the Importance of Regularisation & Auxiliary Information in OOD
Detection", equation 5, with the last term squared as in the authors' code.
"""

from torch import Tensor

from objectives.base import LogitObjective, Parameter
from objectives.terms import l1_from_uniform, mean_cosine


class ContRank(LogitObjective):
    title = "ContRank"
    parameters = {
        "gamma": Parameter(
            1.0,
            low=-1,
            high=0,
            if_positive="γ ≥ 0 is a dead range: cos ≥ 0, so each such γ trains the same network",
        ),
        "lambda1": Parameter(0.005, low=5e-4, high=0.05, log=True, minimum=0),
        "lambda2": Parameter(0.007, low=2e-3, high=0.2, log=True, minimum=0),
        "alpha": Parameter(0.9954, low=0.9, high=1, minimum=0, maximum=1),
    }

    def logit_loss(self, logits: Tensor, labels: Tensor, outlier_logits: Tensor) -> Tensor:
        p, q = logits.softmax(1), outlier_logits.softmax(1)
        p_y = p.gather(1, labels[:, None])
        ranking = (self.values["gamma"] + mean_cosine(p, q)).clamp(min=0)
        l1 = self.values["lambda1"] * l1_from_uniform(q)
        l2 = self.values["lambda2"] * (p_y - self.values["alpha"]).square().sum()
        return ranking + l1 + l2
