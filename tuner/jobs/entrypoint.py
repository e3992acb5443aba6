"""The start of a job, on the head."""

import json
import os
import shutil
import tempfile
from pathlib import Path

from filelock import FileLock

from tuner.execution import ray_compat
from tuner.tracking.store import Store

# In the bundle: the command's arguments, the store on the head, and the overridden keys.
COMMAND_FILE = "order.json"
OVERRIDDEN_KEYS_VARIABLE = "OOD_TUNER_JOB_OVERRIDDEN_KEYS"


def get_overridden_keys() -> set[str]:
    """In a job, the keys of the `--set` options that `submit` applied before bundling."""
    return set(json.loads(os.environ.get(OVERRIDDEN_KEYS_VARIABLE, "[]")))


def install_bundle() -> list[str]:
    """Copy the bundle into the store, and return the command's arguments.

    Ray deletes a job's working directory, but later sweeps and final runs need its files.
    """
    bundle_directory = Path.cwd()
    request = json.loads((bundle_directory / COMMAND_FILE).read_bytes())
    os.chdir(Path.home())
    store = Store(request["store"])
    os.environ["OOD_TUNER_STORE"] = str(store.directory)
    os.environ[OVERRIDDEN_KEYS_VARIABLE] = json.dumps(request.get("overridden_keys", []))
    submitted_directory = store.directory / "submitted"
    store.create_directory(submitted_directory)
    with (
        FileLock(submitted_directory / "lock"),
        tempfile.TemporaryDirectory(dir=submitted_directory) as staging_directory,
    ):
        for source in bundle_directory.iterdir():
            destination = submitted_directory / source.name
            if source.is_dir() and not destination.exists():
                shutil.copytree(source, Path(staging_directory, source.name)).rename(destination)
    os.chdir(submitted_directory)
    ray_compat.clear_job_runtime_env()  # Workers get their data and code from the driver.
    return [str(argument) for argument in request["command"]]
