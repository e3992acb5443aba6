"""Private temporary directories for Ray and Tune, and the removal of those of killed commands."""

import contextlib
import fcntl
import os
import shutil
import socket
import tempfile
from pathlib import Path
from typing import BinaryIO, Self

from tuner.errors import BadInput

PREFIX = "ood-"
FALLBACK_PARENTS = "/tmp", "/var/tmp", "/dev/shm"
# A Unix socket's path has at most 103 bytes on macOS, and 107 on Linux. Ray's longest is:
LONGEST_SOCKET = (
    f"/{PREFIX}12345678/ray/session_2000-01-01_00-00-00_000000_1234567/sockets/plasma_store"
)
MAX_PARENT_BYTES = 103 - len(LONGEST_SOCKET)


class ScratchDirectory:
    """Its process holds a lock in it, which the kernel releases however the process ends."""

    def __init__(self) -> None:
        # If set, the directory stays until another one is created on this host.
        self.should_keep = False
        parents = _list_parents()
        for parent in parents:
            _remove_unlocked_directories(parent)
        for parent in parents:
            with contextlib.suppress(OSError):
                self.path, self._lock_file = _create_locked_directory(parent)
                return
        raise BadInput(
            f"cannot create a temporary directory in {', '.join(map(str, parents))}. "
            f"Set RAY_TMPDIR to a writable path of at most {MAX_PARENT_BYTES} bytes."
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        if not self.should_keep:
            shutil.rmtree(self.path, ignore_errors=True)
        self._lock_file.close()


def _list_parents() -> list[Path]:
    candidates = os.environ.get("RAY_TMPDIR"), os.environ.get("TMPDIR"), *FALLBACK_PARENTS
    paths = dict.fromkeys(Path(candidate).absolute() for candidate in candidates if candidate)
    return [path for path in paths if len(bytes(path)) <= MAX_PARENT_BYTES]


def _get_lock_name() -> str:
    """On a shared file system, a lock that another host holds may not be visible here."""
    return f"ood-tuner-{socket.gethostname()}.lock"


def _create_locked_directory(parent: Path) -> tuple[Path, BinaryIO]:
    directory = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
    with contextlib.ExitStack() as rollback:
        rollback.callback(shutil.rmtree, directory)
        lock_file = rollback.enter_context((directory / "lock").open("wb"))
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        # Only now does it get the name that other processes look for.
        (directory / "lock").rename(directory / _get_lock_name())
        rollback.pop_all()
    return directory, lock_file


def _remove_unlocked_directories(parent: Path) -> None:
    for directory in parent.glob(f"{PREFIX}*"):
        # An error means that it has no lock file of ours, or that its process is alive.
        with contextlib.suppress(OSError):
            if directory.lstat().st_uid != os.getuid():
                continue
            with (directory / _get_lock_name()).open("rb+") as lock_file:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(directory)
