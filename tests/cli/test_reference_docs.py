"""The reference pages cover the real commands, options, signatures and keys."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import pytest
import typer

from tuner import api
from tuner.cli.app import app
from tuner.config.data import Data, Source
from tuner.config.loader import parse_study
from tuner.config.recipe import Model, Recipe, Resources, Training
from tuner.config.study import Search, Study
from tuner.core.run import Run
from tuner.reports.dataframe import create_runs_dataframe

ROOT = Path(__file__).parents[2]
COMMANDS = {
    name: command
    for name, command in typer.main.get_command(app).commands.items()
    if not command.hidden
}
FUNCTION_NAMES = [name for name in api.__all__ if inspect.isfunction(getattr(api, name))]


def read_page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def read_sections(name):
    """Return the text under each third-level heading."""
    return dict(re.findall(r"^### (\S+)\n(.*?)(?=^##|\Z)", read_page(name), re.S | re.M))


def format_signature(function):
    """Return the signature as written in the source, without the quotes of forward references."""
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    return_type = ast.unparse(node.returns).replace("'", "")
    return f"{node.name}({ast.unparse(node.args)}) -> {return_type}"


def normalize_code(text):
    return re.sub(r"\s", "", text).replace('"', "'").replace(",)", ")")


def test_references_have_one_section_per_command_and_function():
    assert list(read_sections("cli.md")) == list(COMMANDS)
    assert set(read_sections("api.md")) == set(FUNCTION_NAMES)


@pytest.mark.parametrize("name", COMMANDS)
def test_usage_has_exactly_the_options_of_the_command(name):
    usage = re.search(r"```text\n(.*?)```", read_sections("cli.md")[name], re.S)[1]
    flags = {flag for parameter in COMMANDS[name].params for flag in parameter.opts}
    expected_flags = {flag for flag in flags if flag.startswith("-")}
    assert set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", usage)) == expected_flags


def test_cli_reference_lists_every_own_environment_variable():
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tuner/**/*.py"))
    variables = set(re.findall(r"\bOOD_TUNER_\w+", source))
    assert variables == set(re.findall(r"\bOOD_TUNER_\w+", read_page("cli.md")))


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_api_reference_has_the_signature_and_an_example(name):
    section = read_sections("api.md")[name]
    assert normalize_code(format_signature(getattr(api, name))) in normalize_code(section)
    assert f"api.{name}(" in section


def test_api_reference_has_every_callback_and_dataframe_column():
    page = read_page("api.md")
    for _, callback in inspect.getmembers(api.Watcher, inspect.isfunction):
        assert format_signature(callback) in page
    names = dict.fromkeys(["study", "name", "role", "objective"], "")
    run = Run(**names, number=0, values={}, start_time=0, tags={"seed": "0"})
    for column in create_runs_dataframe([run], []):
        assert f"`{column}`" in page


def test_studies_page_has_every_key_and_a_valid_example(tmp_path):
    page = read_page("studies.md")
    sections = {"data": Data, "model": Model, "training": Training, "search": Search}
    sections["resources"] = Resources
    keys = {*Study.model_fields, *Recipe.model_fields, *Source.model_fields} - set(sections)
    keys |= {f"{name}.{key}" for name, schema in sections.items() for key in schema.model_fields}
    assert not {key for key in keys if f"`{key}`" not in page}
    example = re.search(r"```yaml\n(.*?)```", page, re.S)[1]
    assert parse_study(example, tmp_path / "study.yaml").search.trials == 16
