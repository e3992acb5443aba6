"""Properties that hold for every study file."""

import pytest
import yaml
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import objectives
from tuner.config.data import Data, Source
from tuner.config.digests import compute_variant_digest
from tuner.config.loader import load_recipe, load_study
from tuner.config.recipe import Model, Resources, Training, WarmStart
from tuner.config.search import Search
from tuner.config.spaces import get_parameters
from tuner.config.study import Study
from tuner.config.yaml_io import dump_yaml
from tuner.errors import BadInput

seeded_settings = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
VALID_STUDY = {
    "data": {"in_distribution": {"source": "cifar10"}, "outliers": "svhn"},
    "objectives": {"contreg": {"lambda": {"low": -1, "high": 0}}},
}
SECTIONS = {
    "": Study,
    "data.": Data,
    "data.in_distribution.": Source,
    "model.": Model,
    "training.": Training,
    "training.warm_start.": WarmStart,
    "search.": Search,
    "resources.": Resources,
}
KEYS = [prefix + key for prefix, section in SECTIONS.items() for key in section.model_fields]
KEYS += [f"objectives.contreg{suffix}" for suffix in ("", ".lambda", ".lambda.low", ".lr", ".λ")]
EDGE_CASE_TEXTS = [
    "3e-4",
    "yes",
    "null",
    "~",
    "1:30",
    "0x10",
    "2027-01-02",
    "=",
    "<<",
    "a\0",
    "x" * 300,
]
TEXTS = st.sampled_from(EDGE_CASE_TEXTS) | st.text(max_size=12)
NESTED_KEYS = st.sampled_from(["low", "high", "source", 1, None]) | TEXTS
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXTS | st.binary(max_size=3),
    lambda items: st.lists(items, max_size=3) | st.dictionaries(NESTED_KEYS, items, max_size=3),
    max_leaves=5,
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("properties") / "study.yaml"


def round_trips_or_raises(path, overrides=()):
    try:
        study = load_study(path, overrides)
    except BadInput as error:
        return str(error).startswith(f"{path}: ")
    path.write_text(study.to_yaml(), encoding="utf-8")
    return load_study(path) == study


@pytest.mark.parametrize("key", KEYS)
@settings(seeded_settings, max_examples=20)
@given(value=VALUES)
@example(value="x" * 300)
@example(value=["a\0"])
@example(value=10**400)
def test_any_override_loads_or_raises(path, key, value):
    path.write_text(yaml.safe_dump(VALID_STUDY))
    assert round_trips_or_raises(path, [f"{key}={yaml.safe_dump(value, sort_keys=False)}"])


@settings(seeded_settings, max_examples=200)
@given(
    index=st.integers(0, 130), replacement=st.text(" \u00a0\t\n:-[]{},&*!|>'\"#?a1.", max_size=4)
)
def test_mutated_yaml_loads_or_raises(path, index, replacement):
    text = yaml.safe_dump(VALID_STUDY)
    path.write_text(text[:index] + replacement + text[index + 1 :], encoding="utf-8")
    assert round_trips_or_raises(path)


@pytest.mark.parametrize("objective", objectives.get_builtin_objectives())
@settings(seeded_settings, max_examples=15)
@given(data=st.data())
def test_exported_config_loads_as_the_recipe_that_was_trained(path, objective, data):
    printable = st.text(st.characters(exclude_categories=["C", "Zl", "Zp"]), min_size=1, max_size=9)
    names = st.sampled_from(EDGE_CASE_TEXTS[:-2]) | printable
    warm_start = objectives.get_builtin_objectives()[objective].batch_norm and data.draw(
        st.booleans()
    )
    source = {"source": "mnist", "classes": data.draw(st.lists(names, min_size=1, max_size=2))}
    content = {
        "name": data.draw(names),
        "data": {"in_distribution": source, "outliers": "svhn", "label_embeddings": ["a/b", "c"]},
        "training": {"epochs": data.draw(st.integers(1, 999)), "warm_start": warm_start},
        "search": {"seed": data.draw(st.integers(0, 2**64))},
        "objectives": [objective],
    }
    path.write_text(dump_yaml(content), encoding="utf-8")
    study = load_study(path)
    values = {}
    for name, parameter in get_parameters(objective, study).items():
        if parameter.whole:
            values[name] = float(data.draw(st.integers(int(parameter.low), int(parameter.high))))
        else:
            values[name] = data.draw(st.floats(parameter.low, parameter.high))
    recipe = study.create_recipe(objective, values)
    path.write_text(recipe.to_yaml(), encoding="utf-8")
    loaded = load_recipe(path)
    assert (loaded, loaded.values) == (recipe, values)
    assert compute_variant_digest(loaded, "x") == compute_variant_digest(recipe, "x")
