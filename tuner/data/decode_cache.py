"""A cache of decoded directories. Only files that have changed are decoded again."""

import contextlib
import hashlib
import itertools
import math
import os
import re
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import PIL
from numpy.lib.npyio import NpzFile

from tuner.atomic_io import replace_atomically
from tuner.data.cache_directory import (
    MAX_TEMPORARY_SECONDS,
    MAX_UNUSED_SECONDS,
    TEMPORARY_NAME,
    get_cache_directory,
)
from tuner.data.decoding import (
    DecodedImages,
    EmbeddedImages,
    ImageFile,
    ImageList,
    ResizeFunction,
    decode_in_chunks,
    raise_decoding_errors,
)
from tuner.data.images import Shape, fits_in_memory
from tuner.data.mapped_cache import Chunk, map_rows
from tuner.data.mapped_rows import Rows
from tuner.errors import BadInput
from tuner.hashing import compute_digest

SUBDIRECTORY = "decoded"
# Increment this whenever `open_image` or `resize_image` would return other values.
DECODER_VERSION = 2
MAX_CACHE_BYTES = 10 * 2**30
ENTRY_NAME = re.compile(r"[0-9a-f]{12}\.npz")
# The cache only saves time, so a damaged, full or read-only one is not an error.
CACHE_ERRORS = (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile, BadInput)
# Neither equals the signature of any file, nor the other.
MISSING_SIGNATURE, FAILED_SIGNATURE = 0, 1


def decode_image_list(
    directory: Path,
    files: ImageList,
    shape: Shape,
    resize: ResizeFunction | None = None,
    list_name: str = "",
) -> tuple[Rows, np.ndarray]:
    """Return the images and their `ImageInfo`s, or raise `BadInput` if any file fails.

    The images are mapped from the cache if they do not fit in memory.
    """
    if fits_in_memory(len(files) * math.prod(shape)):
        decoded = decode_with_cache(directory, files, shape, resize, list_name)
        decoded.raise_errors()
        return decoded.images, decoded.info

    def decode_chunks() -> Iterator[Chunk]:
        errors: list[str] = []
        for _, chunk in decode_in_chunks(files, len(files), shape, allow_dark=True, resize=resize):
            errors += chunk.errors.values()
            yield chunk.images, chunk.info
        raise_decoding_errors(errors)

    version = [hashlib.sha256(_compute_signatures(files).data).hexdigest(), DECODER_VERSION]
    source = [str(directory), list_name]
    return map_rows(source, version, (len(files), *shape), np.uint8, decode_chunks())


def decode_with_cache(
    directory: Path,
    files: ImageList,
    shape: Shape,
    resize: ResizeFunction | None = None,
    list_name: str = "",
) -> DecodedImages:
    """Decode `files`, with one cache entry for each `directory`, `shape` and `list_name`.

    A caller that passes `resize` must pass a `list_name` of its own.
    """
    entry_name = f"{compute_digest([str(directory), shape, list_name, DECODER_VERSION])}.npz"
    decoded = DecodedImages.allocate(len(files), shape)
    signatures = _compute_signatures(files)
    is_cached = np.zeros(len(files), bool)
    with contextlib.suppress(*CACHE_ERRORS):
        entry_path = get_cache_directory(SUBDIRECTORY) / entry_name
        with contextlib.suppress(OSError):
            os.utime(entry_path)  # Eviction is by time of last use.
        with _open_entry(entry_path) as entry:
            if np.array_equal(entry["signatures"], signatures):
                return DecodedImages(entry["images"], entry["info"], {})
            _, rows, entry_rows = np.intersect1d(
                signatures, entry["signatures"], return_indices=True
            )
            decoded.images[rows] = entry["images"][entry_rows]
            decoded.info[rows] = entry["info"][entry_rows]
            is_cached[rows] = True

    missing_rows = np.flatnonzero(~is_cached)
    missing_files: Iterator[ImageFile] = itertools.compress(files, ~is_cached)
    chunks = decode_in_chunks(
        missing_files, len(missing_rows), shape, allow_dark=True, resize=resize
    )
    for start, chunk in chunks:
        rows = missing_rows[start : start + len(chunk.images)]
        decoded.images[rows], decoded.info[rows] = chunk.images, chunk.info
        decoded.errors.update({int(rows[row]): error for row, error in chunk.errors.items()})
    signatures[list(decoded.errors)] = FAILED_SIGNATURE
    with contextlib.suppress(*CACHE_ERRORS):
        _write_entry(entry_name, directory, signatures, decoded)
    return decoded


@contextlib.contextmanager
def _open_entry(path: Path) -> Iterator[NpzFile]:
    with path.open("rb") as stream, NpzFile(stream) as entry:
        yield entry


def _write_entry(
    entry_name: str, directory: Path, signatures: np.ndarray, decoded: DecodedImages
) -> None:
    entry_path = get_cache_directory(SUBDIRECTORY) / entry_name
    entry_path.parent.mkdir(0o700, parents=True, exist_ok=True)  # The images may be private.
    _evict_entries(entry_path.parent)
    with replace_atomically(entry_path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(
            file,
            directory=str(directory.absolute()),
            signatures=signatures,
            images=decoded.images,
            info=decoded.info,
        )


def _evict_entries(cache_directory: Path) -> None:
    """Delete entries that are orphaned, long unused, or beyond the size limit, oldest first."""
    statuses = {}
    for path in cache_directory.iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another process may be evicting too.
            statuses[path] = path.stat()
    retained_bytes = 0
    for path, status in sorted(statuses.items(), key=lambda item: -item[1].st_mtime):
        age_seconds = time.time() - status.st_mtime
        if TEMPORARY_NAME.fullmatch(path.name) and age_seconds > MAX_TEMPORARY_SECONDS:
            path.unlink(missing_ok=True)
        elif ENTRY_NAME.fullmatch(path.name):
            # The most recent entry may belong to the study that is being read.
            exceeds_limit = retained_bytes > 0 and retained_bytes + status.st_size > MAX_CACHE_BYTES
            if exceeds_limit or age_seconds > MAX_UNUSED_SECONDS or _is_orphaned(path):
                path.unlink(missing_ok=True)
            else:
                retained_bytes += status.st_size


def _is_orphaned(entry_path: Path) -> bool:
    try:
        with _open_entry(entry_path) as entry:
            return not Path(entry["directory"].item()).is_dir()
    except CACHE_ERRORS:
        return True


def _compute_signatures(files: ImageList) -> np.ndarray:
    if isinstance(files, EmbeddedImages):
        return files.signatures.copy()
    return np.fromiter(map(compute_signature, files), np.uint64)


def compute_signature(file: str) -> int:
    """The inode and ctime detect a file replaced by one of the same size and mtime."""
    try:
        status = os.stat(file)  # noqa: PTH116  (creating a Path costs more than the call)
    except OSError:
        return MISSING_SIGNATURE  # Decoding it reports the error.
    times = status.st_mtime_ns, status.st_ctime_ns
    fields = file, status.st_ino, status.st_size, times, PIL.__version__
    return int.from_bytes(hashlib.blake2b(ascii(fields).encode(), digest_size=8).digest())
