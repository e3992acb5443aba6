"""The objective registry: the built-in objectives, and plugins from the files under `code`."""

import ast
import re
import sys
import traceback
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType

import objectives
from objectives import Objective
from tuner.config.catalog import RECIPE_PARAMS
from tuner.config.objective_names import format_title, strip_label
from tuner.config.recipe import Setup
from tuner.errors import BadInput, prefix_errors
from tuner.hashing import compute_digest

OWN_PACKAGES = ("objectives", "search_spaces", "tuner")
# Built-in objectives whose names a plugin may have in a store or a config of format 1.
REPLACEABLE_NAMES = frozenset({"dal", "logitnorm", "mixoe"})
FILENAME_PATTERN = re.compile(r"[A-Za-z][\w-]*\.py", re.ASCII)


@dataclass(frozen=True)
class ObjectivePlugin:
    """`sources` has the plugin's file and the sibling modules that it imports, by relative path."""

    objective: type[Objective]
    sources: dict[str, str]

    @property
    def fingerprint(self) -> str:
        return compute_source_digest(self.sources)


# Filled when a study or a config is loaded. The driver pickles it, with its classes, for workers.
PLUGINS: dict[str, ObjectivePlugin] = {}


def compute_source_digest(sources: dict[str, str]) -> str:
    """The digest ignores comments and formatting."""
    return compute_digest([ast.unparse(ast.parse(source)) for source in sources.values()])


def find_plugin(name: str) -> ObjectivePlugin | None:
    return PLUGINS.get(strip_label(name))


def get_objective(name: str) -> type[Objective]:
    plugin = find_plugin(name)
    return plugin.objective if plugin else objectives.get_builtin_objectives()[strip_label(name)]


def get_title(name: str) -> str:
    return format_title(name, get_objective(name).title)


def get_plugin_fingerprint(name: str) -> str:
    """Return "" for a built-in objective."""
    plugin = find_plugin(name)
    return plugin.fingerprint if plugin else ""


def list_objective_names(setup: Setup) -> list[str]:
    return [*objectives.get_builtin_objectives(), *setup.plugin_names]


def check_plugin_names(setup: Setup) -> None:
    """A plugin's objective is named after its file."""
    used_names = set(objectives.get_builtin_objectives()) - REPLACEABLE_NAMES
    for path in map(Path, setup.plugin_paths):
        with prefix_errors(f"code: {path}"):
            if not FILENAME_PATTERN.fullmatch(path.name):
                raise BadInput("name it with letters, digits, _ and -, and end it with .py.")
            if path.stem in used_names:
                raise BadInput(f"there is an objective '{path.stem}' already. Rename the file.")
        used_names.add(path.stem)


def load_plugins(setup: Setup) -> None:
    """Execute the files in `setup.code`, and register the objective that each defines."""
    check_plugin_names(setup)
    for name in REPLACEABLE_NAMES & set(map(strip_label, setup.objective_names)):
        PLUGINS.pop(name, None)  # An earlier study's plugin must not replace the built-in.
    for path in map(Path, setup.plugin_paths):
        with prefix_errors(f"code: {path}"):
            PLUGINS[path.stem] = _load_plugin(path)


def execute_code_file(path: Path) -> tuple[ModuleType, dict[str, str]]:
    """Return the module, and the sources of its file and its sibling modules, by relative path."""
    module, sibling_paths = _execute_file(path)
    sources = {}
    for source_path in [path, *sibling_paths]:
        relative_path = source_path.relative_to(path.parent).as_posix()
        sources[relative_path] = decode_source(source_path.read_bytes())
    return module, sources


def _load_plugin(path: Path) -> ObjectivePlugin:
    module, sources = execute_code_file(path)
    classes = objectives.find_objective_classes(module)
    base_classes = {base for each in classes for base in each.__mro__[1:]}
    objective_classes = list(set(classes) - base_classes)
    if len(objective_classes) != 1:
        raise BadInput(
            f"defines {len(objective_classes)} objectives with a loss. Define one in each file."
        )
    (objective,) = objective_classes
    objective.title = vars(objective).get("title", path.stem)
    for name in objective.parameters:
        if name in RECIPE_PARAMS or not name.isidentifier():
            raise BadInput(f"a parameter cannot be called '{name}'. Rename it.")
    return ObjectivePlugin(objective, sources)


def _execute_file(path: Path) -> tuple[ModuleType, list[Path]]:
    """Return the module, and the files of the sibling modules that it imported."""
    module = ModuleType(f"objective plugin {path.stem}")
    module.__file__ = str(path)
    previous_module_names = set(sys.modules)
    previous_search_path = sys.path
    sys.modules[module.__name__] = module
    sys.path = [str(path.parent), *sys.path]
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise BadInput(_format_plugin_error(error, path)) from None
    finally:
        sys.path = previous_search_path
        # cloudpickle serializes a module by value if it is not in `sys.modules`, so a worker does
        # not need its file.
        del sys.modules[module.__name__]
        imported_names = sorted(set(sys.modules) - previous_module_names)
        sibling_names = [name for name in imported_names if _is_sibling_module(name, path)]
        siblings = [sys.modules.pop(name) for name in sibling_names]
    return module, [Path(sibling.__file__) for sibling in siblings if sibling.__file__]


def _format_plugin_error(error: BaseException, path: Path) -> str:
    message = f"{type(error).__name__}: {error}"
    for frame in traceback.extract_tb(error.__traceback__):
        if frame.filename == str(path):
            return f"line {frame.lineno}: {message}"
    return message


def _is_sibling_module(module_name: str, plugin_path: Path) -> bool:
    top_level_name = module_name.partition(".")[0]
    if top_level_name in OWN_PACKAGES:
        return False
    attributes = vars(sys.modules[module_name])
    # A namespace package has no `__file__`.
    package_directories = attributes.get("__path__") or ()
    location = Path(attributes.get("__file__") or next(iter(package_directories), ""))
    is_module_file = location == plugin_path.with_name(f"{top_level_name}.py")
    return is_module_file or location.is_relative_to(plugin_path.with_name(top_level_name))
