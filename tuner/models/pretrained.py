"""What the driver does for a backbone before any trial: describe it, test it, load its weights."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from objectives import Network
from tuner.config import plugins
from tuner.config.model import Model
from tuner.config.recipe import Setup
from tuner.core.input_spec import BackboneSpec, InputSpec
from tuner.errors import BadInput, prefix_errors
from tuner.hashing import compute_digest
from tuner.models import factories, registry, weights
from tuner.models.backbone import Backbone
from tuner.models.dropout import enable_dropout
from tuner.redaction import format_one_line

PROBE_ROW_COUNT = 2


@dataclass(frozen=True)
class LoadedModel:
    spec: InputSpec
    # By their names in a `Network`. Empty for a model that each trial initializes randomly.
    weights: dict[str, np.ndarray]
    feature_count: int
    # Of the model's source, weights and image size. It is equal on every machine.
    fingerprint: str


def describe_backbone(setup: Setup) -> BackboneSpec | None:
    """This needs no data, so an unknown model is reported before any is read."""
    model, image_size = setup.model, setup.data.image_size
    if model.timm_name:
        timm_models = registry.import_timm_models()
        backbone: BackboneSpec = timm_models.describe_model(model.timm_name, image_size)
        return backbone
    if not model.factory_name:
        return None
    if not setup.factory_path:
        raise BadInput(
            f"model.name: {model.name} needs the file {model.factory_name}.py. List it in 'code', "
            "and give --run-code to 'check'."
        )
    return factories.describe_model(Path(setup.factory_path), image_size)


def load_model(model: Model, spec: InputSpec, on_message: Callable[[str], None]) -> LoadedModel:
    """`spec.backbone` is the result of `describe_backbone`."""
    with torch.random.fork_rng(devices=[]), _translate_model_errors(model, spec):
        torch.manual_seed(0)
        network = registry.build_network(model.model_copy(update={"dropout": 0}), spec)
        if spec.backbone:
            feature_count, is_stochastic = _probe_body(network.body, spec)
            measured = {"feature_count": feature_count, "is_stochastic": is_stochastic}
            spec = spec.model_copy(update={"backbone": spec.backbone.model_copy(update=measured)})
            network = Network(network.body, feature_count, len(spec.classes))
    arrays = {}
    if model.weights:
        with prefix_errors(f"model.weights: {model.weights}"):
            checkpoint = weights.read_checkpoint(Path(model.weights))
            module = _unwrap_body(network)
            if model.timm_name:
                registry.import_timm_models().resize_position_embedding(checkpoint, module)
            module.load_state_dict(weights.select_weights(checkpoint, module))
        classifier = weights.find_classifier(checkpoint, network.head)
        if classifier and not model.freeze:
            on_message("model.weights has a classifier for as many classes, which starts the head.")
            network.head.load_state_dict(classifier)
            arrays = weights.convert_to_arrays(network.head, prefix="head.")
    elif model.pretrained:
        assert spec.backbone
        timm_models = registry.import_timm_models()
        with torch.random.fork_rng(devices=[]):
            state = timm_models.download_weights(model.timm_name, spec.backbone.image_size)
        _unwrap_body(network).load_state_dict(state)
    if model.has_trained_weights or model.freeze:
        arrays |= weights.convert_to_arrays(network.body, prefix="body.")
    fingerprint = _compute_fingerprint(model, spec, arrays)
    return LoadedModel(spec, arrays, network.head.in_features, fingerprint)


def _unwrap_body(network: Network) -> nn.Module:
    """Return the module whose parameter names a checkpoint has."""
    return network.body.model if isinstance(network.body, Backbone) else network.body


@torch.no_grad()
def _probe_body(body: nn.Module, spec: InputSpec) -> tuple[int, bool]:
    """Return the number of features, and whether MC-Dropout passes would draw random numbers."""
    inputs = torch.zeros(PROBE_ROW_COUNT, *spec.shape).movedim(-1, 1)
    enable_dropout(body)
    rng_state = torch.get_rng_state()
    features = body(inputs)
    if not isinstance(features, Tensor) or features.shape[:-1] != (PROBE_ROW_COUNT,):
        kind = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise BadInput(
            f"returns {kind} for {PROBE_ROW_COUNT} inputs. Return one tensor of shape N×features."
        )
    return features.shape[1], not torch.equal(rng_state, torch.get_rng_state())


@contextlib.contextmanager
def _translate_model_errors(model: Model, spec: InputSpec) -> Iterator[None]:
    with prefix_errors(f"model.name: {model.name}"):
        try:
            yield
        except BadInput:
            raise
        except Exception as error:
            shape = spec.backbone.get_input_shape(spec.shape) if spec.backbone else spec.shape
            raise BadInput(
                f"fails on inputs of shape {shape}, with {type(error).__name__}: "
                f"{format_one_line(error, 300)} (check the model and data.image_size)."
            ) from None


def _compute_fingerprint(model: Model, spec: InputSpec, arrays: dict[str, np.ndarray]) -> str:
    """Stores contain this digest, so it must not change."""
    content: dict[str, object] = {"name": model.name, "freeze": model.freeze}
    if model.timm_name:
        content["name"] = registry.import_timm_models().get_tagged_name(model.timm_name)
        content["pretrained"] = model.has_trained_weights
    if spec.backbone:
        content["image_size"] = spec.backbone.image_size
        content["code"] = plugins.compute_source_digest(spec.backbone.sources)
    if model.weights:
        with Path(model.weights).open("rb") as file:
            content["weights"] = hashlib.file_digest(file, "sha256").hexdigest()
    elif model.freeze and model.factory_name:
        # The factory may have read them from any file.
        digests = [hashlib.sha256(array.tobytes()).hexdigest() for array in arrays.values()]
        content["weights"] = digests
    return compute_digest(content)
