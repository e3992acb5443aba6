"""The `check` command: a study's data splits, and the cost of its search on this machine."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from tuner.config import plugins
from tuner.config.recipe import Recipe, Resources
from tuner.config.study import Study
from tuner.core.halving import BRACKET_SIZE, HalvingSchedule
from tuner.core.makespan import Workload, estimate_makespan
from tuner.core.run import BASELINE, WARM_START_ROLE
from tuner.core.watcher import Watcher
from tuner.data.arrays import TestData, TrainingData
from tuner.data.loaders import DeviceData
from tuner.data.mapped_rows import Rows, count_resident_bytes
from tuner.device import Device, count_usable_cpus, count_usable_gpus, limit_threads
from tuner.errors import BadInput
from tuner.evaluation.inference import MC_DROPOUT_PASSES
from tuner.execution.preparation import preview_inputs
from tuner.redaction import format_one_line
from tuner.search.schedulers import create_schedule
from tuner.training import costs
from tuner.training.calibration import count_epochs_of_batch_shape

# The memory of a Python process with torch and Ray imported, before it loads data.
PROCESS_BYTES = 2**29
# The driver, and Ray's own processes together.
SERVICE_PROCESS_COUNT = 2
STARTUP_SECONDS = 10
# The winner, and the trial with the published values.
MAX_EVALUATED_TRIAL_COUNT = 2

type CostFunction = Callable[[Recipe], costs.Costs]


class ObjectiveEstimate(NamedTuple):
    """One objective's part of a search."""

    trial_count: int
    epoch_count: int
    # For a trial that does not share its worker.
    epoch_seconds: float
    # Summed over all workers.
    seconds: float
    disk_bytes: int
    trial_bytes: int
    trial_limit: int
    step_mode: str
    workload: Workload


@dataclass(frozen=True)
class Estimate:
    study: str
    shape: tuple[int, ...]
    # Each class's name, and its training, validation and test image counts.
    classes: list[tuple[str, int, int, int]]
    # Each OOD set's name, its split and its image count.
    ood_sets: list[tuple[str, str, int]]
    device: str
    parallel_trial_count: int
    objectives: dict[str, ObjectiveEstimate]
    seconds: float
    memory_bytes: int
    # Per worker; 0 on a CPU.
    gpu_bytes: int
    disk_bytes: int
    # The objectives of `code` files that were not executed. No total includes them.
    skipped_objectives: tuple[str, ...] = ()


def check_study(study: Study, run_code: bool, watcher: Watcher) -> Estimate:
    """Without `run_code`, the study's plugins are not loaded, and are left out."""
    skipped_objectives: tuple[str, ...] = ()
    if not run_code:
        skipped_objectives = tuple(study.plugin_names)
        study = study.remove_plugins()
    for warning in study.get_warnings():
        watcher.on_message(warning)
    training_data, test_data, extraction_seconds = preview_inputs(study, watcher.on_message)
    estimate = estimate_search(study, training_data, test_data, extraction_seconds)
    return replace(estimate, skipped_objectives=skipped_objectives)


def estimate_search(
    study: Study, data: TrainingData, test_data: TestData, extraction_seconds: float = 0
) -> Estimate:
    """`extraction_seconds` is what one worker needs for a frozen backbone's missing features."""
    resources = study.resources
    device = Device.select(study.training.precision, gpu=resources.gpus != 0)
    worker_count = _count_workers(resources, device)
    objectives = _estimate_objectives(study, data, test_data, device, worker_count)

    trials_per_worker = min((estimate.trial_limit for estimate in objectives.values()), default=1)
    parallel_count = worker_count * trials_per_worker
    if resources.parallel:
        parallel_count = min(parallel_count, resources.parallel)

    training_bytes = sum(map(count_resident_bytes, _list_training_arrays(data)))
    test_bytes = sum(map(count_resident_bytes, _list_test_arrays(test_data)))
    test_bytes += sum(images.nbytes for images in test_data.thumbnails.values())
    trial_bytes = max((estimate.trial_bytes for estimate in objectives.values()), default=0)
    # The driver and Ray's object store each have a copy of the data.
    memory_bytes = 2 * (training_bytes + test_bytes)
    memory_bytes += (SERVICE_PROCESS_COUNT + worker_count) * PROCESS_BYTES
    if device.is_cuda:
        device_name = f"{torch.cuda.get_device_name()} ({device})"
        gpu_bytes = training_bytes + trial_bytes * math.ceil(parallel_count / worker_count)
    else:
        device_name = str(device)
        gpu_bytes = 0
        memory_bytes += parallel_count * trial_bytes

    return Estimate(
        study=study.name,
        shape=data.spec.source.shape,
        classes=_count_class_images(data, test_data),
        ood_sets=_count_ood_images(study, data, test_data),
        device=device_name,
        parallel_trial_count=parallel_count,
        objectives=objectives,
        seconds=_estimate_wall_seconds(study, objectives, worker_count, extraction_seconds),
        memory_bytes=memory_bytes,
        gpu_bytes=gpu_bytes,
        disk_bytes=sum(estimate.disk_bytes for estimate in objectives.values()),
    )


def _count_workers(resources: Resources, device: Device) -> int:
    limits = [count_usable_cpus() // resources.cpus]
    if resources.parallel:
        limits.append(resources.parallel)
    if device.is_cuda:
        workers_per_gpu = int(1 / (resources.gpus or 1))
        limits.append(workers_per_gpu * count_usable_gpus())
    return max(1, min(limits))


def _count_trials(study: Study) -> dict[str, int]:
    trial_counts = {}
    if study.search.min_accuracy is None:
        trial_counts[BASELINE] = 1
    for name in study.objectives:
        trial_counts[name] = study.count_trials(name)
    return trial_counts


def _estimate_objectives(
    study: Study, data: TrainingData, test_data: TestData, device: Device, worker_count: int
) -> dict[str, ObjectiveEstimate]:
    """A warm start's shared stage has an entry of its own."""
    trial_counts = _count_trials(study)
    schedules = {name: create_schedule(study, name, len(data.inputs)) for name in trial_counts}
    epochs_per_worker = {
        name: schedules[name].compute_epoch_budget(trial_count) // worker_count
        for name, trial_count in trial_counts.items()
    }
    measure_costs = _create_cost_function(data, device, epochs_per_worker)
    seed_count = study.search.repeats.seeds if study.search.repeats else 0
    estimates = {}
    with limit_threads(study.resources.cpus):
        for name, trial_count in trial_counts.items():
            recipe = study.create_published_recipe(name)
            if recipe.pretraining_recipe and WARM_START_ROLE not in estimates:
                schedule = HalvingSchedule(study.training.epochs)
                estimates[WARM_START_ROLE] = _estimate_objective(
                    recipe.pretraining_recipe, 1, schedule, data, None, measure_costs
                )
            estimates[name] = _estimate_objective(
                recipe, trial_count, schedules[name], data, test_data, measure_costs, seed_count
            )
    return estimates


def _create_cost_function(
    data: TrainingData, device: Device, epochs_per_worker: dict[str, int]
) -> CostFunction:
    if not device.is_cuda:
        return lambda recipe: costs.measure_cpu_costs(recipe, data, device)
    device_data = DeviceData(data, device)

    def measure_costs(recipe: Recipe) -> costs.Costs:
        epoch_count = count_epochs_of_batch_shape(recipe, epochs_per_worker)
        step_count = epoch_count * recipe.training.count_steps(len(data.inputs))
        return costs.measure_gpu_costs(recipe, device_data, step_count)

    return measure_costs


def _estimate_objective(
    recipe: Recipe,
    trial_count: int,
    schedule: HalvingSchedule,
    data: TrainingData,
    test_data: TestData | None,
    measure_costs: CostFunction,
    repeat_seed_count: int = 0,
) -> ObjectiveEstimate:
    try:
        cost = measure_costs(recipe)
    except Exception as error:
        key = "code" if plugins.find_plugin(recipe.objective) else "objectives"
        raise BadInput(
            f"{key}: {recipe.objective} fails at its first step, with {type(error).__name__}: "
            f"{format_one_line(error)}"
        ) from None
    validation_arrays = [data.validation_inputs, *data.validation_ood.values()]
    validation_seconds = cost.image_seconds * sum(map(len, validation_arrays))
    step_count = recipe.training.count_steps(len(data.inputs))
    epoch_seconds = step_count * cost.shared_step_seconds + validation_seconds
    evaluation_seconds = 0.0
    if test_data:
        pass_count = 1 + MC_DROPOUT_PASSES if recipe.model.dropout else 1
        test_image_count = sum(map(len, _list_test_arrays(test_data)))
        evaluation_seconds = pass_count * test_image_count * cost.image_seconds
    workload = Workload(
        schedule,
        trial_count,
        epoch_seconds,
        evaluation_seconds=evaluation_seconds,
        forecast_seconds=validation_seconds,
        repeat_seed_count=repeat_seed_count,
    )

    # Paused trials have checkpoints, finalists have weights, and evaluated trials have a model.
    paused_count = max(schedule.count_promotions(min(trial_count, BRACKET_SIZE)), default=0) + 1
    finalist_count = 1 + math.ceil((trial_count - 1) / BRACKET_SIZE)
    evaluated_count = min(trial_count, MAX_EVALUATED_TRIAL_COUNT)
    disk_bytes = paused_count * cost.checkpoint_bytes
    disk_bytes += (finalist_count + evaluated_count) * cost.weight_bytes
    return ObjectiveEstimate(
        trial_count=trial_count,
        epoch_count=schedule.compute_epoch_budget(trial_count),
        epoch_seconds=step_count * cost.step_seconds + validation_seconds,
        seconds=estimate_makespan([workload], worker_count=1),
        disk_bytes=disk_bytes,
        trial_bytes=cost.memory_bytes,
        trial_limit=cost.trial_limit,
        step_mode=cost.step_mode,
        workload=workload,
    )


def _estimate_wall_seconds(
    study: Study,
    objectives: dict[str, ObjectiveEstimate],
    worker_count: int,
    extraction_seconds: float,
) -> float:
    """The shared stage of a warm start runs alone."""
    searches = dict(objectives)
    warm_start = searches.pop(WARM_START_ROLE, None)
    seconds = STARTUP_SECONDS + extraction_seconds / worker_count
    if warm_start:
        seconds += warm_start.seconds
    workloads = [search.workload for search in searches.values()]
    requested_seconds = seconds + estimate_makespan(workloads, worker_count)
    if not study.search.budget_seconds:
        return requested_seconds
    # A budget limits the trials, but each objective's first one always completes.
    first_trials = [workload._replace(trial_count=1) for workload in workloads]
    min_seconds = seconds + estimate_makespan(first_trials, worker_count)
    return min(requested_seconds, max(min_seconds, study.search.budget_seconds))


def _count_class_images(data: TrainingData, test_data: TestData) -> list[tuple[str, int, int, int]]:
    class_names = data.spec.classes
    counts = [
        np.bincount(labels, minlength=len(class_names)).tolist()
        for labels in (data.labels, data.validation_labels, test_data.labels)
    ]
    return list(zip(class_names, *counts, strict=True))


def _count_ood_images(
    study: Study, data: TrainingData, test_data: TestData
) -> list[tuple[str, str, int]]:
    rows = []
    if study.data.outliers:
        rows.append((study.data.outliers.label, "training", len(data.outliers)))
    for name, images in data.validation_ood.items():
        rows.append((name, "validation", len(images)))
    for name, images in test_data.ood.items():
        rows.append((name + test_data.marks[name], "test", len(images)))
    return rows


def _list_training_arrays(data: TrainingData) -> list[Rows]:
    return [data.inputs, data.outliers, data.validation_inputs, *data.validation_ood.values()]


def _list_test_arrays(test_data: TestData) -> list[Rows]:
    corrupted_arrays = test_data.corrupted.inputs.values() if test_data.corrupted else ()
    return [test_data.inputs, *test_data.ood.values(), *corrupted_arrays]
