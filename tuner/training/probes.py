"""Short disposable training runs, which compare and time step modes."""

import contextlib
import math
import random
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tuner.config.recipe import Recipe
from tuner.data.loaders import DeviceData
from tuner.models.dropout import ReluDropout
from tuner.training.step import StepMode, TrainStep
from tuner.training.streams import create_stream

# Small, so that no probe diverges, and rounding differences do not compound.
PROBE_LEARNING_RATE = 1e-4
# The progress before and after each step, for the objective's hooks.
PROBE_PROGRESS = 0.25, 0.2501
COMPARED_STEP_COUNT = 4
TIMED_SECONDS = 0.1
# Relative errors.
TOLERANCES = {"losses": 0.02, "gradients": 0.02, "buffers": 0.05, "update size": 0.1}
# A floor for fp32, where cuDNN's algorithms differ by far more than the machine epsilon.
MIN_EPSILON = 2**-10


class ProbeResult(NamedTuple):
    """`quantities` has a flat tensor for each key of `TOLERANCES`."""

    quantities: dict[str, Tensor]
    mode: StepMode


class Reference(NamedTuple):
    result: ProbeResult
    tolerances: dict[str, float]


def create_probe(recipe: Recipe, data: DeviceData, mode: StepMode) -> TrainStep:
    stream = create_stream(data.device)
    with stream.activate():
        step = TrainStep(recipe.replace_values({"lr": PROBE_LEARNING_RATE}), data, stream, seed=0)
        step.mode = mode
        step.start_epoch(seed=0)
    return step


def run_probe(step: TrainStep) -> ProbeResult:
    """Train a few steps. Every probe gets the same batches and the same random numbers."""
    dropouts = [module for module in step.network.modules() if isinstance(module, ReluDropout)]
    for dropout in dropouts:
        dropout.matches_compiled = True
    with step.stream.activate(), _seed_host_rng():
        weights = list(step.network.parameters())
        initial_weights = _flatten(weights)
        losses = []
        for _ in range(COMPARED_STEP_COUNT):
            step.loss_sum.zero_()
            step.run(*PROBE_PROGRESS)
            losses.append(step.loss_sum.clone())
        states = [step.optimizer.state[weight] for weight in weights]
        moments = [state.get("momentum_buffer", state.get("exp_avg")) for state in states]
        buffers = [buffer for buffer in step.network.buffers() if buffer.is_floating_point()]
        quantities = {
            "losses": _flatten(losses),
            "gradients": _flatten(moments),
            "buffers": _flatten(buffers),
            "update size": (_flatten(weights) - initial_weights).norm(),
        }
    step.stream.synchronize()
    for dropout in dropouts:
        dropout.matches_compiled = False
    return ProbeResult(quantities, step.mode)


def compute_reference(recipe: Recipe, data: DeviceData) -> Reference:
    """The eager result, with tolerances from a second one whose weights have rounding noise.

    Rounding alone switches some ReLUs, which moves the bf16 gradients of WRN-28-10 by 30%, so no
    fixed tolerance suits every network.
    """
    result = run_probe(create_probe(recipe, data, StepMode()))
    noisy_probe = create_probe(recipe, data, StepMode())
    noise_scale = max(torch.finfo(data.device.dtype).eps, MIN_EPSILON) / 2
    generator = torch.Generator(data.device.torch_device).manual_seed(0)
    with noisy_probe.stream.activate(), torch.no_grad():
        for weight in noisy_probe.network.parameters():
            weight.mul_(torch.empty_like(weight).normal_(1, noise_scale, generator=generator))
    noise = compute_errors(run_probe(noisy_probe), result)["gradients"]
    gradient_tolerance = TOLERANCES["gradients"] + noise
    return Reference(result, TOLERANCES | {"gradients": gradient_tolerance})


def compute_errors(actual: ProbeResult, expected: ProbeResult) -> dict[str, float]:
    """The relative error of each quantity; NaN if either is not finite."""
    errors = {}
    for name, reference in expected.quantities.items():
        difference = actual.quantities[name] - reference
        errors[name] = float(difference.norm() / reference.norm().clamp(min=1e-12))
    return errors


def find_mismatch(actual: ProbeResult, reference: Reference) -> str | None:
    for name, error in compute_errors(actual, reference.result).items():
        if math.isnan(error) or error > reference.tolerances[name]:
            return f"it differs from the eager step by {error:.1%} in its {name}"
    return None


def measure_step_seconds(steps: Sequence[TrainStep]) -> float:
    """The time for one step, while all of `steps` train concurrently."""

    def time_rounds(round_count: int) -> float:
        start = time.perf_counter()
        for step in [*steps] * round_count:
            with step.stream.activate():
                step.run(*PROBE_PROGRESS)
        for step in steps:
            step.stream.synchronize()
        return (time.perf_counter() - start) / round_count

    time_rounds(2)  # A new probe compiles in its first step, and captures in its second.
    round_count = math.ceil(TIMED_SECONDS / time_rounds(1))
    return time_rounds(round_count) / len(steps)


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    if not tensors:
        return torch.zeros(0)
    return torch.cat([tensor.detach().float().flatten() for tensor in tensors])


@contextlib.contextmanager
def _seed_host_rng() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
