"""Describes a trained network for export, and checks that the description reproduces it.

A model is loaded without the user's code, so a user's objective is stored as a built-in one.
"""

from collections.abc import Sequence

import numpy as np
import torch

import objectives
from objectives import Network, Objective
from tuner.config import plugins
from tuner.config.objective_names import strip_label
from tuner.config.recipe import Recipe
from tuner.core.input_spec import InputSpec
from tuner.device import Device
from tuner.errors import BadInput
from tuner.evaluation.model_format import ModelMetadata, overrides_predict, restore_network
from tuner.evaluation.threshold import compute_threshold
from tuner.models import registry

PROBE_ROW_COUNT = 4
# Relative to the largest logit. Both networks run the same kernels, so they should be equal.
PROBE_TOLERANCE = 1e-3


def create_metadata(
    recipe: Recipe,
    spec: InputSpec,
    embeddings: Sequence[np.ndarray],
    network: Network,
    objective: Objective,
    calibration_scores: np.ndarray,
) -> ModelMetadata:
    """Its `objective` is None if only the user's code reproduces the network's outputs."""
    metadata = ModelMetadata(
        format=2,
        model=recipe.model,
        inputs=spec,
        precision=recipe.training.precision,
        objective=_find_compatible_builtin(type(objective)),
        values=recipe.values,
        embedding_sizes=[embedding.shape[1] for embedding in embeddings],
        score=recipe.score,
        threshold=compute_threshold(calibration_scores),
        calibration_count=len(calibration_scores),
        negative_slope=objective.negative_slope,
    )
    is_builtin = strip_label(recipe.objective) in objectives.get_builtin_objectives()
    if metadata.objective and not is_builtin and not _is_restorable(metadata, network):
        metadata.objective = None
    return metadata


def check_exportable(recipe: Recipe, spec: InputSpec, embeddings: Sequence[np.ndarray]) -> None:
    """Raise `BadInput` if the objective's `equip` changes the network's forward pass.

    An objective with its own `predict` is exempt: its model needs the user's code in any case.
    """
    objective_class = plugins.get_objective(recipe.objective)
    if objective_class.equip in {
        builtin.equip for builtin in objectives.get_builtin_objectives().values()
    }:
        return
    if overrides_predict(objective_class):
        return
    objective = objective_class(objective_class.resolve_values(recipe.values, len(embeddings)))
    device = Device(torch.device("cpu"), torch.float32)
    try:
        with torch.random.fork_rng(devices=[]):
            network = registry.build_training_network(
                recipe.model, spec, objective, embeddings, device
            )
    except Exception:
        # It may need the worker's GPU. Any other error recurs there, and is reported as a trial's.
        return
    if not create_metadata(recipe, spec, embeddings, network, objective, np.zeros(0)).objective:
        raise BadInput(
            f"{recipe.objective}: 'equip' changes model.body or model.head, so its exported model "
            "could not be loaded. Return extra layers from 'equip' instead, or override 'predict' "
            "to search without a loadable model."
        )


def _find_compatible_builtin(objective_class: type[Objective]) -> str | None:
    """Return the name of a built-in objective with the same inference, preferably its own."""
    attributes = ["predict", "batch_norm"]
    if overrides_predict(objective_class):
        attributes.append("equip")
    compatible_name = None
    for name, builtin in objectives.get_builtin_objectives().items():
        if builtin is objective_class:
            return name
        if all(getattr(builtin, key) == getattr(objective_class, key) for key in attributes):
            compatible_name = compatible_name or name
    return compatible_name


@torch.no_grad()
def _is_restorable(metadata: ModelMetadata, network: Network) -> bool:
    """Whether the network that loading would build has the same weights and logits."""
    weights = network.state_dict()
    try:
        with torch.random.fork_rng(devices=[]):
            restored, _ = restore_network(metadata, weights)
    except (KeyError, RuntimeError):
        return False
    extra_names = weights.keys() - restored.state_dict().keys()
    if not all(name.startswith("own.") for name in extra_names):
        return False
    device = Device(next(network.parameters()).device, network.precision)
    registry.move_network(restored, device)
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(PROBE_ROW_COUNT, *metadata.inputs.shape, generator=generator)
    inputs = inputs.movedim(-1, 1).to(device.torch_device)
    expected, actual = network.eval()(inputs), restored.eval()(inputs)
    return bool((actual - expected).abs().max() <= PROBE_TOLERANCE * expected.abs().max())
