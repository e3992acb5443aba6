"""The wall time of the rest of a search, from a simulation of its schedule on the workers."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple, Self

from tuner.core.halving import BRACKET_SIZE, HalvingSchedule, get_bracket
from tuner.core.run import Run
from tuner.core.search_spec import SearchSpec

# What a trial costs beyond its epochs, each time that a worker takes it.
TASK_SECONDS = 0.1
# The trial with the published values yields to urgent ones, so it is simulated in this many parts.
PUBLISHED_PART_COUNT = 16

# The seconds of each job of each stage. A stage's jobs run in parallel, after the stage before.
type Chain = list[list[float]]


class Workload(NamedTuple):
    """One objective's trials. `runs` are those that exist so far, in order."""

    schedule: HalvingSchedule
    trial_count: int
    epoch_seconds: float
    runs: Sequence[Run] = ()
    # Of one evaluation on the test sets.
    evaluation_seconds: float = 0
    # Of one forecast, if `epoch_seconds` does not include them.
    forecast_seconds: float = 0
    # The further seeds of each finalist.
    repeat_seed_count: int = 0

    @classmethod
    def from_spec(cls, spec: SearchSpec, epoch_seconds: float, runs: Sequence[Run]) -> Self:
        evaluation_seconds = spec.evaluation_epochs * epoch_seconds
        workload = cls(spec.schedule, spec.trial_count, epoch_seconds, runs, evaluation_seconds)
        return workload._replace(repeat_seed_count=spec.repeat_seed_count)


def estimate_makespan(workloads: Sequence[Workload], worker_count: int) -> float:
    chains: list[Chain] = []
    divisible_seconds = 0.0
    for workload in workloads:
        if not workload.trial_count:
            continue
        chains.append(_create_published_chain(workload))
        bracket = get_bracket(workload.trial_count - 1, workload.trial_count)
        chains.append([*_create_bracket_chain(workload, bracket), _list_repeat_jobs(workload)])
        divisible_seconds += _estimate_earlier_brackets(workload, bracket.start)
    return divisible_seconds / worker_count + _simulate_chains(chains, worker_count)


def _create_published_chain(workload: Workload) -> Chain:
    runs = workload.runs[:1]
    seconds = sum(_list_jobs(workload, runs, 1 - len(runs), 1, 0, workload.schedule.epoch_count))
    chain = [[seconds / PUBLISHED_PART_COUNT] for _ in range(PUBLISHED_PART_COUNT)]
    if not any(run.test_metrics for run in runs):
        chain.append([workload.evaluation_seconds])
    return chain


def _create_bracket_chain(workload: Workload, bracket: range) -> Chain:
    runs = workload.runs[bracket.start : bracket.stop]
    unsampled_count = len(bracket) - len(runs)
    stages = workload.schedule.list_stages(len(bracket))
    chain = [_list_jobs(workload, runs, unsampled_count, *stage) for stage in stages]
    if any(chain):
        chain.append([workload.evaluation_seconds])
    return chain


def _list_repeat_jobs(workload: Workload) -> list[float]:
    finalist_count = min(workload.schedule.finalist_count, workload.trial_count)
    if finalist_count < 2:
        return []
    ended_count = sum(repeat.state.is_final for run in workload.runs for repeat in run.repeats)
    job_count = finalist_count * workload.repeat_seed_count - ended_count
    return [TASK_SECONDS + workload.schedule.epoch_count * workload.epoch_seconds] * job_count


def _list_jobs(
    workload: Workload,
    runs: Sequence[Run],
    unsampled_count: int,
    trial_count: int,
    start: int,
    end: int,
) -> list[float]:
    """The trials that are furthest along are assumed to be the ones that train this stage."""
    positions = [run.epoch_count for run in runs if run.epoch_count >= end or not run.outcome]
    positions = sorted(positions, reverse=True) + [0] * unsampled_count
    overhead_seconds = TASK_SECONDS + workload.forecast_seconds
    return [
        overhead_seconds + (end - max(start, position)) * workload.epoch_seconds
        for position in positions[:trial_count]
        if position < end
    ]


def _estimate_earlier_brackets(workload: Workload, end_index: int) -> float:
    """Brackets before the last overlap with it and with each other, so they keep workers busy."""
    seconds = 0.0
    starts = range(1, end_index, BRACKET_SIZE)
    begun_starts = range(1, min(end_index, len(workload.runs)), BRACKET_SIZE)
    for start in begun_starts:
        bracket = range(start, start + BRACKET_SIZE)
        runs = workload.runs[bracket.start : bracket.stop]
        if len(runs) < BRACKET_SIZE or not all(run.outcome for run in runs):
            seconds += _sum_chain(_create_bracket_chain(workload, bracket)[:-1])
    unbegun_chain = _create_bracket_chain(workload._replace(runs=()), range(BRACKET_SIZE))
    return seconds + (len(starts) - len(begun_starts)) * _sum_chain(unbegun_chain[:-1])


def _sum_chain(chain: Chain) -> float:
    return sum(map(sum, chain))


def _measure_critical_path(chain: Chain) -> float:
    return sum(map(max, chain))


def _simulate_chains(chains: list[Chain], worker_count: int) -> float:
    """A free worker takes a ready job, from the chain with the longest critical path."""
    chains = [[list(stage) for stage in chain if stage] for chain in chains]
    running: list[tuple[float, int]] = []
    now = 0.0
    while any(chains):
        ready = [index for index, chain in enumerate(chains) if chain and chain[0]]
        if ready and len(running) < worker_count:
            index = max(ready, key=lambda index: _measure_critical_path(chains[index]))
            heapq.heappush(running, (now + chains[index][0].pop(), index))
            continue
        now, index = heapq.heappop(running)
        if not chains[index][0] and all(other != index for _, other in running):
            del chains[index][0]
    return now
