"""Multiple semantic representations: K heads, each regressing one embedding of the label.

    L = Σₖ (1 − cos(fₖ(x), eₖ(y))) / 2, and a small Σₖ ‖fₖ(x)‖² means OOD

Shalev, Adi and Keshet, "Out-of-Distribution Detection using Multiple Semantic Label
Representations" (2018).
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from objectives.base import Batch, Objective, Outputs, Parameter, Problem
from objectives.network import Network
from objectives.terms import probe_loss

# Converts cosines to logits. It changes the probabilities, but not the predicted class.
LOGIT_SCALE = 10


class Head(nn.Module):
    def __init__(self, feature_count: int, embedding: Tensor) -> None:
        super().__init__()
        self.regress = nn.Sequential(
            nn.Linear(feature_count, feature_count),
            nn.ReLU(),
            nn.Linear(feature_count, embedding.shape[1]),
        )
        self.embedding = nn.Buffer(F.normalize(embedding))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cosine to each class's embedding, and the squared norm."""
        outputs = self.regress(features)
        return F.normalize(outputs) @ self.embedding.T, outputs.square().sum(1)


class MSRep(Objective):
    title = "MSRep"
    score = "output_norm"
    own_scores = ("output_norm",)
    uses_outliers = False
    uses_label_embeddings = True
    stateless_hooks = True
    parameters = {"heads": Parameter(5, low=1, high=5, minimum=1, whole=True)}

    @classmethod
    def parameters_given(cls, label_embeddings: int) -> Mapping[str, Parameter]:
        count = min(5, label_embeddings)
        heads = Parameter(count, low=1, high=count, minimum=1, maximum=label_embeddings, whole=True)
        return {**cls.parameters, "heads": heads}

    def equip(self, model: Network, problem: Problem) -> nn.Module:
        embeddings = problem.label_embeddings[: int(self.values["heads"])]
        return nn.ModuleList(Head(model.head.in_features, matrix) for matrix in embeddings)

    def loss(self, model: Network, batch: Batch) -> Tensor:
        features = model.features(batch.images)
        cosines = torch.stack([head(features)[0] for head in model.own])
        distances = (1 - cosines).sum(0).gather(1, batch.labels[:, None]) / 2
        return distances.mean() + probe_loss(model.head, features, batch.labels)

    def predict(self, model: Network, inputs: Tensor) -> Outputs:
        features = model.features(inputs)
        cosines, norms = zip(*(head(features) for head in model.own), strict=True)
        logits = LOGIT_SCALE * torch.stack(cosines).mean(0)
        return Outputs(logits, {"output_norm": -torch.stack(norms).sum(0)})
