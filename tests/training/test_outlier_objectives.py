"""LogitNorm, MixOE and DAL against their formulas, and every loss with unequal batches."""

import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional as F

import objectives
from objectives import Batch, Network, Problem, mixoe
from objectives.dal import DAL
from objectives.logitnorm import LogitNorm
from objectives.terms import mean_cosine

BUILTINS = objectives.get_builtin_objectives()


def create_problem(objective_class, outlier_count=6, **changes):
    torch.manual_seed(0)
    values = {name: each.published for name, each in objective_class.parameters.items()}
    objective = objective_class(values | changes)
    network = Network(nn.Linear(5, 8), 8, 3)
    network.own = objective.equip(network, Problem((5,)))
    return (
        objective,
        network,
        Batch(torch.randn(6, 5), torch.arange(6) % 3, torch.randn(outlier_count, 5)),
    )


@pytest.mark.parametrize("outlier_count", [1, 4, 15])
@pytest.mark.parametrize("name", [name for name, each in BUILTINS.items() if each.uses_outliers])
def test_every_outlier_has_a_gradient_at_any_batch_size(name, outlier_count):
    changes = {"m_out": 5} if name == "energy" else {}
    objective, network, batch = create_problem(BUILTINS[name], outlier_count, **changes)
    batch.outliers.requires_grad_()
    objective.loss(network, batch).backward()
    assert (batch.outliers.grad.abs().sum(1) > 0).all()


def test_cosine_repeats_the_shorter_batch():
    p, q = torch.rand(2, 3), torch.rand(5, 3)
    expected = F.cosine_similarity(p[[0, 1, 0, 1, 0]], q).mean()
    assert mean_cosine(p, q) == mean_cosine(q, p) == expected


def test_logitnorm_is_cross_entropy_of_unit_logits_over_tau():
    objective, network, batch = create_problem(LogitNorm, 0, tau=0.1)
    expected = F.cross_entropy(10 * F.normalize(network(batch.images)), batch.labels)
    torch.testing.assert_close(objective.loss(network, batch), expected)


@pytest.mark.parametrize("alpha", [0.2, 1, 5])
def test_mixing_weights_have_the_beta_distribution(alpha):
    torch.manual_seed(0)
    weights = mixoe.draw_mixing_weights(torch.zeros(20_000), alpha)
    assert stats.kstest(weights, stats.beta(alpha, alpha).cdf).statistic < 0.025


def test_mixoe_is_cross_entropy_with_mixed_soft_labels():
    objective, network, batch = create_problem(mixoe.MixOE, **{"lambda": 2})
    torch.manual_seed(1)
    weights = mixoe.draw_mixing_weights(batch.labels, 1)[:, None]
    mixed_logits = network(weights * batch.images + (1 - weights) * batch.outliers)
    soft_labels = weights * F.one_hot(batch.labels) + (1 - weights) / 3
    expected = F.cross_entropy(network(batch.images), batch.labels)
    expected += 2 * F.cross_entropy(mixed_logits, soft_labels)
    torch.manual_seed(1)
    torch.testing.assert_close(objective.loss(network, batch), expected)


def test_dal_agrees_with_gradient_ascent_by_autograd():
    objective, network, batch = create_problem(DAL, rho=0.1, step_size=0.3, beta=0.5)
    network.own.gamma.fill_(0.2)
    features, uniform = network.features(batch.outliers).detach(), torch.full((6, 3), 1 / 3)
    torch.manual_seed(1)
    delta = 1e-4 * torch.rand_like(features)
    for _ in range(10):
        delta.requires_grad_()
        gain = F.cross_entropy(network.head(features + delta), uniform) - 0.2 * delta.abs().mean()
        (gradient,) = torch.autograd.grad(gain, delta)
        delta = delta.detach() + 0.3 * F.normalize(gradient)
    expected = F.cross_entropy(network(batch.images), batch.labels)
    expected += 0.5 * F.cross_entropy(network.head(features + delta), uniform)
    torch.manual_seed(1)
    torch.testing.assert_close(objective.loss(network, batch), expected)
    torch.testing.assert_close(network.own.gamma, 0.2 + 0.5 * (delta.abs().mean() - 0.1))
