"""Energy-bounded learning, with E = −logsumexp(logits):

    L = CE + λ·[mean (E_id − m_in)₊² + mean (m_out − E_ood)₊²]

Liu, Wang, Owens and Li, "Energy-based Out-of-distribution Detection" (2020). Their values are for
fine-tuning a trained network.
"""

from torch import Tensor
from torch.nn import functional as F

from objectives.base import LogitObjective, Parameter


class Energy(LogitObjective):
    title = "Energy"
    score = "energy"
    parameters = {
        "lambda": Parameter(0.1, low=0.001, high=0.1, log=True, minimum=0),
        "m_in": Parameter(-23, low=-30, high=-10),
        "m_out": Parameter(-5, low=-10, high=-1),
    }

    def logit_loss(self, logits: Tensor, labels: Tensor, outlier_logits: Tensor) -> Tensor:
        id_hinge = (-logits.logsumexp(1) - self.values["m_in"]).relu().square().mean()
        outlier_hinge = (self.values["m_out"] + outlier_logits.logsumexp(1)).relu().square().mean()
        hinges = id_hinge + outlier_hinge
        return F.cross_entropy(logits, labels) + self.values["lambda"] * hinges
