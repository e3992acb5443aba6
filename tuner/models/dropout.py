"""A fused ReLU and dropout, and the mode of any network for MC-Dropout."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tuner.models.backbone import Backbone

DROPOUT_LAYERS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


def has_dropout(network: nn.Module) -> bool:
    """Whether the outputs are random after `enable_dropout`."""
    return any(
        (isinstance(module, ReluDropout) and module.rate > 0)
        or (isinstance(module, DROPOUT_LAYERS) and module.p > 0)
        or (isinstance(module, Backbone) and module.is_stochastic)
        for module in network.modules()
    )


def enable_dropout(network: nn.Module) -> None:
    """Turn dropout on, and keep running statistics frozen. `network.eval()` reverts it."""
    network.eval()
    for module in network.modules():
        # A backbone may call functional dropout, which depends on the mode of any of its modules.
        if isinstance(module, (ReluDropout, Backbone, *DROPOUT_LAYERS)):
            module.train()
        elif getattr(module, "track_running_stats", False):
            module.training = False


class ReluDropout(nn.Module):
    """Works in place: its input must be a tensor that nothing else reads.

    One random byte decides each unit, so rates are multiples of 1/256.
    """

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        # Makes an eager step draw the masks of a compiled one, which is slower.
        self.matches_compiled = False
        # A compiled step reads these, since it would compile again for each Python number.
        self._is_enabled = rate > 0
        threshold, scale = _quantize_rate(rate)
        self._threshold = nn.Buffer(torch.tensor(threshold, dtype=torch.uint8), persistent=False)
        self._scale = nn.Buffer(torch.tensor(scale), persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        if not (self.training and self._is_enabled):
            return inputs.relu_()
        if torch.compiler.is_compiling() or self.matches_compiled:
            is_dropped = _draw_bytes(inputs) < self._threshold
            # ReLU comes last and zeroes the dropped units, so the backward pass needs no mask.
            scaled = inputs.float() * self._scale + torch.where(is_dropped, -torch.inf, 0)
            return scaled.to(inputs.dtype).relu_()
        if inputs.is_cpu:
            outputs: Tensor = _NumpyReluDropout.apply(inputs, self.rate)
            return outputs
        threshold, _ = _quantize_rate(self.rate)
        return F.dropout(inputs.relu_(), threshold / 256)


def _quantize_rate(rate: float) -> tuple[int, float]:
    """Return the threshold below which a byte drops its unit, and the kept units' scale."""
    threshold = max(1, round(rate * 256))
    return threshold, 256 / (256 - threshold)


def _draw_bytes(inputs: Tensor) -> Tensor:
    """One uniform byte for each element of `inputs`, laid out channels-last."""
    word_count = inputs.numel() // 8 + 1
    words = torch.randint(-(2**63), 2**63 - 1, (word_count,), device=inputs.device)
    draws = words.view(torch.uint8)[: inputs.numel()]
    return draws.view(inputs.movedim(1, -1).shape).movedim(-1, 1)


class _NumpyReluDropout(torch.autograd.Function):
    """No mask is kept for the backward pass: a unit passes a gradient where it is positive."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, rate: float) -> Tensor:
        threshold, context.scale = _quantize_rate(rate)
        # Seeded from torch, so that `torch.manual_seed` determines the masks.
        bits = np.random.SFC64(int(torch.randint(2**62, ())))
        draws = bits.random_raw(inputs.numel() // 8 + 1).view(np.uint8)[: inputs.numel()]
        # A dropped unit's bits are multiplied by zero, as integers, which needs no float mask.
        units = inputs.detach().relu_().mul_(context.scale).as_strided(draws.shape, (1,))
        words = units.view(torch.int16 if units.element_size() == 2 else torch.int32).numpy()
        np.multiply(words, draws >= threshold, out=words)
        context.mark_dirty(inputs)
        context.save_for_backward(inputs)
        return inputs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (outputs,) = context.saved_tensors
        return torch.ops.aten.threshold_backward(gradient, outputs, 0).mul_(context.scale), None
