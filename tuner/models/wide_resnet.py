"""`wrn-DEPTH-WIDTH`: Zagoruyko and Komodakis, "Wide Residual Networks" (2016)."""

from torch import Tensor, nn

from tuner.models.base import Body, BodyOptions

STEM_CHANNELS = 16
GROUP_STRIDES = (1, 2, 2)


def build_wide_resnet(sizes: tuple[int, ...], options: BodyOptions) -> Body:
    depth, width_factor = sizes
    blocks_per_group = (depth - 4) // 6
    channels = STEM_CHANNELS
    layers: list[nn.Module] = [options.build_convolution(options.input_shape[2], channels, 3, 1)]
    for group_index, group_stride in enumerate(GROUP_STRIDES):
        out_channels = STEM_CHANNELS * width_factor * 2**group_index
        for block_index in range(blocks_per_group):
            stride = group_stride if block_index == 0 else 1
            layers.append(ResidualBlock(channels, out_channels, stride, options))
            channels = out_channels
    layers += [
        options.build_norm(channels),
        options.build_activation(inplace=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    ]
    return Body(nn.Sequential(*layers), channels)


class ResidualBlock(nn.Module):
    """A pre-activation block, with dropout between its two convolutions."""

    def __init__(
        self, in_channels: int, out_channels: int, stride: int, options: BodyOptions
    ) -> None:
        super().__init__()
        # Without BatchNorm, an in-place activation would overwrite the shortcut's input.
        self.activate = nn.Sequential(
            options.build_norm(in_channels), options.build_activation(inplace=options.batch_norm)
        )
        self.residual = nn.Sequential(
            options.build_convolution(in_channels, out_channels, 3, stride),
            options.build_norm(out_channels),
            options.build_activation_with_dropout(),
            options.build_convolution(out_channels, out_channels, 3, 1),
        )
        self.shortcut = None
        if in_channels != out_channels or stride != 1:
            self.shortcut = options.build_convolution(in_channels, out_channels, 1, stride)

    def forward(self, inputs: Tensor) -> Tensor:
        activations = self.activate(inputs)
        outputs: Tensor = self.residual(activations)
        return outputs.add_(self.shortcut(activations) if self.shortcut else inputs)
