"""Collects what one trial prints, on a worker that several trials share."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, TextIO

from tuner.core.trial_logs import append_text
from tuner.training.streams import Coroutine


class OutputCapture:
    def __init__(self) -> None:
        self._text = ""

    def wrap_coroutine(self, coroutine: Coroutine[None]) -> Coroutine[None]:
        """The streams are restored at each `yield`, since other trials run then."""
        with contextlib.closing(coroutine):
            while True:
                with (
                    contextlib.redirect_stdout(_TeeStream(sys.stdout, self._add_text)),
                    contextlib.redirect_stderr(_TeeStream(sys.stderr, self._add_text)),
                ):
                    try:
                        condition = next(coroutine)
                    except StopIteration:
                        return
                yield condition

    def take_text(self) -> str:
        """Return the output since the last call."""
        text, self._text = self._text, ""
        return text

    def _add_text(self, text: str) -> None:
        self._text = append_text(self._text, text)


class _TeeStream:
    """The worker's log gets the text too, and keeps it if the process crashes."""

    def __init__(self, stream: TextIO, on_write: Callable[[str], None]) -> None:
        self._stream, self._on_write = stream, on_write

    def write(self, text: str) -> int:
        character_count = self._stream.write(text)
        self._on_write(text)
        return character_count

    def flush(self) -> None:
        self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
