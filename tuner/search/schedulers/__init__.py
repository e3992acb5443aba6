"""Schedulers, which decide whether a trial continues, pauses or stops."""

import math

from tuner.config import plugins
from tuner.config.study import Study
from tuner.core.halving import HalvingSchedule
from tuner.search.schedulers.base import Scheduler
from tuner.search.schedulers.fifo import FifoScheduler
from tuner.search.schedulers.successive_halving import SuccessiveHalvingScheduler

# Selected with benchmarks/replay.py.
RUNG_FRACTIONS = (1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 4)
# A run that is too short for those has its only rung here.
LATE_RUNG_FRACTION = 1 / 2
# Before this many steps a forecast does not rank trials. A warm start needs fewer.
MIN_RUNG_STEP_COUNT = 40
MIN_WARM_RUNG_STEP_COUNT = 20


def create_schedule(study: Study, objective: str, image_count: int) -> HalvingSchedule:
    training = study.create_published_recipe(objective).training
    epoch_count = training.own_stage.epochs
    finalist_count = study.search.repeats.top if study.search.repeats else 1
    if not study.search.early_stopping or plugins.get_objective(objective).judged_at_the_end:
        return HalvingSchedule(epoch_count, (), finalist_count)
    min_step_count = MIN_WARM_RUNG_STEP_COUNT if training.warm_start else MIN_RUNG_STEP_COUNT
    min_epoch = min_step_count / training.count_steps(image_count)
    return HalvingSchedule(epoch_count, select_rungs(epoch_count, min_epoch), finalist_count)


def select_rungs(epoch_count: int, min_epoch: float) -> tuple[int, ...]:
    for fractions in RUNG_FRACTIONS, [LATE_RUNG_FRACTION]:
        epochs = {max(1, math.floor(epoch_count * fraction)) for fraction in fractions}
        rungs = sorted(epoch for epoch in epochs if min_epoch <= epoch < epoch_count)
        if rungs:
            return tuple(rungs)
    return ()


def create_scheduler(schedule: HalvingSchedule) -> Scheduler:
    return SuccessiveHalvingScheduler(schedule) if schedule.rungs else FifoScheduler()
