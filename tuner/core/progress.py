"""The progress of a search, a sweep or final training: trial counts, leaders and time left."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tuner.core.makespan import Workload, estimate_makespan
from tuner.core.run import BASELINE, WARM_START_ROLE, Run
from tuner.core.search_spec import SearchSpec
from tuner.core.selection import Selection, get_best_accuracy, select_winner
from tuner.core.state import TrialState

# A running search republishes itself this often, which shows readers that its process is alive.
HEARTBEAT_SECONDS = 60


@dataclass(frozen=True)
class ObjectiveProgress:
    """Only a search has a `selection`."""

    spec: SearchSpec
    runs: Sequence[Run]
    selection: Selection[Run] | None = None

    @property
    def winner(self) -> Run | None:
        return self.selection.winner if self.selection else None

    @property
    def state_counts(self) -> Counter[TrialState]:
        return Counter(run.state for run in self.runs)

    @property
    def ended_count(self) -> int:
        return sum(run.state.has_ended for run in self.runs)

    @property
    def remaining_count(self) -> int:
        return max(0, self.spec.trial_count - self.ended_count)

    @property
    def remaining_epoch_count(self) -> int:
        if not self.remaining_count:
            return 0
        planned_count = self.spec.epoch_budget - sum(run.epoch_count for run in self.runs)
        return max(planned_count, self.remaining_count)

    def compute_seconds_per_epoch(self) -> float | None:
        epoch_count = sum(run.epoch_count for run in self.runs)
        return sum(run.seconds for run in self.runs) / epoch_count if epoch_count else None

    def to_json(self) -> dict[str, Any]:
        selection = self.selection
        return {
            "trials": self.spec.trial_count,
            "revision": self.spec.revision,
            "ended": self.ended_count,
            "outcomes": {state.value: count for state, count in self.state_counts.items()},
            "accuracy_floor": selection.accuracy_floor if selection else None,
            "no_winner_because": selection.reason if selection and selection.reason else None,
            "winner": _serialize_winner(selection) if selection else None,
        }


@dataclass(frozen=True)
class Progress:
    study: str
    objectives: list[ObjectiveProgress]
    warm_start_runs: Sequence[Run] = ()
    # The process that ran it is gone, so runs that are recorded as active are not.
    is_abandoned: bool = False

    def __repr__(self) -> str:
        counts = [
            f"{each.spec.objective} {each.ended_count}/{each.spec.trial_count}"
            for each in self.objectives
        ]
        return f"<Progress of {self.study!r}: {', '.join([self.state, *counts])}>"

    @classmethod
    def from_search(
        cls,
        study: str,
        specs: Iterable[SearchSpec],
        runs: Sequence[Run],
        is_abandoned: bool = False,
    ) -> Self:
        trials = [run for run in runs if run.role == "trial"]
        baseline_accuracy = get_best_accuracy(run for run in trials if run.objective == BASELINE)
        objectives = []
        for spec in specs:
            objective_trials = [trial for trial in trials if trial.objective == spec.objective]
            selection = select_winner(
                objective_trials, baseline_accuracy, spec.min_accuracy, spec.chance_accuracy
            )
            objectives.append(ObjectiveProgress(spec, objective_trials, selection))
        warm_start_runs = [run for run in runs if run.role == WARM_START_ROLE]
        return cls(study, objectives, warm_start_runs, is_abandoned)

    @property
    def runs(self) -> list[Run]:
        return [run for objective in self.objectives for run in objective.runs]

    @property
    def state(self) -> str:
        if self.have_trials_ended:
            if all(winner.test_metrics for winner in self.winners.values()):
                return "finished"
            return "stopped" if self.is_abandoned else "scoring"
        if self._get_live_runs(TrialState.RUNNING):
            return "running"
        if self._get_live_runs(TrialState.WAITING):
            return "waiting"
        return "stopped"

    @property
    def waiting_reason(self) -> str | None:
        """Why the cluster has no node for the waiting trials."""
        waiting_runs = self._get_live_runs(TrialState.WAITING)
        return next((run.reason for run in waiting_runs if run.reason), None)

    @property
    def have_trials_ended(self) -> bool:
        return not any(objective.remaining_count for objective in self.objectives)

    @property
    def winners(self) -> dict[str, Run]:
        return {each.spec.objective: each.winner for each in self.objectives if each.winner}

    def estimate_remaining_seconds(self) -> float | None:
        """An objective with no epoch yet is assumed to be as slow as the slowest that has one."""
        epoch_seconds = [objective.compute_seconds_per_epoch() for objective in self.objectives]
        slowest = max((seconds for seconds in epoch_seconds if seconds is not None), default=None)
        if slowest is None:
            return None
        workloads = [
            Workload.from_spec(objective.spec, seconds or slowest, objective.runs)
            for objective, seconds in zip(self.objectives, epoch_seconds, strict=True)
            if objective.remaining_count
        ]
        return estimate_makespan(workloads, max(1, self._count_workers()))

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.study,
            "state": self.state,
            "waiting_reason": self.waiting_reason,
            "seconds_left": self.estimate_remaining_seconds(),
            "objectives": {each.spec.objective: each.to_json() for each in self.objectives},
        }

    def _get_live_runs(self, state: TrialState) -> list[Run]:
        if self.is_abandoned:
            return []
        return [run for run in [*self.warm_start_runs, *self.runs] if run.state is state]

    def _count_workers(self) -> int:
        """A run's seconds are its share of its worker's time, so workers divide the work."""
        running = self._get_live_runs(TrialState.RUNNING)
        return len({(run.tags.get("node"), run.tags.get("worker", run.name)) for run in running})


def _serialize_winner(selection: Selection[Run]) -> dict[str, Any] | None:
    winner = selection.winner
    if not winner:
        return None
    return {
        "name": winner.name,
        "run_id": winner.run_id,
        "parameters": winner.values,
        "metric": winner.metric,
        "val_metric": winner.metric_value,
        "seeds": selection.seed_count,
        "val_auroc": winner.auroc,
        "val_auroc_standard_error": winner.auroc_standard_error,
        "val_accuracy": winner.accuracy,
        "best_epoch": winner.best_epoch_number,
        "below_baseline_floor": selection.is_below_baseline,
        "at_chance": selection.is_at_chance,
        "test": winner.test_metrics,
    }
