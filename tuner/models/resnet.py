"""`resnet18-32x32`: the ResNet-18 of He et al. (2016), with a 3×3 stem and no max pooling.

Its parameters have the names of OpenOOD's `ResNet18_32x32`, so that `model.weights` can be one of
OpenOOD's checkpoints.
"""

from collections import OrderedDict

from torch import Tensor, nn

from tuner.models.base import Body, BodyOptions

STEM_CHANNELS = 64
GROUP_STRIDES = (1, 2, 2, 2)


def build_resnet(options: BodyOptions) -> Body:
    channels = STEM_CHANNELS
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    layers["conv1"] = options.build_convolution(options.input_shape[2], channels, 3, 1)
    layers["bn1"] = options.build_norm(channels)
    layers["activation"] = options.build_activation(inplace=True)
    for group_index, stride in enumerate(GROUP_STRIDES):
        out_channels = STEM_CHANNELS * 2**group_index
        layers[f"layer{group_index + 1}"] = nn.Sequential(
            BasicBlock(channels, out_channels, stride, options),
            BasicBlock(out_channels, out_channels, 1, options),
        )
        channels = out_channels
    layers["pool"] = nn.AdaptiveAvgPool2d(1)
    layers["flatten"] = nn.Flatten()
    layers["dropout"] = nn.Dropout(options.dropout)
    return Body(nn.Sequential(layers), channels)


class BasicBlock(nn.Module):
    def __init__(
        self, in_channels: int, out_channels: int, stride: int, options: BodyOptions
    ) -> None:
        super().__init__()
        self.conv1 = options.build_convolution(in_channels, out_channels, 3, stride)
        self.bn1 = options.build_norm(out_channels)
        self.conv2 = options.build_convolution(out_channels, out_channels, 3, 1)
        self.bn2 = options.build_norm(out_channels)
        self.activate = options.build_activation(inplace=True)
        self.shortcut = nn.Sequential()
        if in_channels != out_channels or stride != 1:
            self.shortcut.append(options.build_convolution(in_channels, out_channels, 1, stride))
            self.shortcut.append(options.build_norm(out_channels))

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.activate(self.bn1(self.conv1(inputs)))
        outputs: Tensor = self.activate(self.bn2(self.conv2(hidden)) + self.shortcut(inputs))
        return outputs
