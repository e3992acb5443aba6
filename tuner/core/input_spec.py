"""The input shape, classes and normalization that data, models and training agree on."""

import math

from pydantic import BaseModel, PositiveFloat, PositiveInt


class WhiteLevels(BaseModel, frozen=True):
    """The pixel value that means white, in arrays of floats and in arrays of integers."""

    floating: int = 1
    integer: int = 255


class BackboneSpec(BaseModel, frozen=True):
    """What a timm model or a user's model expects. The network converts its inputs to this.

    `mean` and `std` are for pixels of 0…1. None keeps the size, or the data set's normalization.
    """

    image_size: PositiveInt | None = None
    mean: list[float] | None = None
    std: list[PositiveFloat] | None = None
    # The file of a user's factory and then the sibling modules that it imports, by relative path.
    sources: dict[str, str] = {}
    # Both are measured by a forward pass. Until then, `feature_count` is a placeholder.
    feature_count: int = 1
    is_stochastic: bool = False

    def get_input_shape(self, stored_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of one converted input, channels first."""
        if len(stored_shape) != 3:
            return stored_shape
        height, width, channel_count = stored_shape
        channel_count = max(channel_count, len(self.mean or ()))
        return channel_count, self.image_size or height, self.image_size or width


class InputSpec(BaseModel):
    """What a network expects: every input, OOD or not, is normalized as the training set is.

    `white_levels` differs from its default only if the training images were an array with another
    range, such as floats in 0…255.
    """

    shape: tuple[int, ...]
    classes: list[str]
    mean: list[float]
    std: list[float]
    white_levels: WhiteLevels = WhiteLevels()
    backbone: BackboneSpec | None = None
    # If the rows are the features of a frozen backbone: the images that it computes them from.
    images: "InputSpec | None" = None

    @property
    def source(self) -> "InputSpec":
        """The inputs as a user gives them."""
        return self.images or self

    @property
    def network_pixel_count(self) -> int:
        """The pixels of one row after the network has resized it, or a vector's features."""
        if self.backbone and self.backbone.image_size:
            return self.backbone.image_size**2
        return math.prod(self.shape[:2])
