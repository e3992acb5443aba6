"""The `list` command: everything that a study can name without a file of its own."""

from pathlib import Path

import objectives
from search_spaces import list_shipped_studies
from tuner.config.catalog import DATASETS, DETECTORS
from tuner.config.spaces import get_default_domain


def build_catalog() -> dict[str, dict[str, str]]:
    studies = list_shipped_studies()
    objective_classes = objectives.get_builtin_objectives()
    return {
        "studies": {name: _read_description(path) for name, path in studies.items()},
        "objectives": {name: _describe_objective(cls) for name, cls in objective_classes.items()},
        "detectors": dict(DETECTORS),
        "data sets": dict(DATASETS),
    }


def _read_description(study_path: Path) -> str:
    """A shipped study's first line is a comment that describes it."""
    first_line = study_path.read_text(encoding="utf-8").partition("\n")[0]
    return first_line.removeprefix("# ")


def _describe_objective(objective_class: type[objectives.Objective]) -> str:
    parts = [objective_class.title]
    for name, parameter in objective_class.parameters.items():
        parts.append(f"{name} {get_default_domain(parameter)}")
    return ", ".join(parts)
