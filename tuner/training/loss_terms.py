"""The values that an objective passes to `self.log`, summed on the device over an epoch."""

import re
from collections.abc import Callable

import torch
from torch import Tensor

MAX_TERM_COUNT = 64
# MLflow accepts these in a metric's name.
NAME_PATTERN = re.compile(r"\w[\w -]{0,99}", re.ASCII)


class LossTerms:
    """The buffer is allocated once and updated in place, so a CUDA graph can hold the updates."""

    def __init__(self, device: torch.device) -> None:
        # For each term, its sum and its number of calls.
        self._totals = torch.zeros(MAX_TERM_COUNT, 2, device=device)
        self._indices: dict[str, int] = {}

    def add_value(self, name: str, value: Tensor | float) -> None:
        if name not in self._indices:
            self._register_name(name)
        if isinstance(value, Tensor):
            value = value.detach().float().mean()
        totals = self._totals[self._indices[name]]
        totals[0].add_(value)
        totals[1].add_(1)

    def reset_totals(self) -> None:
        self._totals.zero_()

    def queue_means(self) -> Callable[[], dict[str, float] | None]:
        """Queue a copy to the host. Call the result only after the stream has run that copy."""
        if not self._indices:
            return lambda: None
        names = list(self._indices)
        totals = self._totals.to("cpu", non_blocking=True, copy=True)

        def read_means() -> dict[str, float]:
            rows = zip(names, totals.tolist(), strict=False)
            return {name: total / count for name, (total, count) in rows if count}

        return read_means

    def _register_name(self, name: str) -> None:
        if not (isinstance(name, str) and NAME_PATTERN.fullmatch(name)):
            raise ValueError(
                f"self.log: invalid name {name!r}. Use up to 100 ASCII letters, digits, spaces, "
                "_ and -."
            )
        if len(self._indices) == MAX_TERM_COUNT:
            raise ValueError(f"self.log: {name!r} exceeds the limit of {MAX_TERM_COUNT} names.")
        self._indices[name] = len(self._indices)
