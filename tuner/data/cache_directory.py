"""The location of downloaded data sets and decoded images."""

import contextlib
import os
import re
import tempfile
from pathlib import Path

from platformdirs import user_cache_path

from tuner.errors import BadInput

CACHE_VARIABLE = "OOD_TUNER_DATA"
MAX_UNUSED_SECONDS = 30 * 24 * 3600
# A temporary file of this age was left by a process that was killed.
MAX_TEMPORARY_SECONDS = 3600
TEMPORARY_NAME = re.compile(r"\.?[0-9a-f]{12,32}\.(draft|lock)")


def get_cache_directory(name: str) -> Path:
    """Return the cache's subdirectory `name`, which may be missing or read-only.

    Batch systems and containers often have no writable home directory. The cache is then in the
    temporary directory.
    """
    if configured := os.environ.get(CACHE_VARIABLE):
        return Path(configured).expanduser() / name
    # RuntimeError: the user has neither HOME nor a passwd entry.
    with contextlib.suppress(OSError, RuntimeError):
        root = user_cache_path("ood-tuner").expanduser()
        root.mkdir(parents=True, exist_ok=True)
        if os.access(root, os.W_OK) or (root / name).exists():
            return root / name
    return _create_temporary_root() / name


def _create_temporary_root() -> Path:
    root = Path(tempfile.gettempdir(), f"ood-tuner-cache-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    if root.lstat().st_uid != os.getuid():
        raise BadInput(
            f"the home directory is not writable, and {root} belongs to another user. "
            f"Set {CACHE_VARIABLE} to a writable directory."
        )
    return root
