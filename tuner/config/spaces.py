"""The names in a search space: an objective's parameters, and keys of `training` and `model`."""

import unicodedata
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError

from objectives import Parameter
from tuner.config import plugins
from tuner.config.catalog import DEFAULT_WEIGHT_DECAY
from tuner.config.dotted_keys import get_field, replace_fields
from tuner.config.key_locations import SEARCHABLE_SECTIONS, describe_locations, find_key_locations
from tuner.config.model import Model
from tuner.config.ranges import Choices, Domain, DomainField, Range, Space
from tuner.config.recipe import Setup, Training
from tuner.config.values import SYMBOLS, Value, format_value, parse_value
from tuner.errors import BadInput, format_choices, truncate_text

WEIGHT_DECAY = Parameter(DEFAULT_WEIGHT_DECAY, low=3e-4, high=5e-4, log=True, minimum=0)
# AdamW's decay is decoupled from the gradient, so it needs far larger values.
ADAMW_WEIGHT_DECAY = Parameter(0.05, low=0.01, high=0.5, log=True, minimum=0)
# The parameters of every objective that a recipe stores outside `parameters`, with their keys.
TRAINING_PARAMETER_KEYS = {"lr": "training.lr", "dropout": "model.dropout"}
PARAMETER_ALIASES = {
    **{symbol: name for name, symbol in SYMBOLS.items()},
    **{key: name for name, key in TRAINING_PARAMETER_KEYS.items()},
    "training.warm_start.lr": "lr",
}
WARM_START_KEYS = ("training.warm_start.epochs", "training.warm_start.fraction")
# These determine the inputs, which are prepared once for all trials.
BACKBONE_KEYS = ("model.pretrained", "model.weights", "model.freeze")
FROZEN_FEATURE_KEYS = ("training.crop", "training.mirror", "training.precision")


def normalize_parameter_name(name: str) -> str:
    """`λ1` and `λ₁` are aliases of `lambda1`, and `training.lr` of `lr`."""
    return PARAMETER_ALIASES.get(unicodedata.normalize("NFKC", name), name)


def is_setup_key(name: str) -> bool:
    return "." in name


def get_parameters(objective: str, setup: Setup) -> dict[str, Parameter]:
    """Return the objective's parameters, and then the training parameters that it omits."""
    embedding_count = len(setup.data.label_embeddings or ())
    parameters = dict(plugins.get_objective(objective).parameters_given(embedding_count))
    is_adamw = setup.training.optimizer == "adamw"
    parameters.setdefault("weight_decay", ADAMW_WEIGHT_DECAY if is_adamw else WEIGHT_DECAY)
    parameters.setdefault("lr", Parameter.fixed(setup.training.own_stage.lr, minimum=1e-12))
    parameters.setdefault("dropout", Parameter.fixed(setup.model.dropout, maximum=0.99))
    return parameters


def get_default_domain(parameter: Parameter) -> Domain:
    if parameter.choices:
        return Choices(choices=parameter.choices)
    return Range(low=parameter.low, high=parameter.high, log=parameter.log, integer=parameter.whole)


def get_setup_value(setup: Setup, key: str) -> Value:
    """`training.outlier_batch_size`, the only optional key, defaults to the batch size."""
    value = get_field(setup, key)
    return parse_value(setup.training.batch_size if value is None else value)


def resolve_domain(objective: str, name: str, domain: Domain, setup: Setup) -> Domain:
    """A range of an integer parameter or key has only integers, even without `integer: true`."""
    if not isinstance(domain, Range):
        return domain
    if is_setup_key(name):
        is_integer = type(get_field(replace_fields(setup, {name: domain.low}), name)) is int
    else:
        is_integer = get_parameters(objective, setup)[name].whole
    return domain.model_copy(update={"integer": True}) if is_integer else domain


def list_setup_keys(setup: Setup) -> list[str]:
    keys = [f"training.{name}" for name in Training.model_fields if name != "warm_start"]
    keys += WARM_START_KEYS if setup.training.warm_start else ()
    keys += [f"model.{name}" for name in Model.model_fields]
    return [key for key in keys if key not in PARAMETER_ALIASES]


def check_space(objective: str, space: Space, setup: Setup, key: str) -> None:
    """`key` is the location of `space` in its file."""
    parameters, setup_keys = get_parameters(objective, setup), list_setup_keys(setup)
    for name, domain in space.items():
        if name in parameters:
            _check_parameter(parameters[name], domain, f"{key}.{name}")
        elif name in setup_keys:
            _check_setup_key(name, domain, setup, f"{key}.{name}")
        else:
            raise create_unknown_parameter_error(name, list(parameters), setup, key)


def create_unknown_parameter_error(
    name: str, parameter_names: list[str], setup: Setup, key: str
) -> BadInput:
    setup_keys = list_setup_keys(setup)
    matching_keys = [each for each in setup_keys if each.endswith(f".{name}")]
    locations = find_key_locations(type(setup), name)
    if name.startswith("training.warm_start") or name == "warm_start":
        hint = f"With training.warm_start set, {' and '.join(WARM_START_KEYS)} can be searched."
    elif matching_keys:
        hint = f"Write it as {matching_keys[0]}."
    elif name == "trials":
        hint = "It belongs at search.trials, as in {contreg: 40, default: 10}."
    elif name == "objective":
        hint = "To search one objective twice, label its name, as in contreg@wide."
    elif locations:
        hint = describe_locations(locations)
    else:
        hint = format_choices(name, setup_keys if is_setup_key(name) else parameter_names)
    return BadInput(f"{key}: unknown parameter '{truncate_text(name)}'. {hint}")


def _check_parameter(parameter: Parameter, domain: Domain, key: str) -> None:
    prefix = f"{key}: {truncate_text(str(domain))}"
    if parameter.choices:
        _check_categorical(Choices(choices=parameter.choices), domain, prefix)
        return
    for value in domain.boundary_values:
        if isinstance(value, str):
            raise BadInput(f"{prefix} is invalid. Expected a finite number.")
        if value < parameter.minimum:
            raise BadInput(f"{prefix} is out of bounds. Make it at least {parameter.minimum:g}.")
        if value > parameter.maximum:
            raise BadInput(f"{prefix} is out of bounds. Make it at most {parameter.maximum:g}.")
    if parameter.whole and not domain.is_integer_compatible:
        raise BadInput(f"{prefix} is invalid. Give integers.")


def _check_categorical(declared: Choices, domain: Domain, prefix: str) -> None:
    if not declared.contains(domain):
        raise BadInput(f"{prefix} is invalid. Give one or a list of {declared}.")


def _check_setup_key(name: str, domain: Domain, setup: Setup, key: str) -> None:
    if name in BACKBONE_KEYS or (setup.model.freeze and name in FROZEN_FEATURE_KEYS):
        raise _create_backbone_error(key)
    for value in domain.boundary_values:
        try:
            changed = replace_fields(setup, {name: value})
        except ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Value error, ").removesuffix(".")
            text = truncate_text(format_value(value, 6))
            raise BadInput(f"{key}: invalid value '{text}'. {cause}.") from None
        if name == "model.name" and (setup.model.is_backbone or changed.model.is_backbone):
            raise _create_backbone_error(key)
        stored_value = get_field(changed, name)
        if parse_value(stored_value) != value:
            raise BadInput(f"{key}: write {format_value(value)} as {parse_value(stored_value)}.")
        if type(stored_value) is int and not domain.is_integer_compatible:
            raise BadInput(f"{key}: {domain} is invalid. Give integers.")


def _create_backbone_error(key: str) -> BadInput:
    return BadInput(
        f"{key}: cannot be searched, since a backbone's weights and inputs are loaded once for all "
        "trials. Run one study for each value, and give them all to 'ood-tuner report'."
    )


def _normalize_space(space: Any) -> Any:
    """`training: {epochs: …}`, which `--set` produces, overrides `training.epochs: …`."""
    if space is None:
        return {}
    if not isinstance(space, dict):
        return space
    entries: dict[str, Any] = {}
    nested_entries: dict[str, Any] = {}
    for name, domain in space.items():
        if name in SEARCHABLE_SECTIONS and isinstance(domain, dict):
            nested_entries |= _flatten_section(name, domain)
        else:
            entries[str(name)] = domain
    normalized = {normalize_parameter_name(name): domain for name, domain in entries.items()}
    if len(normalized) < len(entries):
        raise ValueError("has one parameter under two spellings. Remove one.")
    return normalized | {
        normalize_parameter_name(key): each for key, each in nested_entries.items()
    }


def _flatten_section(prefix: str, section: dict[str, Any]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for name, value in section.items():
        if name == "warm_start" and isinstance(value, dict):
            entries |= _flatten_section(f"{prefix}.{name}", value)
        else:
            entries[f"{prefix}.{name}"] = value
    return entries


SpaceField = Annotated[
    dict[str, DomainField], Field(fail_fast=True), BeforeValidator(_normalize_space)
]
