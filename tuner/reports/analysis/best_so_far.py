"""The best validation utility of a search against the training time that it had used by then."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tuner.core.progress import ObjectiveProgress
from tuner.core.run import Run
from tuner.core.state import TrialState
from tuner.tracking.reader import TrackedStudy
from tuner.tracking.store import translate_mlflow_errors


class EpochTime(NamedTuple):
    end_time: float
    # The trial's training time up to the end of this epoch.
    total_seconds: float


class Improvement(NamedTuple):
    seconds: float
    utility: float


def load_epoch_times(study: TrackedStudy, run: Run) -> list[EpochTime]:
    with translate_mlflow_errors(study.store):
        history = study.store.client.get_metric_history(str(run.run_id), "seconds")
    return [EpochTime(point.timestamp / 1000, point.value) for point in history]


def compute_improvements(
    progress: ObjectiveProgress, get_epoch_times: Callable[[Run], Sequence[EpochTime]]
) -> list[Improvement]:
    """Return each result that was the best within the accuracy floor when it arrived.

    Trials interleave under early stopping, so the time of a result includes the epochs that other
    trials had trained by then. `get_epoch_times` is called only for trials that had not ended.
    """
    floor = progress.selection.accuracy_floor if progress.selection else 0
    arrivals = [
        (run.end_time, run.utility)
        for run in progress.runs
        if run.state is TrialState.COMPLETED and run.accuracy >= floor and run.end_time is not None
    ]
    improvements: list[Improvement] = []
    for time, utility in sorted(arrivals):
        if not improvements or utility > improvements[-1].utility:
            seconds = sum(_get_seconds_at(run, time, get_epoch_times) for run in progress.runs)
            improvements.append(Improvement(seconds, utility))
    return improvements


def _get_seconds_at(
    run: Run, time: float, get_epoch_times: Callable[[Run], Sequence[EpochTime]]
) -> float:
    if run.end_time is not None and run.end_time <= time:
        return run.seconds
    if run.start_time >= time:
        return 0
    finished_epochs = [epoch for epoch in get_epoch_times(run) if epoch.end_time <= time]
    return max((epoch.total_seconds for epoch in finished_epochs), default=0)
