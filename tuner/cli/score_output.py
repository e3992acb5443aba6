"""Writes the CSV of `score` atomically, and never over a file that `score` did not write."""

import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from tuner.atomic_io import replace_atomically
from tuner.errors import BadInput, translate_output_errors
from tuner.reports.output import back_up_paths
from tuner.reports.spreadsheet import to_csv
from tuner.workflows.scoring import COLUMNS


def check_output_path(path: Path) -> None:
    """Raise `BadInput` unless `path` is new, empty, a stream, or an earlier output of `score`."""
    if path.is_dir():
        raise BadInput(f"{path}: is a directory. Give -o the path of a CSV file.")
    if not path.is_file():
        return
    header = to_csv([COLUMNS]).encode()
    with path.open("rb") as file:
        first_line = file.readline(len(header))
    if first_line not in (b"", header):
        raise BadInput(
            f"{path}: not written by 'ood-tuner score', and would be lost. "
            "Name another file with -o."
        )


def write_scores(
    rows: Sequence[Mapping[str, object]], path: Path | None, on_message: Callable[[str], None]
) -> None:
    """Without a `path`, write to standard output."""
    text = to_csv([COLUMNS, *([row[column] for column in COLUMNS] for row in rows)])
    if path is None:
        with translate_output_errors("standard output"):
            sys.stdout.write(text)
            sys.stdout.flush()
        return
    # Another process may have created the file while the images were scored.
    check_output_path(path)
    content = text.encode(errors="surrogateescape")
    with translate_output_errors(path):
        if path.exists() and not path.is_file():
            path.write_bytes(content)  # A pipe or a device, such as /dev/stdout.
        else:
            _replace_file(path.resolve(), content, on_message)


def _replace_file(path: Path, content: bytes, on_message: Callable[[str], None]) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
        if not path.exists():
            return
        shutil.copymode(path, temporary_path)
        # The header shows that `score` wrote the file, but not that nobody edited it since.
        if path.read_bytes() not in (b"", content):
            back_up_paths([path], on_message)
