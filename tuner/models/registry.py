"""Builds a network from a model's name, such as `wrn-28-10`."""

from collections.abc import Sequence
from types import ModuleType

import numpy as np
import torch

from objectives import Network, Objective, Problem
from tuner.config.model import RESNET_NAME, Model
from tuner.core.input_spec import InputSpec
from tuner.device import Device
from tuner.models import factories
from tuner.models.backbone import Backbone
from tuner.models.base import Architecture, Body, BodyOptions
from tuner.models.mlp import build_hidden_layer, build_mlp
from tuner.models.resnet import build_resnet
from tuner.models.weights import Weights, convert_to_tensors
from tuner.models.wide_resnet import build_wide_resnet

# By the prefix of the model's name.
ARCHITECTURES: dict[str, Architecture] = {"wrn": build_wide_resnet, "mlp": build_mlp}


def build_network(
    model: Model, spec: InputSpec, batch_norm: bool = True, negative_slope: float = 0.0
) -> Network:
    """The weights are random. If `spec` is that of frozen features, this is only the head."""
    options = BodyOptions(spec.shape, model.dropout, batch_norm, negative_slope)
    body = _build_body(model, spec, options)
    network = Network(body.module, body.feature_count, len(spec.classes))
    return network.to(memory_format=torch.channels_last)


def import_timm_models() -> ModuleType:
    """Importing timm takes seconds, which only a study with a timm model should cost."""
    from tuner.models import timm_models

    return timm_models


def _build_body(model: Model, spec: InputSpec, options: BodyOptions) -> Body:
    if spec.images:
        return build_hidden_layer(model.head_width, options)
    if model.name == RESNET_NAME:
        return build_resnet(options)
    if not model.resizes_inputs:
        prefix, *sizes = model.name.split("-")
        return ARCHITECTURES[prefix](tuple(map(int, sizes)), options)
    backbone = spec.backbone
    assert backbone
    if model.timm_name:
        module = import_timm_models().create_model(model.timm_name, backbone.image_size)
    else:
        module = factories.create_model(backbone, spec.shape)
    return Body(Backbone(module, spec, model.dropout), backbone.feature_count)


def equip_network(
    network: Network,
    objective: Objective,
    spec: InputSpec,
    embeddings: Sequence[np.ndarray],
    step_count: int = 0,
) -> None:
    """Add the objective's heads and buffers, as `network.own`."""
    channels_first_shape = (spec.shape[-1], *spec.shape[:-1])
    tensors = [torch.tensor(embedding) for embedding in embeddings]
    own_module = objective.equip(network, Problem(channels_first_shape, tensors, step_count))
    if own_module is not None:
        network.own = own_module


def move_network(network: Network, device: Device) -> Network:
    network.precision = device.dtype
    return network.to(device.torch_device)


def build_training_network(
    model: Model,
    spec: InputSpec,
    objective: Objective,
    embeddings: Sequence[np.ndarray],
    device: Device,
    step_count: int = 0,
    pretrained_weights: Weights | None = None,
) -> Network:
    factories.trust_code(spec.backbone)
    network = build_network(model, spec, objective.batch_norm, objective.negative_slope)
    # A frozen backbone is not part of the network.
    if pretrained_weights and not spec.images:
        network.load_state_dict(network.state_dict() | convert_to_tensors(pretrained_weights))
    equip_network(network, objective, spec, embeddings, step_count)
    return move_network(network, device)
