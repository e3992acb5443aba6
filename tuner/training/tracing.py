"""Whether an objective's loss can be replayed from a CUDA graph.

A graph repeats kernels and skips Python. A loss that counts its calls or draws from `random` is
captured without an error, and is then wrong. So the loss is traced first: it must be the same
graph, of the same tensors, at every call.
"""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from objectives import Batch, Network, Objective
from tuner.device import is_out_of_memory
from tuner.redaction import format_one_line
from tuner.training.step import TrainStep, configure_dynamo

TRACED_CALL_COUNT = 3


def find_capture_incompatibility(step: TrainStep) -> str | None:
    """Return why the loss cannot be captured, or None. `step` must not be trained afterwards."""
    reason = _find_stateful_hook(type(step.objective)) or _find_gradient_hook(step.network)
    if reason:
        return reason
    with step.stream.activate():
        try:
            reason = _find_python_dependency(step) or _find_host_operation(step)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            summary = format_one_line(str(error).partition("\n")[0], 200)
            reason = f"its loss is not one graph without synchronisation ({summary})"
    step.stream.synchronize()
    return reason


def _find_stateful_hook(objective: type[Objective]) -> str | None:
    """A hook can change state late in a run, which no trace of the first steps would show."""
    for hook in "rate", "after_step", "predict":
        owner = next(base for base in objective.__mro__ if hook in vars(base))
        if not vars(owner).get("stateless_hooks"):
            return f"its '{hook}' may change what its loss reads, and 'stateless_hooks' is not set"
    return None


def _find_gradient_hook(network: Network) -> str | None:
    """These run in the backward pass, outside the trace. Torch has no public way to list them."""
    registries = "_backward_hooks", "_backward_pre_hooks", "_post_accumulate_grad_hooks"
    owners = [*network.modules(), *network.parameters()]
    if any(getattr(owner, registry, None) for owner in owners for registry in registries):
        return "its network has a gradient hook"
    return None


def _find_python_dependency(step: TrainStep) -> str | None:
    batch = step.sampler.sample_batch()
    graphs, calls = _trace_loss(step, batch)
    if len(graphs) != 1 or list(map(id, calls[0])) != list(map(id, calls[-1])):
        return "its loss reads Python state that changes between steps"
    return _find_host_value(graphs[0], batch.images.device)


def _find_host_operation(step: TrainStep) -> str | None:
    """Some operators wait for the GPU internally, such as `torch.linalg.inv`, and raise here. In
    a capture they would be a CUDA error, after which torch's allocator no longer frees its cache.
    """
    rng_state = _get_host_rng_state()
    step.update_weights()
    if _get_host_rng_state() != rng_state:
        return "its loss draws from Python's or NumPy's random generator"
    with step.stream.forbid_synchronization():
        step.update_weights()
    return None


def _get_host_rng_state() -> tuple[object, ...]:
    _, key, *position = np.random.get_state()
    return random.getstate(), list(key), position


def _trace_loss(
    step: TrainStep, batch: Batch
) -> tuple[list[fx.GraphModule], list[tuple[Any, ...]]]:
    """Return each graph that was traced, and the inputs of each call."""
    graphs: list[fx.GraphModule] = []
    calls: list[tuple[Any, ...]] = []

    def record_graph(graph: fx.GraphModule, example_inputs: object) -> Callable[..., Any]:
        def record_call(*inputs: Any) -> Any:
            calls.append(inputs)
            return graph(*inputs)

        graphs.append(graph)
        return record_call

    configure_dynamo()
    loss = torch.compile(step.objective.loss, backend=record_graph, fullgraph=True, dynamic=False)
    values = step.objective.values
    # As tensors, so that a branch on a value fails the trace, and the result holds for all trials.
    step.objective.values = {
        name: torch.full((), value, device=batch.images.device)
        if isinstance(value, float)
        else value
        for name, value in values.items()
    }
    # A term's first `log` registers its name, which would count as changing Python state.
    step.objective.term_logger = None
    for _ in range(TRACED_CALL_COUNT):
        loss(step.network, batch)
    step.objective.term_logger = step.loss_terms.add_value
    step.objective.values = values
    # Dynamo's cache keeps `record_call` alive, which must not keep the network alive.
    recorded_calls = calls.copy()
    calls.clear()
    return graphs, recorded_calls


def _find_host_value(graph: fx.GraphModule, device: torch.device) -> str | None:
    for node in graph.graph.nodes:
        value = node.meta.get("example_value")
        scalars = value.shape if isinstance(value, Tensor) else [value]
        if any(isinstance(each, torch.SymInt | torch.SymFloat | torch.SymBool) for each in scalars):
            return "its loss reads a tensor's value on the host"
        if isinstance(value, Tensor) and value.device.type != device.type:
            return f"its loss computes a tensor on {value.device.type}, not on {device.type}"
    return None
