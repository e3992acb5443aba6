"""The objective interface: a loss over a model and a batch, and its hyperparameters."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Self

from torch import Tensor, cat, nn

from objectives.network import Network


@dataclass(frozen=True)
class Parameter:
    """A hyperparameter: the value that a search tries first, and its default range."""

    published: float | str
    low: float
    high: float
    log: bool = False
    # The bounds of any range that a study gives.
    minimum: float = -math.inf
    maximum: float = math.inf
    # An integer parameter.
    whole: bool = False
    # The warning for a range that includes positive values.
    if_positive: str | None = None
    # The value for a recipe that omits the parameter. Without one, such a recipe is an error.
    fallback: float | None = None
    # The values of a categorical parameter, which has no range.
    choices: tuple[float | str, ...] = ()

    @classmethod
    def categorical(cls, published: float | str, *others: float | str) -> Self:
        """A parameter that takes one of these numbers or strings."""
        return cls(published, 0, 0, choices=(published, *others))

    @classmethod
    def fixed(
        cls,
        value: float,
        minimum: float = 0,
        maximum: float = math.inf,
        whole: bool = False,
        fallback: float | None = None,
    ) -> Self:
        """A parameter that is searched only if a study gives it a range."""
        return cls(
            value, value, value, minimum=minimum, maximum=maximum, whole=whole, fallback=fallback
        )


class Batch(NamedTuple):
    """Normalized inputs. `outliers` is empty if the loss uses none.

    Otherwise it has `training.outlier_batch_size` rows, by default as many as `images`.
    """

    images: Tensor
    labels: Tensor
    outliers: Tensor


class Problem(NamedTuple):
    """`shape` is one input's, channels first. Each label embedding has one row per class."""

    shape: tuple[int, ...]
    label_embeddings: Sequence[Tensor] = ()
    # The optimizer steps of the whole run, or 0 if the network is built for inference.
    step_count: int = 0


class Outputs(NamedTuple):
    """`logits` are N×k, or S×N×k from an ensemble. Higher `scores` mean more OOD."""

    logits: Tensor
    scores: Mapping[str, Tensor] = {}


class Objective(ABC):
    """A training loss. Its name is that of its file, and `self.values` holds its parameters."""

    title: ClassVar[str]
    # These may include `lr`, `weight_decay` and `dropout`, which then override the study's.
    parameters: ClassVar[Mapping[str, Parameter]] = {}
    # The score that it is tuned on by default, and the scores that `predict` adds.
    score: ClassVar[str] = "entropy"
    own_scores: ClassVar[Sequence[str]] = ()

    uses_outliers: ClassVar[bool] = True
    uses_label_embeddings: ClassVar[bool] = False
    needs_square_images: ClassVar[bool] = False
    batch_norm: ClassVar[bool] = True
    optimiser: ClassVar[Literal["sgd", "adam"]] = "sgd"
    # The norm at which gradients are clipped.
    largest_gradient: ClassVar[float | None] = None
    # False forces the eager step.
    compiles: ClassVar[bool] = True
    # States that this class's own `rate`, `after_step` and `predict` change no Python state that
    # the loss reads, as a CUDA graph requires. A subclass that overrides one must state it again.
    stateless_hooks: ClassVar[bool] = True
    # True disables early stopping and the rollback to the best epoch.
    judged_at_the_end: ClassVar[bool] = False

    # Receives the calls of `log`. The training step sets it.
    term_logger: Callable[[str, Tensor | float], None] | None = None

    def __init__(self, values: Mapping[str, Any]) -> None:
        """Each value is a number, a scalar tensor, or a categorical parameter's string."""
        self.values: Mapping[str, float | Tensor] = values

    @abstractmethod
    def loss(self, model: Network, batch: Batch) -> Tensor:
        """Return a scalar. Branching on a tensor's value would synchronize with the GPU."""

    def log(self, name: str, value: Tensor | float) -> None:
        """Track the mean of `value` in each epoch as `train/NAME`, without waiting for the GPU."""
        if self.term_logger is not None:
            self.term_logger(name, value)

    @classmethod
    def parameters_given(cls, label_embeddings: int) -> Mapping[str, Parameter]:
        """Return the parameters for a study with this number of label embeddings."""
        return cls.parameters

    @classmethod
    def resolve_values(cls, values: Mapping[str, Any], embedding_count: int) -> dict[str, Any]:
        """Return a recipe's `values` with fallbacks added, and integer parameters as `int`."""
        resolved = dict(values)
        for name, parameter in cls.parameters_given(embedding_count).items():
            if parameter.fallback is not None:
                resolved.setdefault(name, parameter.fallback)
            if parameter.whole and name in resolved:
                resolved[name] = round(resolved[name])
        return resolved

    @property
    def negative_slope(self) -> float:
        """The slope of the network's activations below zero: 0 is ReLU, and more is LeakyReLU."""
        return 0.0

    def equip(self, model: Network, problem: Problem) -> nn.Module | None:
        """Return extra heads and buffers. As `model.own`, they are trained, saved and exported."""
        return None

    def rate(self, progress: float) -> float:
        """Return the learning rate's multiplier, as `progress` goes from 0 to 1."""
        return (1 + math.cos(math.pi * progress)) / 2

    def after_step(self, model: Network, before: float, after: float) -> None:  # noqa: B027
        """Called after the step that advanced the run's progress from `before` to `after`."""

    def finish(self, model: Network, refresh: Callable[[], None]) -> None:  # noqa: B027
        """Called before the last validation. `refresh` recomputes BatchNorm's statistics."""

    def predict(self, model: Network, inputs: Tensor) -> Outputs:
        return Outputs(model(inputs))


class LogitObjective(Objective):
    """A loss on the logits of an in-distribution batch and of an outlier batch."""

    def loss(self, model: Network, batch: Batch) -> Tensor:
        # One forward pass, so that BatchNorm cannot separate the two halves by their statistics.
        logits = model(cat([batch.images, batch.outliers]))
        id_count = len(batch.labels)
        return self.logit_loss(logits[:id_count], batch.labels, logits[id_count:])

    @abstractmethod
    def logit_loss(self, logits: Tensor, labels: Tensor, outlier_logits: Tensor) -> Tensor: ...
