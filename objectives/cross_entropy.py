"""The baseline: L = CE, with no outlier pass."""

from torch import Tensor
from torch.nn import functional as F

from objectives.base import Batch, Objective
from objectives.network import Network


class CrossEntropy(Objective):
    title = "Cross-entropy"
    uses_outliers = False

    def loss(self, model: Network, batch: Batch) -> Tensor:
        return F.cross_entropy(model(batch.images), batch.labels)
