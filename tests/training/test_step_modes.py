"""Which step mode a worker selects, and that a faster mode never changes a result.

A CPU cannot capture a CUDA graph, so `RecordingStream` replays a step's operators as a graph does:
with the same tensors, and without running the step's Python.
"""

import functools
import itertools
import random
import time

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from training_helpers import CAPTURABLE_OBJECTIVES, create_recipe_and_data, register_objective

from objectives.contreg import ContReg
from tuner.data.device_rows import StreamedRows
from tuner.data.loaders import BatchSampler
from tuner.device import Device
from tuner.training import calibration, probes, step, streams
from tuner.training.calibration import SHORT_RUN_REASON, select_step_mode
from tuner.training.step import StepMode
from tuner.training.tracing import find_capture_incompatibility
from tuner.training.trainer import Trainer

CPU = Device(torch.device("cpu"), torch.float32)
LONG_RUN_STEP_COUNT = 10**9


class OperatorRecorder(TorchDispatchMode):
    """Records each operator, and the original value of each tensor that one overwrites."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.namespace != "aten":
            return operator(*args, **kwargs)
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        for argument, value in zip(operator._schema.arguments, args, strict=False):
            if argument.is_write or argument.name.startswith("running_"):
                self.overwritten += [(x, x.clone()) for x in tree_leaves(value) if x is not None]
        outputs = operator(*args, **kwargs)
        self.calls.append((operator, args, kwargs, outputs))
        return outputs


class RecordingStream(streams.TrialStream):
    supports_capture = True

    def capture_graph(self, function):
        with torch.random.fork_rng(devices=[]), OperatorRecorder() as recorder:
            function()
        for tensor, value in reversed(recorder.overwritten):
            tensor.data.copy_(value)
        return functools.partial(self.replay, recorder.calls)

    @torch.no_grad()
    def replay(self, calls):
        for operator, args, kwargs, outputs in calls:
            if not operator.is_view:
                results = operator(*tree_map_only(torch.Tensor, lambda x: x.data, args), **kwargs)
                for output, result in zip(tree_leaves(outputs), tree_leaves(results), strict=True):
                    if output is not None and result is not None:
                        output.data.copy_(result)


@pytest.fixture
def compiled_graphs(monkeypatch):
    """Dynamo traces as usual, and Inductor's slow code generation is left out."""
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    step.configure_dynamo()
    forward = torch.compile(step._run_forward, backend=record_graph, fullgraph=True, dynamic=False)
    monkeypatch.setattr(step, "_compile_forward", lambda: forward)
    monkeypatch.setattr(probes, "TIMED_SECONDS", 0.001)
    return graphs


@pytest.fixture
def use_stream(monkeypatch, compiled_graphs):
    def set_stream_class(stream_class):
        for module in calibration, probes:
            monkeypatch.setattr(module, "create_stream", lambda device: stream_class())

    set_stream_class(RecordingStream)
    return set_stream_class


@pytest.fixture
def create_trial(workspace):
    def create_small_trial(objective="contreg", dropout=0, **changes):
        name = objective if isinstance(objective, str) else register_objective(objective)
        return create_recipe_and_data(workspace, name, CPU, dropout, "mlp-32", **changes)

    return create_small_trial


def compute_losses(recipe, data, mode, stream_class=RecordingStream):
    trainer = Trainer(recipe, data, stream=stream_class())
    trainer.step.mode = mode
    while not trainer.is_finished:
        trainer.run_epoch()
    return [epoch.loss for epoch in trainer.history]


@pytest.mark.parametrize("name", CAPTURABLE_OBJECTIVES)
def test_builtin_objective_is_captured_and_replays_its_eager_losses(create_trial, use_stream, name):
    recipe, data = create_trial(name)
    mode = select_step_mode(recipe, data, LONG_RUN_STEP_COUNT)
    assert mode == StepMode(compiled=True, captured=True)
    expected = compute_losses(recipe, data, StepMode())
    assert compute_losses(recipe, data, mode) == pytest.approx(expected, rel=1e-3)


class Counting(ContReg):
    call_count = 0

    def loss(self, model, batch):
        self.call_count += 1
        return super().loss(model, batch) * (0.1 if self.call_count > 20 else 1)


class Averaging(ContReg):
    def equip(self, model, problem):
        self.average = torch.ones(())

    def loss(self, model, batch):
        loss = super().loss(model, batch)
        self.average = 0.9 * self.average + 0.1 * loss.detach().abs()
        return loss / self.average


class PythonRandom(ContReg):
    def loss(self, model, batch):
        return super().loss(model, batch) * random.choice([0.5, 1])


class NumpyRandom(ContReg):
    def loss(self, model, batch):
        return super().loss(model, batch) * np.random.beta(2, 2)


class OwnGenerator(ContReg):
    def equip(self, model, problem):
        self.generator = random.Random(0)

    def loss(self, model, batch):
        return super().loss(model, batch) * self.generator.random()


class Sleeping(ContReg):
    def loss(self, model, batch):
        time.sleep(0)
        return super().loss(model, batch)


class ReadingValue(ContReg):
    def loss(self, model, batch):
        loss = super().loss(model, batch)
        return loss / (1 + abs(loss.item()))


class Masking(ContReg):
    def logit_loss(self, logits, labels, outlier_logits):
        return super().logit_loss(logits, labels, outlier_logits) + logits[labels == 0].sum() / 1e3


class LatePhase(ContReg):
    weight = 1

    def after_step(self, model, before, after):
        self.weight = 0.1 if after > 0.6 else 1

    def loss(self, model, batch):
        return super().loss(model, batch) * self.weight


class EpochPhase(ContReg):
    weight = 1

    def predict(self, model, inputs):
        self.weight = 0.1
        return super().predict(model, inputs)

    def loss(self, model, batch):
        return super().loss(model, batch) * self.weight


class GradientHook(ContReg):
    def equip(self, model, problem):
        counter = itertools.count()

        def zero_late_gradients(gradient):
            return gradient if next(counter) < 20 else torch.zeros_like(gradient)

        model.head.weight.register_hook(zero_late_gradients)


class BranchingOnValue(ContReg):
    def loss(self, model, batch):
        noise = random.random() if self.values["lambda"] > 0 else 1
        return super().loss(model, batch) * noise


@pytest.mark.parametrize(
    "objective",
    [
        *(Counting, Averaging, PythonRandom, NumpyRandom, OwnGenerator),
        *(Sleeping, ReadingValue, Masking, LatePhase, EpochPhase, GradientHook, BranchingOnValue),
    ],
)
def test_loss_that_depends_on_python_is_not_captured(create_trial, use_stream, objective):
    recipe, data = create_trial(objective)
    mode = select_step_mode(recipe, data, LONG_RUN_STEP_COUNT)
    assert mode.name == "compiled"
    assert mode.reason.startswith("not captured, because its ")
    losses = []
    for each_mode in mode, StepMode():
        random.seed(0)
        np.random.seed(0)
        losses.append(compute_losses(recipe, data, each_mode))
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_capturing_a_counting_loss_would_change_its_result(create_trial):
    recipe, data = create_trial(Counting)
    expected = compute_losses(recipe, data, StepMode())
    assert compute_losses(recipe, data, StepMode(captured=True)) != pytest.approx(expected, rel=0.1)


def test_augmented_assignment_leaves_a_hyperparameter_unchanged(create_trial, use_stream):
    class Rescaling(ContReg):
        def loss(self, model, batch):
            weight = self.values["lambda"]
            weight /= len(batch.labels)
            return super().loss(model, batch) * (1 + weight)

    recipe, data = create_trial(Rescaling)
    mode = select_step_mode(recipe, data, LONG_RUN_STEP_COUNT)
    assert mode.captured
    assert compute_losses(recipe, data, mode) == compute_losses(recipe, data, StepMode())


def test_compiled_body_runs_a_forward_hook_that_is_added_late(create_trial, compiled_graphs):
    class LateHook(ContReg):
        def after_step(self, model, before, after):
            if before < 0.3 <= after:
                model.body[1].register_forward_hook(lambda module, inputs, output: output / 10)

    recipe, data = create_trial(LateHook)
    actual = compute_losses(recipe, data, StepMode(compiled=True))
    assert actual == pytest.approx(compute_losses(recipe, data, StepMode()), rel=1e-4)


def test_stateless_hooks_allows_capture_with_own_schedule(create_trial):
    class Constant(ContReg):
        stateless_hooks = True

        def rate(self, progress):
            return 1

    class Overriding(Constant):
        def rate(self, progress):
            return 1 - progress

    def find_incompatibility(objective):
        return find_capture_incompatibility(
            probes.create_probe(*create_trial(objective), StepMode())
        )

    assert find_incompatibility(Constant) is None
    assert "'rate'" in find_incompatibility(Overriding)


class SkippingStream(RecordingStream):
    def replay(self, calls):
        super().replay([call for call in calls if "sgd" not in str(call[0])])


class FailingStream(RecordingStream):
    def capture_graph(self, function):
        raise RuntimeError("injected capture error")


@pytest.mark.parametrize(
    ("stream_class", "reason"),
    [(SkippingStream, "differs from the eager step"), (FailingStream, "injected capture error")],
)
def test_faulty_graph_is_rejected(create_trial, use_stream, monkeypatch, stream_class, reason):
    use_stream(stream_class)
    monkeypatch.setattr(calibration, "MIN_SECONDS_TO_COMPILE", float("inf"))
    mode = select_step_mode(*create_trial(), LONG_RUN_STEP_COUNT)
    assert mode.name == "eager"
    assert reason in mode.reason


def test_capture_error_in_a_trial_continues_eagerly(create_trial):
    recipe, data = create_trial()
    actual = compute_losses(recipe, data, StepMode(captured=True), FailingStream)
    assert actual == pytest.approx(compute_losses(recipe, data, StepMode()), rel=1e-5)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda body, inputs: body(inputs).flip(0), "differs from the eager step"),
        (lambda body, inputs: body(inputs) * torch.nan, "differs from the eager step"),
        (lambda body, inputs: 1 / 0, "failed with ZeroDivisionError"),
    ],
)
def test_faulty_compilation_is_rejected(create_trial, use_stream, monkeypatch, forward, reason):
    monkeypatch.setattr(step, "_compile_forward", lambda: forward)
    mode = select_step_mode(*create_trial(), LONG_RUN_STEP_COUNT)
    assert mode.name == "cuda_graph"
    assert reason in mode.reason


def test_mode_follows_run_length_and_compile_setting(create_trial, use_stream, monkeypatch):
    monkeypatch.setattr(probes, "measure_step_seconds", lambda steps: 0.01)

    def select_mode(step_count, setting=None):
        return select_step_mode(*create_trial(resources={"compile": setting}), step_count)

    assert select_mode(100) == StepMode(reason=SHORT_RUN_REASON)
    assert select_mode(2000) == StepMode(captured=True, reason=SHORT_RUN_REASON)
    assert select_mode(100, True) == StepMode(compiled=True, captured=True)
    assert select_mode(LONG_RUN_STEP_COUNT, False) == StepMode()


def test_cpu_is_eager_unless_compile_is_set(create_trial, compiled_graphs):
    assert select_step_mode(*create_trial(), LONG_RUN_STEP_COUNT) == StepMode()
    recipe, data = create_trial(dropout=0.3, resources={"compile": True})
    assert select_step_mode(recipe, data, 1) == StepMode(compiled=True)


def test_one_compilation_serves_all_values_and_outlier_objectives(workspace, compiled_graphs):
    other_values = {"lambda1": 0.02, "lr": 0.01, "weight_decay": 1e-4, "dropout": 0.3}
    for name, values in ("contrank", {}), ("contrank", other_values), ("contreg", {}):
        recipe, data = create_recipe_and_data(workspace, name, CPU, resources={"compile": True})
        trainer = Trainer(recipe.replace_values(values), data)
        trainer.step.mode = select_step_mode(trainer.recipe, data, 1)
        trainer.run_epoch(forecast=True)
    assert len(compiled_graphs) == 1


def test_streamed_and_augmented_batches_change_at_each_replay(create_trial, monkeypatch):
    class FlaggingStream(RecordingStream):
        def capture_graph(self, function):
            with monkeypatch.context() as patch:
                patch.setattr(BatchSampler, "_is_capturing", lambda sampler: True)
                return super().capture_graph(function)

    recipe, data = create_trial()
    keys = {"outlier_batch_size": 48, "cutout": 0.3, "color_jitter": 0.3, "min_crop_area": 0.5}
    recipe = recipe.model_copy(update={"training": recipe.training.model_copy(update=keys)})
    expected = compute_losses(recipe, data, StepMode())
    data.inputs = StreamedRows(data.inputs.numpy(), CPU.torch_device)
    data.outliers = StreamedRows(data.outliers.numpy(), CPU.torch_device)
    trainer = Trainer(recipe, data, stream=FlaggingStream())
    trainer.step.mode = StepMode(captured=True)
    while not trainer.is_finished:
        trainer.run_epoch()
    assert trainer.step.mode.captured
    assert [epoch.loss for epoch in trainer.history] == pytest.approx(expected, rel=1e-3)
