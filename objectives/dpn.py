"""A Dirichlet Prior Network, with concentrations α = exp(logits):

    L = [KL(Dir(α_id) ‖ Dir(1 + target·onehot)) + weight·KL(Dir(α_ood) ‖ Dir(1))] / target

Malinin and Gales, "Reverse KL-Divergence Training of Prior Networks" (2019). Divided by the
target, it has cross-entropy's scale, and can share its learning rate.
"""

import torch
from torch import Tensor

from objectives.base import LogitObjective, Parameter

# Beyond this the log-gamma terms cancel catastrophically, even in float64.
MAX_LOGIT = 25


class DirichletPriorNetwork(LogitObjective):
    title = "DPN"
    score = "mutual_information"
    largest_gradient = 10
    parameters = {
        "target": Parameter(100, low=10, high=1000, log=True, minimum=1e-3),
        "weight": Parameter(1, low=0.1, high=10, log=True, minimum=0),
    }

    def logit_loss(self, logits: Tensor, labels: Tensor, outlier_logits: Tensor) -> Tensor:
        target = self.values["target"]
        one_hot = torch.zeros_like(logits, dtype=torch.float64).scatter_(1, labels[:, None], 1)
        id_loss = _compute_dirichlet_kl(logits, 1 + target * one_hot)
        flat_target = torch.ones_like(outlier_logits, dtype=torch.float64)
        outlier_loss = _compute_dirichlet_kl(outlier_logits, flat_target)
        return ((id_loss + self.values["weight"] * outlier_loss) / target).to(logits.dtype)


def _compute_dirichlet_kl(logits: Tensor, target: Tensor) -> Tensor:
    """Written out, since `torch.distributions.kl_divergence` does not compile."""
    predicted = logits.double().clamp(-MAX_LOGIT, MAX_LOGIT).exp()
    expected_log_p = predicted.digamma() - predicted.sum(1, keepdim=True).digamma()
    log_beta_ratio = _compute_log_beta(target) - _compute_log_beta(predicted)
    return (log_beta_ratio + ((predicted - target) * expected_log_p).sum(1)).mean()


def _compute_log_beta(concentrations: Tensor) -> Tensor:
    return concentrations.lgamma().sum(1) - concentrations.sum(1).lgamma()
