"""The interface of an architecture: a function that builds a network's body."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import nn

from tuner.models.dropout import ReluDropout


@dataclass(frozen=True)
class BodyOptions:
    """`input_shape` is (height, width, channels) for images, or (features,) for points."""

    input_shape: tuple[int, ...]
    dropout: float
    batch_norm: bool
    negative_slope: float

    def build_norm(self, channels: int) -> nn.Module:
        return nn.BatchNorm2d(channels) if self.batch_norm else nn.Identity()

    def build_convolution(
        self, in_channels: int, out_channels: int, kernel_size: int, stride: int
    ) -> nn.Conv2d:
        padding = kernel_size // 2
        layer = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, padding, bias=not self.batch_norm
        )
        # Without BatchNorm, this initialization would double the activations at each block.
        if self.batch_norm:
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
        return layer

    def build_activation(self, inplace: bool) -> nn.Module:
        if self.negative_slope:
            return nn.LeakyReLU(self.negative_slope, inplace)
        return nn.ReLU(inplace)

    def build_activation_with_dropout(self) -> nn.Module:
        """It works in place, so no other layer may read its input."""
        if self.negative_slope:
            return nn.Sequential(self.build_activation(inplace=True), nn.Dropout(self.dropout))
        return ReluDropout(self.dropout)


class Body(NamedTuple):
    """`module` maps a batch of inputs, channels first, to N × `feature_count` features."""

    module: nn.Module
    feature_count: int


class Architecture(Protocol):
    def __call__(self, sizes: tuple[int, ...], options: BodyOptions) -> Body:
        """`sizes` are the numbers in the model's name: (28, 10) for `wrn-28-10`."""
