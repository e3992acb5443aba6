"""A study's settings, from the study file that MLflow stores."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from tuner.config.recipe import Setup
from tuner.tracking.reader import TrackedStudy

# The keys that are not settings, and those that `list_settings` takes from the search's specs.
OMITTED_KEYS: dict[str, Any] = {
    **dict.fromkeys(["name", "format", "objectives"], True),
    "search": {"space", "trials", "score"},
}


class StudyFile(Setup):
    """A stored study file. `Study` would import torch, to validate the search spaces."""

    search: dict[str, Any] = {}
    objectives: Any

    @property
    def objective_names(self) -> list[str]:
        return list(self.objectives)


def load_study_file(study: TrackedStudy) -> StudyFile | None:
    """Return that of the latest `search`, or None for a study with no search."""
    if not study.parent_runs:
        return None
    # An objective that was removed from the study file keeps its earlier file and number.
    parent_run = min(study.parent_runs.values(), key=lambda run: (run.number, -run.start_time))
    with tempfile.TemporaryDirectory() as directory:
        path = study.download_artifact(parent_run, "study.yaml", Path(directory))
        return StudyFile.model_validate(yaml.safe_load(path.read_bytes()))


def list_settings(study: TrackedStudy, setup: Setup) -> dict[str, str]:
    """Return each setting that has a value, by its dotted key."""
    keys = set(StudyFile.model_fields)
    content = setup.model_dump(mode="json", include=keys, exclude=OMITTED_KEYS, exclude_none=True)
    settings = {f"data.{key}": _format_setting(each) for key, each in content.pop("data").items()}
    settings |= _flatten_settings(content)
    settings["objectives"] = ", ".join(study.specs)
    for objective, spec in study.specs.items():
        settings[f"search.trials.{objective}"] = str(spec.trial_count)
        settings[f"search.score.{objective}"] = spec.score
        for name, domain in spec.space.items():
            settings[f"objectives.{objective}.{name}"] = str(domain)
    return {key: value for key, value in settings.items() if value}


def get_setting_objective(key: str) -> str | None:
    """Return the objective that a key of `list_settings` belongs to."""
    for prefix in "search.trials.", "search.score.", "objectives.":
        if key.startswith(prefix):
            return key.removeprefix(prefix).partition(".")[0]
    return None


def _flatten_settings(content: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    settings: dict[str, str] = {}
    for key, value in content.items():
        if isinstance(value, dict):
            settings |= _flatten_settings(value, f"{prefix}{key}.")
        else:
            settings[prefix + key] = _format_setting(value)
    return settings


def _format_setting(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_format_setting, value))
    if isinstance(value, dict):
        entries = [f"{key}: {_format_setting(each)}" for key, each in value.items()]
        return "{" + "; ".join(entries) + "}"
    return str(value).lower() if isinstance(value, bool) else str(value)
