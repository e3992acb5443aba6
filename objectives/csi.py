"""Supervised contrasting of shifted instances: two views of each image, in four rotations.

    L = SupCon(z; class and rotation, τ) + weight·CE(rotation)

An image's other rotations are among its negatives. A linear layer learns class and rotation
together from the features, and a prediction is the mean of its logits over the four rotations.
The published supervised method has weight = 0. The rotation term is from the unsupervised one.

Tack, Mo, Jeong and Shin, "CSI: Novelty Detection via Contrastive Learning on Distributionally
Shifted Instances" (2020).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from objectives.base import Batch, Objective, Outputs, Parameter, Problem
from objectives.network import Network
from objectives.terms import probe_loss

ROTATION_COUNT = 4
PROJECTION_SIZE = 128


class CSI(Objective):
    title = "CSI"
    score = "confidence"
    uses_outliers = False
    needs_square_images = True
    stateless_hooks = True
    parameters = {
        "tau": Parameter(0.07, low=0.05, high=0.5, log=True, minimum=1e-3),
        "weight": Parameter(0, low=0, high=4, minimum=0),
    }

    def equip(self, model: Network, problem: Problem) -> nn.Module:
        width, class_count = model.head.in_features, model.head.out_features
        heads = nn.ModuleDict()
        heads["project"] = nn.Sequential(
            nn.Linear(width, width), nn.ReLU(), nn.Linear(width, PROJECTION_SIZE)
        )
        heads["rotation"] = nn.Linear(width, ROTATION_COUNT)
        heads["joint"] = nn.Linear(width, ROTATION_COUNT * class_count)
        return heads

    def loss(self, model: Network, batch: Batch) -> Tensor:
        views = torch.cat([batch.images, augment_images(batch.images)])
        labels = batch.labels.repeat(2)
        features = model.features(concatenate_rotations(views))
        rotations = torch.arange(ROTATION_COUNT, device=labels.device).repeat_interleave(len(views))
        joint_labels = rotations * model.head.out_features + labels.repeat(ROTATION_COUNT)
        projections = model.own["project"](features)
        return (
            compute_contrastive_loss(projections, joint_labels, self.values["tau"])
            + self.values["weight"] * F.cross_entropy(model.own["rotation"](features), rotations)
            + probe_loss(model.own["joint"], features, joint_labels)
            + probe_loss(model.head, features[: len(views)], labels)
        )

    def predict(self, model: Network, inputs: Tensor) -> Outputs:
        logits = model.own["joint"](model.features(concatenate_rotations(inputs)))
        # Axes: the applied rotation, the image, the predicted rotation and the class.
        logits = logits.view(ROTATION_COUNT, len(inputs), ROTATION_COUNT, -1)
        return Outputs(logits.diagonal(dim1=0, dim2=2).mean(-1))


def compute_contrastive_loss(projections: Tensor, labels: Tensor, tau: float | Tensor) -> Tensor:
    """SupCon: minus the mean log-softmax, over all other rows, of each row with an equal label."""
    z = F.normalize(projections)
    is_diagonal = torch.eye(len(z), dtype=torch.bool, device=z.device)
    similarity = z @ z.T / tau
    is_positive = (labels[:, None] == labels) & ~is_diagonal
    log_denominator = similarity.masked_fill(is_diagonal, -torch.inf).logsumexp(1)
    positive_similarity = similarity.masked_fill(~is_positive, 0).sum(1) / is_positive.sum(1)
    return (log_denominator - positive_similarity).mean()


def concatenate_rotations(images: Tensor) -> Tensor:
    rotations = [images.rot90(index, (2, 3)) for index in range(ROTATION_COUNT)]
    return torch.cat(rotations).contiguous(memory_format=torch.channels_last)


def augment_images(images: Tensor) -> Tensor:
    """Crop to 70–100% of the side, convert 20% to grayscale, and jitter contrast and brightness."""
    draws = torch.rand(6, len(images), device=images.device)
    scale = 0.7 + 0.3 * draws[0]
    x_offset = (1 - scale) * (2 * draws[1] - 1)
    y_offset = (1 - scale) * (2 * draws[2] - 1)
    zero = torch.zeros_like(scale)
    affine = torch.stack([scale, zero, x_offset, zero, scale, y_offset], 1).view(-1, 2, 3)
    grid = F.affine_grid(affine, list(images.shape), align_corners=False)
    views = F.grid_sample(images.float(), grid, padding_mode="border", align_corners=False)
    contrast, brightness, grayscale = draws[3:].view(3, -1, 1, 1, 1)
    views = torch.where(grayscale < 0.2, views.mean(1, keepdim=True), views)
    return torch.addcmul(brightness - 0.5, views, 0.6 + 0.8 * contrast).to(images.dtype)
