"""The digests that stores hold. If one changed, finished runs would be trained again.

So the hashed keys are listed here, not derived from the schema. A key that is added to the schema
later is hashed only where it differs from its default.
"""

from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from tuner.config.metrics import DEFAULT_METRIC
from tuner.hashing import compute_digest

if TYPE_CHECKING:
    from tuner.config.recipe import Recipe

# The keys of format 1, which are hashed even at their defaults. Never edit these.
MODEL_KEYS = ("name", "dropout")
TRAINING_KEYS = ("epochs", "batch_size", "lr", "momentum", "crop", "mirror", "precision")
WARM_START_KEYS = ("epochs", "lr", "fraction")


def compute_variant_digest(recipe: "Recipe", data_fingerprint: str) -> str:
    """The tag `variant`: equal for runs that differ only in their seed."""
    training = _dump_section(recipe.training, TRAINING_KEYS)
    if recipe.training.warm_start:
        training["warm_start"] = _dump_section(recipe.training.warm_start, WARM_START_KEYS)
    content: dict[str, Any] = {
        "model": _dump_model(recipe),
        "training": training,
        "objective": recipe.objective,
        "parameters": recipe.parameters,
        "score": recipe.score,
    }
    if recipe.metric not in (None, DEFAULT_METRIC):
        content["metric"] = recipe.metric
    return compute_digest([content, data_fingerprint])


def compute_setup_digest(recipe: "Recipe", data_fingerprint: str) -> str:
    """The tag `setup`: equal for runs that differ only in what a search can vary."""
    recipe = recipe.restore_study_values()
    model = _dump_model(recipe)
    del model["dropout"]
    training = _dump_section(recipe.training, TRAINING_KEYS)
    del training["lr"]
    training.pop("warm_start", None)
    warm_start = recipe.training.warm_start
    warm_start_length = (warm_start.epochs, warm_start.fraction) if warm_start else None
    return compute_digest(
        [{"model": model, "training": training}, warm_start_length, data_fingerprint]
    )


def _dump_model(recipe: "Recipe") -> dict[str, Any]:
    """`model.weights` counts by its content, which the data fingerprint covers, not by its path."""
    model = _dump_section(recipe.model, MODEL_KEYS)
    model.pop("weights", None)
    return model


def _dump_section(section: BaseModel, format_1_keys: tuple[str, ...]) -> dict[str, Any]:
    changed_values = section.model_dump(exclude_defaults=True)
    return changed_values | {key: getattr(section, key) for key in format_1_keys}
