"""Loads study files and exported configs, with `--set` overrides, into validated objects."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from search_spaces import list_shipped_studies
from tuner.config import plugins
from tuner.config.characters import escape_invisible_characters
from tuner.config.key_locations import check_key_locations
from tuner.config.objective_names import strip_label
from tuner.config.overrides import apply_overrides, parse_override
from tuner.config.paths import PathResolver
from tuner.config.recipe import Recipe, Setup
from tuner.config.study import Study, check_recipe
from tuner.config.yaml_io import decode_text, parse_yaml
from tuner.errors import BadInput, format_choices, prefix_errors, truncate_text

MAX_FILE_BYTES = 2**20


def find_study(name_or_path: str | Path) -> Path:
    path = Path(name_or_path).expanduser()
    if path.is_file():
        return path
    shipped_studies = list_shipped_studies()
    name = str(name_or_path).lower()
    if name not in shipped_studies:
        raise BadInput(
            f"{name_or_path}: no such file or shipped study. Give the path of a YAML file, or a "
            f"name. {format_choices(name, shipped_studies)}"
        )
    return shipped_studies[name]


def find_configs(paths: Sequence[Path]) -> list[Path]:
    """Each path is an exported config, or a directory of them."""
    config_paths = []
    for path in paths:
        # `configs/*` also matches the backups and the model directories that `export` writes.
        if len(paths) > 1 and _is_backup_or_model(path):
            continue
        contained_paths = sorted(path.glob("[!.]*.yaml")) if path.is_dir() else [path]
        if not contained_paths:
            raise BadInput(f"{path}: contains no .yaml file. Write some with 'ood-tuner export'.")
        config_paths += contained_paths
    return config_paths


def load_study(
    path: Path, overrides: Sequence[str] = (), submitted: bool = False, *, run_code: bool = True
) -> Study:
    """With `run_code=False`, the objectives of `code` files are neither loaded nor validated."""
    with prefix_errors(path):
        return parse_study(_read_text(path), path, overrides, submitted, run_code=run_code)


def parse_study(
    text: str,
    path: Path,
    overrides: Sequence[str] = (),
    submitted: bool = False,
    *,
    run_code: bool = True,
) -> Study:
    """Validate `text` as the content of `path`, which need not exist."""
    with _escape_error_messages():
        content = _parse_content(text, overrides)
        if "objective" in content and "parameters" in content:
            raise BadInput("this is an exported config. Give it to 'ood-tuner train'.")
        resolver = PathResolver(path.parent, is_submitted=submitted)
        study = _validate_content(Study, {"name": path.stem} | content, resolver)
        if run_code:
            plugins.load_plugins(study)
            study.validate_objectives()
        else:
            plugins.check_plugin_names(study)
            study.remove_plugins().validate_objectives()
    return study


def load_recipe(path: Path, overrides: Sequence[str] = (), submitted: bool = False) -> Recipe:
    with prefix_errors(path), _escape_error_messages():
        content = _parse_content(_read_text(path), overrides)
        if "objectives" in content:
            raise BadInput("this is a study. Run 'search' and 'export', then train the configs.")
        overridden_sections = {parse_override(override)[0][0] for override in overrides}
        is_exported = "source_run" in content and "data" not in overridden_sections
        resolver = PathResolver(path.parent, is_submitted=submitted, is_exported=is_exported)
        recipe = _validate_content(Recipe, content, resolver)
        check_recipe(recipe)
    return recipe


def read_content(path: Path) -> dict[str, Any]:
    """Return a file's content without validating it."""
    with _escape_error_messages():
        return _parse_content(_read_text(path), ())


def _is_backup_or_model(path: Path) -> bool:
    if path.suffix == ".bak" or (path / "MLmodel").exists():
        return True
    # The directory of a plugin objective that has no model yet.
    return (path / "code" / f"{strip_label(path.name)}.py").exists()


@contextlib.contextmanager
def _escape_error_messages() -> Iterator[None]:
    """A name with an invisible character would otherwise look equal to the valid name."""
    try:
        yield
    except BadInput as error:
        raise BadInput(escape_invisible_characters(str(error))) from None


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot be read ({error.strerror}). Check the path.") from None
    if len(content) > MAX_FILE_BYTES:
        raise BadInput(
            "is over 1 MiB, the limit for a study. Give a YAML file that names the data."
        )
    return decode_text(content)


def _parse_content(text: str, overrides: Sequence[str]) -> dict[str, Any]:
    content = parse_yaml(text)
    if not isinstance(content, dict):
        raise BadInput("contains no settings. It needs keys such as 'data:' and 'objectives:'.")
    return apply_overrides(content, overrides)


def _validate_content[S: Setup](
    schema: type[S], content: dict[str, Any], resolver: PathResolver
) -> S:
    check_key_locations(schema, content)
    try:
        return schema.model_validate(content, context=resolver)
    except ValidationError as error:
        raise BadInput(_format_validation_error(error)) from None


def _format_validation_error(error: ValidationError) -> str:
    """Describe the first error only, since the others are often its consequences."""
    details = error.errors()[0]
    key = ".".join(map(str, details["loc"])).removesuffix(".source")
    value = truncate_text(str(details["input"]))
    match details["type"]:
        case "value_error":
            message = str(details["ctx"]["error"])
        case "missing":
            message = "missing. Add it."
        case "model_type" | "dict_type":
            message = f"invalid value '{value}'. Expected a mapping, as in {{key: value}}."
        case _:
            message = f"invalid value '{value}'. {details['msg']}."
    return f"{truncate_text(key)}: {message}" if key else message
