"""The sampler interface. A sampler is stateless: it is shown the trials for each suggestion."""

from collections.abc import Sequence
from typing import Protocol

from tuner.config.ranges import Space
from tuner.config.values import Value
from tuner.core.trial import Trial


class Sampler(Protocol):
    @property
    def name(self) -> str: ...

    def suggest_values(
        self, space: Space, trials: Sequence[Trial], accuracy_floor: float, seed: int
    ) -> dict[str, Value]:
        """Return a value within each range of `space`. Equal arguments give equal values."""
