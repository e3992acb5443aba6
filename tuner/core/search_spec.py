"""What a study requests of one objective's search."""

import json
from dataclasses import dataclass, field
from typing import Self

from tuner.config.metrics import DEFAULT_METRIC
from tuner.config.ranges import Space, parse_domain
from tuner.core.halving import HalvingSchedule
from tuner.core.run import REVISION_TAG, Run


@dataclass(frozen=True)
class SearchSpec:
    objective: str
    title: str
    trial_count: int
    # Of one trial that is not pruned.
    epoch_count: int
    # The epochs of all trials together, allowing for early stopping.
    epoch_budget: int
    space: Space
    score: str
    min_accuracy: float | None
    # Of the objective's plugin code and label embeddings, if it has any.
    dependency_fingerprint: str = ""
    # The space of the latest trial. It differs from `space` until a widened range gets a trial.
    searched_space: Space = field(default_factory=dict)
    # The highest validation accuracy that is consistent with guessing.
    chance_accuracy: float = 0.0
    rungs: tuple[int, ...] = ()
    # The approximate cost of one evaluation on the test sets, in epochs.
    evaluation_epochs: float = 0.0
    metric: str = DEFAULT_METRIC
    revision: int = 1
    # With `search.repeats`: how many trials are repeated, and with how many further seeds.
    finalist_count: int = 1
    repeat_seed_count: int = 0

    @property
    def schedule(self) -> HalvingSchedule:
        return HalvingSchedule(self.epoch_count, self.rungs, self.finalist_count)

    def has_run(self, run: Run) -> bool:
        """Whether `run` is of this objective and revision."""
        return (run.objective, run.revision) == (self.objective, self.revision)

    def serialize(self) -> dict[str, str]:
        """The stored form, in `record.db` and as the tags of MLflow's parent run."""
        return {
            "objective": self.objective,
            "title": self.title,
            "trials": str(self.trial_count),
            "epochs": str(self.epoch_count),
            "budget": str(self.epoch_budget),
            "space": _serialize_space(self.space),
            "score": self.score,
            "ingredients": self.dependency_fingerprint,
            "min_accuracy": "default" if self.min_accuracy is None else repr(self.min_accuracy),
            "searched_space": _serialize_space(self.searched_space),
            "chance_accuracy": repr(self.chance_accuracy),
            "rungs": json.dumps(self.rungs),
            "evaluation_epochs": repr(self.evaluation_epochs),
            "metric": self.metric,
            REVISION_TAG: str(self.revision),
            "finalists": str(self.finalist_count),
            "repeat_seeds": str(self.repeat_seed_count),
        }

    @classmethod
    def deserialize(cls, stored: dict[str, str]) -> Self:
        min_accuracy = stored["min_accuracy"]
        return cls(
            objective=stored["objective"],
            title=stored["title"],
            trial_count=int(stored["trials"]),
            epoch_count=int(stored["epochs"]),
            epoch_budget=int(stored["budget"]),
            space=_deserialize_space(stored["space"]),
            score=stored["score"],
            min_accuracy=None if min_accuracy == "default" else float(min_accuracy),
            dependency_fingerprint=stored["ingredients"],
            # Release 0.1.0 stored none of these.
            searched_space=_deserialize_space(stored.get("searched_space", stored["space"])),
            chance_accuracy=float(stored.get("chance_accuracy", 0)),
            rungs=tuple(json.loads(stored.get("rungs", "[]"))),
            evaluation_epochs=float(stored.get("evaluation_epochs", 0)),
            metric=stored.get("metric", DEFAULT_METRIC),
            revision=int(stored.get(REVISION_TAG, 1)),
            finalist_count=int(stored.get("finalists", 1)),
            repeat_seed_count=int(stored.get("repeat_seeds", 0)),
        )


def _serialize_space(space: Space) -> str:
    return json.dumps({name: bounds.model_dump() for name, bounds in space.items()})


def _deserialize_space(stored: str) -> Space:
    return {name: parse_domain(bounds) for name, bounds in json.loads(stored).items()}
