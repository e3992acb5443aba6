"""Cross-entropy with outliers pulled toward uniform: L = CE + λ₁·Σ|q − 1/k|.

Mitros and Mac Namee, "On the Importance of Regularisation & Auxiliary Information in OOD
Detection", the CE+ℓ1 of Tables 2, 4 and 5. They give no λ₁ for it; ContRank's is tried first.
"""

from torch import Tensor
from torch.nn import functional as F

from objectives.base import LogitObjective, Parameter
from objectives.terms import l1_from_uniform


class CrossEntropyL1(LogitObjective):
    title = "CE+ℓ1"
    parameters = {"lambda1": Parameter(0.005, low=1e-4, high=0.1, log=True, minimum=0)}

    def logit_loss(self, logits: Tensor, labels: Tensor, outlier_logits: Tensor) -> Tensor:
        q = outlier_logits.softmax(1)
        return F.cross_entropy(logits, labels) + self.values["lambda1"] * l1_from_uniform(q)
