"""The `model` section of a study file or an exported config."""

import re
from typing import Annotated, Any, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from tuner.config.fields import NonNegativeInt, Number, Section, parse_boolean
from tuner.config.paths import PathResolver
from tuner.errors import truncate_text

TIMM_PREFIX = "timm/"
FACTORY_PREFIX = "code/"
RESNET_NAME = "resnet18-32x32"
WIDE_RESNET_PATTERN = re.compile(r"wrn-(?P<depth>\d{1,4})-[1-9]\d?", re.ASCII)
MLP_PATTERN = re.compile(r"mlp(-[1-9]\d{0,4})?", re.ASCII)
# It has no colon, with which timm would read a repository or a directory.
PREFIXED_NAME_PATTERN = re.compile(r"(timm|code)/\w[\w.-]{0,99}", re.ASCII)
FROZEN_DROPOUT = 0.1


class Model(Section):
    name: str = "wrn-28-10"
    dropout: Annotated[Number, Field(ge=0, le=0.99)] = 0.25
    # Start from timm's published weights. By default, true for a timm model without `weights`.
    pretrained: bool = False
    # A local checkpoint to start from. It takes precedence over `pretrained`.
    weights: str | None = None
    freeze: bool = False
    # The hidden units of a frozen backbone's head. With 0, the head is linear.
    head_width: Annotated[NonNegativeInt, Field(le=2**16)] = 512

    @model_validator(mode="before")
    @classmethod
    def _add_defaults(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        name = str(value.get("name", ""))
        defaults: dict[str, Any] = {}
        if name.startswith(TIMM_PREFIX):
            defaults["pretrained"] = not value.get("weights")
        if parse_boolean(value.get("freeze")) is True:
            defaults["dropout"] = FROZEN_DROPOUT
        elif name.startswith((TIMM_PREFIX, FACTORY_PREFIX)) or name.lower() == RESNET_NAME:
            defaults["dropout"] = 0
        return defaults | value

    @field_validator("name")
    @classmethod
    def _normalize_name(cls, name: str) -> str:
        if PREFIXED_NAME_PATTERN.fullmatch(name):
            return name
        name = name.lower()
        if name == RESNET_NAME or MLP_PATTERN.fullmatch(name):
            return name
        match = WIDE_RESNET_PATTERN.fullmatch(name)
        if not match:
            raise ValueError(
                f"unknown network '{truncate_text(name)}'. Write wrn-DEPTH-WIDTH (wrn-28-10), "
                f"mlp-WIDTH, {RESNET_NAME}, timm/NAME, or code/NAME for the file NAME.py in 'code'."
            )
        depth = int(match["depth"])
        if depth < 10 or depth % 6 != 4:
            raise ValueError("a WideResNet's depth is 6n + 4. Use 10, 16, 22, 28, 34, 40…")
        return name

    @field_validator("weights")
    @classmethod
    def _resolve_weights(cls, path: str | None, info: ValidationInfo) -> str | None:
        resolver: PathResolver | None = info.context
        if not resolver or path is None:
            return path
        return resolver.resolve_data_path(path)

    @model_validator(mode="after")
    def _check_initialization(self) -> Self:
        if self.pretrained and not self.timm_name:
            raise ValueError(
                f"'pretrained' needs a timm/NAME model, and {self.name} has no published weights. "
                "Give a checkpoint in 'weights'."
            )
        if self.freeze and not (self.has_trained_weights or self.factory_name):
            raise ValueError("'freeze' would keep random weights. Set 'pretrained' or 'weights'.")
        if not self.freeze and self.head_width != Model.model_fields["head_width"].default:
            raise ValueError("'head_width' applies only to a frozen backbone. Set 'freeze'.")
        return self

    @property
    def timm_name(self) -> str | None:
        return self.name.removeprefix(TIMM_PREFIX) if self.name.startswith(TIMM_PREFIX) else None

    @property
    def factory_name(self) -> str | None:
        """The stem of the file in `code` that builds the model."""
        is_factory = self.name.startswith(FACTORY_PREFIX)
        return self.name.removeprefix(FACTORY_PREFIX) if is_factory else None

    @property
    def resizes_inputs(self) -> bool:
        """Whether the network converts images to its own size and normalization."""
        return bool(self.timm_name or self.factory_name)

    @property
    def has_trained_weights(self) -> bool:
        return self.pretrained or self.weights is not None

    @property
    def is_backbone(self) -> bool:
        """Whether the driver must load weights or code before any trial."""
        return self.resizes_inputs or self.has_trained_weights
