"""What `record.db` stores for a trial, as JSON. The keys and positions here are the format."""

from typing import Any

from tuner.config.recipe import Recipe
from tuner.core.epoch import deserialize_epoch, serialize_epoch
from tuner.core.state import TrialState
from tuner.core.trial import EvaluationRecord, Trial


def serialize_trial(trial: Trial) -> dict[str, Any]:
    """What is known when the trial is created. The recipe has the keys of an exported config."""
    return {
        "key": trial.key,
        "study": trial.study,
        "name": trial.name,
        "role": trial.role,
        "number": trial.number,
        "started": trial.start_time,
        "tags": trial.tags,
        "recipe": trial.recipe.model_dump(mode="json"),
    }


def deserialize_trial(stored: dict[str, Any]) -> Trial:
    recipe = Recipe.model_validate(stored["recipe"])
    return Trial(
        key=stored["key"],
        study=stored["study"],
        name=stored["name"],
        role=stored["role"],
        number=stored["number"],
        start_time=stored["started"],
        tags=stored["tags"],
        recipe=recipe,
        objective=recipe.objective,
        values=recipe.values,
    )


def serialize_outcome(trial: Trial) -> list[Any]:
    best_epoch = serialize_epoch(trial.best_epoch) if trial.best_epoch else None
    return [trial.state.value, trial.reason, best_epoch, trial.end_time, trial.tags]


def apply_outcome(trial: Trial, stored: list[Any]) -> None:
    state, reason, stored_epoch, end_time, trial.tags = stored
    best_epoch = deserialize_epoch(stored_epoch) if stored_epoch else None
    trial.set_state(TrialState(state), reason, best_epoch, end_time)


def serialize_evaluation(evaluation: EvaluationRecord) -> list[Any]:
    return [evaluation.metrics, evaluation.tags, evaluation.time]


def deserialize_evaluation(stored: list[Any]) -> EvaluationRecord:
    metrics, tags, time = stored
    return EvaluationRecord(metrics=metrics, tags=tags, time=time)
