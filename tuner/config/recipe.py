"""A recipe: the complete configuration of one training run. An exported config is a recipe."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from tuner.config.catalog import DEFAULT_WEIGHT_DECAY, DETECTORS
from tuner.config.data import Data
from tuner.config.digests import MODEL_KEYS, TRAINING_KEYS
from tuner.config.dotted_keys import get_field, replace_fields
from tuner.config.fields import (
    Count,
    Name,
    NonNegativeInt,
    Number,
    Section,
    parse_boolean,
    wrap_in_list,
)
from tuner.config.metrics import MetricName
from tuner.config.model import Model
from tuner.config.paths import PathResolver
from tuner.config.values import Value, ValueField, parse_value
from tuner.config.yaml_io import dump_yaml
from tuner.errors import format_choices, truncate_text

FORMAT_VERSION = 1
# A shorter fine-tuning stage is split into this many partial epochs, so that it has rungs.
MIN_WARM_START_EPOCH_COUNT = 8
# The defaults of `training` for a model that does not start from random weights.
FROZEN_DEFAULTS = {
    "epochs": 10,
    "lr": 2e-3,
    "optimizer": "adamw",
    "crop": False,
    "mirror": False,
    # In bf16, a ViT's features differ by 3% between devices, which would shift the threshold.
    "precision": "fp32",
}
# The keys of `training` that have no effect on a frozen backbone's features.
UNFROZEN_KEYS = ("cutout", "color_jitter", "min_crop_area", "backbone_lr_scale")
FINE_TUNING_DEFAULTS = {
    "epochs": 10,
    "batch_size": 64,
    "lr": 1e-3,
    "optimizer": "adamw",
    "warmup": 0.1,
    "backbone_lr_scale": 0.1,
}


class WarmStart(Section):
    """A run's fine-tuning stage. Runs with one seed share the cross-entropy stage before it."""

    epochs: Count
    lr: Annotated[Number, Field(gt=0)]
    # The fraction of the training images in each of these epochs.
    fraction: Annotated[Number, Field(gt=0, le=1)] = 1


class Training(Section):
    """With `warm_start`, `epochs` and `lr` are those of the shared stage."""

    epochs: Count = 300
    batch_size: Annotated[NonNegativeInt, Field(ge=2)] = 128
    lr: Annotated[Number, Field(gt=0)] = 0.05
    momentum: Annotated[Number, Field(ge=0, lt=1)] = 0.9
    crop: bool = True
    mirror: bool = True
    outlier_batch_size: Count | None = None
    cutout: Annotated[Number, Field(ge=0, le=1)] = 0
    color_jitter: Annotated[Number, Field(ge=0, le=1)] = 0
    min_crop_area: Annotated[Number, Field(gt=0, le=1)] = 1
    optimizer: Literal["sgd", "adamw"] = "sgd"
    # The fraction of the run over which the learning rate rises linearly from 0.
    warmup: Annotated[Number, Field(ge=0, lt=1)] = 0
    # The learning rate of `network.body`, relative to that of the heads.
    backbone_lr_scale: Annotated[Number, Field(gt=0, le=1)] = 1
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    warm_start: WarmStart | None = None

    @field_validator("warm_start", mode="before")
    @classmethod
    def _add_warm_start_defaults(cls, value: Any, info: ValidationInfo) -> Any:
        value = parse_boolean(value)
        # `info.data` lacks the fields that failed validation.
        if value is False or "epochs" not in info.data or "lr" not in info.data:
            return None
        if value is True:
            value = {}
        if not isinstance(value, dict):
            return value
        defaults = {"lr": info.data["lr"]}
        if "epochs" not in value:
            full_epoch_count = info.data["epochs"] / 2
            defaults["epochs"] = max(MIN_WARM_START_EPOCH_COUNT, math.ceil(full_epoch_count))
            defaults["fraction"] = min(1, full_epoch_count / MIN_WARM_START_EPOCH_COUNT)
        return defaults | value

    def count_steps(self, image_count: int) -> int:
        """Return the steps per epoch. An incomplete last batch is dropped: it would scale sums."""
        fraction = self.warm_start.fraction if self.warm_start else 1
        return max(1, int(image_count * fraction) // self.batch_size)

    @property
    def own_stage(self) -> "Training | WarmStart":
        """The stage that a run does not share with other runs."""
        return self.warm_start or self


class Resources(Section):
    """The resources of one worker. Without `gpus`, it gets a GPU if the cluster has any."""

    cpus: Count = 1
    gpus: Annotated[Number, Field(ge=0, le=1)] | None = None
    parallel: Count | None = None
    # By default, 1 on a CPU, and as measured on a GPU.
    trials_per_worker: Annotated[Count, Field(le=16)] | None = None
    # By default, the step is compiled and captured on a GPU, if the run is long enough.
    compile: bool | None = None


class Setup(Section):
    """The fields that a study and its recipes have in common."""

    format: Literal[1] = 1
    name: Name
    data: Data
    model: Model = Model()
    training: Training = Field(default={}, validate_default=True)
    resources: Resources = Resources()
    # Python files, each with one plugin objective, or with the factory of the model `code/NAME`.
    code: list[str] | None = None
    # The post-hoc detectors to evaluate on winners and final runs.
    detectors: list[str] | None = None

    @property
    @abstractmethod
    def objective_names(self) -> list[str]: ...

    @property
    def plugin_names(self) -> list[str]:
        return [Path(path).stem for path in self.plugin_paths]

    @property
    def plugin_paths(self) -> list[str]:
        """The files of `code` that define objectives."""
        return [path for path in self.code or () if path != self.factory_path]

    @property
    def factory_path(self) -> str | None:
        """The file of `code` that defines the model."""
        paths = [path for path in self.code or () if Path(path).stem == self.model.factory_name]
        return paths[0] if paths else None

    def to_yaml(self) -> str:
        """Optional keys at their defaults are omitted, unless a backbone changes those defaults."""
        content = self.model_dump(mode="json", exclude_none=True)
        if not self.model.is_backbone:
            for name, listed_keys in {"model": MODEL_KEYS, "training": TRAINING_KEYS}.items():
                changed_values = getattr(self, name).model_dump(exclude_defaults=True)
                kept_keys = {*listed_keys, *changed_values}
                content[name] = {
                    key: each for key, each in content[name].items() if key in kept_keys
                }
        return dump_yaml(content)

    @field_validator("training", mode="before")
    @classmethod
    def _add_training_defaults(cls, value: Any, info: ValidationInfo) -> Any:
        model: Model | None = info.data.get("model")
        if not model or not isinstance(value, dict | None):
            return value
        if not (model.freeze or model.has_trained_weights):
            return value
        defaults = FROZEN_DEFAULTS if model.freeze else FINE_TUNING_DEFAULTS
        return defaults | (value or {})

    @model_validator(mode="after")
    def _check_frozen_training(self) -> Self:
        if not self.model.freeze:
            return self
        for key in UNFROZEN_KEYS:
            if getattr(self.training, key) != Training.model_fields[key].default:
                raise ValueError(
                    f"training.{key}: has no effect with model.freeze, since each image's features "
                    "are computed once. Remove one of the two."
                )
        return self

    @field_validator("format", mode="before")
    @classmethod
    def _check_format(cls, value: Any) -> int:
        if str(value) != str(FORMAT_VERSION):
            raise ValueError(
                f"this release reads format {FORMAT_VERSION}, not {truncate_text(str(value))}. "
                "Upgrade ood-tuner."
            )
        return FORMAT_VERSION

    @field_validator("detectors", mode="before")
    @classmethod
    def _normalize_detectors(cls, value: Any) -> Any:
        value = parse_boolean(value)
        if value is True or (isinstance(value, str) and value.lower() == "all"):
            return list(DETECTORS)
        entries = wrap_in_list(value)
        if not isinstance(entries, list):
            return entries
        requested_names = [str(entry).lower() for entry in entries]
        for name in requested_names:
            if name not in DETECTORS:
                raise ValueError(
                    f"unknown detector '{truncate_text(name)}'. {format_choices(name, DETECTORS)} "
                    "Maximum softmax, energy and MC-Dropout are always scored."
                )
        return [name for name in DETECTORS if name in requested_names]

    @field_validator("code", mode="before")
    @classmethod
    def _wrap_code(cls, value: Any) -> Any:
        return wrap_in_list(value)

    @field_validator("code")
    @classmethod
    def _resolve_code(cls, paths: list[str] | None, info: ValidationInfo) -> list[str] | None:
        resolver: PathResolver | None = info.context
        if not resolver or not paths:
            return paths
        return [resolver.resolve_local_path(path) for path in paths]


class Recipe(Setup):
    objective: str
    parameters: Annotated[dict[str, ValueField], Field(fail_fast=True)]
    score: str = "entropy"
    # The validation metric that selects the best epoch. None means AUROC.
    metric: MetricName | None = None
    # The keys of `training` and `model` that a search replaced, each with the study's own value.
    study_values: dict[str, ValueField | None] | None = None
    seed: NonNegativeInt = 0
    source_run: str | None = None
    # The fingerprint of `source_run`'s training data. `train` refuses other data.
    source_data: str | None = None

    @property
    def objective_names(self) -> list[str]:
        return [self.objective]

    @property
    def values(self) -> dict[str, Value]:
        """The parameters, `lr` and `dropout`, and the keys of `study_values` that are set."""
        values = self.parameters | {"lr": self.training.own_stage.lr, "dropout": self.model.dropout}
        fields = {key: get_field(self, key) for key in self.study_values or ()}
        return values | {key: parse_value(each) for key, each in fields.items() if each is not None}

    def replace_values(self, values: Mapping[str, Value]) -> "Recipe":
        """A name with a dot, such as `training.batch_size`, is a key of the recipe."""
        merged = self.values | {name: parse_value(value) for name, value in values.items()}
        parameters = {name: value for name, value in merged.items() if "." not in name}
        stage = self.training.own_stage.model_copy(update={"lr": parameters.pop("lr")})
        training = stage
        if self.training.warm_start:
            training = self.training.model_copy(update={"warm_start": stage})
        model = self.model.model_copy(update={"dropout": parameters.pop("dropout")})
        recipe = self.model_copy(
            update={"parameters": parameters, "training": training, "model": model}
        )
        fields = {key: merged[key] for key in values if "." in key}
        if not fields:
            return recipe
        study_values = {key: get_field(self, key) for key in fields} | (self.study_values or {})
        return replace_fields(recipe, {**fields, "study_values": study_values})

    def restore_study_values(self) -> "Recipe":
        return replace_fields(self, self.study_values or {})

    @property
    def pretraining_recipe(self) -> "Recipe | None":
        """The recipe of a warm start's shared stage."""
        if not self.training.warm_start:
            return None
        return self.model_copy(
            update={
                "objective": "cross_entropy",
                "parameters": {"weight_decay": DEFAULT_WEIGHT_DECAY},
                "training": self.training.model_copy(update={"warm_start": None}),
                "source_run": None,
                "code": [self.factory_path] if self.factory_path else None,
                "score": "entropy",
                "metric": None,
                "study_values": None,
            }
        )
