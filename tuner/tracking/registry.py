"""Runs' models as versions in MLflow's model registry."""

import itertools
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from tuner.core.run import Run
from tuner.errors import BadInput
from tuner.tracking.store import Store

if TYPE_CHECKING:
    from mlflow.entities.model_registry import ModelVersion

MODEL_NAME_PATTERN = re.compile(r"\w[\w.-]{0,199}")
RESERVED_ALIAS_PATTERN = re.compile(r"latest|v\d+", re.IGNORECASE)
RUN_IDS_PER_QUERY = 100


def check_model_name(name: str) -> None:
    if not MODEL_NAME_PATTERN.fullmatch(name):
        raise BadInput(
            "--register: NAME must have 1 to 200 letters, digits, '_', '-' or '.', and must not "
            "start with '-' or '.'."
        )


def register_model(store: Store, name: str, label: str, run: Run) -> tuple[int, str]:
    """Return the version of `name` that has the run's model, and the alias made of `label`.

    A run that already has a version of `name` gets no second one.
    """
    alias = re.sub(r"[^\w-]", "-", label)
    if RESERVED_ALIAS_PATTERN.fullmatch(alias):
        alias += "-model"

    def attempt_registration() -> int:
        version = _get_or_create_version(store, name, run).version
        store.client.set_registered_model_alias(name, alias, version)
        return int(version)

    return store.call_mlflow(attempt_registration), alias


def list_model_versions(store: Store, run_ids: Iterable[str]) -> list["ModelVersion"]:
    versions: list[ModelVersion] = []
    for batch in itertools.batched(run_ids, RUN_IDS_PER_QUERY):
        quoted_ids = ", ".join(f"'{run_id}'" for run_id in batch)
        versions += store.client.search_model_versions(f"run_id IN ({quoted_ids})")
    return versions


def _get_or_create_version(store: Store, name: str, run: Run) -> "ModelVersion":
    from mlflow.exceptions import MlflowException

    client, run_id = store.client, str(run.run_id)
    for version in list_model_versions(store, [run_id]):
        if version.name == name:
            return version
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    source = f"{client.get_run(run_id).info.artifact_uri}/model"
    tags = {"study": run.study, "objective": run.objective, "run_name": run.name}
    return client.create_model_version(name, source, run_id, tags)
