"""The metrics of one epoch, and their stored form."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class EpochMetrics(NamedTuple):
    number: int
    loss: float
    accuracy: float
    auroc: float
    # The trial's share of its worker's time: the wall time over `concurrent_trials`.
    seconds: float
    end_time: float
    # Accuracy and utility of the averaged weights. Measured only at rungs.
    forecast: Sequence[float] | None = None
    # The run will end with its last epoch's weights, and this is not that epoch.
    is_provisional: bool = False
    images_per_second: float | None = None
    concurrent_trials: float | None = None
    peak_memory_bytes: int | None = None
    # None in a run or search that release 0.1.0 began, whose accuracy is not balanced either.
    auroc_standard_error: float | None = None
    # The means of what the objective passed to `self.log`, by name.
    loss_terms: dict[str, float] | None = None
    # The utility and its standard error, if the recipe's metric is not AUROC.
    tuned_utility: Sequence[float] | None = None
    # Of the epoch's last step.
    learning_rate: float | None = None
    # The mean over the validation OOD sets, with ID as the positive class.
    fpr95: float | None = None
    # In the order of the recipe's validation sets.
    set_aurocs: Sequence[float] | None = None

    @property
    def utility(self) -> float:
        """The recipe's metric in the form that is maximized. See `config.metrics`."""
        return self.tuned_utility[0] if self.tuned_utility else self.auroc

    @property
    def utility_standard_error(self) -> float | None:
        return self.tuned_utility[1] if self.tuned_utility else self.auroc_standard_error


# The stored form is a list of these fields, in records and in checkpoints. Append only, and give a
# new field a default: lists from earlier releases are shorter.
STORED_FIELDS = (
    *("number", "loss", "accuracy", "auroc", "seconds", "end_time", "forecast", "is_provisional"),
    *("images_per_second", "concurrent_trials", "peak_memory_bytes", "auroc_standard_error"),
    *("loss_terms", "tuned_utility", "learning_rate", "fpr95", "set_aurocs"),
)


def serialize_epoch(epoch: EpochMetrics) -> list[Any]:
    return [getattr(epoch, name) for name in STORED_FIELDS]


def deserialize_epoch(stored: Sequence[Any]) -> EpochMetrics:
    return EpochMetrics(**dict(zip(STORED_FIELDS, stored, strict=False)))
