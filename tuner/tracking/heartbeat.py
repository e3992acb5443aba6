"""How `status` learns of a running `train` or `sweep`, which has no parent run in MLflow.

The command keeps its run counts and a heartbeat in an experiment tag, and clears it when it ends.
"""

import contextlib
import json
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from tuner.core.progress import HEARTBEAT_SECONDS, ObjectiveProgress, Progress
from tuner.core.run import WARM_START_ROLE, Run
from tuner.core.search_spec import SearchSpec
from tuner.tracking.experiments import find_experiment_for_writing
from tuner.tracking.store import Store

# The experiment tag for each role.
HEARTBEAT_TAGS = {role: f"ood_tuner_heartbeat_{role}" for role in ("final", "sweep", "export")}
HEARTBEAT_TIMEOUT_SECONDS = 5 * HEARTBEAT_SECONDS
# How long the end of a command waits for its last heartbeat to be written.
STOP_TIMEOUT_SECONDS = 3


class FixedProgress(Progress):
    """A `train` or `sweep` that has not finished, even if it is between two runs."""

    @property
    def state(self) -> str:
        return "stopped" if self.is_abandoned else "running"


@dataclass(frozen=True)
class Heartbeat:
    """`specs` count the runs that remained to be trained at `start_time`."""

    start_time: float
    # 0 once the command has failed or was interrupted.
    time: float
    specs: list[SearchSpec]

    def serialize(self) -> str:
        specs = [spec.serialize() for spec in self.specs]
        return json.dumps({"start_time": self.start_time, "time": self.time, "specs": specs})

    @classmethod
    def deserialize(cls, stored: str) -> Self:
        fields = json.loads(stored)
        specs = [SearchSpec.deserialize(spec) for spec in fields["specs"]]
        return cls(fields["start_time"], fields["time"], specs)

    def create_progress(
        self, study: str, role: str, runs: Sequence[Run], is_abandoned: bool
    ) -> FixedProgress:
        current_runs = [run for run in runs if not run.end_time or run.end_time >= self.start_time]
        role_runs = [run for run in current_runs if run.role == role]
        objectives = [
            ObjectiveProgress(spec, [run for run in role_runs if run.objective == spec.objective])
            for spec in self.specs
        ]
        warm_start_runs = [run for run in current_runs if run.role == WARM_START_ROLE]
        return FixedProgress(study, objectives, warm_start_runs, is_abandoned)


def has_expired(heartbeat_time: float) -> bool:
    return time.time() - heartbeat_time > HEARTBEAT_TIMEOUT_SECONDS


@contextlib.contextmanager
def publish_heartbeat(store: Store, role: str, progress: Progress) -> Iterator[None]:
    """`progress` is that of the plan before it runs. The block never waits for MLflow."""
    start_time = time.time()
    specs = [_create_remaining_spec(objective) for objective in progress.objectives]
    has_ended = threading.Event()
    last_value = Heartbeat(start_time, 0, specs).serialize()

    def set_tag(value: str) -> None:
        # `MlflowWriter` reports an outage, and the next heartbeat is the retry.
        with contextlib.suppress(Exception):
            experiment = find_experiment_for_writing(store, progress.study, owner=None)
            if experiment:
                store.client.set_experiment_tag(
                    experiment.experiment_id, HEARTBEAT_TAGS[role], value
                )

    def send_heartbeats() -> None:
        while not has_ended.is_set():
            set_tag(Heartbeat(start_time, time.time(), specs).serialize())
            has_ended.wait(HEARTBEAT_SECONDS)
        set_tag(last_value)

    thread = threading.Thread(target=send_heartbeats, name="mlflow-heartbeat", daemon=True)
    thread.start()
    try:
        yield
        last_value = ""
    finally:
        has_ended.set()
        thread.join(STOP_TIMEOUT_SECONDS)


def _create_remaining_spec(objective: ObjectiveProgress) -> SearchSpec:
    spec = objective.spec
    run_count = spec.trial_count - sum(run.state.is_final for run in objective.runs)
    return replace(spec, trial_count=run_count, epoch_budget=run_count * spec.epoch_count)
