"""`model.weights`: reads a local checkpoint, and matches its tensors with a network's."""

import pickle
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from tuner.errors import BadInput
from tuner.redaction import format_one_line

# Arrays, since Ray's object store shares them between processes without a copy.
type Weights = Mapping[str, np.ndarray]

# The keys under which training scripts nest a state dict.
CONTAINER_KEYS = ("state_dict", "model_state_dict", "model", "net")
# From DistributedDataParallel and torch.compile, and from an exported model's `Network`.
WRAPPER_PREFIXES = ("module.", "_orig_mod.", "module.", "body.model.", "body.")
# The names of a classifier, and of an objective's extra heads.
HEAD_NAMES = ("head", "fc", "classifier", "linear", "last_linear", "own")


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Return its tensors, without the prefixes that wrappers add to their names."""
    content: Any
    try:
        if path.suffix == ".safetensors":
            content = safetensors.torch.load_file(path)
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise BadInput(
            "is not a file of tensors alone, and loading other objects could execute code. Save "
            "the model's state_dict() with safetensors or torch.save."
        ) from None
    except Exception as error:  # A damaged file raises anything from EOFError to IndexError.
        raise BadInput(
            f"cannot be read ({type(error).__name__}: {format_one_line(error, 200)}). Give a "
            ".safetensors file, or a state dict from torch.save."
        ) from None
    for key in CONTAINER_KEYS:
        if isinstance(content, dict) and isinstance(content.get(key), dict):
            content = content[key]
    if not isinstance(content, dict):
        raise BadInput(f"holds a {type(content).__name__}. Save the model's state_dict().")
    return {
        _remove_wrapper_prefixes(str(name)): value
        for name, value in content.items()
        if isinstance(value, Tensor)
    }


def select_weights(checkpoint: Mapping[str, Tensor], module: nn.Module) -> dict[str, Tensor]:
    """Return a state dict for `module`. Only a classifier's tensors may be left over."""
    expected = module.state_dict()
    # Older checkpoints lack BatchNorm's counter, which affects no output.
    counters = {name: value for name, value in expected.items() if "num_batches_tracked" in name}
    tensors = counters | dict(checkpoint)
    missing_names = [name for name in expected if name not in tensors]
    unexpected_names = [name for name in tensors if name not in expected and not _is_head(name)]
    problems = []
    if missing_names:
        problems.append(f"it lacks {_format_names(missing_names)}")
    if unexpected_names:
        problems.append(f"the model has no {_format_names(unexpected_names)}")
    for name, value in expected.items():
        if name in tensors and tensors[name].shape != value.shape:
            shape, expected_shape = tuple(tensors[name].shape), tuple(value.shape)
            problems.append(f"'{name}' has shape {shape}, but the model's has {expected_shape}")
            break
    if problems:
        raise BadInput(
            f"does not fit the model: {'; '.join(problems)}. Check model.name and data.image_size."
        )
    for name in expected:
        if not tensors[name].isfinite().all():
            raise BadInput(f"'{name}' holds NaN or infinite values. Give another checkpoint.")
    return {name: tensors[name] for name in expected}


def find_classifier(checkpoint: Mapping[str, Tensor], head: nn.Linear) -> dict[str, Tensor] | None:
    """Return a state dict for `head`, if the checkpoint has a classifier of its shape."""
    for name, weight in checkpoint.items():
        bias = checkpoint.get(name.removesuffix("weight") + "bias")
        is_classifier = _is_head(name) and not name.startswith("own.")
        if is_classifier and weight.shape == head.weight.shape and bias is not None:
            return {"weight": weight, "bias": bias}
    return None


def convert_to_arrays(module: nn.Module, prefix: str) -> dict[str, np.ndarray]:
    state = module.state_dict(prefix=prefix)
    return {name: value.contiguous().numpy() for name, value in state.items()}


def convert_to_tensors(weights: Weights, prefix: str = "") -> dict[str, Tensor]:
    """The tensors are copies, since an array in Ray's object store is read-only."""
    return {name.removeprefix(prefix): torch.tensor(array) for name, array in weights.items()}


def _remove_wrapper_prefixes(name: str) -> str:
    for prefix in WRAPPER_PREFIXES:
        name = name.removeprefix(prefix)
    return name


def _is_head(name: str) -> bool:
    return name.partition(".")[0] in HEAD_NAMES


def _format_names(names: Collection[str]) -> str:
    first_name = next(iter(names))
    return f"'{first_name}'" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
