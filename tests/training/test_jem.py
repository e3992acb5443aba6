"""JEM's training recipe: the source's, and that of a format 1 recipe."""

import json

import numpy as np
import pytest
from torch import nn

from tuner.config.loader import load_study
from tuner.data.loaders import DeviceData
from tuner.data.splits import prepare_data
from tuner.device import Device
from tuner.evaluation.evaluator import evaluate_on_test_sets
from tuner.evaluation.exported_model import ExportedModel
from tuner.evaluation.model_export import create_metadata
from tuner.evaluation.model_format import serialize_model
from tuner.training.trainer import Trainer

DIGITS_STUDY = """
data:
  in_distribution: {source: digits, classes: [0, 1, 2, 3, 4]}
  outliers: {source: digits, classes: [5, 6, 7, 8, 9]}
model: {name: wrn-10-1}
training: {epochs: 10, batch_size: 32, crop: false, mirror: false, precision: fp32}
objectives: [jem]
"""
# Format 1 recipes have neither.
NEW_PARAMETERS = ("warmup_steps", "negative_slope")


@pytest.fixture
def create_trainer(tmp_path):
    def create(*overrides, omitted_parameters=()):
        path = tmp_path / "study.yaml"
        path.write_text(DIGITS_STUDY)
        study = load_study(path, list(overrides))
        values = study.get_published_values("jem")
        for name in omitted_parameters:
            del values[name]
        data, test = prepare_data(study)
        device_data = DeviceData(data, Device.select("fp32"))
        return Trainer(study.create_recipe("jem", values), device_data), test

    return create


def list_leaky_slopes(network):
    return [layer.negative_slope for layer in network.modules() if isinstance(layer, nn.LeakyReLU)]


def test_default_network_has_leaky_relu_and_no_dropout(create_trainer):
    trainer, _ = create_trainer("model.dropout=0.25")
    assert list_leaky_slopes(trainer.network) == [0.2] * 7
    assert trainer.recipe.model.dropout == 0
    assert not trainer.predictor.has_dropout


@pytest.mark.parametrize("epoch_count", [10, 2000])
def test_warmup_takes_1000_steps_or_a_tenth_of_the_run(create_trainer, epoch_count):
    trainer, _ = create_trainer(f"training.epochs={epoch_count}")
    step_count = epoch_count * trainer.step.sampler.step_count
    warmup_step_count = min(1000, step_count / 10)
    for fraction, expected in (0, 0), (0.5, 0.5), (1, 1), (3, 1):
        progress = fraction * warmup_step_count / step_count
        cosine = (1 + np.cos(np.pi * progress)) / 2
        assert trainer.objective.rate(progress) == pytest.approx(expected * cosine)


def test_format_1_recipe_keeps_relu_and_has_no_warmup(create_trainer):
    trainer, _ = create_trainer(omitted_parameters=NEW_PARAMETERS)
    assert not list_leaky_slopes(trainer.network)
    assert trainer.objective.rate(0) == 1


@pytest.mark.parametrize("model_format", [1, 2])
def test_model_loads_with_the_activation_that_it_was_trained_with(
    create_trainer, tmp_path, model_format
):
    trainer, test = create_trainer(omitted_parameters=NEW_PARAMETERS if model_format == 1 else ())
    recipe = trainer.recipe.model_copy(update={"score": "energy"})
    expected = trainer.predictor.predict(trainer.data.device.to_tensor(test.inputs)).scores
    metadata = create_metadata(
        recipe, trainer.data.spec, [], trainer.network, trainer.objective, expected["energy"]
    )
    for name, content in serialize_model(metadata, trainer.network).items():
        (tmp_path / name).write_bytes(content)
    if model_format == 1:
        content = metadata.model_dump(exclude={"calibration_count", "negative_slope"})
        (tmp_path / "detector.json").write_text(json.dumps(content | {"format": 1}))
    actual = ExportedModel(tmp_path).predict(test.inputs).scores
    np.testing.assert_allclose(actual, expected["energy"], atol=1e-6)


@pytest.mark.slow
def test_published_values_beat_chance_on_digits(create_trainer):
    """Chance is an accuracy of 0.2 and an AUROC of 0.5."""
    trainer, test = create_trainer()
    while not trainer.is_finished:
        trainer.run_epoch()
    metrics = evaluate_on_test_sets(trainer, test).metrics
    (set_name,) = test.ood
    assert metrics["test_accuracy"] > 0.7
    assert metrics[f"test_auroc/{set_name}/confidence"] > 0.75
