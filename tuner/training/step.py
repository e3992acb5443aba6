"""One training step: batch, augmentation, forward, loss, backward and optimizer update.

The step reads only static buffers and never synchronises with the host, so the same code runs
eagerly on a CPU and as a CUDA graph on a GPU.
"""

import functools
from collections import UserDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from objectives import Batch
from tuner.config import plugins
from tuner.config.recipe import Recipe
from tuner.data.loaders import BatchSampler, DeviceData
from tuner.device import is_out_of_memory
from tuner.models import registry
from tuner.redaction import format_one_line
from tuner.training import optimizers
from tuner.training.loss_terms import LossTerms
from tuner.training.streams import TrialStream

# Torch's default of 8 is for each function, and all networks and objectives share a few.
RECOMPILE_LIMIT = 128


@dataclass(frozen=True)
class StepMode:
    """`reason` says why a faster mode is not used."""

    compiled: bool = False
    captured: bool = False
    reason: str = ""

    @property
    def name(self) -> str:
        if self.captured:
            return "compiled_cuda_graph" if self.compiled else "cuda_graph"
        return "compiled" if self.compiled else "eager"


class _RecordingDict(UserDict[str, float]):
    def __init__(self, values: Mapping[str, float] | None = None) -> None:
        super().__init__(values)
        self.read_items: set[tuple[str, float]] = set()

    def __getitem__(self, name: str) -> float:
        self.read_items.add((name, self.data[name]))
        return self.data[name]


class TrainStep:
    """A trial's network, optimizer and batch sampler. Use it with `stream` active."""

    def __init__(self, recipe: Recipe, data: DeviceData, stream: TrialStream, seed: int) -> None:
        device = data.device
        self.stream, self.mode = stream, StepMode()
        objective_class, training = plugins.get_objective(recipe.objective), recipe.training
        values = objective_class.resolve_values(recipe.values, len(data.label_embeddings))
        recorded_values = _RecordingDict(values)
        self.objective = objective_class(recorded_values)
        step_count = training.own_stage.epochs * training.count_steps(len(data.inputs))
        torch.manual_seed(seed)
        self.network = registry.build_training_network(
            recipe.model,
            data.spec,
            self.objective,
            data.label_embeddings,
            device,
            step_count,
            data.pretrained_weights,
        )
        # These may change the computation: integers, strings, and what `__init__` and `equip` read.
        discrete_items = {item for item in values.items() if isinstance(item[1], int | str)}
        self.structural_values = frozenset(recorded_values.read_items | discrete_items)
        if self.objective.values is recorded_values:
            self.objective.values = values
        self.sampler = BatchSampler(data, recipe.training, self.objective.uses_outliers)
        self._base_learning_rate = recipe.training.own_stage.lr
        self._warmup = training.warmup
        # Of the latest step.
        self.learning_rate = 0.0
        self.optimizer = optimizers.build_optimizer(self.objective.optimiser, self.network, recipe)
        self.scaler = torch.GradScaler(
            device.torch_device.type, enabled=device.dtype == torch.float16
        )
        self.loss_sum = torch.zeros((), device=device.torch_device)
        self.loss_terms = LossTerms(device.torch_device)
        self.objective.term_logger = self.loss_terms.add_value
        self._replay: Callable[[], None] | None = None
        self._has_run = False

    def start_epoch(self, seed: int) -> None:
        self.sampler.start_epoch(seed)
        torch.manual_seed(seed + 2)
        self.network.train()
        self.loss_sum.zero_()
        self.loss_terms.reset_totals()

    def run(self, progress_before: float, progress_after: float) -> None:
        """Queue one step. The hooks `rate` and `after_step` run in Python in every mode."""
        learning_rate = self._base_learning_rate * self.objective.rate(progress_before)
        if progress_after < self._warmup:
            learning_rate *= progress_after / self._warmup
        optimizers.set_learning_rate(self.optimizer, learning_rate)
        self.learning_rate = float(learning_rate)
        # The first step is never captured: it compiles, selects kernels and allocates workspaces.
        if self.mode.captured and self._has_run and not self._replay:
            self._capture()
        if self._replay:
            self.sampler.stage_batch()
            self._replay()
        else:
            self.update_weights()
        self._has_run = True
        self.objective.after_step(self.network, progress_before, progress_after)

    def update_weights(self) -> None:
        """The part of a step that a CUDA graph holds."""
        loss = self._compute_loss(self.sampler.sample_batch())
        self.scaler.scale(loss).backward()
        if max_norm := self.objective.largest_gradient:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.network.parameters(), max_norm, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.loss_sum.add_(loss.detach())

    def _compute_loss(self, batch: Batch) -> Tensor:
        """Only the body is compiled, so objectives with one batch shape share a compilation."""
        if not self.mode.compiled:
            return self.objective.loss(self.network, batch)
        self.network.compiled_body = functools.partial(_compile_forward(), self.network.body)
        try:
            # A loss whose batch shape varies would otherwise compile at every step.
            with torch.compiler.set_stance("eager_on_recompile" if self._has_run else "default"):
                return self.objective.loss(self.network, batch)
        finally:
            self.network.compiled_body = None

    def _capture(self) -> None:
        try:
            self._replay = self.stream.capture_graph(self.update_weights)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self.optimizer.zero_grad()
            reason = describe_failure("CUDA graph capture", error.__context__ or error)
            self.mode = replace(self.mode, captured=False, reason=reason)


def describe_failure(operation: str, error: BaseException) -> str:
    return f"{operation} failed with {type(error).__name__}: {format_one_line(error, 200)}"


def configure_dynamo() -> None:
    torch.compiler.config.recompile_limit = RECOMPILE_LIMIT
    # By default, code compiled for a module with no hooks is reused for one that has some, and
    # skips them. `torch.compiler.config` has no alias for this setting.
    torch._dynamo.config.skip_nnmodule_hook_guards = False


def _run_forward(body: nn.Module, inputs: Tensor) -> Tensor:
    features: Tensor = body(inputs)
    return features


@functools.cache
def _compile_forward() -> Callable[[nn.Module, Tensor], Tensor]:
    configure_dynamo()
    # With `fallback_random`, compiled code draws the random numbers that eager code draws.
    return torch.compile(
        _run_forward, fullgraph=True, dynamic=False, options={"fallback_random": True}
    )
