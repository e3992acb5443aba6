"""Training objectives. Each file here that defines a concrete `Objective` adds one by its name."""

import functools
import importlib
import inspect
import pkgutil
from types import ModuleType

from objectives.base import Batch, LogitObjective, Objective, Outputs, Parameter, Problem
from objectives.network import Network

__all__ = [
    "Batch",
    "LogitObjective",
    "Network",
    "Objective",
    "Outputs",
    "Parameter",
    "Problem",
    "get_builtin_objectives",
]


@functools.cache
def get_builtin_objectives() -> dict[str, type[Objective]]:
    return {
        entry.name: objective
        for entry in pkgutil.iter_modules(__path__)
        for objective in find_objective_classes(importlib.import_module(f"{__name__}.{entry.name}"))
    }


def find_objective_classes(module: ModuleType) -> list[type[Objective]]:
    return [
        member
        for _, member in inspect.getmembers(module, inspect.isclass)
        if member.__module__ == module.__name__
        and issubclass(member, Objective)
        and not inspect.isabstract(member)
    ]
