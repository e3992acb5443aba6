"""A joint energy-based model, with p(x) ∝ Σ exp(logits) and E = −logsumexp(logits):

    L = CE + mean E(data) − mean E(samples), the samples drawn by SGLD from a replay buffer

Grathwohl, Wang, Jacobsen, Duvenaud, Norouzi and Swersky, "Your Classifier is Secretly an Energy
Based Model and You Should Treat it Like One" (2020).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from objectives.base import Batch, Objective, Parameter, Problem
from objectives.network import Network

# The published values are for pixels in −1…1. Normalized inputs have about twice that scale.
INPUT_SCALE = 2.0
DATA_NOISE_STD = 0.03
# A diverging JEM exceeds this long before its loss overflows.
MAX_ENERGY_GAP = 1e3
# The published warm-up is longer than a short run.
MAX_WARMUP_FRACTION = 0.1


class ReplayBuffer(nn.Module):
    def __init__(self, size: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        chains = torch.empty(size, *shape, dtype=torch.half)
        self.chains = nn.Buffer(chains.uniform_(-INPUT_SCALE, INPUT_SCALE))


class JEM(Objective):
    title = "JEM"
    score = "confidence"
    uses_outliers = False
    batch_norm = False
    optimiser = "adam"
    compiles = False
    parameters = {
        "lr": Parameter(1e-4, low=3e-5, high=3e-3, log=True, minimum=1e-12),
        "step_size": Parameter(1, low=0.25, high=4, log=True, minimum=0),
        "steps": Parameter.fixed(20, minimum=1, whole=True),
        "noise": Parameter.fixed(0.01),
        "buffer": Parameter.fixed(10_000, minimum=1, whole=True),
        "restarts": Parameter.fixed(0.05, maximum=1),
        # The fallbacks are the method of format 1 recipes: no warm-up, and ReLU.
        "warmup_steps": Parameter.fixed(1000, whole=True, fallback=0),
        "negative_slope": Parameter.fixed(0.2, maximum=1, fallback=0),
        "weight_decay": Parameter.fixed(0),
        "dropout": Parameter.fixed(0, maximum=0.99),
    }
    # The warm-up's length, as a fraction of the run.
    _warmup_fraction = 0.0

    @property
    def negative_slope(self) -> float:
        return float(self.values["negative_slope"])

    def equip(self, model: Network, problem: Problem) -> nn.Module:
        if problem.step_count:
            fraction = int(self.values["warmup_steps"]) / problem.step_count
            self._warmup_fraction = min(fraction, MAX_WARMUP_FRACTION)
        return ReplayBuffer(int(self.values["buffer"]), problem.shape)

    def rate(self, progress: float) -> float:
        """The cosine schedule, multiplied by a linear warm-up."""
        if progress < self._warmup_fraction:
            return super().rate(progress) * progress / self._warmup_fraction
        return super().rate(progress)

    def loss(self, model: Network, batch: Batch) -> Tensor:
        data = batch.images.float()
        data = data + INPUT_SCALE * DATA_NOISE_STD * torch.randn_like(data)
        samples = self.sample_sgld(model, data)
        logits, sample_logits = torch.tensor_split(model(torch.cat([data, samples])), [len(data)])
        energy_gap = sample_logits.logsumexp(1).mean() - logits.logsumexp(1).mean()
        # A NaN loss ends the trial as diverged.
        divergence = torch.where(energy_gap.abs() < MAX_ENERGY_GAP, 0, torch.nan)
        return F.cross_entropy(logits, batch.labels) + energy_gap + divergence

    def sample_sgld(self, model: Network, data: Tensor) -> Tensor:
        """Continue one chain per row of `data`. The fraction `restarts` starts from noise."""
        chains = model.own.chains
        rows = torch.randperm(len(chains), device=data.device)[: len(data)]
        noise = torch.empty_like(data[: len(rows)]).uniform_(-INPUT_SCALE, INPUT_SCALE)
        restart_draws = torch.rand(len(rows), *[1] * (data.ndim - 1), device=data.device)
        x = torch.where(restart_draws < self.values["restarts"], noise, chains[rows].float())
        x = torch.empty_like(noise).copy_(x)  # In the data's memory layout.
        model.eval()
        for _ in range(int(self.values["steps"])):
            x.requires_grad_()
            (gradient,) = torch.autograd.grad(model(x).logsumexp(1).sum(), x)
            x = x.detach() + INPUT_SCALE**2 * self.values["step_size"] * gradient
            x += INPUT_SCALE * self.values["noise"] * torch.randn_like(x)
        model.train()
        chains[rows] = x.half()
        return x
