"""An exported model's files, and the network that they describe. None contains code."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
import safetensors.torch
from pydantic import BaseModel
from torch import Tensor

import objectives
from objectives import Network, Objective
from tuner.config.recipe import Model
from tuner.core.input_spec import InputSpec
from tuner.models import registry

METADATA_FILE = "detector.json"
WEIGHTS_FILE = "weights.safetensors"
# The state of the post-hoc detector that is the model's score, if one is.
DETECTOR_FILE = "posthoc.safetensors"


class ModelMetadata(BaseModel):
    """The content of `METADATA_FILE`. The field names are stored keys.

    In format 1, the score `confidence` is minus the largest softmax, the threshold is a quantile
    of the validation scores, and the fields that have defaults are absent.
    """

    format: Literal[1, 2]
    model: Model
    inputs: InputSpec
    precision: str
    # The built-in objective that builds and predicts as the trained one does, if there is one.
    objective: str | None
    values: dict[str, float | str]
    embedding_sizes: list[int]
    score: str
    # An input is OOD if its score is above this. None means too few calibration inputs.
    threshold: float | None
    calibration_count: int | None = None
    negative_slope: float = 0
    # The tuned settings, if `score` is a post-hoc detector.
    detector_settings: dict[str, float] | None = None


def serialize_model(metadata: ModelMetadata, network: Network) -> dict[str, bytes]:
    return {
        METADATA_FILE: metadata.model_dump_json(indent=2).encode(),
        WEIGHTS_FILE: serialize_tensors(network.state_dict()),
    }


def serialize_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    return safetensors.torch.save({name: value.contiguous() for name, value in tensors.items()})


def restore_network(
    metadata: ModelMetadata, weights: Mapping[str, Tensor]
) -> tuple[Network, Objective]:
    """Rebuild the network on the CPU, with the built-in objective that `metadata` names."""
    assert metadata.objective
    objective_class = objectives.get_builtin_objectives()[metadata.objective]
    objective = objective_class(
        objective_class.resolve_values(metadata.values, len(metadata.embedding_sizes))
    )
    spec = metadata.inputs
    network = registry.build_network(
        metadata.model, spec, objective.batch_norm, metadata.negative_slope
    )
    # The default `predict` does not read `network.own`, which may be a user's module.
    if overrides_predict(objective_class):
        shapes = [(len(spec.classes), size) for size in metadata.embedding_sizes]
        placeholders = [np.zeros(shape, np.float32) for shape in shapes]
        registry.equip_network(network, objective, spec, placeholders)
    network.load_state_dict({name: weights[name] for name in network.state_dict()})
    return network, objective


def overrides_predict(objective_class: type[Objective]) -> bool:
    return objective_class.predict is not Objective.predict
