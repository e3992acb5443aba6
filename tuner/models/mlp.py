"""Perceptrons: `mlp-WIDTH`, and the layers that are trained on a frozen backbone's features."""

import math

from torch import nn

from tuner.models.base import Body, BodyOptions

DEFAULT_WIDTH = 64


def build_mlp(sizes: tuple[int, ...], options: BodyOptions) -> Body:
    """The paper's 3-layer perceptron. Its third layer is the network's head."""
    width = sizes[0] if sizes else DEFAULT_WIDTH
    module = nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(options.input_shape), width),
        options.build_activation_with_dropout(),
        nn.Linear(width, width),
        options.build_activation_with_dropout(),
    )
    return Body(module, width)


def build_hidden_layer(width: int, options: BodyOptions) -> Body:
    """With `width` 0 there is only dropout, so the network is linear."""
    (feature_count,) = options.input_shape
    if not width:
        return Body(nn.Dropout(options.dropout), feature_count)
    module = nn.Sequential(nn.Linear(feature_count, width), options.build_activation_with_dropout())
    return Body(module, width)
