"""SWA-Gaussian: cross-entropy, and a Gaussian over the late SGD iterates to predict with.

    w ~ N(mean, scale·(diag(variance) + DᵀD / (rank − 1))), D being the last deviations

Maddox, Garipov, Izmailov, Vetrov and Wilson, "A Simple Baseline for Bayesian Uncertainty in Deep
Learning" (2019).
"""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from objectives.base import Outputs, Parameter, Problem
from objectives.cross_entropy import CrossEntropy
from objectives.network import Network

# One per epoch in the published 300 epochs. A shorter run collects them at shorter intervals.
ITERATE_COUNT = 140


class Moments(nn.Module):
    """The running mean, variance and last `rank` deviations of the flattened weights."""

    def __init__(
        self, weight_count: int, rank: int, sample_count: int, statistic_count: int
    ) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros((), dtype=torch.int64))
        self.mean = nn.Buffer(torch.zeros(weight_count))
        self.variance = nn.Buffer(torch.zeros(weight_count))
        self.deviations = nn.Buffer(torch.zeros(rank, weight_count, dtype=torch.bfloat16))
        # Each sample's BatchNorm statistics, so that inference needs no training data.
        self.statistics = nn.Buffer(torch.zeros(sample_count, statistic_count))
        self.finished = nn.Buffer(torch.tensor(False))

    def add_iterate(self, weights: Tensor) -> None:
        row_index = self.count % len(self.deviations)
        previous_deviation = weights - self.mean
        self.count.add_(1)
        self.mean.add_(previous_deviation / self.count)
        deviation = weights - self.mean
        self.variance.add_((previous_deviation * deviation - self.variance) / self.count)
        self.deviations.index_copy_(0, row_index[None], deviation[None].bfloat16())

    def sample_weights(self, seed: int, scale: float) -> Tensor:
        max_rank = len(self.deviations)
        # RandomState's stream is the same in every NumPy release, so a stored model is too.
        noise = np.random.RandomState(seed).standard_normal(max_rank + len(self.mean))
        low_rank_noise, diagonal_noise = self.mean.new_tensor(noise).tensor_split([max_rank])
        rank = min(int(self.count), max_rank)
        offset = self.variance.sqrt() * diagonal_noise
        for deviation, coefficient in zip(self.deviations, low_rank_noise, strict=True):
            offset += deviation.float() * coefficient / math.sqrt(max(1, rank - 1))
        return self.mean + math.sqrt(scale) * offset


class SWAG(CrossEntropy):
    title = "SWAG"
    judged_at_the_end = True
    stateless_hooks = True
    parameters = {
        "scale": Parameter(0.5, low=0.05, high=1, log=True, minimum=0),
        "late_lr": Parameter(0.5, low=0.05, high=1, log=True, minimum=0),
        "start": Parameter.fixed(160 / 300, minimum=0.01, maximum=0.99),
        "rank": Parameter.fixed(20, minimum=1, whole=True),
        "samples": Parameter.fixed(30, minimum=2, whole=True),
    }

    def equip(self, model: Network, problem: Problem) -> nn.Module:
        return Moments(
            weight_count=sum(map(torch.numel, _get_weights(model).values())),
            rank=int(self.values["rank"]),
            sample_count=int(self.values["samples"]),
            statistic_count=sum(map(torch.numel, _get_statistics(model).values())),
        )

    def rate(self, progress: float) -> float:
        """1, then a linear decay to `late_lr` from 50% to 90% of `start`, then constant."""
        decay = (progress / float(self.values["start"]) - 0.5) / 0.4
        decay = min(max(decay, 0), 1)
        return 1 - decay * (1 - float(self.values["late_lr"]))

    @torch.no_grad()
    def after_step(self, model: Network, before: float, after: float) -> None:
        duration = 1 - self.values["start"]
        remaining_before = (1 - before) / duration * ITERATE_COUNT
        remaining_after = (1 - after) / duration * ITERATE_COUNT
        has_started = remaining_after < ITERATE_COUNT
        if has_started and math.ceil(remaining_before) > math.ceil(remaining_after):
            model.own.add_iterate(_flatten(_get_weights(model)))

    @torch.no_grad()
    def finish(self, model: Network, refresh: Callable[[], None]) -> None:
        """The network keeps the mean weights, which post-hoc detectors then use."""

        def load_weights(flat_weights: Tensor) -> None:
            weights = _get_weights(model)
            for name, value in _unflatten(flat_weights, weights).items():
                weights[name].copy_(value)
            refresh()

        if _get_statistics(model):
            for seed, statistics in enumerate(model.own.statistics):
                load_weights(model.own.sample_weights(seed, self.values["scale"]))
                statistics.copy_(_flatten(_get_statistics(model)))
        load_weights(model.own.mean)
        model.own.finished.fill_(True)

    def predict(self, model: Network, inputs: Tensor) -> Outputs:
        if not self._ensemble and model.own.finished:
            for seed, statistics in enumerate(model.own.statistics):
                weights = model.own.sample_weights(seed, self.values["scale"])
                state = _unflatten(weights, _get_weights(model))
                self._ensemble.append(state | _unflatten(statistics, _get_statistics(model)))
        if not self._ensemble:
            return Outputs(model(inputs))
        logits = [torch.func.functional_call(model, state, inputs) for state in self._ensemble]
        return Outputs(torch.stack(logits))

    @cached_property
    def _ensemble(self) -> list[dict[str, Tensor]]:
        """The state dict of each sample. It is empty until the run has finished."""
        return []


def _get_weights(model: Network) -> dict[str, Tensor]:
    return dict(model.named_parameters())


def _get_statistics(model: Network) -> dict[str, Tensor]:
    return {name: value for name, value in model.named_buffers() if ".running_" in name}


def _flatten(tensors: dict[str, Tensor]) -> Tensor:
    return torch.cat([value.reshape(-1) for value in tensors.values()])


def _unflatten(flat: Tensor, templates: dict[str, Tensor]) -> dict[str, Tensor]:
    """Split `flat` into tensors with the names, shapes and memory layouts of `templates`."""
    if not templates:
        return {}
    chunks = flat.split([template.numel() for template in templates.values()])
    return {
        name: torch.empty_like(template).copy_(chunk.view(template.shape))
        for (name, template), chunk in zip(templates.items(), chunks, strict=True)
    }
