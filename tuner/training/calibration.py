"""Selects a recipe's step mode, and how many such trials share the device, by measuring both."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

import torch

from tuner.config import plugins
from tuner.config.recipe import Recipe
from tuner.data.loaders import DeviceData
from tuner.device import is_out_of_memory
from tuner.training import probes
from tuner.training.step import StepMode, describe_failure
from tuner.training.streams import create_stream
from tuner.training.tracing import find_capture_incompatibility

# A mode is tried if the steps would otherwise take this long. Each saves about a third of the
# time or more; tracing and capture cost about 3 s, and compiling with an empty cache about 30 s.
MIN_SECONDS_TO_CAPTURE = 8
MIN_SECONDS_TO_COMPILE = 90
SHORT_RUN_REASON = "the run is too short to amortize a faster mode"

MAX_TRIALS_PER_GPU = 8
# The trial count is doubled while that multiplies the throughput by at least this.
MIN_SHARING_GAIN = 1.03
MAX_MEMORY_FRACTION = 0.8
# Beside its step, a trial holds its best weights, a checkpoint snapshot and a weight average.
EXTRA_WEIGHT_COPIES = 6


@dataclass(frozen=True)
class Calibration:
    """`step_seconds` is for one trial alone; `shared_step_seconds`, for `trial_limit` trials."""

    mode: StepMode
    trial_limit: int
    step_seconds: float = 0.0
    shared_step_seconds: float = 0.0
    trial_bytes: int = 0


def get_calibration_key(recipe: Recipe) -> Hashable:
    """On one worker, recipes with equal keys, data and `structural_values` share a calibration."""
    model, training = recipe.model, recipe.training
    network_key = model.name, model.head_width, model.dropout > 0
    batch_key = training.batch_size, training.outlier_batch_size, training.precision
    return recipe.objective, network_key, batch_key, training.optimizer


def count_epochs_of_batch_shape(recipe: Recipe, epochs_by_objective: Mapping[str, int]) -> int:
    """The epochs that a compilation for `recipe` would serve, and at least those of one trial."""
    uses_outliers = plugins.get_objective(recipe.objective).uses_outliers
    epoch_count = sum(
        epochs
        for name, epochs in epochs_by_objective.items()
        if plugins.get_objective(name).uses_outliers == uses_outliers
    )
    return max(epoch_count, recipe.training.own_stage.epochs)


def calibrate(recipe: Recipe, data: DeviceData, step_count: int) -> Calibration:
    """`step_count` is how many steps the worker expects to train with this batch shape."""
    device = data.device
    device.release_memory()  # This also waits for other trials, which would distort the timings.
    mode = select_step_mode(recipe, data, step_count)
    if device.is_cuda:
        device.release_memory()
        calibration = _measure_sharing(recipe, data, mode)
    else:
        calibration = Calibration(mode, recipe.resources.trials_per_worker or 1)
    device.release_memory()
    return calibration


def select_step_mode(recipe: Recipe, data: DeviceData, step_count: int) -> StepMode:
    """The fastest mode that amortizes its cost, and whose first steps match the eager ones."""
    setting = recipe.resources.compile
    supports_capture = create_stream(data.device).supports_capture
    if setting is False or (setting is None and not supports_capture):
        return StepMode()
    if not plugins.get_objective(recipe.objective).compiles:
        return StepMode(reason="the objective sets 'compiles' to False")

    is_forced = setting is True
    mode, reasons = StepMode(), []
    seconds = step_count * _measure_mode(recipe, data, mode)
    if not is_forced and seconds < MIN_SECONDS_TO_CAPTURE:
        return StepMode(reason=SHORT_RUN_REASON)
    reference = probes.compute_reference(recipe, data)

    if supports_capture:
        captured_mode = StepMode(captured=True)
        failure = find_capture_incompatibility(probes.create_probe(recipe, data, StepMode()))
        failure = failure or _find_failure(recipe, data, captured_mode, reference)
        if failure:
            reasons.append(f"not captured, because {failure}")
        else:
            mode = captured_mode
            seconds = step_count * _measure_mode(recipe, data, mode)

    compiled_mode = replace(mode, compiled=True)
    if not is_forced and seconds < MIN_SECONDS_TO_COMPILE:
        reasons = reasons or [SHORT_RUN_REASON]
    elif failure := _find_failure(recipe, data, compiled_mode, reference):
        reasons.append(f"not compiled, because {failure}")
    else:
        mode = compiled_mode
    return replace(mode, reason="; ".join(reasons))


def _measure_mode(recipe: Recipe, data: DeviceData, mode: StepMode) -> float:
    data.device.release_memory()
    return probes.measure_step_seconds([probes.create_probe(recipe, data, mode)])


def _find_failure(
    recipe: Recipe, data: DeviceData, mode: StepMode, reference: probes.Reference
) -> str | None:
    """Running out of memory is raised, since it depends on the other trials, not on the mode."""
    data.device.release_memory()
    try:
        actual = probes.run_probe(probes.create_probe(recipe, data, mode))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return describe_failure("the step", error)
    return actual.mode.reason or probes.find_mismatch(actual, reference)


def _measure_sharing(recipe: Recipe, data: DeviceData, mode: StepMode) -> Calibration:
    reserved_bytes = torch.cuda.memory_reserved()
    free_bytes, _ = torch.cuda.mem_get_info()
    steps = [probes.create_probe(recipe, data, mode)]
    step_seconds = probes.measure_step_seconds(steps)
    weight_bytes = sum(tensor.nbytes for tensor in steps[0].network.state_dict().values())
    trial_bytes = torch.cuda.memory_reserved() - reserved_bytes + EXTRA_WEIGHT_COPIES * weight_bytes
    calibration = Calibration(mode, 1, step_seconds, step_seconds, trial_bytes)

    resources = recipe.resources
    if resources.trials_per_worker:
        return replace(calibration, trial_limit=resources.trials_per_worker)
    if resources.gpus is not None and resources.gpus < 1:
        return calibration  # The other fractions of the GPU belong to other workers.
    # Memory that running trials have reserved counts towards the limit, since they do too.
    usable_bytes = MAX_MEMORY_FRACTION * (free_bytes + reserved_bytes - data.byte_count)
    max_count = min(MAX_TRIALS_PER_GPU, int(usable_bytes // trial_bytes))
    while len(steps) < max_count:
        count = min(2 * len(steps), max_count)
        try:
            steps += [probes.create_probe(recipe, data, mode) for _ in range(count - len(steps))]
            seconds = probes.measure_step_seconds(steps)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            break
        if seconds * MIN_SHARING_GAIN > calibration.shared_step_seconds:
            break
        calibration = replace(calibration, trial_limit=count, shared_step_seconds=seconds)
    return calibration
