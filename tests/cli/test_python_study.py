"""Studies and overrides as dicts, with arrays and objective classes in them."""

import functools
import math
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import torch
import yaml
from helpers import generate_patterns
from torch import minimum
from torch.nn import functional as F

from objectives.contreg import ContReg
from tuner import api
from tuner.config import plugins
from tuner.config.overrides import format_overrides, parse_override
from tuner.tracking.store import Store
from tuner.workflows.study_input import open_study

SCALES = {"loss": [2.0]}
LIMIT = math.inf
WEIGHTS = torch.ones(3)


@functools.cache
def get_scale():
    return min(SCALES["loss"][0], LIMIT) * 2 * float(scipy.special.expit(0))


class ScaledCELoss(ContReg):
    def logit_loss(self, logits, labels, outlier_logits):
        return get_scale() * minimum(F.cross_entropy(logits, labels), torch.tensor(9.0))


class Weighted(ContReg):
    def loss(self, model, batch):
        return WEIGHTS.sum() * super().loss(model, batch)


@pytest.fixture
def content(workspace):
    return yaml.safe_load(workspace.write_study().read_text())


def load_study(study, overrides=(), **options):
    with open_study(study, overrides, **options) as config:
        return config


def test_dicts_give_the_study_that_files_and_strings_give(workspace, content):
    path = workspace.write_study()
    expected = load_study(path, ["training.epochs=3", "name=1.10", "training.lr=1e-5"])
    overrides = {"training.epochs": np.int64(3), "name": "1.10", "training.lr": 1e-5}
    assert load_study(path, overrides) == expected
    assert load_study(content, overrides) == expected
    assert load_study(content, format_overrides(overrides)) == expected
    assert content == yaml.safe_load(path.read_text())


@pytest.mark.parametrize("text", ["null", "a #2", "é: [", '"quoted"', "010"])
def test_a_string_override_stays_text(content, text):
    (override,) = format_overrides({"data.outliers": Path(text)})
    assert parse_override(override) == (["data", "outliers"], text)
    assert load_study(content, {"name": text}).name == text


def test_arrays_are_saved_once_in_a_private_store(workspace, content):
    outliers, _ = generate_patterns(range(4, 8), 20, seed=1)
    data = {"in_distribution": generate_patterns(range(4), 40, seed=0), "outliers": outliers}
    study = content | {"data": data | {"test_ood": [outliers]}}
    first, second = (load_study(study, store=Store(workspace.store)) for _ in range(2))
    assert first == second
    assert first.data.test_ood == [first.data.outliers]
    assert len(list(workspace.store.rglob("*.npz"))) == 2
    assert workspace.store.stat().st_mode & 0o777 == 0o700


def test_a_class_is_saved_with_the_names_that_it_uses(content, monkeypatch):
    study = load_study(content, {"objectives": [ScaledCELoss, ContReg]})
    assert list(study.objectives) == ["scaled_ce_loss", "contreg"]
    plugin = plugins.PLUGINS["scaled_ce_loss"]
    loss = plugin.objective({}).logit_loss(torch.zeros(1, 4), torch.tensor([0]), None)
    assert loss.item() == pytest.approx(2 * math.log(4))
    assert "import scipy.special" in plugin.sources["scaled_ce_loss.py"]

    load_study(content, {"objectives": [ScaledCELoss]})
    assert plugins.get_plugin_fingerprint("scaled_ce_loss") == plugin.fingerprint
    monkeypatch.setitem(SCALES, "loss", [3.0])
    load_study(content, {"objectives": [ScaledCELoss]})
    assert plugins.get_plugin_fingerprint("scaled_ce_loss") != plugin.fingerprint


def test_a_class_inside_a_function_keeps_its_closure(content):
    factor = 0.25

    class Local(ContReg):
        def rate(self, progress):
            return factor * super().rate(progress)

    load_study(content | {"code": Local, "objectives": ["local"]})
    assert plugins.get_objective("local")({}).rate(0) == factor


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objectives": [Weighted]}, "class Weighted: it uses the variable 'WEIGHTS', a Tensor"),
        ({"objectives": [type("Made", (ContReg,), {})]}, "source of 'Made' is not available"),
        ({"objectives": [ContReg({})]}, "objectives.0: a ContReg is not valid"),
        ({"training": {"epoch": 3}}, "Did you mean 'epochs'"),
        ({"data": {"in_distribution": (np.ones(3),) * 3}}, "data.in_distribution: is a tuple of 3"),
    ],
)
def test_an_invalid_dict_is_refused_with_its_key(content, changes, message):
    with pytest.raises(api.BadInput, match=message):
        api.check(content | changes)


def test_a_dict_needs_a_name(content):
    del content["name"]
    with pytest.raises(api.BadInput, match="name: missing"):
        api.search(content)


def test_status_has_short_representations(completed_search):
    statuses = api.status(store=completed_search.store)
    (status,) = statuses
    winner = status.winners["contreg"]
    for text in repr(statuses), statuses._repr_html_():
        assert "patterns: finished" in text
        assert f"{winner.auroc:.2%}" in text
        assert len(text) < 1200
    assert len(repr(status.search) + repr(winner)) < 300


def test_a_class_that_differs_from_its_source_is_refused(content):
    class Changed(ContReg):
        temperature = 1.0

    Changed.temperature = 2.0
    with pytest.raises(api.BadInput, match="Changed.temperature is 2.0"):
        load_study(content, {"objectives": [Changed]})


def test_a_function_from_the_users_module_is_saved_with_the_class(content, tmp_path, monkeypatch):
    (tmp_path / "my_rates.py").write_text("def get_rate():\n    return 0.375\n")
    monkeypatch.syspath_prepend(tmp_path)
    import my_rates
    from my_rates import get_rate

    class Imported(ContReg):
        def rate(self, progress):
            return get_rate()

    class Qualified(ContReg):
        def rate(self, progress):
            return my_rates.get_rate()

    load_study(content, {"objectives": [Imported]})
    assert "return 0.375" in plugins.PLUGINS["imported"].sources["imported.py"]
    with pytest.raises(api.BadInput, match="from my_rates import"):
        load_study(content, {"objectives": [Qualified]})


def test_a_plugin_can_have_the_name_of_an_objective_that_format_1_lacked(content):
    class Logitnorm(ContReg):
        title = "Mine"

    load_study(content, {"objectives": [Logitnorm]})
    assert plugins.get_objective("logitnorm").title == "Mine"
    load_study(content, {"objectives": ["logitnorm"]})
    assert plugins.get_objective("logitnorm").title == "LogitNorm"
