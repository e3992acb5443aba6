"""A recipe's time and memory costs on this machine, measured over a few steps."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from tuner.config.recipe import Recipe
from tuner.data.arrays import TrainingData
from tuner.data.device_rows import DeviceRows
from tuner.data.loaders import DeviceData
from tuner.device import Device
from tuner.training.calibration import calibrate
from tuner.training.trainer import Trainer

PROBE_BATCH_SIZE = 4
# A slower step is timed on a smaller batch, and extrapolated.
MAX_STEP_SECONDS = 1.5
MIN_TIMING_SECONDS = 0.3


class Costs(NamedTuple):
    """`step_seconds` is for a trial alone; `shared_step_seconds`, for `trial_limit` on a worker."""

    step_seconds: float
    shared_step_seconds: float
    trial_limit: int
    step_mode: str
    # The inference time per image.
    image_seconds: float
    memory_bytes: int
    checkpoint_bytes: int
    weight_bytes: int


def measure_gpu_costs(recipe: Recipe, data: DeviceData, step_count: int) -> Costs:
    """Calibrate as a worker does. The search then finds the compiled code in the cache."""
    calibration = calibrate(recipe, data, step_count)
    trainer = Trainer(recipe, data)
    checkpoint_bytes, weight_bytes = _measure_file_sizes(trainer)
    return Costs(
        step_seconds=calibration.step_seconds,
        shared_step_seconds=calibration.shared_step_seconds,
        trial_limit=calibration.trial_limit,
        step_mode=calibration.mode.name,
        image_seconds=_measure_image_seconds(trainer, data.validation_inputs),
        memory_bytes=calibration.trial_bytes,
        checkpoint_bytes=checkpoint_bytes,
        weight_bytes=weight_bytes,
    )


def measure_cpu_costs(recipe: Recipe, data: TrainingData, device: Device) -> Costs:
    """Time the eager step, on a smaller batch if the full batch would be slow."""
    batch_size = min(recipe.training.batch_size, len(data.inputs))
    probe = _create_one_step_trainer(recipe, data, device, PROBE_BATCH_SIZE)
    activation_bytes = _measure_activation_bytes(probe) * batch_size // PROBE_BATCH_SIZE
    probe_seconds = _measure_seconds(probe.run_training, min_seconds=0)
    max_batch_size = int(PROBE_BATCH_SIZE * MAX_STEP_SECONDS / probe_seconds)
    timed_batch_size = min(batch_size, max(PROBE_BATCH_SIZE, max_batch_size))
    trainer = _create_one_step_trainer(recipe, data, device, timed_batch_size)
    step_seconds = _measure_seconds(trainer.run_training) * batch_size / timed_batch_size
    checkpoint_bytes, weight_bytes = _measure_file_sizes(trainer)
    return Costs(
        step_seconds=step_seconds,
        shared_step_seconds=step_seconds,
        trial_limit=recipe.resources.trials_per_worker or 1,
        step_mode=trainer.step.mode.name,
        image_seconds=_measure_image_seconds(trainer, trainer.data.inputs),
        # The backward pass adds about 50%, and saving a checkpoint copies it twice.
        memory_bytes=activation_bytes * 3 // 2 + 3 * checkpoint_bytes + weight_bytes,
        checkpoint_bytes=checkpoint_bytes,
        weight_bytes=weight_bytes,
    )


def _create_one_step_trainer(
    recipe: Recipe, data: TrainingData, device: Device, batch_size: int
) -> Trainer:
    """Its epoch is one batch, at a learning rate that is too small to diverge."""
    changes = {"batch_size": batch_size, "lr": 1e-12, "warm_start": None}
    if recipe.training.outlier_batch_size:
        outlier_ratio = recipe.training.outlier_batch_size / recipe.training.batch_size
        changes["outlier_batch_size"] = math.ceil(batch_size * outlier_ratio)
    training = recipe.training.model_copy(update=changes)
    subset = replace(
        data,
        inputs=data.inputs[:batch_size],
        labels=data.labels[:batch_size],
        outliers=data.outliers[:batch_size],
        validation_ood={},
    )
    return Trainer(recipe.model_copy(update={"training": training}), DeviceData(subset, device))


def _measure_image_seconds(trainer: Trainer, inputs: DeviceRows) -> float:
    return _measure_seconds(lambda: trainer.predictor.predict(inputs)) / len(inputs)


def _measure_file_sizes(trainer: Trainer) -> tuple[int, int]:
    """Return the bytes of a checkpoint, and of an exported model's weights."""
    weight_bytes = sum(tensor.nbytes for tensor in trainer.network.state_dict().values())
    if trainer.data.spec.images:
        weight_bytes += sum(array.nbytes for array in trainer.data.pretrained_weights.values())
    return len(trainer.create_checkpoint().serialize()), weight_bytes


def _measure_seconds(
    function: Callable[[], object], min_seconds: float = MIN_TIMING_SECONDS
) -> float:
    """Return the mean time of a call, after one warm-up call."""
    function()
    start_time = time.perf_counter()
    call_count = 0
    while True:
        function()
        call_count += 1
        elapsed_seconds = time.perf_counter() - start_time
        if elapsed_seconds >= min_seconds:
            return elapsed_seconds / call_count


def _measure_activation_bytes(trainer: Trainer) -> int:
    """Return the size of the tensors that a step saves for backward, without the weights."""
    weight_shapes = {weight.shape for weight in trainer.network.parameters()}
    bytes_by_address = {}

    def record_tensor(tensor: torch.Tensor) -> torch.Tensor:
        is_weight = tensor.shape in weight_shapes or tensor.shape[::-1] in weight_shapes
        if not is_weight:
            storage = tensor.untyped_storage()
            bytes_by_address[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    batch = trainer.step.sampler.sample_batch()
    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        trainer.objective.loss(trainer.network, batch)
    return sum(bytes_by_address.values())
