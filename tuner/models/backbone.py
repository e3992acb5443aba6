"""A timm model or a user's model as a network's body, behind the conversion of its inputs."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tuner.core.input_spec import BackboneSpec, InputSpec

WHITE_LEVEL = 255


class Backbone(nn.Module):
    """Only a batch is ever upscaled, so a data set is stored at its own size."""

    def __init__(self, model: nn.Module, spec: InputSpec, dropout: float) -> None:
        super().__init__()
        assert spec.backbone
        is_image = len(spec.shape) == 3
        self.adapter = InputAdapter(spec, spec.backbone) if is_image else nn.Identity()
        self.model = model
        self.dropout = nn.Dropout(dropout)
        self.is_stochastic = spec.backbone.is_stochastic

    def forward(self, inputs: Tensor) -> Tensor:
        features: Tensor = self.dropout(self.model(self.adapter(inputs)))
        return features


class InputAdapter(nn.Module):
    """From the data set's size and normalization to the backbone's. Gray broadcasts to RGB."""

    def __init__(self, spec: InputSpec, backbone: BackboneSpec) -> None:
        super().__init__()
        scale, shift = torch.ones(1), torch.zeros(1)
        if backbone.mean and backbone.std:
            mean, std = torch.tensor(backbone.mean), torch.tensor(backbone.std)
            scale = torch.tensor(spec.std) / WHITE_LEVEL / std
            shift = (torch.tensor(spec.mean) / WHITE_LEVEL - mean) / std
        self._scale = nn.Buffer(scale.view(-1, 1, 1), persistent=False)
        self._shift = nn.Buffer(shift.view(-1, 1, 1), persistent=False)
        self._image_size = backbone.image_size

    def forward(self, images: Tensor) -> Tensor:
        images = torch.addcmul(self._shift, images.float(), self._scale)
        size = self._image_size
        if size and images.shape[2:] != (size, size):
            images = F.interpolate(_crop_center_square(images), size, mode="bicubic")
        return images.contiguous(memory_format=torch.channels_last)


def _crop_center_square(images: Tensor) -> Tensor:
    height, width = images.shape[2:]
    side = min(height, width)
    top, left = (height - side) // 2, (width - side) // 2
    return images[:, :, top : top + side, left : left + side]
