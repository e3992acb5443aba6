"""Batches, the epoch loop, checkpoints and divergence."""

import dataclasses

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tuner.config.loader import load_study
from tuner.config.recipe import Training
from tuner.core.input_spec import InputSpec
from tuner.data.arrays import TrainingData
from tuner.data.loaders import BatchSampler, DeviceData
from tuner.data.splits import prepare_data
from tuner.device import Device
from tuner.training import trainer as trainer_module
from tuner.training.checkpoint import Checkpoint
from tuner.training.trainer import DivergenceError, Trainer

CIFAR = InputSpec(shape=(32, 32, 3), classes=list("0123456789"), mean=[0] * 3, std=[1] * 3)
DEVICES = [
    *(Device(torch.device("cpu"), dtype) for dtype in (torch.float32, torch.bfloat16)),
    *([Device.select()] if torch.cuda.is_available() else []),
]


@pytest.fixture
def create_trainer(workspace):
    def create(objective="contreg", device=DEVICES[0], model="wrn-10-1", dropout=0.2, **values):
        changes = {"epochs": 3, "crop": model != "mlp"}
        study = load_study(
            workspace.write_study(model={"name": model, "dropout": dropout}, training=changes)
        )
        recipe = study.create_recipe(objective, study.get_published_values(objective) | values)
        return Trainer(recipe, DeviceData(prepare_data(study)[0], device))

    return create


def train_to_end(trainer):
    while not trainer.is_finished:
        trainer.run_epoch()
    return [(epoch.loss, epoch.accuracy, epoch.auroc) for epoch in trainer.history]


@pytest.mark.parametrize("mirror", [False, True])
def test_augmentation_makes_every_shift_and_mirrors_only_when_enabled(mirror):
    image = torch.randint(1, 255, (8, 16, 3), dtype=torch.uint8)
    views = [image, image.flip(1)] if mirror else [image]
    padded = [np.pad(view.numpy(), ((1, 1), (1, 1), (0, 0))) for view in views]
    crops = {p[y : y + 8, x : x + 16].tobytes() for p in padded for y in range(3) for x in range(3)}
    images, labels = image.expand(500, -1, -1, -1).numpy(), np.zeros(500, np.int64)
    spec = CIFAR.model_copy(update={"shape": image.shape})
    data = DeviceData(TrainingData(spec, images, labels, images, images, labels, {}), DEVICES[0])
    sampler = BatchSampler(data, Training(batch_size=500, mirror=mirror), with_outliers=False)
    sampler.start_epoch(seed=0)
    augmented = sampler.sample_batch().images.permute(0, 2, 3, 1).byte()
    assert {each.numpy().tobytes() for each in augmented} == crops


def test_objectives_see_the_same_labelled_batches_in_channels_last(create_trainer):
    trainer = create_trainer()

    def sample_epoch(with_outliers):
        sampler = BatchSampler(trainer.data, trainer.recipe.training, with_outliers)
        sampler.start_epoch(seed=7)
        return [sampler.sample_batch() for _ in range(sampler.step_count)]

    alone, joint = sample_epoch(False), sample_epoch(True)
    assert len(joint) == 420 // 32
    for one, other in zip(alone, joint, strict=True):
        assert torch.equal(one.images, other.images)
        assert other.outliers.shape == other.images.shape
        assert other.images.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("device", [*DEVICES, Device(torch.device("cpu"), torch.float16)], ids=str)
def test_network_learns_in_every_precision(create_trainer, device):
    _, accuracy, auroc = train_to_end(create_trainer(device=device, model="mlp"))[-1]
    assert accuracy > 0.95
    assert auroc > 0.9


@pytest.mark.parametrize("device", DEVICES[:2], ids=str)
def test_resumed_run_equals_uninterrupted_run(create_trainer, device):
    uninterrupted, first, second = (create_trainer(device=device) for _ in range(3))
    first.run_epoch()
    second.restore_checkpoint(Checkpoint.deserialize(first.create_checkpoint().serialize()))
    assert train_to_end(second) == train_to_end(uninterrupted)
    torch.testing.assert_close(
        second.network.state_dict(), uninterrupted.network.state_dict(), rtol=0, atol=0
    )


def test_forecast_does_not_change_training(create_trainer):
    without_forecast, with_forecast = create_trainer(), create_trainer()
    with_forecast.run_epoch(forecast=True)
    first = with_forecast.history[0]
    assert first.forecast not in (None, (first.accuracy, first.auroc))
    assert train_to_end(with_forecast) == train_to_end(without_forecast)


def test_network_rolls_back_to_its_best_epoch(create_trainer):
    trainer = create_trainer(model="mlp")
    trainer.run_epoch()
    trainer.data.labels = (trainer.data.labels + 1) % 4
    history = train_to_end(trainer)
    assert history[-1][1] < 0.5
    assert trainer.run_validation()[:2] == history[0][1:]


def test_divergence_stops_within_the_epoch(create_trainer):
    with pytest.raises(DivergenceError, match=r"epoch 1, step \d\b"):
        create_trainer(model="mlp", lr=1e30).run_epoch()


def test_steps_read_nothing_back_between_checks(create_trainer, monkeypatch):
    class HostReadCounter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += function is torch.ops.aten._local_scalar_dense.default
            return function(*args, **(kwargs or {}))

    monkeypatch.setitem(trainer_module.STEPS_BETWEEN_CHECKS, "cpu", 50)
    trainer = create_trainer("contrank", dropout=0)
    with HostReadCounter() as reads:
        trainer.run_training()
    assert reads.count == 2  # The check and the mean loss, both after the last step.


def test_mc_dropout_samples_dropout_and_keeps_batch_norm_statistics(create_trainer):
    trainer = create_trainer()
    before = {name: value.clone() for name, value in trainer.network.state_dict().items()}
    rows = trainer.data.validation_inputs
    assert (trainer.predictor.predict_with_dropout(rows, 4).scores["mutual_information"] > 0).all()
    torch.testing.assert_close(trainer.network.state_dict(), before, rtol=0, atol=0)
    first, second = (dataclasses.asdict(trainer.predictor.predict(rows)) for _ in range(2))
    np.testing.assert_equal(first, second)
