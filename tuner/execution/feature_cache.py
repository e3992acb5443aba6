"""One backbone's features on disk, by the content of each input.

The cache is a directory of immutable shards, so concurrent commands need no lock, and an
interrupted extraction keeps its finished shards. Any shard can be deleted.
"""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tuner.atomic_io import replace_atomically
from tuner.data.mapped_rows import Rows, iterate_chunks

KEY_DTYPE = np.dtype("V16")


def compute_row_keys(rows: Rows) -> list[bytes]:
    return [
        hashlib.sha256(row.tobytes()).digest()[: KEY_DTYPE.itemsize]
        for chunk in iterate_chunks(rows)
        for row in chunk
    ]


class FeatureCache:
    def __init__(
        self, directory: Path, feature_count: int, on_message: Callable[[str], None]
    ) -> None:
        self._directory, self._on_message = directory, on_message
        self._dtype = np.dtype([("key", KEY_DTYPE), ("features", "<f4", (feature_count,))])
        self._is_writable = True

    def read_shards(self, consume: Callable[[list[bytes], np.ndarray], None]) -> None:
        """Pass the keys and features of each shard to `consume`. A damaged shard is skipped."""
        for path in sorted(self._directory.glob("*.npy")):
            with contextlib.suppress(OSError, ValueError, EOFError):
                shard = np.load(path, mmap_mode="r")
                if shard.dtype == self._dtype:
                    consume(shard["key"].tolist(), shard["features"])

    def write_shard(self, keys: list[bytes], features: np.ndarray) -> None:
        """A cache that cannot be written costs only time, so it is reported once, and not used."""
        if not self._is_writable:
            return
        shard = np.empty(len(keys), self._dtype)
        shard["key"], shard["features"] = np.frombuffer(b"".join(keys), KEY_DTYPE), features
        name = hashlib.sha256(b"".join(keys)).hexdigest()[:32]
        try:
            with (
                replace_atomically(self._directory / f"{name}.npy") as path,
                path.open("wb") as file,
            ):
                np.save(file, shard)
        except OSError as error:
            self._is_writable = False
            self._on_message(
                f"{self._directory} cannot be written ({error.strerror}), so the next command "
                "will compute these features again."
            )
