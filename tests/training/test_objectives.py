import math

import numpy as np
import pytest
import torch
from pytorch_ood import loss as reference_losses
from scipy.special import digamma, gammaln, logsumexp
from torch import nn
from training_helpers import create_recipe_and_data, register_objective

import objectives
from objectives import Batch, Network, Parameter, Problem, csi, swag
from objectives.contreg import ContReg
from objectives.terms import mean_cosine
from tuner.device import Device
from tuner.training.trainer import Trainer

LOGITS = torch.tensor([[2, 0, -1], [0.5, 1.5, 0]], dtype=torch.float64)
LABELS = torch.tensor([0, 1])
OUTLIER_LOGITS = torch.tensor([[0.2, -0.1, 0], [1, -1, 0.5]], dtype=torch.float64)
CONTRANK = {"lambda1": 0.1, "lambda2": 0.2, "alpha": 0.95}


def compute_loss(name, values, model=lambda inputs: inputs, logits=LOGITS):
    return objectives.get_builtin_objectives()[name](values).loss(
        model, Batch(logits, LABELS, OUTLIER_LOGITS)
    )


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("cross_entropy", {}, 0.3171074),
        ("contreg", {"lambda": -1}, -0.3110468),
        ("ce_l1", {"lambda1": 0.1}, 0.3797071),
        ("contrank", CONTRANK | {"gamma": -0.3}, 0.4136781),
        ("contrank", CONTRANK | {"gamma": -0.9}, 0.0855239),
        ("outlier_exposure", {"lambda": 0.5}, 0.9408044),
        # The energies are -2.1698460 and -1.9643688; the outliers', -1.1398311 and -1.5549569.
        (
            "energy",
            {"lambda": 0.1, "m_in": -2.1, "m_out": -1},
            0.3171074 + 0.05 * (0.1356312**2 + 0.1398311**2 + 0.5549569**2),
        ),
    ],
)
def test_loss_matches_the_reference_value(name, values, expected):
    assert compute_loss(name, values).item() == pytest.approx(expected, abs=1e-7)


def test_cosine_matches_the_reference_value():
    cosine = mean_cosine(LOGITS.softmax(1), OUTLIER_LOGITS.softmax(1))
    assert cosine.item() == pytest.approx(0.6281542, abs=1e-7)


def test_every_nonnegative_gamma_has_the_same_gradient():
    def compute_gradient(gamma):
        logits = LOGITS.clone().requires_grad_()
        compute_loss("contrank", CONTRANK | {"gamma": gamma}, logits=logits).backward()
        return logits.grad

    assert torch.equal(compute_gradient(0), compute_gradient(1))
    assert not torch.equal(compute_gradient(0), compute_gradient(-0.9))


@pytest.mark.parametrize("name", ["cross_entropy", "ce_l1", "contreg", "contrank", "dpn", "swag"])
def test_the_network_is_called_once_with_outliers_only_if_they_are_used(name):
    objective, sizes = objectives.get_builtin_objectives()[name], []
    published = {key: parameter.published for key, parameter in objective.parameters.items()}
    compute_loss(name, published, lambda inputs: sizes.append(len(inputs)) or inputs)
    assert sizes == [4 if objective.uses_outliers else 2]


def test_resolve_values_casts_integer_parameters_and_adds_fallbacks():
    class Repeated(objectives.get_builtin_objectives()["cross_entropy"]):
        parameters = {
            "count": Parameter(2, low=1, high=9, whole=True),
            "weight": Parameter(1, low=0, high=4),
            "added": Parameter.fixed(5, whole=True, fallback=0),
        }

    values = Repeated.resolve_values({"count": 8.0, "weight": 2.0}, embedding_count=0)
    assert repr(values) == "{'count': 8, 'weight': 2.0, 'added': 0}"
    assert Repeated.resolve_values({"added": 3.0}, embedding_count=0) == {"added": 3}


def test_integer_parameter_reaches_the_loss_as_an_int(workspace):
    class Repeated(ContReg):
        parameters = ContReg.parameters | {"count": Parameter(2, low=1, high=9, whole=True)}

        def loss(self, model, batch):
            self.indices = list(range(self.values["count"]))
            return super().loss(model, batch)

    name, device = register_objective(Repeated), Device.select(gpu=False)
    recipe, data = create_recipe_and_data(workspace, name, device, model="mlp-8")
    trainer = Trainer(recipe.replace_values({"count": 3.0}), data)
    trainer.run_epoch()
    assert trainer.objective.indices == [0, 1, 2]


def test_outlier_exposure_and_energy_agree_with_pytorch_ood():
    mixed = torch.cat([LOGITS, OUTLIER_LOGITS]), torch.tensor([0, 1, -1, -1])
    # Its mean is over the mixed batch, which halves the whole loss.
    exposure = 2 * reference_losses.OutlierExposureLoss(0.7)(mixed[0].float(), mixed[1])
    assert compute_loss("outlier_exposure", {"lambda": 0.7}).item() == pytest.approx(
        exposure.item()
    )
    energy = reference_losses.EnergyRegularizedLoss(0.1, -23, -1.2)(*mixed)
    actual = compute_loss("energy", {"lambda": 0.1, "m_in": -23, "m_out": -1.2})
    assert actual.item() == pytest.approx(energy.item())


def test_dpn_is_the_reverse_kl_between_dirichlets():
    def compute_kl(logits, b):
        a = np.exp(logits.numpy())
        norms = gammaln(a.sum(1)) - gammaln(a).sum(1) - gammaln(b.sum(1)) + gammaln(b).sum(1)
        return np.mean(norms + ((a - b) * (digamma(a) - digamma(a.sum(1))[:, None])).sum(1))

    id_loss = compute_kl(LOGITS, np.array([[101.0, 1, 1], [1, 101, 1]]))
    expected = (id_loss + 3 * compute_kl(OUTLIER_LOGITS, np.ones((2, 3)))) / 100
    assert compute_loss("dpn", {"target": 100, "weight": 3}).item() == pytest.approx(expected)


def create_objective_and_network(name, problem, body=None, features=3, **values):
    objective_class = objectives.get_builtin_objectives()[name]
    objective = objective_class(
        {key: parameter.published for key, parameter in objective_class.parameters.items()} | values
    )
    torch.manual_seed(0)
    network = Network(body or nn.Identity(), features, 3)
    network.head.load_state_dict({"weight": torch.eye(3, features), "bias": torch.zeros(3)})
    network.own = objective.equip(network, problem)
    return objective, network


def test_jem_ascends_the_density_and_contrasts_data_with_samples(monkeypatch):
    monkeypatch.setattr("objectives.jem.DATA_NOISE_STD", 0)
    settings = {"buffer": 2, "steps": 1, "step_size": 0.25, "noise": 0, "restarts": 0}
    objective, network = create_objective_and_network("jem", Problem((3,)), **settings)
    network.own.chains.copy_(OUTLIER_LOGITS)
    # The gradient of logsumexp is the softmax, and a step of 0.25 is one in normalized units.
    samples = (OUTLIER_LOGITS + OUTLIER_LOGITS.softmax(1)).numpy()
    expected = 0.3171074 + np.mean(logsumexp(samples, 1) - logsumexp(LOGITS.numpy(), 1))
    batch = Batch(LOGITS.float(), LABELS, LOGITS[:0])
    assert objective.loss(network, batch).item() == pytest.approx(expected, abs=1e-4)
    np.testing.assert_allclose(network.own.chains, samples, atol=2e-3)
    network.own.chains.fill_(5000)
    assert objective.loss(network, batch).isnan()


def test_msrep_sums_cosine_distances_and_scores_by_norm():
    embeddings = [torch.eye(3), 2 * torch.eye(3).flip(0), torch.ones(3, 3)]
    objective, network = create_objective_and_network("msrep", Problem((3,), embeddings), heads=2)
    for head in network.own:
        head.regress = nn.Identity()
    cosines = [2 / 5**0.5, -1 / 5**0.5, 1.5 / 2.5**0.5, 1.5 / 2.5**0.5]
    expected = sum((1 - cosine) / 2 for cosine in cosines) / 2
    actual = objective.loss(network, Batch(LOGITS.float(), LABELS, LOGITS[:0]))
    assert actual.item() == pytest.approx(expected + 0.3171074)  # With the linear probe's.
    assert objective.predict(network, LOGITS.float()).scores["output_norm"].tolist() == [-10, -5]


def test_csi_contrasts_by_class_and_rotation(monkeypatch):
    monkeypatch.setattr(csi, "augment_images", lambda images: images + 1)
    objective, network = create_objective_and_network(
        "csi", Problem((1, 2, 2)), nn.Flatten(), 4, tau=0.5, weight=2
    )
    images = torch.randn(2, 1, 2, 2)
    rows = [
        (torch.tensor(np.rot90(image[0].numpy() + view, rotation).flatten()), label, rotation)
        for image, label in zip(images, [0, 1], strict=True)
        for view in (0, 1)
        for rotation in range(4)
    ]
    z = [nn.functional.normalize(network.own["project"](row[0]), dim=0) for row in rows]
    total = 0
    for i, (features, label, rotation) in enumerate(rows):
        others = {j: math.exp((z[i] @ z[j]).item() / 0.5) for j in range(16) if j != i}
        (positive,) = (j for j in others if rows[j][1:] == (label, rotation))
        total -= math.log(others[positive] / sum(others.values()))
        total -= 2 * network.own["rotation"](features).log_softmax(0)[rotation].item()
        total -= network.own["joint"](features).log_softmax(0)[3 * rotation + label].item()
        if rotation == 0:
            total -= 4 * network.head(features).log_softmax(0)[label].item()
    assert objective.loss(network, Batch(images, LABELS, images[:0])).item() == pytest.approx(
        total / 16, rel=1e-5
    )
    blocks = [
        network.own["joint"](row[0])[3 * row[2] : 3 * row[2] + 3].detach() for row in rows[:4]
    ]
    torch.testing.assert_close(objective.predict(network, images).logits[0], sum(blocks) / 4)


def test_published_csi_trains_the_encoder_on_contrast_alone():
    body = nn.Sequential(nn.Flatten(), nn.Linear(4, 4))
    objective, network = create_objective_and_network("csi", Problem((1, 2, 2)), body, 4)
    images = torch.randn(2, 1, 2, 2)
    objective.loss(network, Batch(images, LABELS, images[:0])).backward()
    assert body[1].weight.grad.any()
    # With a constant projection, the contrastive term has no gradient.
    network.zero_grad()
    nn.init.zeros_(network.own["project"][2].weight)
    objective.loss(network, Batch(images, LABELS, images[:0])).backward()
    assert not body[1].weight.grad.any()
    assert csi.CSI.parameters["weight"].low == 0


def test_swag_samples_have_the_iterates_mean_and_the_published_covariance():
    iterates = np.random.default_rng(0).normal(size=(6, 2)) @ [[1, 0.8], [0, 0.5]] + 3
    moments = swag.Moments(weight_count=2, rank=4, sample_count=1, statistic_count=0)
    for weights in iterates:
        moments.add_iterate(torch.tensor(weights).float())
    running_means = iterates.cumsum(0) / np.arange(1, 7)[:, None]
    deviations = (iterates - running_means)[-4:]
    covariance = 0.5 * (np.diag(iterates.var(0)) + deviations.T @ deviations / 3)
    samples = np.stack([moments.sample_weights(seed, 0.5) for seed in range(3000)])
    np.testing.assert_allclose(samples.mean(0), iterates.mean(0), atol=0.05)
    np.testing.assert_allclose(np.cov(samples.T), covariance, rtol=0.1)


@pytest.mark.parametrize(("steps", "iterates"), [(30, 15), (3000, swag.ITERATE_COUNT)])
def test_swag_collects_only_late_iterates(steps, iterates):
    objective, network = create_objective_and_network("swag", Problem((3,)), start=0.51)
    for step in range(steps):
        objective.after_step(network, step / steps, (step + 1) / steps)
        assert (step + 1) / steps > 0.51 or not network.own.count
    assert network.own.count == iterates
    assert [objective.rate(progress) for progress in (0, 0.25, 0.5, 1)] == [1, 1, 0.5, 0.5]
