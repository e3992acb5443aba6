"""The errors that users see as one message, with no traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tuner.redaction import redact_secrets

MAX_QUOTED_LENGTH = 100


class _RedactedError(Exception):
    def __str__(self) -> str:
        return redact_secrets(super().__str__())


class BadInput(_RedactedError):
    """The input is invalid. The message names the file, key or option, and the fix."""


class Unfinished(_RedactedError):
    """The input is valid, but the command could not complete."""


@contextmanager
def prefix_errors(location: object) -> Iterator[None]:
    """Prefix the message of any `BadInput` with `location`, such as a path or a key."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{location}: {error}") from None


@contextmanager
def translate_output_errors(destination: object) -> Iterator[None]:
    """Raise `Unfinished` that names `destination`: an error from `write` has no filename."""
    try:
        yield
    except BrokenPipeError:
        raise  # The reader, such as `head`, has exited. That needs no message.
    except OSError as error:
        raise Unfinished(f"{destination}: cannot be written ({error.strerror or error}).") from None


def format_choices(name: str, valid_names: Iterable[str]) -> str:
    """Return the hint for an unknown `name`: the closest valid name, and then all of them."""
    choices = list(valid_names)
    hint = f"Choose from: {', '.join(choices)}."
    matches = difflib.get_close_matches(name.lower(), choices, n=1)
    return f"Did you mean '{matches[0]}'? {hint}" if matches else hint


def truncate_text(text: str) -> str:
    """Limit the length of input that a message quotes. Redacts first, or half a secret remains."""
    text = redact_secrets(text)
    return text if len(text) <= MAX_QUOTED_LENGTH else f"{text[:MAX_QUOTED_LENGTH]}…"
