"""A duration with units, such as `40s` or `1h30m`."""

import re
from typing import Annotated

from pydantic import AfterValidator

from tuner.errors import truncate_text

UNIT_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "min": 60, "s": 1}
TERM_PATTERN = re.compile(r"(\d{1,9}(?:\.\d+)?) ?(d|h|min|m|s) ?", re.ASCII)


def parse_seconds(duration: str) -> float:
    text = duration.lower()
    seconds = sum(float(count) * UNIT_SECONDS[unit] for count, unit in TERM_PATTERN.findall(text))
    if TERM_PATTERN.sub("", text) or not seconds:
        raise ValueError(
            f"'{truncate_text(duration)}' is not a positive duration with a unit. "
            "Write 40s, 90m, 1h30m or 2d."
        )
    return seconds


def _check_duration(duration: str) -> str:
    parse_seconds(duration)
    return duration


Duration = Annotated[str, AfterValidator(_check_duration)]
