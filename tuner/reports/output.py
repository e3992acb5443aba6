"""Writing to a user's directory: only files that ood-tuner wrote are replaced or deleted."""

import contextlib
import errno
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tuner.atomic_io import replace_atomically
from tuner.errors import BadInput, Unfinished

# One line for each file of the last report: its path, a tab and its SHA-256 digest. Release 0.1.0
# wrote the path only.
MANIFEST_NAME = ".ood-tuner-report"


@contextlib.contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        error_class = Unfinished if error.errno in (errno.ENOSPC, errno.EDQUOT) else BadInput
        raise error_class(
            f"{path}: cannot be written ({error.strerror or error}). "
            "Fix that, or choose another output directory."
        ) from None


def reject_foreign_paths(paths: Sequence[Path]) -> None:
    """Raise `BadInput` if there are `paths`: output paths that hold the user's own content."""
    if paths:
        raise BadInput(
            f"{', '.join(map(str, paths))}: not written by ood-tuner, and would be lost. "
            "Move it, or choose another output directory."
        )


def is_occupied(path: Path) -> bool:
    """Like `Path.exists`, but also true for a dangling symbolic link."""
    return path.exists(follow_symlinks=False)


def back_up_paths(paths: Sequence[Path], on_message: Callable[[str], None]) -> None:
    """Rename each path to `PATH.N.bak`, with the lowest N that is unused for all of them."""
    for number in itertools.count(1):
        backup_paths = [Path(f"{path}.{number}.bak") for path in paths]
        if not any(map(is_occupied, backup_paths)):
            break
    for path, backup_path in zip(paths, backup_paths, strict=True):
        path.rename(backup_path)
        on_message(f"{path} was edited or is outdated. It is backed up as {backup_path.name}.")


def write_report_files(
    directory: Path, files: dict[str, bytes], on_message: Callable[[str], None]
) -> None:
    """Replace the report in `directory` with `files`, whose keys are relative paths.

    No file is replaced until all are written, so a full disk leaves the previous report intact.
    """
    with translate_write_errors(directory):
        new_digests = {name: _compute_sha256(content) for name, content in files.items()}
        old_digests = _read_manifest(directory)
        foreign_paths, edited_paths = _find_user_files(directory, old_digests, new_digests)
        reject_foreign_paths(foreign_paths)
        manifest = "".join(f"{name}\t{digest}\n" for name, digest in new_digests.items())
        # The stack renames in reverse order. The manifest is renamed first, so that it lists every
        # file even if the process is killed between two renames.
        with contextlib.ExitStack() as stack:
            for name, content in (files | {MANIFEST_NAME: manifest.encode()}).items():
                with translate_write_errors(directory / name):
                    stack.enter_context(replace_atomically(directory / name)).write_bytes(content)
            for path in edited_paths:
                back_up_paths([path], on_message)
            for name in old_digests.keys() - files.keys():
                (directory / name).unlink(missing_ok=True)


def _read_manifest(directory: Path) -> dict[str, str]:
    """Return the recorded digest, or "", of each listed file that is still in `directory`."""
    manifest_path = directory / MANIFEST_NAME
    if not manifest_path.exists():
        return {}
    paths = [*directory.glob("*"), *directory.glob("*/*")]
    existing_names = {path.relative_to(directory).as_posix() for path in paths if path.is_file()}
    digests = {}
    for line in manifest_path.read_text(encoding="utf-8", errors="replace").splitlines():
        name, _, digest = line.partition("\t")
        if name in existing_names:
            digests[name] = digest
    return digests


def _find_user_files(
    directory: Path, old_digests: dict[str, str], new_digests: dict[str, str]
) -> tuple[list[Path], list[Path]]:
    """Return the output paths that no report wrote, and the report files edited since."""
    foreign_paths, edited_paths = [], []
    for name in old_digests | new_digests:
        path = directory / name
        if not is_occupied(path):
            continue
        digest = _compute_sha256(path.read_bytes()) if path.is_file() else None
        if digest is not None and digest == new_digests.get(name):
            continue
        if name not in old_digests:
            foreign_paths.append(path)
        elif old_digests[name] not in ("", digest):
            edited_paths.append(path)
    return foreign_paths, edited_paths


def _compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
