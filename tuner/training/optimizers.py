"""Fused optimizers whose state exists from the start, for a checkpoint to be copied into."""

from collections import defaultdict

import torch
from torch import nn

from objectives import Network
from tuner.config.recipe import Recipe


def build_optimizer(objective_kind: str, network: Network, recipe: Recipe) -> torch.optim.Optimizer:
    """Each group's rate is a tensor, which `set_learning_rate` updates in place."""
    kind = "adam" if objective_kind == "adam" else recipe.training.optimizer
    weights = list(network.parameters())
    device = weights[0].device
    groups = _group_parameters(network, recipe, decays_vectors=kind != "adamw")
    optimizer: torch.optim.Optimizer
    if kind == "sgd":
        optimizer = torch.optim.SGD(groups, momentum=recipe.training.momentum, fused=True)
        state_names = ["momentum_buffer"]
    else:
        optimizer_class = torch.optim.AdamW if kind == "adamw" else torch.optim.Adam
        optimizer = optimizer_class(groups, fused=True, capturable=device.type == "cuda")
        state_names = ["exp_avg", "exp_avg_sq"]
        for weight in weights:
            optimizer.state[weight]["step"] = weight.new_zeros(())
    for weight in weights:
        optimizer.state[weight] |= {name: torch.zeros_like(weight) for name in state_names}
    # The fused kernels take a float32 rate on a GPU, and a float64 rate on a CPU.
    rate_dtype = torch.float32 if device.type == "cuda" else torch.float64
    for group in optimizer.param_groups:
        group["lr"] = torch.zeros((), dtype=rate_dtype, device=device)
    return optimizer


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"].fill_(learning_rate * group["lr_scale"])


def _group_parameters(
    network: Network, recipe: Recipe, decays_vectors: bool
) -> list[dict[str, object]]:
    """Vectors are biases and the gains of normalization layers."""
    groups: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
    decay_rate = float(recipe.parameters["weight_decay"])
    for name, weight in network.named_parameters():
        lr_scale = recipe.training.backbone_lr_scale if name.startswith("body.") else 1
        decays = decays_vectors or weight.ndim > 1
        groups[lr_scale, decay_rate if decays else 0].append(weight)
    return [
        {"params": weights, "lr_scale": lr_scale, "weight_decay": weight_decay}
        for (lr_scale, weight_decay), weights in groups.items()
    ]
