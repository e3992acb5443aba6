"""The whole step on fake tensors. They have no values, so reading one on the host is an error."""

import pytest
import torch
from backbone_helpers import load_backbone_study
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from training_helpers import CAPTURABLE_OBJECTIVES, create_recipe_and_data, register_objective

from objectives.contreg import ContReg
from tuner.data.loaders import DeviceData
from tuner.device import Device
from tuner.execution.preparation import prepare_inputs
from tuner.models import registry
from tuner.models.dropout import ReluDropout
from tuner.training.step import TrainStep
from tuner.training.streams import TrialStream

CPU = Device(torch.device("cpu"), torch.float32)

# Torch has no shape function for the fused update, which works in place and returns nothing.
META_KERNELS = torch.library.Library("aten", "IMPL")
for operator_name in "_fused_sgd_.tensor_lr", "_fused_adamw_.tensor_lr":
    META_KERNELS.impl(operator_name, lambda *arguments, **options: None, "Meta")


def move_to_fake_device(network, device):
    for module in network.modules():
        for name, weight in module.named_parameters(recurse=False):
            setattr(module, name, torch.nn.Parameter(torch.empty_like(weight, device=device)))
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty_like(buffer, device=device))


@pytest.fixture
def trace_step(workspace, monkeypatch):
    """Returns the nodes of the step's graph.

    Autograd's engine needs NVIDIA's driver even for fake CUDA tensors. So on "cuda" the backward
    pass only allocates gradients, and the real one is traced on fake CPU tensors.
    """

    def trace_update(name, device_type, recipe=None):
        recipe = recipe or create_recipe_and_data(workspace, name, CPU)[0]
        arrays, device = prepare_inputs(recipe)[0], Device(torch.device(device_type), torch.float32)
        network = TrainStep(recipe, DeviceData(arrays, CPU), TrialStream(), seed=0).network

        def allocate_gradients(loss):
            for weight in network.parameters():
                weight.grad = torch.zeros_like(weight)

        for module in network.modules():
            if isinstance(module, ReluDropout):
                module.matches_compiled = True
        monkeypatch.setattr(registry, "build_training_network", lambda *arguments: network)
        monkeypatch.setattr(Device, "synchronize", lambda device: None)
        if device_type == "cuda":
            monkeypatch.setattr(torch.Tensor, "backward", allocate_gradients)
        with FakeTensorMode(allow_non_fake_inputs=True):
            move_to_fake_device(network, device_type)
            step = TrainStep(recipe, DeviceData(arrays, device), TrialStream(), seed=0)
            return list(make_fx(lambda: step.update_weights())().graph.nodes)

    return trace_update


@pytest.mark.parametrize("device_type", ["cuda", "cpu"])
@pytest.mark.parametrize("name", CAPTURABLE_OBJECTIVES)
def test_step_traces_as_one_graph_without_synchronization(trace_step, name, device_type):
    nodes = trace_step(name, device_type)
    operators = {str(node.target) for node in nodes}
    assert {"aten.index_select.default", "aten.convolution.default"} <= operators
    assert any("_fused_sgd" in operator for operator in operators)
    assert ("aten.convolution_backward.default" in operators) == (device_type == "cpu")
    assert "aten._local_scalar_dense.default" not in operators
    values = [node.meta.get("val") for node in nodes]
    assert {value.device.type for value in values if torch.is_tensor(value)} == {device_type}


def test_timm_model_with_adamw_traces_without_synchronization(trace_step, workspace):
    study = load_backbone_study(
        workspace,
        model={"name": "timm/test_resnet", "pretrained": False},
        data={"image_size": 32},
        training={"optimizer": "adamw", "backbone_lr_scale": 0.1},
    )
    recipe = study.create_recipe("contreg", study.get_published_values("contreg"))
    operators = {str(node.target) for node in trace_step("contreg", "cuda", recipe)}
    assert {"aten.upsample_bicubic2d.default", "aten._fused_adamw_.tensor_lr"} <= operators
    assert "aten._local_scalar_dense.default" not in operators


def test_host_read_fails_the_trace(trace_step):
    class Branching(ContReg):
        def loss(self, model, batch):
            loss = super().loss(model, batch)
            return loss if loss > 0 else -loss

    with pytest.raises(RuntimeError, match="_local_scalar_dense"):
        trace_step(register_objective(Branching), "cuda")
