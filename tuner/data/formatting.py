"""Formatting for messages that list files, arrays or classes."""

import os
from collections.abc import Sequence

MAX_LISTED_NAMES = 5


def format_names(names: Sequence[str]) -> str:
    text = ", ".join(map(to_valid_unicode, names[:MAX_LISTED_NAMES]))
    if len(names) > MAX_LISTED_NAMES:
        text += f" and {len(names) - MAX_LISTED_NAMES} more"
    return text


def to_valid_unicode(name: str) -> str:
    """Escape the bytes of a file name that is not UTF-8, as old archives have."""
    return os.fsencode(name).decode(errors="backslashreplace")
