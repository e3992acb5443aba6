"""A recipe as MLflow's params and data set inputs."""

import json
from typing import Any, NamedTuple

from tuner.config.data import Data
from tuner.config.recipe import Recipe
from tuner.hashing import compute_digest
from tuner.redaction import redact_secrets

# No parameter or searched key of a trial has this prefix.
RECIPE_PREFIX = "recipe."
# A trial's `parameters` are params under their own names. The other two configure no training.
EXCLUDED_KEYS = {"parameters", "format", "study_values"}
MAX_PARAM_LENGTH = 6000


class DatasetReference(NamedTuple):
    name: str
    # Of `name`, `context`, and the source's classes and limit. Moving the files keeps it.
    digest: str
    context: str
    source: str


def flatten_recipe(recipe: Recipe) -> dict[str, str]:
    """Return every key that is set, with its default too, as `recipe.training.lr`."""
    content = recipe.model_dump(mode="json", exclude_none=True, exclude=EXCLUDED_KEYS)
    return _flatten_mapping(content, RECIPE_PREFIX)


def list_datasets(data: Data, is_evaluated: bool) -> list[DatasetReference]:
    sources_by_context = {
        "training": [data.in_distribution],
        "outliers": [data.outliers] if data.outliers else [],
        "validation": data.validation_sets,
        "testing": data.test_sets if is_evaluated else [],
    }
    return [
        DatasetReference(
            name=source.label,
            digest=compute_digest([source.label, context, source.classes, source.limit])[:8],
            context=context,
            source=_redact_uris(source.source),
        )
        for context, sources in sources_by_context.items()
        for source in sources
    ]


def _flatten_mapping(content: dict[str, Any], prefix: str) -> dict[str, str]:
    params: dict[str, str] = {}
    for key, value in content.items():
        if isinstance(value, dict):
            params |= _flatten_mapping(value, f"{prefix}{key}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            params[prefix + key] = _redact_uris(text)[:MAX_PARAM_LENGTH]
    return params


def _redact_uris(text: str) -> str:
    """`redact_secrets` scans the environment, which is too slow for each value at each epoch."""
    return redact_secrets(text) if ":/" in text else text
