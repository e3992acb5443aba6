"""The training step on a real GPU: every mode against fp32 on the CPU, and real faults."""

import numpy as np
import pytest
import torch
from training_helpers import (
    ALL_OBJECTIVES,
    TrainerMember,
    create_recipe_and_data,
    register_objective,
    run_group,
)

import objectives
from objectives.contreg import ContReg
from tuner import api
from tuner.device import Device
from tuner.training import calibration, probes
from tuner.training.step import StepMode
from tuner.training.trainer import Trainer
from tuner.training.trial_group import TrialGroup

pytestmark = pytest.mark.gpu

CPU_FP32 = Device(torch.device("cpu"), torch.float32)
CAPTURED = StepMode(captured=True)
LONG_RUN_STEP_COUNT = 10**9


@pytest.fixture
def deterministic_gpu(monkeypatch):
    device = Device.select("fp32")
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    return device


def train_to_end(recipe, data, mode):
    trainer = Trainer(recipe, data)
    trainer.step.mode = mode
    while not trainer.is_finished:
        trainer.run_epoch()
    return trainer


def get_losses(trainer):
    return [epoch.loss for epoch in trainer.history]


@pytest.mark.parametrize("name", ALL_OBJECTIVES)
def test_default_mode_matches_fp32_on_cpu(workspace, name):
    """Devices draw different random numbers, so CSI and JEM agree only statistically."""
    recipe, cpu_data = create_recipe_and_data(workspace, name, CPU_FP32, dropout=0)
    _, gpu_data = create_recipe_and_data(workspace, name, Device.select(), dropout=0)
    mode = calibration.select_step_mode(recipe, gpu_data, LONG_RUN_STEP_COUNT)
    expected_name = (
        "compiled_cuda_graph" if objectives.get_builtin_objectives()[name].compiles else "eager"
    )
    assert mode.name == expected_name, mode.reason

    expected = train_to_end(recipe, cpu_data, StepMode())
    actual = train_to_end(recipe, gpu_data, mode)
    assert actual.step.mode == mode
    errors = np.abs(np.divide(get_losses(actual), get_losses(expected)) - 1)
    print(f"{name}: epoch losses differ from fp32 on the CPU by up to {errors.max():.2%}")
    assert errors.max() < (0.15 if name == "jem" else 0.02)
    assert actual.history[-1].accuracy == pytest.approx(expected.history[-1].accuracy, abs=0.1)


@pytest.mark.parametrize("name", ["contreg", "swag"])
def test_graph_replay_equals_eager_step(workspace, deterministic_gpu, name):
    recipe, data = create_recipe_and_data(workspace, name, deterministic_gpu)
    captured = train_to_end(recipe, data, CAPTURED)
    assert captured.step.mode == CAPTURED
    assert get_losses(captured) == get_losses(train_to_end(recipe, data, StepMode()))


def test_trials_on_concurrent_streams_equal_trials_alone(workspace, deterministic_gpu):
    recipe, data = create_recipe_and_data(workspace, "contreg", deterministic_gpu)
    recipes = [recipe.model_copy(update={"seed": seed}) for seed in range(6)]
    members = [TrainerMember(each, data, CAPTURED, trial_limit=4) for each in recipes]
    run_group(TrialGroup(data.device), members)
    for member in members:
        assert member.losses == get_losses(train_to_end(member.recipe, data, CAPTURED))


def test_resumed_graph_equals_uninterrupted_graph(workspace, deterministic_gpu):
    recipe, data = create_recipe_and_data(workspace, "contrank", deterministic_gpu)
    first, second = Trainer(recipe, data), Trainer(recipe, data)
    first.step.mode = second.step.mode = CAPTURED
    first.run_epoch(forecast=True)
    second.restore_checkpoint(first.create_checkpoint())
    while not second.is_finished:
        second.run_epoch()
    assert get_losses(second) == get_losses(train_to_end(recipe, data, CAPTURED))


def test_fp16_with_loss_scaling_is_captured(workspace):
    recipe, data = create_recipe_and_data(
        workspace, "dpn", Device(torch.device("cuda"), torch.half)
    )
    captured = train_to_end(recipe, data, CAPTURED)
    assert captured.step.mode == CAPTURED
    expected = get_losses(train_to_end(recipe, data, StepMode()))
    assert get_losses(captured) == pytest.approx(expected, rel=0.05)


def test_memory_of_ended_trials_is_reused(workspace):
    recipe, data = create_recipe_and_data(workspace, "contreg", Device.select(), epochs=1)
    group, reserved_bytes = TrialGroup(data.device), []
    for _ in range(3):
        run_group(group, [TrainerMember(recipe, data, CAPTURED, trial_limit=2) for _ in range(4)])
        reserved_bytes.append(torch.cuda.memory_reserved())
    assert reserved_bytes[2] <= reserved_bytes[1]


def test_real_out_of_memory_lowers_trial_count(workspace):
    free_bytes, _ = torch.cuda.mem_get_info()

    class Large(ContReg):
        def equip(self, model, problem):
            self.ballast = torch.empty(int(0.4 * free_bytes), dtype=torch.uint8, device="cuda")

    recipe, data = create_recipe_and_data(workspace, register_objective(Large), Device.select())
    members, notes = [TrainerMember(recipe, data, CAPTURED, trial_limit=4) for _ in range(4)], []
    run_group(TrialGroup(data.device, notes.append), members)
    assert [len(member.losses) for member in members] == [recipe.training.epochs] * 4
    assert "trial limit is now 2" in notes[-1]
    data.device.release_memory()


def test_loss_with_cpu_random_number_is_compiled_but_not_captured(workspace):
    class Mixing(ContReg):
        def loss(self, model, batch):
            return torch.rand(()) * super().loss(model, batch)

    recipe, data = create_recipe_and_data(workspace, register_objective(Mixing), Device.select(), 0)
    mode = calibration.select_step_mode(recipe, data, LONG_RUN_STEP_COUNT)
    assert mode.name == "compiled"
    assert "computes a tensor on cpu" in mode.reason


def test_loss_that_synchronizes_inside_an_operator_is_not_captured(workspace):
    class Inverting(ContReg):
        def logit_loss(self, logits, labels, outlier_logits):
            covariance = logits.T @ logits + torch.eye(logits.shape[1], device=logits.device)
            penalty = torch.linalg.inv(covariance).trace()
            return super().logit_loss(logits, labels, outlier_logits) + penalty

    recipe, data = create_recipe_and_data(
        workspace, register_objective(Inverting), Device.select(), 0
    )
    mode = calibration.select_step_mode(recipe, data, LONG_RUN_STEP_COUNT)
    assert mode.name == "compiled"
    assert "synchronizing CUDA operation" in mode.reason


def test_compiled_dropout_matches_eager_dropout(workspace):
    recipe, data = create_recipe_and_data(workspace, "contreg", Device.select(), model="mlp-32")
    modes = StepMode(compiled=True, captured=True), StepMode()
    actual, expected = (probes.run_probe(probes.create_probe(recipe, data, m)) for m in modes)
    assert probes.compute_errors(actual, expected)["gradients"] < 0.1


def test_check_calibrates_on_the_gpu(workspace):
    estimate = api.check(workspace.write_study(objectives=["contreg"], training={"epochs": 3000}))
    assert torch.cuda.get_device_name() in estimate.device
    assert estimate.objectives["contreg"].step_mode.endswith("cuda_graph")
    assert estimate.gpu_bytes > 0


def test_invalidated_capture_falls_back_to_eager_step(workspace, deterministic_gpu):
    class Synchronizing(ContReg):
        def loss(self, model, batch):
            loss = super().loss(model, batch)
            loss.item()
            return loss

    name = register_objective(Synchronizing)
    recipe, data = create_recipe_and_data(workspace, name, deterministic_gpu)
    trainer = train_to_end(recipe, data, CAPTURED)
    assert trainer.step.mode.name == "eager"
    assert "capture failed" in trainer.step.mode.reason

    recipe, _ = create_recipe_and_data(workspace, "contreg", deterministic_gpu)
    later_trainer = train_to_end(recipe, data, CAPTURED)
    assert later_trainer.step.mode == CAPTURED
    assert get_losses(trainer) == get_losses(later_trainer)
