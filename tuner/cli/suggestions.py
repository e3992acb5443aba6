"""The "Next:" lines at the end of a command."""

import os
import shlex
import sys
from pathlib import Path

from tuner.jobs.events import is_job


def print_next_commands(*commands: list[str], store: Path | None = None) -> None:
    if is_job():
        return  # In a job, the paths would be those of the head node.
    store_arguments = ["--store", str(store)] if store else []
    print("\nNext:")
    for command in commands:
        print(f"  {shlex.join([_get_executable(), *command, *store_arguments])}")


def _get_executable() -> str:
    directory = Path(sys.argv[0]).absolute().parent
    return "ood-tuner" if str(directory) in os.get_exec_path() else sys.argv[0]
