"""Trials' checkpoints and result files, in a directory that all nodes share or in a bucket."""

import contextlib
import os
import posixpath
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from pyarrow import fs

from tuner.atomic_io import TEMPORARY_SUFFIX, write_atomically
from tuner.errors import BadInput, Unfinished
from tuner.redaction import format_one_line

CHECKPOINT_FILE = "checkpoint.safetensors"
RESULTS_DIRECTORY = "results"
# The driver writes this file, and a worker that can read it has the same storage.
MARKER_KEY, MARKER_FILE = "shared", "marker"
ERROR_HINT = (
    "Set OOD_TUNER_CHECKPOINTS to a directory that all nodes share, or to s3://bucket/prefix."
)


class CheckpointStorage:
    """Files under `<root>/<trial key>/`. Every write is atomic."""

    def __init__(self, root: str) -> None:
        self.root = root
        if "://" in root:
            self._file_system, self._base_path = fs.FileSystem.from_uri(root)
        else:
            self._file_system, self._base_path = fs.LocalFileSystem(), root

    @classmethod
    def from_environment(cls, work_directory: Path) -> Self:
        root = os.environ.get("OOD_TUNER_CHECKPOINTS") or str(work_directory / "checkpoints")
        try:
            if "://" not in root:
                root = str(Path(root).expanduser().resolve())
            return cls(root)
        except (OSError, ValueError):
            raise BadInput(f"checkpoints cannot be stored at {root}. {ERROR_HINT}") from None

    def write_marker(self) -> None:
        try:
            self._write_bytes(MARKER_KEY, MARKER_FILE, b"")
        except OSError as error:
            raise BadInput(
                f"cannot write to {self.root} ({format_one_line(error)}). {ERROR_HINT}"
            ) from None

    def check_marker(self) -> None:
        if self.read_file(MARKER_KEY, MARKER_FILE) is None:
            raise Unfinished(f"this node does not see the driver's {self.root}. {ERROR_HINT}")

    def list_keys(self) -> set[str]:
        selector = fs.FileSelector(self._base_path, allow_not_found=True)
        return {entry.base_name for entry in self._file_system.get_file_info(selector)}

    def read_file(self, key: str, name: str) -> bytes | None:
        try:
            with self._file_system.open_input_stream(self._get_path(key, name)) as file:
                return bytes(file.read())
        except FileNotFoundError:
            return None

    def write_file(self, key: str, name: str, content: bytes) -> None:
        try:
            self._write_bytes(key, name, content)
        except OSError as error:
            cause = format_one_line(error.strerror or error)
            raise Unfinished(
                f"could not write to {self.root}: {cause}. The last checkpoint is intact. "
                "Fix the cause, and the same command resumes from it."
            ) from None

    def delete_directory(self, key: str, subdirectory: str = "") -> None:
        with contextlib.suppress(FileNotFoundError):
            self._file_system.delete_dir(self._get_path(key, subdirectory))

    @contextlib.contextmanager
    def consume_results(self, key: str) -> Iterator[Path | None]:
        """Yield a local copy of a trial's result files, and delete them if the block succeeds."""
        results_path = self._get_path(key, RESULTS_DIRECTORY)
        if self._file_system.get_file_info(results_path).type == fs.FileType.NotFound:
            yield None
            return
        entries = self._file_system.get_file_info(fs.FileSelector(results_path, recursive=True))
        with tempfile.TemporaryDirectory() as copy_directory:
            for entry in entries:
                if not entry.is_file or entry.path.endswith(TEMPORARY_SUFFIX):
                    continue
                copy_path = Path(copy_directory, posixpath.relpath(entry.path, results_path))
                copy_path.parent.mkdir(parents=True, exist_ok=True)
                with self._file_system.open_input_stream(entry.path) as file:
                    copy_path.write_bytes(file.read())
            yield Path(copy_directory)
        self.delete_directory(key, RESULTS_DIRECTORY)

    def _get_path(self, key: str, name: str) -> str:
        return f"{self._base_path}/{key}/{name}".rstrip("/")

    def _write_bytes(self, key: str, name: str, content: bytes) -> None:
        path = self._get_path(key, name)
        if not isinstance(self._file_system, fs.LocalFileSystem):
            with self._file_system.open_output_stream(path) as stream:  # An upload is atomic.
                stream.write(content)
            return
        if name == CHECKPOINT_FILE:
            # A trial has one checkpoint writer at a time, so these are from a killed process.
            for stale_path in Path(path).parent.glob(f"*{TEMPORARY_SUFFIX}"):
                stale_path.unlink(missing_ok=True)
        write_atomically(Path(path), content)
