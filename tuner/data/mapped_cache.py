"""The files behind `MappedRows`: each is written once, in chunks, for one version of a source."""

import contextlib
import math
import os
import re
import shutil
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tuner.atomic_io import replace_atomically
from tuner.data.cache_directory import (
    CACHE_VARIABLE,
    MAX_TEMPORARY_SECONDS,
    MAX_UNUSED_SECONDS,
    TEMPORARY_NAME,
    get_cache_directory,
)
from tuner.data.mapped_rows import MappedRows
from tuner.errors import BadInput
from tuner.hashing import compute_digest

SUBDIRECTORY = "mapped"
ENTRY_NAME = re.compile(r"(?P<source>[0-9a-f]{12})-[0-9a-f]{12}\.(rows|npy)")
DISK_HINT = f"Set {CACHE_VARIABLE} to a writable directory with space, or lower data.image_size."

# Rows, and an array with one element of information for each.
type Chunk = tuple[np.ndarray, np.ndarray]


def map_rows(
    source: Any, version: Any, shape: tuple[int, ...], dtype: DTypeLike, chunks: Iterable[Chunk]
) -> tuple[MappedRows, np.ndarray]:
    """Return the rows of `chunks` and their information. `chunks` is read only on a cache miss.

    `source` and `version` are JSON data. A new `version` replaces the files of earlier ones.
    """
    name = f"{compute_digest([source, shape[1:]])}-{compute_digest([version, shape[0]])}"
    path = get_cache_directory(SUBDIRECTORY).absolute() / f"{name}.rows"
    info_path = path.with_suffix(".npy")
    rows = MappedRows(path, shape[1:], np.dtype(dtype), np.arange(shape[0]))
    with contextlib.suppress(OSError, ValueError, EOFError):  # A missing or damaged entry.
        if path.stat().st_size == math.prod(shape) * rows.dtype.itemsize:
            info = np.load(info_path)
            with contextlib.suppress(OSError):
                os.utime(path)  # Eviction is by time of last use.
                os.utime(info_path)
            return rows, info
    try:
        return rows, _write_entry(rows, info_path, chunks)
    except OSError as error:
        raise BadInput(
            f"is too large for memory, and {path.parent} cannot be written "
            f"({error.strerror or error}). {DISK_HINT}"
        ) from None


def _write_entry(rows: MappedRows, info_path: Path, chunks: Iterable[Chunk]) -> np.ndarray:
    directory = rows.path.parent
    directory.mkdir(0o700, parents=True, exist_ok=True)  # The images may be private.
    _evict_entries(rows.path)
    free_bytes = shutil.disk_usage(directory).free
    if rows.nbytes > free_bytes:
        raise BadInput(
            f"is too large for memory, and needs {rows.nbytes / 2**30:.1f} GiB in {directory}, "
            f"which has {free_bytes / 2**30:.1f} GiB free. {DISK_HINT}"
        )
    info_chunks = []
    with replace_atomically(rows.path) as temporary_path, temporary_path.open("wb") as file:
        for chunk_rows, chunk_info in chunks:
            file.write(np.ascontiguousarray(chunk_rows, rows.dtype).data)
            info_chunks.append(chunk_info)
    info = np.concatenate(info_chunks)
    with replace_atomically(info_path) as temporary_path, temporary_path.open("wb") as file:
        np.save(file, info)
    return info


def _evict_entries(new_path: Path) -> None:
    """Delete other versions of `new_path`'s source, long unused entries, and abandoned files."""
    for path in new_path.parent.iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another process may be evicting too.
            age_seconds = time.time() - path.stat().st_mtime
            entry = ENTRY_NAME.fullmatch(path.name)
            if entry and path.stem != new_path.stem:
                if new_path.name.startswith(entry["source"]) or age_seconds > MAX_UNUSED_SECONDS:
                    path.unlink()
            elif TEMPORARY_NAME.fullmatch(path.name) and age_seconds > MAX_TEMPORARY_SECONDS:
                path.unlink()
