"""The plan interface. Searches, sweeps and final training differ only in their plans."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from tuner.config.recipe import Resources
from tuner.core.progress import Progress
from tuner.core.trial import Trial
from tuner.data.arrays import TestData, TrainingData
from tuner.storage.trial_repository import TrialRepository


@dataclass(frozen=True, eq=False)
class Task:
    """A trial to train from its checkpoint, and then to evaluate if `test_data` is given."""

    trial: Trial
    training_data: TrainingData
    test_data: TestData | None = None
    # The trial may yet be pruned. It only fills the time of a worker that would be idle.
    is_speculative: bool = False


class Plan(ABC):
    repository: TrialRepository
    resources: Resources
    # Running the plan moves their images into Ray's object store.
    datasets: list[TrainingData | TestData]
    # A search that release 0.1.0 began keeps its metrics, so that all its trials are comparable.
    uses_format_1_metrics = False
    # How many workers the cluster has resources for. The coordinator updates it.
    worker_count = 1

    @abstractmethod
    def count_remaining_tasks(self) -> int:
        """An upper bound, which is 0 only if nothing is left to do."""

    @abstractmethod
    def get_next_task(self) -> Task | None:
        """None means "not yet" while other tasks are running, and otherwise "done"."""

    @abstractmethod
    def get_progress(self) -> Progress: ...

    def get_speculative_task(self) -> Task | None:
        return None

    def should_evict(self, speculative_trial: Trial) -> bool:
        """An evicted trial is passed to `on_trial_pause`."""
        return False

    def get_rungs(self, trial: Trial) -> frozenset[int]:
        return frozenset()

    def should_pause(self, trial: Trial) -> bool:
        """Called at each rung. The plan later returns a paused trial as a task, or prunes it."""
        return False

    def is_failure_tolerable(self, trial: Trial) -> bool:
        """Whether the command has its result although `trial` failed."""
        return False

    def on_trial_pause(self, trial: Trial) -> None:  # noqa: B027
        pass

    def on_trial_end(self, trial: Trial) -> None:  # noqa: B027
        pass

    def on_tick(self) -> None:  # noqa: B027
        """Called about once a second while the plan runs."""


def needs_evaluation(trial: Trial, test_data: TestData) -> bool:
    if not trial.evaluation or trial.evaluation.tags["test_data"] != test_data.fingerprint:
        return True
    return not set(trial.recipe.detectors or ()) <= set(trial.detectors)
