"""The contract that every architecture meets, and the dropout layer."""

import pytest
import torch
from torch import nn

from tuner.config.recipe import Model
from tuner.core.input_spec import InputSpec
from tuner.models.dropout import ReluDropout
from tuner.models.registry import ARCHITECTURES, build_network

SMALLEST_MODELS = {"wrn": "wrn-10-1", "mlp": "mlp-16"}
CLASS_COUNT = 3


def create_spec(shape, class_count=CLASS_COUNT):
    classes = [str(index) for index in range(class_count)]
    return InputSpec(shape=shape, classes=classes, mean=[0] * shape[-1], std=[1] * shape[-1])


def create_inputs(shape=(8, 8, 3)):
    return torch.randn(4, *shape).permute(0, 3, 1, 2)


@pytest.fixture(params=ARCHITECTURES)
def create_network(request):
    def create(shape=(8, 8, 3), dropout=0.0, seed=0, **options):
        torch.manual_seed(seed)
        model = Model(name=SMALLEST_MODELS[request.param], dropout=dropout)
        return build_network(model, create_spec(shape), **options)

    return create


@pytest.mark.parametrize("shape", [(8, 8, 3), (5, 12, 1), (1, 1, 3)])
def test_logits_are_the_head_of_the_features(create_network, shape):
    network, inputs = create_network(shape).eval(), create_inputs(shape)
    features = network.features(inputs)
    assert features.shape == (len(inputs), network.head.in_features)
    assert network(inputs).shape == (len(inputs), CLASS_COUNT)
    assert torch.equal(network(inputs), network.head(features))


@pytest.mark.parametrize("negative_slope", [0, 0.2])
@pytest.mark.parametrize("batch_norm", [False, True])
def test_backward_reaches_every_weight_and_preserves_inputs(
    create_network, batch_norm, negative_slope
):
    network = create_network(dropout=0.1, batch_norm=batch_norm, negative_slope=negative_slope)
    inputs = create_inputs()
    original_inputs = inputs.clone()
    network(inputs).square().sum().backward()
    assert all(weight.grad.abs().sum() > 0 for weight in network.parameters())
    assert torch.equal(inputs, original_inputs)


@pytest.mark.parametrize(("batch_norm", "is_training"), [(True, False), (False, True)])
def test_rows_are_independent_without_batch_statistics(create_network, batch_norm, is_training):
    network, inputs = create_network(batch_norm=batch_norm).train(is_training), create_inputs()
    torch.testing.assert_close(network(inputs[:1]), network(inputs)[:1])


@pytest.mark.parametrize("negative_slope", [0, 0.2])
def test_dropout_is_active_only_in_training(create_network, negative_slope):
    network, inputs = create_network(dropout=0.5, negative_slope=negative_slope), create_inputs()
    assert not torch.equal(network(inputs), network(inputs))
    network.eval()
    assert torch.equal(network(inputs), network(inputs))


def test_negative_slope_applies_to_every_activation(create_network):
    """With a slope of 1 every activation is the identity, so the network is affine."""
    network, inputs = create_network(batch_norm=False, negative_slope=1.0), create_inputs()
    torch.testing.assert_close(network(inputs) + network(-inputs), 2 * network(0 * inputs))
    assert not any(isinstance(module, nn.ReLU | ReluDropout) for module in network.modules())


def test_state_dict_restores_the_outputs(create_network):
    trained, restored, inputs = create_network(), create_network(seed=1), create_inputs()
    trained(inputs)  # Updates the BatchNorm statistics.
    restored.load_state_dict(trained.state_dict())
    assert torch.equal(restored.eval()(inputs), trained.eval()(inputs))


def test_logits_are_fp32_under_autocast(create_network):
    network, inputs = create_network(), create_inputs()
    fp32_logits = network(inputs)
    network.precision = torch.bfloat16
    logits = network(inputs)
    assert not torch.equal(logits, fp32_logits)
    assert logits.dtype == torch.float32
    assert not torch.equal(logits, logits.bfloat16().float())


@pytest.mark.parametrize(
    ("name", "millions"), [("wrn-28-10", 36.5), ("wrn-40-2", 2.2), ("wrn-16-8", 11.0)]
)
def test_wide_resnets_have_the_published_parameter_counts(name, millions):
    with torch.device("meta"):
        network = build_network(Model(name=name), create_spec((32, 32, 3), class_count=10))
    assert round(sum(map(torch.numel, network.parameters())) / 1e6, 1) == millions


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_has_the_given_rate_the_same_mean_and_a_matching_gradient(dtype):
    torch.manual_seed(0)
    inputs = torch.randn(64, 16, 15, 15).to(dtype).to(memory_format=torch.channels_last)
    inputs.requires_grad_()
    outputs = ReluDropout(0.3)(inputs.clone())
    outputs.sum().backward()
    is_positive, is_retained = inputs > 0, outputs > 0
    assert not (is_retained & ~is_positive).any()
    assert is_retained.sum() / is_positive.sum() == pytest.approx(0.7, abs=0.01)
    expected_sum = inputs.float().relu().sum().item()
    assert outputs.float().sum().item() == pytest.approx(expected_sum, rel=0.02)
    torch.testing.assert_close(inputs.grad * inputs.detach(), outputs.detach(), rtol=0.01, atol=0)
