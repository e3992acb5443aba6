"""Computes the features of a frozen backbone that the cache lacks, on every worker slot of Ray."""

import hashlib
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray
import torch

from tuner.config.recipe import Setup
from tuner.data.cache_directory import get_cache_directory
from tuner.data.mapped_rows import Rows
from tuner.device import Device, keep_freed_memory
from tuner.errors import BadInput, Unfinished
from tuner.execution import cluster
from tuner.execution.capacity import Capacity
from tuner.execution.feature_cache import FeatureCache, compute_row_keys
from tuner.hashing import compute_digest
from tuner.models import factories
from tuner.models.frozen import FrozenBackbone
from tuner.models.pretrained import LoadedModel
from tuner.redaction import format_one_line

# One call's rows, at the backbone's input size. The slowest worker ends at most one call late.
CHUNK_PIXELS = {"cpu": 2**21, "cuda": 2**26}
MAX_CHUNK_BYTES = 2**26
MAX_WORKER_RESTARTS = 3
PROGRESS_INTERVAL_SECONDS = 30


@dataclass(frozen=True)
class Chunk:
    """Some rows of one of a `FeatureTable`'s arrays."""

    array_index: int
    row_indices: list[int]
    keys: list[bytes]


class FeatureTable:
    """The features of several arrays. They are filled from the cache, and then by workers."""

    def __init__(
        self,
        arrays: Sequence[Rows],
        setup: Setup,
        model: LoadedModel,
        on_message: Callable[[str], None],
    ) -> None:
        self.arrays = arrays
        self.features = [np.zeros((len(rows), model.feature_count), np.float32) for rows in arrays]
        # The array index and row index of each occurrence of a row, by its key.
        self._missing: dict[bytes, list[tuple[int, int]]] = defaultdict(list)
        for array_index, rows in enumerate(arrays):
            for row_index, key in enumerate(compute_row_keys(rows)):
                self._missing[key].append((array_index, row_index))
        directory = get_cache_directory("features") / _compute_cache_key(setup, model)
        self._cache = FeatureCache(directory, model.feature_count, on_message)
        self._cache.read_shards(self._fill_rows)

    @property
    def missing_count(self) -> int:
        return len(self._missing)

    def split_missing_rows(self, chunk_size: int) -> list[Chunk]:
        chunks: list[Chunk] = []
        for key, ((array_index, row_index), *_) in self._missing.items():
            is_open = chunks and chunks[-1].array_index == array_index
            if not is_open or len(chunks[-1].keys) == chunk_size:
                chunks.append(Chunk(array_index, [], []))
            chunks[-1].row_indices.append(row_index)
            chunks[-1].keys.append(key)
        return chunks

    def read_rows(self, chunk: Chunk) -> np.ndarray:
        return self.arrays[chunk.array_index][np.array(chunk.row_indices)]

    def store_features(self, chunk: Chunk, features: np.ndarray) -> None:
        if not np.isfinite(features).all():
            raise BadInput(
                "model: the frozen backbone returns NaN or infinite features. Check its weights, "
                "or set training.precision to fp32."
            )
        self._cache.write_shard(chunk.keys, features)
        self._fill_rows(chunk.keys, features)

    def _fill_rows(self, keys: list[bytes], features: np.ndarray) -> None:
        for index, key in enumerate(keys):
            for array_index, row_index in self._missing.pop(key, ()):
                self.features[array_index][row_index] = features[index]


class ExtractionWorker:
    """A Ray actor. Each call brings the model, so that a restarted actor needs no other state."""

    def __init__(self) -> None:
        keep_freed_memory()
        self._backbone: FrozenBackbone | None = None

    def confirm_start(self) -> None:
        """Returns once the actor has its resources."""

    def extract_features(self, setup: Setup, model: LoadedModel, rows: np.ndarray) -> np.ndarray:
        if not self._backbone:
            torch.set_num_threads(setup.resources.cpus)
            factories.trust_code(model.spec.backbone)
            device = Device.select(setup.training.precision, gpu=bool(ray.get_gpu_ids()))
            self._backbone = FrozenBackbone(setup.model, model.spec, model.weights, device)
        return self._backbone.extract_features(rows)


def extract_missing_features(
    table: FeatureTable, setup: Setup, model: LoadedModel, on_message: Callable[[str], None]
) -> None:
    total_count = table.missing_count
    if not total_count:
        return
    start_time = message_time = time.monotonic()
    with cluster.connect_to_ray(use_gpus=setup.resources.gpus != 0):
        capacity = Capacity(setup.resources)
        on_message(f"Computing the features of {total_count:,} inputs with {setup.model.name}.")
        try:
            for _ in _run_workers(table, setup, model, capacity):
                if time.monotonic() - message_time >= PROGRESS_INTERVAL_SECONDS:
                    message_time = time.monotonic()
                    done_count = total_count - table.missing_count
                    on_message(f"Features: {done_count:,} of {total_count:,}.")
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or error
            raise Unfinished(
                f"feature extraction failed with {type(cause).__name__}: "
                f"{format_one_line(cause, 1000)} (the finished features are cached)."
            ) from None
    on_message(f"Computed the features in {time.monotonic() - start_time:.0f} s.")


def _run_workers(
    table: FeatureTable, setup: Setup, model: LoadedModel, capacity: Capacity
) -> Iterator[None]:
    """Yield after each chunk. Only a started worker gets one, so a busy slot delays nothing."""
    gpu_amount = capacity.request.get("GPU", 0)
    chunks = deque(table.split_missing_rows(_compute_chunk_size(table, model, bool(gpu_amount))))
    worker_class: Any = ray.remote(
        num_cpus=capacity.request["CPU"],
        num_gpus=gpu_amount,
        max_restarts=MAX_WORKER_RESTARTS,
        max_task_retries=MAX_WORKER_RESTARTS,
    )(ExtractionWorker)
    model_reference = ray.put(model)
    worker_count = min(len(chunks), capacity.worker_limit)
    workers = [worker_class.remote() for _ in range(worker_count)]
    calls: dict[Any, tuple[Any, Chunk | None]] = {
        worker.confirm_start.remote(): (worker, None) for worker in workers
    }
    try:
        while table.missing_count:
            (reference,), _ = ray.wait(list(calls))
            worker, finished_chunk = calls.pop(reference)
            features = ray.get(reference)
            if chunks:
                chunk = chunks.popleft()
                rows = table.read_rows(chunk)
                calls[worker.extract_features.remote(setup, model_reference, rows)] = worker, chunk
            if finished_chunk:
                table.store_features(finished_chunk, features)
                yield
    finally:
        for worker in workers:
            ray.kill(worker)


def _compute_chunk_size(table: FeatureTable, model: LoadedModel, has_gpu: bool) -> int:
    size_by_pixels = CHUNK_PIXELS["cuda" if has_gpu else "cpu"] / model.spec.network_pixel_count
    size_by_bytes = MAX_CHUNK_BYTES / table.arrays[0][:1].nbytes
    return math.ceil(min(size_by_pixels, size_by_bytes))


def _compute_cache_key(setup: Setup, model: LoadedModel) -> str:
    """Everything but the input that its features depend on."""
    weights_digest = hashlib.sha256()
    for array in model.weights.values():
        weights_digest.update(array.tobytes())
    spec = model.spec
    # A backbone with a normalization of its own cancels the data set's.
    has_own_normalization = spec.backbone and spec.backbone.mean
    normalization = spec.backbone if has_own_normalization else spec
    assert normalization
    return compute_digest(
        {
            "model": model.fingerprint,
            "weights": weights_digest.hexdigest(),
            "shape": spec.shape,
            "normalization": [normalization.mean, normalization.std],
            "precision": setup.training.precision,
        }
    )
