"""A background thread that processes keys, and retries those that fail."""

import threading
import time
from collections.abc import Callable

from tuner.redaction import format_one_line

RETRY_SECONDS = 2.0


class RetryQueue:
    """A key is queued at most once. One that fails goes to the end, and blocks no other key."""

    def __init__(self, name: str, process_key: Callable[[str], None]) -> None:
        self._process_key = process_key
        self._keys: dict[str, None] = {}
        self._condition = threading.Condition()
        self._is_closed = False
        # None if the latest attempt succeeded.
        self.last_error: str | None = None
        self.last_success_time = time.monotonic()
        threading.Thread(target=self._process_keys, name=name, daemon=True).start()

    def put(self, key: str) -> None:
        with self._condition:
            self._keys[key] = None
            self._condition.notify()

    def close(self) -> None:
        """Stop after the current key, without waiting for it."""
        with self._condition:
            self._is_closed = True
            self._condition.notify()

    def _process_keys(self) -> None:
        # The keys that have failed since the last delay.
        failed_keys: set[str] = set()
        while (key := self._take_key()) is not None:
            if key in failed_keys:
                failed_keys.clear()
                with self._condition:
                    if self._condition.wait_for(lambda: self._is_closed, RETRY_SECONDS):
                        return
            try:
                self._process_key(key)
            except Exception as error:
                self.last_error = format_one_line(error) or type(error).__name__
                failed_keys.add(key)
                self.put(key)
            else:
                self.last_error, self.last_success_time = None, time.monotonic()

    def _take_key(self) -> str | None:
        with self._condition:
            self._condition.wait_for(lambda: self._keys or self._is_closed)
            if self._is_closed:
                return None
            key = next(iter(self._keys))
            del self._keys[key]
            return key
