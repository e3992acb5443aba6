"""The contrastive regularised objective: L = CE + λ·cos(p, q).

Mitros and Mac Namee, "On the Importance of Regularisation & Auxiliary Information in OOD
Detection", equation 4. Rows are paired at random, so a negative λ moves an outlier's prediction
toward every class at once, that is, toward uniform.
"""

from torch import Tensor
from torch.nn import functional as F

from objectives.base import LogitObjective, Parameter
from objectives.terms import mean_cosine


class ContReg(LogitObjective):
    title = "ContReg"
    parameters = {
        "lambda": Parameter(
            -1.0,
            low=-2,
            high=0,
            if_positive="a positive λ makes outliers more confident, and detects worse than λ = 0",
        )
    }

    def logit_loss(self, logits: Tensor, labels: Tensor, outlier_logits: Tensor) -> Tensor:
        p, q = logits.softmax(1), outlier_logits.softmax(1)
        return F.cross_entropy(logits, labels) + self.values["lambda"] * mean_cosine(p, q)
