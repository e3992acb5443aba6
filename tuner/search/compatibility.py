"""Whether a study file can continue the trials that are stored under its name."""

from typing import Any

from tuner.config import plugins
from tuner.config.metrics import DEFAULT_METRIC
from tuner.config.model import FACTORY_PREFIX, TIMM_PREFIX, Model
from tuner.config.ranges import Domain, Range, Space
from tuner.config.recipe import Training
from tuner.config.study import Study
from tuner.core.search_spec import SearchSpec
from tuner.data.arrays import TrainingData
from tuner.errors import BadInput

ERROR_HINT = "Change it back, or start a new study with --set name=…"


def get_study_identity(study: Study, data: TrainingData) -> dict[str, Any]:
    """Everything that makes two trials comparable. Data counts by content, not by path."""
    return {
        **_dump_settings(study.model, study.training),
        "search.seed": study.search.seed,
        "search.metric": study.search.metric,
        "data": data.fingerprint,
    }


def _dump_settings(model: Model, training: Training) -> dict[str, Any]:
    return {
        **{f"model.{key}": value for key, value in model if key != "weights"},
        **{f"training.{key}": value for key, value in training.model_dump().items()},
    }


def check_identity(stored: dict[str, Any], current: dict[str, Any], study_name: str) -> None:
    """A key that `stored` lacks did not exist then, so it had its default."""
    defaults = _dump_settings(Model(), Training()) | {"search.metric": DEFAULT_METRIC}
    for key, stored_value in (defaults | stored).items():
        if current[key] == stored_value:
            continue
        change = f"is {current[key]}, but was {stored_value} in"
        if key == "data":
            change = "the training or validation images are not those of"
            if current["model.name"].startswith((TIMM_PREFIX, FACTORY_PREFIX)):
                change = "the images, or the model's weights or code, are not those of"
        raise BadInput(f"{key}: {change} the earlier trials of '{study_name}'. {ERROR_HINT}")


def compute_dependency_fingerprint(objective: str, data: TrainingData) -> str:
    """Of the plugin code and label embeddings that only this objective's trials depend on."""
    fingerprint = plugins.get_plugin_fingerprint(objective)
    if plugins.get_objective(objective).uses_label_embeddings:
        fingerprint += data.label_embeddings.fingerprint
    return fingerprint


def check_spec(stored: SearchSpec, current: SearchSpec) -> None:
    if stored.score != current.score:
        raise BadInput(
            f"search.score: is {current.score}, but was {stored.score} for {current.objective}. "
            f"{ERROR_HINT}"
        )


def can_replace_range(stored: Domain, current: Domain) -> bool:
    """Trials that were drawn on one scale, linear or log, would skew a search on the other."""
    if isinstance(stored, Range) and isinstance(current, Range) and not stored.is_fixed:
        return current.contains(stored) and current.log == stored.log
    return current.contains(stored)


def check_space(objective: str, stored: Space, current: Space) -> list[str]:
    """A range may be widened, since earlier trials still lie in it. Returns a message for each."""
    new_names = sorted(current.keys() - stored.keys())
    if new_names:
        raise BadInput(
            f"objectives.{objective}.{new_names[0]}: the earlier trials have no such parameter. "
            f"{ERROR_HINT}"
        )
    messages = []
    for name, stored_range in stored.items():
        key, current_range = f"objectives.{objective}.{name}", current[name]
        if not can_replace_range(stored_range, current_range):
            raise BadInput(
                f"{key}: is {current_range}, but earlier trials were drawn from {stored_range}. "
                f"{ERROR_HINT}"
            )
        if current_range != stored_range:
            messages.append(
                f"{key} changed from {stored_range} to {current_range}; earlier trials still count."
            )
    return messages
