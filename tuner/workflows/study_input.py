"""A study as the Python API takes it: a file or a dict, with overrides, arrays and classes.

Arrays and classes are saved as files, named by their content, and the study then names the files.
"""

import contextlib
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import objectives
from tuner.atomic_io import write_atomically
from tuner.config.class_source import create_module_source
from tuner.config.loader import find_study, load_study, parse_study, read_content
from tuner.config.overrides import Overrides, apply_overrides
from tuner.config.python_values import convert_to_plain
from tuner.config.study import Study
from tuner.config.yaml_io import MAX_DEPTH, dump_yaml
from tuner.data.array_source import is_array_source, save_array_source
from tuner.errors import BadInput, prefix_errors
from tuner.hashing import compute_digest
from tuner.tracking.store import Store

SOURCE_KEYS = ("in_distribution", "outliers", "validation_ood", "test_ood")
# Where a word begins in a class name: `MaxEntropy` becomes `max_entropy`.
WORD_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


@contextlib.contextmanager
def open_study(
    study: str | Path | Mapping[str, Any],
    overrides: Overrides,
    *,
    store: Store | None = None,
    submitted: bool = False,
    run_code: bool = True,
) -> Iterator[Study]:
    """Errors inside the block are prefixed with the path of the study file, unless `submitted`.

    Arrays and classes are saved in `store`, or without one, only until the block ends. A dict's
    paths are relative to the working directory.
    """
    with contextlib.ExitStack() as stack:
        if isinstance(study, Mapping):
            path, text = Path("study.yaml"), _format_study(dict(study), overrides, store, stack)
            yield parse_study(text, path, (), submitted, run_code=run_code)
            return
        path = find_study(study)
        if isinstance(overrides, Mapping):
            with prefix_errors(path):
                content = {"name": path.stem} | read_content(path)
                text = _format_study(content, overrides, store, stack)
                config = parse_study(text, path, (), submitted, run_code=run_code)
        else:
            config = load_study(path, overrides, submitted, run_code=run_code)
        if not submitted:
            stack.enter_context(prefix_errors(path))
        yield config


def _format_study(
    content: dict[str, Any], overrides: Overrides, store: Store | None, stack: contextlib.ExitStack
) -> str:
    """Return the study as YAML, so that it is validated exactly as a file is."""
    content = apply_overrides(content, overrides)
    if "name" not in content:
        raise BadInput("name: missing. A study that is given as a dict needs one.")
    if store:
        store.create_directory(store.directory)  # With the mode that keeps it private.
        directory = store.get_input_directory(str(content["name"]))
    else:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    if isinstance(content.get("data"), Mapping):
        content["data"] = _save_arrays(content["data"], directory)
    return dump_yaml(convert_to_plain(_ClassSaver(directory).replace_classes(content)))


def _save_arrays(data: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    # By object id, so that outliers which are also a test set are one source with one name.
    paths: dict[int, Path] = {}

    def save_source(source: Any, name: str) -> Any:
        if isinstance(source, Mapping) and "source" in source:
            return {**source, "source": save_source(source["source"], name)}
        if not is_array_source(source):
            return source
        if id(source) not in paths:
            paths[id(source)] = save_array_source(source, directory, name)
        return paths[id(source)]

    saved = dict(data)
    for key in filter(data.__contains__, SOURCE_KEYS):
        with prefix_errors(f"data.{key}"):
            if key.endswith("_ood") and isinstance(data[key], list):
                sources = enumerate(data[key], 1)
                saved[key] = [save_source(source, f"{key}-{number}") for number, source in sources]
            else:
                saved[key] = save_source(data[key], key)
    return saved


class _ClassSaver:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._paths: dict[type, Path] = {}

    def replace_classes(self, content: dict[str, Any]) -> dict[str, Any]:
        """Replace each objective class by its name, and add its file to `code`."""
        code = content.get("code") or []
        entries = code if isinstance(code, list | tuple) else [code]
        paths = [entry for entry in entries if not isinstance(entry, type)]
        content = {key: self._replace_value(value, depth=1) for key, value in content.items()}
        if self._paths:
            content["code"] = [*paths, *self._paths.values()]
        return content

    def _replace_value(self, value: Any, depth: int) -> Any:
        if isinstance(value, type) and issubclass(value, objectives.Objective):
            return self._save_class(value)
        if depth > MAX_DEPTH:
            return value  # `convert_to_plain` reports it.
        if isinstance(value, list | tuple):
            return [self._replace_value(item, depth + 1) for item in value]
        if isinstance(value, Mapping):
            return {
                self._replace_value(key, depth + 1): self._replace_value(item, depth + 1)
                for key, item in value.items()
            }
        return value

    def _save_class(self, objective: type[objectives.Objective]) -> str:
        for name, builtin in objectives.get_builtin_objectives().items():
            if objective is builtin:
                return name
        name = WORD_BOUNDARY.sub("_", objective.__name__).lower().strip("_")
        with prefix_errors(f"class {objective.__name__}"):
            source = create_module_source(objective)
        path = self._directory / compute_digest(source) / f"{name}.py"
        write_atomically(path, source.encode())
        self._paths[objective] = path
        return name
