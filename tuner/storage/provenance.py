"""The library versions and the git commit that a new trial records as tags."""

import json
import os
import platform
import subprocess
from importlib.metadata import PackageNotFoundError, version

LIBRARIES = ("ood-tuner", "torch", "torchvision", "timm", "numpy", "ray", "optuna", "mlflow")
# It prints no remote URL and no file contents, runs no hook and writes nothing.
GIT_STATUS_COMMAND = (
    *("git", "-c", "core.fsmonitor=false", "--no-optional-locks", "status"),
    *("--porcelain=v2", "--branch", "--untracked-files=no"),
)
GIT_TIMEOUT_SECONDS = 5
# In a job, the result of `read_git_tags` on the machine that submitted it, as JSON.
GIT_TAGS_VARIABLE = "OOD_TUNER_JOB_GIT_TAGS"


def collect_provenance_tags() -> dict[str, str]:
    if GIT_TAGS_VARIABLE in os.environ:
        return _get_version_tags() | dict(json.loads(os.environ[GIT_TAGS_VARIABLE]))
    return _get_version_tags() | read_git_tags()


def _get_version_tags() -> dict[str, str]:
    tags = {"version.python": platform.python_version()}
    for library in LIBRARIES:
        try:
            tags[f"version.{library}"] = version(library)
        except PackageNotFoundError:  # It runs from a source tree, as in a submitted job.
            continue
    return tags


def read_git_tags() -> dict[str, str]:
    """Of the working directory's repository. Empty without git, a repository or a commit."""
    try:
        process = subprocess.run(
            GIT_STATUS_COMMAND, capture_output=True, check=True, timeout=GIT_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return {}
    lines = process.stdout.decode(errors="replace").splitlines()
    header_lines = [line for line in lines if line.startswith("# ")]
    headers = dict(line.removeprefix("# ").split(" ", 1) for line in header_lines)
    if headers["branch.oid"] == "(initial)":
        return {}
    has_changes = len(lines) > len(header_lines)
    return {
        "mlflow.source.git.commit": headers["branch.oid"],
        "mlflow.source.git.branch": headers["branch.head"],
        "mlflow.source.git.dirty": str(has_changes).lower(),
    }
