"""Domains, shared spaces, trial counts, labels and misplaced keys, as a study file gives them."""

import re

import pytest
import yaml
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from tuner.config.digests import compute_setup_digest, compute_variant_digest
from tuner.config.loader import load_recipe, load_study
from tuner.config.ranges import (
    Choices,
    Range,
    count_grid_points,
    get_grid_point,
    to_optuna_distributions,
)
from tuner.errors import BadInput


@pytest.fixture
def load(workspace):
    path = workspace.write_study(objectives=["cross_entropy", "contreg"])
    return lambda *overrides: load_study(path, overrides)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("lambda", "[-1, -0.5, 0]", CategoricalDistribution([-1, -0.5, 0])),
        ("lambda", "{low: -1, high: 0, step: 0.1}", FloatDistribution(-1, 0, step=0.1)),
        ("lambda", "{low: -4, high: 0, integer: true}", IntDistribution(-4, 0)),
        ("training.batch_size", "{low: 8, high: 64, log: true}", IntDistribution(8, 64, log=True)),
        ("training.epochs", "{low: 4, high: 12, step: 4}", IntDistribution(4, 12, step=4)),
        ("training.momentum", "{low: 0, high: 0.9}", FloatDistribution(0, 0.9)),
        ("training.mirror", "[true, false]", CategoricalDistribution(["true", "false"])),
        ("model.name", "[mlp-8, wrn-10-1]", CategoricalDistribution(["mlp-8", "wrn-10-1"])),
    ],
)
def test_domain_has_its_optuna_distribution_after_a_round_trip(
    load, tmp_path, name, text, expected
):
    study = load(f"objectives.contreg.{name}={text}")
    assert to_optuna_distributions(study.get_space("contreg"))[name] == expected
    (tmp_path / "copy.yaml").write_text(study.to_yaml())
    assert load_study(tmp_path / "copy.yaml") == study


def test_grid_points_are_exact_and_distinct():
    space = {"a": Range(low=0, high=0.3, step=0.1), "b": Choices(choices=("x", 2))}
    points = [tuple(get_grid_point(space, index).values()) for index in range(8)]
    assert count_grid_points(space) == 8
    assert set(points) == {(a, b) for a in (0, 0.1, 0.2, 0.3) for b in ("x", 2)}
    assert space["a"].clip(0.1 + 0.2) == 0.3
    assert count_grid_points(space | {"c": Range(low=0, high=1)}) is None


def test_shared_space_applies_where_an_objective_has_the_parameter_and_no_domain(load):
    study = load(
        "search.space={λ: [-1, 0], weight_decay: 0, training.lr: [0.1, 0.2]}",
        "objectives.contreg.lr=0.3",
    )
    baseline, contreg = study.get_space("cross_entropy"), study.get_space("contreg")
    assert "lambda" not in baseline
    assert [str(baseline[name]) for name in ("weight_decay", "lr")] == ["0", "[0.1, 0.2]"]
    assert [str(contreg[name]) for name in ("lambda", "weight_decay", "lr")] == [
        *("[-1, 0]", "0", "0.3")
    ]


def test_trial_counts_are_by_objective_and_at_most_the_grid_size(load):
    study = load("search.trials={contreg: 40, default: 3}")
    assert [study.count_trials(name) for name in study.objectives] == [3, 40]
    finite = load("search.trials=40", "objectives.contreg={lambda: [-1, 0], weight_decay: 0}")
    assert finite.count_trials("contreg") == 2
    grid = load("search.sampler=grid", "objectives.contreg.lambda={low: -2, high: 0, step: 0.1}")
    assert [grid.count_trials(name) for name in grid.objectives] == [1, 21]


def test_searched_key_changes_the_variant_but_not_the_setup(load, tmp_path):
    study = load("objectives.contreg.training.batch_size=[16, 64]")
    baseline = study.create_published_recipe("cross_entropy")
    small = study.create_published_recipe("contreg")
    large = small.replace_values({"training.batch_size": 64})
    assert (small.training.batch_size, large.training.batch_size) == (16, 64)
    assert compute_variant_digest(small, "") != compute_variant_digest(large, "")
    assert len({compute_setup_digest(each, "") for each in (baseline, small, large)}) == 1
    (tmp_path / "config.yaml").write_text(large.to_yaml())
    assert load_recipe(tmp_path / "config.yaml").values == large.values


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("objectives.contreg.lambda=[]", "lambda.choices: the list is empty"),
        ("objectives.contreg.lambda=[-1, -1.0]", "-1 is listed twice"),
        ("objectives.contreg.lambda=[-1, strong]", "Expected a finite number"),
        ("objectives.contreg.lambda=[[-1]]", "expected a number or a string"),
        ("objectives.contreg.lambda={low: -1, high: 0, step: 0.3}", "multiple of step"),
        ("objectives.contreg.lambda={low: -1.5, high: 0, integer: true}", "needs integers"),
        ("objectives.contreg.lr={low: 1, high: 3, step: 1, log: true}", "exclude each other"),
        ("objectives.contreg.weight_decay=[0, -1]", "Make it at least 0"),
        ("objectives.contreg.training.batch_size=[1, 8]", "invalid value '1'"),
        ("objectives.contreg.training.epochs={low: 1, high: 2, step: 0.5}", "Give integers"),
        ("objectives.contreg.training.optimizer=[sgd, lion]", "invalid value 'lion'"),
        ("objectives.contreg.training.mirror=[yes, no]", "write yes as true"),
        ("objectives.contreg.training.epoch=[1, 2]", "Did you mean 'training.epochs'"),
        ("objectives.contreg.model.name=[mlp-8, timm/resnet18]", "cannot be searched"),
        ("objectives.contreg@Wide={}", "invalid label"),
        ("search.space.gamma=1", "search.space: unknown parameter 'gamma'"),
        ("search.trials={contrank: 2}", "search.trials: no objective 'contrank'"),
        ("search.trials={contreg: 0}", "search.trials.contreg: invalid value '0'"),
        ("search.metric=f1", "search.metric: invalid value 'f1'"),
        ("search={sampler: grid, space: {lr: {low: 0.1, high: 1}}}", "is continuous"),
        ("epochs=3", "epochs: unknown key here. It belongs at training.epochs."),
        ("training.trials=3", "It belongs at search.trials."),
        ("training.dropout=0", "It belongs at model.dropout."),
        ("search.detectors=all", "It belongs at detectors, at the top level."),
        ("contrank={}", "It belongs at objectives.contrank."),
        ("training.weight_decay=0", "It belongs at objectives.NAME.weight_decay or search.space."),
        ("training.lr={low: 0.1, high: 1}", "write 'training.lr: …' under objectives.NAME"),
        ("objectives.contreg.batch_size=[8, 16]", "Write it as training.batch_size."),
        ("objectives.contreg.trials=3", "It belongs at search.trials"),
        ("objectives.contreg.score=energy", "It belongs at search.score."),
        ("objectives.trials={}", "It belongs at search.trials."),
    ],
)
def test_error_names_the_key_and_the_fix(load, override, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        load(override)


def test_misplaced_parameter_of_an_exported_config_belongs_under_parameters(load, tmp_path):
    content = yaml.safe_load(load().create_published_recipe("contreg").to_yaml())
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(content | {"lambda": -1}))
    with pytest.raises(BadInput, match=r"It belongs at parameters\.lambda"):
        load_recipe(tmp_path / "config.yaml")
