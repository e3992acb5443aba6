"""Distributional-augmented OOD learning: Outlier Exposure on worst-case outlier features z + δ.

    δ = argmax U(head(z + δ)) − γ·mean|δ|,  where U = logsumexp − mean logit
    γ ← clip(γ − β·(ρ − mean|δ|), 0, gamma_max)
    L = CE + λ·mean U(head(z + δ))

Wang, Fang, Zhang, Liu, Li and Han, "Learning to Augment Distributions for Out-of-distribution
Detection" (2023), with the values of their code, which fine-tunes a trained network.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from objectives.base import Batch, Objective, Parameter, Problem
from objectives.network import Network
from objectives.terms import uniform_cross_entropy

INITIAL_GAMMA = 0.01
INITIAL_PERTURBATION = 1e-4


class DualVariable(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gamma = nn.Buffer(torch.tensor(INITIAL_GAMMA))


class DAL(Objective):
    title = "DAL"
    score = "confidence"
    parameters = {
        "lambda": Parameter(0.5, low=0.05, high=2, log=True, minimum=0),
        "rho": Parameter(10, low=0.01, high=10, log=True, minimum=0),
        "step_size": Parameter(1, low=0.01, high=1, log=True, minimum=0),
        "beta": Parameter.fixed(0.01),
        "gamma_max": Parameter.fixed(10),
        "steps": Parameter.fixed(10, minimum=1, whole=True),
    }

    def equip(self, model: Network, problem: Problem) -> nn.Module:
        return DualVariable()

    def loss(self, model: Network, batch: Batch) -> Tensor:
        features = model.features(torch.cat([batch.images, batch.outliers]))
        id_features, outlier_features = features[: len(batch.labels)], features[len(batch.labels) :]
        perturbation = self.find_perturbation(model, outlier_features)
        self.update_gamma(model.own.gamma, perturbation)
        outlier_loss = uniform_cross_entropy(model.head(outlier_features + perturbation)).mean()
        id_loss = F.cross_entropy(model.head(id_features), batch.labels)
        return id_loss + self.values["lambda"] * outlier_loss

    @torch.no_grad()
    def find_perturbation(self, model: Network, features: Tensor) -> Tensor:
        """Normalized gradient ascent. The head is linear, so the gradient needs no autograd."""
        class_count, feature_count = model.head.weight.shape
        perturbation = INITIAL_PERTURBATION * torch.rand_like(features)
        for _ in range(int(self.values["steps"])):
            probabilities = model.head(features + perturbation).softmax(1)
            gradient = (probabilities - 1 / class_count) @ model.head.weight
            gradient = gradient - model.own.gamma * perturbation.sign() / feature_count
            perturbation = perturbation + self.values["step_size"] * F.normalize(gradient)
        return perturbation

    def update_gamma(self, gamma: Tensor, perturbation: Tensor) -> None:
        updated = gamma - self.values["beta"] * (self.values["rho"] - perturbation.abs().mean())
        gamma.copy_(updated.clamp(min=0).clamp(max=self.values["gamma_max"]))
