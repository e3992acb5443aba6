"""Several trials on one device, as coroutines that queue their work on separate streams."""

import gc
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from tuner.device import Device, is_out_of_memory
from tuner.training.streams import POLL_SECONDS, Condition, Coroutine, TrialStream, create_stream


class Member(Protocol):
    """A trial, as its group sees it."""

    @property
    def trial_limit(self) -> int | None:
        """How many trials like this one can share the device; None until it is measured."""

    def iterate(self, stream: TrialStream, clock: Callable[[], float]) -> Coroutine[None]:
        """Run the trial from its last checkpoint. Called again for each retry."""

    def switch_to_eager(self, error: Exception) -> bool:
        """Return whether it will try again with the eager step, which also needs less memory."""

    def handle_error(self, error: Exception) -> None:
        """The trial has ended with `error`."""


@dataclass
class _Execution:
    stream: TrialStream
    coroutine: Coroutine[None]
    condition: Condition | None = None

    def resume(self) -> None:
        with self.stream.activate():
            self.condition = next(self.coroutine)


class TrialGroup:
    """Members that exceed the trial limit wait in a queue. `notify` receives messages for users."""

    def __init__(self, device: Device, notify: Callable[[str], None] = lambda _: None) -> None:
        self._device, self._notify = device, notify
        self._running: dict[Member, _Execution] = {}
        self._queued: list[Member] = []
        self._idle_streams: list[TrialStream] = []
        # Set by running out of memory.
        self._memory_limit: int | None = None
        self._clock_value, self._clock_updated = 0.0, time.perf_counter()

    @property
    def members(self) -> list[Member]:
        return [*self._running, *self._queued]

    @property
    def trial_limit(self) -> int | None:
        return self._compute_limit(self.members)

    def add(self, member: Member) -> None:
        self._queued.append(member)

    def remove(self, member: Member) -> None:
        if member in self._running:
            self._stop_member(member)
        elif member in self._queued:
            self._queued.remove(member)

    def advance(self) -> bool:
        """Resume each member that is ready, once. Return whether any was."""
        self._start_queued()
        ready = [
            member
            for member, execution in self._running.items()
            if execution.condition is None or execution.condition()
        ]
        for member in ready:
            self._resume_member(member)
        if not ready:
            time.sleep(POLL_SECONDS)
        return bool(ready)

    def read_clock(self) -> float:
        """Seconds of the device's time that a running member has had: time is split equally."""
        now = time.perf_counter()
        self._clock_value += (now - self._clock_updated) / max(1, len(self._running))
        self._clock_updated = now
        return self._clock_value

    def _compute_limit(self, members: list[Member]) -> int | None:
        limits = [self._memory_limit, *(member.trial_limit for member in members)]
        return min(filter(None, limits), default=None)

    def _start_queued(self) -> None:
        while self._queued:
            member = self._queued[0]
            limit = self._compute_limit([*self._running, member])
            if limit is not None and len(self._running) >= limit:
                return
            self._queued.pop(0)
            stream = self._idle_streams.pop() if self._idle_streams else create_stream(self._device)
            self.read_clock()
            self._running[member] = _Execution(stream, member.iterate(stream, self.read_clock))

    def _resume_member(self, member: Member) -> None:
        try:
            self._running[member].resume()
        except StopIteration:
            self._stop_member(member)
        except Exception as error:
            # A CUDA error that corrupts the context is raised again here, and ends the worker.
            # Any member may have caused it, so it is not attributed to this one.
            self._device.synchronize()
            traceback.clear_frames(error.__traceback__)  # They hold the trial's tensors.
            self._stop_member(member)
            if self._prepare_retry(member, error):
                self._queued.insert(0, member)
            else:
                member.handle_error(error)

    def _stop_member(self, member: Member) -> None:
        self.read_clock()
        execution = self._running.pop(member)
        execution.stream.synchronize()
        with execution.stream.activate():
            execution.coroutine.close()
        execution.stream.release_graph()
        self._idle_streams.append(execution.stream)

    def _prepare_retry(self, member: Member, error: Exception) -> bool:
        """Return whether another attempt, with more memory or the eager step, may succeed."""
        if not is_out_of_memory(error):
            return member.switch_to_eager(error)
        # The last of these is the member's own. The others hold the memory of ended trials.
        had_idle_streams = len(self._idle_streams) > 1
        self._idle_streams.clear()
        gc.collect()
        self._device.release_memory()
        if had_idle_streams:
            return True
        if self._running:
            self._memory_limit = len(self._running)
            self._notify(
                f"A worker ran out of GPU memory. Its trial limit is now {self._memory_limit}."
            )
            return True
        if member.switch_to_eager(error):
            return True
        # It does not fit alone, so it says nothing about how many other trials fit.
        self._memory_limit = None
        return False
