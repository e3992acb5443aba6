"""The averaged weights that give a trial's forecast at a rung.

While the learning rate is high, validation metrics vary from step to step, and predict the final
ones poorly. The mean of recent weights is close to what annealing would give.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import nn


class WeightAverage:
    def __init__(self, network: nn.Module) -> None:
        self._network, self._count = network, 0
        self._weights = [parameter.detach() for parameter in network.parameters()]
        self._mean = [torch.zeros_like(weight) for weight in self._weights]

    def update(self) -> None:
        self._count += 1
        torch._foreach_lerp_(self._mean, self._weights, 1 / self._count)

    @contextlib.contextmanager
    def apply_weights(self, refresh: Callable[[], None]) -> Iterator[None]:
        """Inside, the network has the mean weights, and BatchNorm statistics from `refresh`."""
        state = {name: value.clone() for name, value in self._network.state_dict().items()}
        try:
            torch._foreach_copy_(self._weights, self._mean)
            refresh()
            yield
        finally:
            self._network.load_state_dict(state)
