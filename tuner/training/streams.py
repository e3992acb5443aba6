"""Per-trial device state: random generators and, on a GPU, a CUDA stream and graph memory.

Trials that share a process are coroutines on one thread. Each runs with its own stream active.
"""

import contextlib
import gc
import time
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator

import torch

from tuner.device import Device

# A coroutine yields a condition to wait for, or None if it can be resumed at once.
type Condition = Callable[[], bool]
type Coroutine[T] = Generator[Condition | None, None, T]

POLL_SECONDS = 0.0002

# Torch hands out 32 CUDA streams in rotation, whether or not they are in use. Two trials must not
# get the same one: in recent releases, destroying a graph frees the cuBLAS workspace of its stream.
_unused_cuda_streams: list[torch.cuda.Stream] = []


class TrialStream:
    """The CPU's stream: operations are synchronous, so it holds only the generator state."""

    supports_capture = False

    def __init__(self) -> None:
        self._cpu_rng_state = torch.get_rng_state()
        self._is_active = False

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Inside, torch's default generators are this trial's, also for `torch.manual_seed`."""
        if self._is_active:
            yield
            return
        outer_state = torch.get_rng_state()
        torch.set_rng_state(self._cpu_rng_state)
        self._is_active = True
        try:
            with self._activate_device():
                yield
        finally:
            self._is_active = False
            self._cpu_rng_state = torch.get_rng_state()
            torch.set_rng_state(outer_state)

    def run_coroutine[T](self, coroutine: Coroutine[T]) -> T:
        """Run `coroutine` to its end, and wait for the operations that it queued."""
        with self.activate():
            try:
                while True:
                    if condition := next(coroutine):
                        wait_until(condition)
            except StopIteration as stop:
                result: T = stop.value
        self.synchronize()
        return result

    def record_event(self) -> Condition:
        """Return a condition that holds once all operations queued so far have run."""
        return lambda: True

    def synchronize(self) -> None:
        wait_until(self.record_event())

    def capture_graph(self, function: Callable[[], None]) -> Callable[[], None]:
        """Record the kernels of `function` without running them; return their replay."""
        raise RuntimeError("only a CUDA stream can capture a graph")

    def release_graph(self) -> None:
        """Destroy the captured graph, before another trial uses the stream."""

    def forbid_synchronization(self) -> contextlib.AbstractContextManager[None]:
        """Inside, an operation that waits for a GPU raises `RuntimeError`, on any thread."""
        return contextlib.nullcontext()

    def _activate_device(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class CudaTrialStream(TrialStream):
    supports_capture = True

    def __init__(self) -> None:
        super().__init__()
        self._stream = _unused_cuda_streams.pop() if _unused_cuda_streams else torch.cuda.Stream()
        weakref.finalize(self, _unused_cuda_streams.append, self._stream)
        self._default_generator = torch.cuda.default_generators[self._stream.device.index]
        # Graphs that replay concurrently must not share a generator's offset on the device.
        self._generator = self._default_generator.clone_state()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._pool_owner: torch.cuda.CUDAGraph | None = None

    def record_event(self) -> Condition:
        condition: Condition = self._stream.record_event().query
        return condition

    def capture_graph(self, function: Callable[[], None]) -> Callable[[], None]:
        # A memory pool lasts as long as a graph in it. This graph keeps one pool for all the
        # trials of the stream; otherwise each trial's would stay reserved until `empty_cache`.
        if self._pool_owner is None:
            self._pool_owner = self._capture(lambda: torch.zeros((), device="cuda"))
        self._graph = self._capture(function)
        return self._graph.replay

    def release_graph(self) -> None:
        if self._graph:
            self._graph.reset()
            self._graph = None

    @contextlib.contextmanager
    def forbid_synchronization(self) -> Iterator[None]:
        outer_mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # Torch warns that it is a prototype.
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(outer_mode)

    def _capture(self, function: Callable[[], object]) -> torch.cuda.CUDAGraph:
        """`torch.cuda.graph` would synchronise the device, which stalls the other trials."""
        graph = torch.cuda.CUDAGraph()
        pool = self._pool_owner.pool() if self._pool_owner else None
        # Collecting another graph during the capture would invalidate it.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            # "thread_local" permits the checkpoint thread's copies during the capture.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                function()
            finally:
                graph.capture_end()
        except Exception:
            # After an invalidated capture, the generator and the pool still count as capturing.
            self._generator = self._generator.clone_state()
            self._default_generator.graphsafe_set_state(self._generator)
            self._pool_owner = None
            raise
        finally:
            if was_collecting:
                gc.enable()
        return graph

    @contextlib.contextmanager
    def _activate_device(self) -> Iterator[None]:
        outer_generator = self._default_generator.graphsafe_get_state()
        self._default_generator.graphsafe_set_state(self._generator)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            self._default_generator.graphsafe_set_state(outer_generator)


def create_stream(device: Device) -> TrialStream:
    return CudaTrialStream() if device.is_cuda else TrialStream()


def wait_until(condition: Condition) -> None:
    while not condition():
        time.sleep(POLL_SECONDS)
