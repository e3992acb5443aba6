"""The classifier that an objective trains."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class Network(nn.Module):
    """`body` runs in `precision`. Its features, and everything computed from them, are fp32."""

    # The module that `Objective.equip` returned, if any.
    own: Any

    def __init__(self, body: nn.Module, feature_count: int, class_count: int) -> None:
        super().__init__()
        self.body = body
        self.head = nn.Linear(feature_count, class_count)
        self.precision = torch.float32
        # A compiled training step sets this while it computes the loss.
        self.compiled_body: Callable[[Tensor], Tensor] | None = None

    def features(self, inputs: Tensor) -> Tensor:
        uses_autocast = self.precision != torch.float32
        autocast_dtype = self.precision if uses_autocast else None
        with torch.autocast(inputs.device.type, autocast_dtype, enabled=uses_autocast):
            features: Tensor = (self.compiled_body or self.body)(inputs)
        return features.float()

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(inputs))
        return logits
