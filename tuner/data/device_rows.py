"""Rows as a device reads them: resident on it, or streamed to it one batch at a time."""

import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tuner.data.mapped_rows import MappedRows, Rows, select_rows
from tuner.device import Device

# A larger array stays on the host. Inputs and outliers thus leave half of a GPU for training.
MAX_GPU_FRACTION = 1 / 4
# Every supported GPU holds an array of this size.
MIN_STREAMED_BYTES = 2**28
PREFETCHED_BATCH_COUNT = 3


@dataclass(frozen=True, eq=False)
class StreamedRows:
    """Rows on disk or on the host, with the part of a tensor's interface that inference uses."""

    rows: Rows
    device: torch.device

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: Tensor) -> "StreamedRows":
        return StreamedRows(select_rows(self.rows, indices.cpu().numpy()), self.device)

    def split(self, batch_size: int) -> Iterator[Tensor]:
        """Yield consecutive batches, on the device."""
        all_indices = np.arange(len(self))
        batches = np.split(all_indices, all_indices[batch_size::batch_size])
        for batch in self.prefetch_batches(batches):
            yield batch.to(self.device, non_blocking=True)

    def prefetch_batches(self, batches: Iterable[np.ndarray]) -> Iterator[Tensor]:
        """Yield the rows of each index array, on the host. Threads read the next few meanwhile."""
        futures = (_get_reader_pool().submit(self._read_batch, indices) for indices in batches)
        pending: deque[Future[Tensor]] = deque(itertools.islice(futures, PREFETCHED_BATCH_COUNT))
        while pending:
            pending.extend(itertools.islice(futures, 1))
            yield pending.popleft().result()

    def _read_batch(self, indices: np.ndarray) -> Tensor:
        batch = torch.from_numpy(self.rows[indices])
        # A copy from pinned memory does not wait for the GPU.
        return batch if self.is_cpu else batch.pin_memory()


type DeviceRows = Tensor | StreamedRows


def move_rows(rows: Rows, device: Device) -> DeviceRows:
    """Move `rows` to `device` if they fit it, and otherwise stream them."""
    if isinstance(rows, MappedRows) or not _fits_device(rows, device):
        return StreamedRows(rows, device.torch_device)
    return device.to_tensor(rows)


def _fits_device(rows: np.ndarray, device: Device) -> bool:
    if not device.is_cuda or rows.nbytes < MIN_STREAMED_BYTES:
        return True
    total_bytes = torch.cuda.get_device_properties(device.torch_device).total_memory
    return bool(rows.nbytes <= MAX_GPU_FRACTION * total_bytes)


@functools.cache
def _get_reader_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(PREFETCHED_BATCH_COUNT, "prefetch")
