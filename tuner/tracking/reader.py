"""Reads studies back from MLflow."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from tuner.config.recipe import Recipe
from tuner.core.progress import Progress
from tuner.core.repeats import link_repeats
from tuner.core.run import REPEAT_ROLE, Run
from tuner.core.search_spec import SearchSpec
from tuner.errors import BadInput, Unfinished, format_choices
from tuner.redaction import format_one_line
from tuner.tracking.experiments import (
    STUDY_TAG,
    find_experiment,
    iterate_experiments,
    iterate_runs,
)
from tuner.tracking.heartbeat import HEARTBEAT_TAGS, Heartbeat, has_expired
from tuner.tracking.schema import FORMAT_TAG, parse_run
from tuner.tracking.store import Store, translate_mlflow_errors

if TYPE_CHECKING:
    from mlflow import entities

NO_SPACE_MESSAGE = "No space left on device"


@dataclass(frozen=True)
class TrackedStudy:
    """`specs` and `parent_runs` are by objective. `runs` has no parent runs and no deleted runs."""

    store: Store
    name: str
    experiment_id: str
    specs: dict[str, SearchSpec]
    parent_runs: dict[str, Run]
    runs: list[Run]
    experiment_tags: dict[str, str] = field(default_factory=dict)
    # The trials, repeats and sweep runs of earlier revisions, which are not in `runs`.
    superseded_runs: list[Run] = field(default_factory=list)

    def get_runs(self, role: str) -> list[Run]:
        return [run for run in self.runs if run.role == role]

    @cached_property
    def progress(self) -> Progress:
        """The progress of the search."""
        heartbeat_times = [float(run.tags.get("heartbeat", 0)) for run in self.parent_runs.values()]
        is_abandoned = self._is_abandoned("search", max(heartbeat_times, default=0))
        return Progress.from_search(self.name, self.specs.values(), self.runs, is_abandoned)

    @cached_property
    def fixed_progress(self) -> dict[str, Progress]:
        """The progress of an unfinished `train` (key `final`) and `sweep` (key `sweep`)."""
        progress: dict[str, Progress] = {}
        for role, tag in HEARTBEAT_TAGS.items():
            if not self.experiment_tags.get(tag):
                continue
            heartbeat = Heartbeat.deserialize(self.experiment_tags[tag])
            is_abandoned = self._is_abandoned(role, heartbeat.time)
            progress[role] = heartbeat.create_progress(self.name, role, self.runs, is_abandoned)
        return progress

    def download_artifact(self, run: Run, artifact: str, directory: Path) -> Path:
        return download_artifact(self.store, str(run.run_id), artifact, directory)

    def load_recipe(self, run: Run) -> Recipe:
        with tempfile.TemporaryDirectory() as directory:
            path = self.download_artifact(run, "recipe.yaml", Path(directory))
            stored = yaml.safe_load(path.read_bytes())
        return Recipe.model_validate(stored | {"source_run": run.run_id})

    def _is_abandoned(self, workflow: str, heartbeat_time: float) -> bool:
        original_name = self.experiment_tags.get(STUDY_TAG, self.name)
        return self.store.is_abandoned(original_name, workflow, default=has_expired(heartbeat_time))


def download_artifact(store: Store, run_id: str, artifact: str, directory: Path) -> Path:
    with translate_mlflow_errors(store):
        from mlflow.exceptions import MlflowException

        try:
            return Path(store.client.download_artifacts(run_id, artifact, str(directory)))
        except (MlflowException, OSError) as error:
            # MLflow hides this cause in a chained error, or after long paths.
            is_disk_full = NO_SPACE_MESSAGE in f"{error} {error.__cause__}"
            cause = NO_SPACE_MESSAGE if is_disk_full else format_one_line(error)
            raise Unfinished(
                f"cannot download artifact '{artifact}' of run {run_id} to {directory}: {cause}"
            ) from None


def list_study_names(store: Store) -> list[str]:
    if not store.exists:
        return []
    experiments = store.call_mlflow(lambda: list(iterate_experiments(store)))
    return sorted(experiment.name for experiment in experiments)


def read_study(store: Store, name: str) -> TrackedStudy:
    """`name` is the experiment's current name, or the one that it had before it was renamed."""
    experiment = None
    if store.exists:
        experiment = store.call_mlflow(lambda: find_experiment(store, name))
    if not (
        experiment and experiment.lifecycle_stage == "active" and FORMAT_TAG in experiment.tags
    ):
        raise _create_missing_study_error(store, name)
    experiment_id = experiment.experiment_id
    mlflow_runs = store.call_mlflow(lambda: list(iterate_runs(store, experiment_id)))
    return parse_study_runs(store, name, experiment_id, experiment.tags, mlflow_runs)


def parse_study_runs(
    store: Store,
    name: str,
    experiment_id: str,
    experiment_tags: dict[str, str],
    mlflow_runs: Iterable["entities.Run"],
) -> TrackedStudy:
    """This neither calls nor imports MLflow."""
    active_runs: list[Run] = []
    deleted_runs: list[Run] = []
    for mlflow_run in mlflow_runs:
        destination = active_runs if mlflow_run.info.lifecycle_stage == "active" else deleted_runs
        destination.append(parse_run(name, mlflow_run))
    parent_runs = _select_parent_runs(active_runs, deleted_runs)
    specs = {objective: SearchSpec.deserialize(run.tags) for objective, run in parent_runs.items()}
    superseded_runs = _select_superseded_runs(active_runs, specs)
    excluded_runs = set(superseded_runs)
    runs = [run for run in active_runs if run.role != "search" and run not in excluded_runs]
    link_repeats(runs)
    return TrackedStudy(
        store, name, experiment_id, specs, parent_runs, runs, experiment_tags, superseded_runs
    )


def _select_superseded_runs(runs: list[Run], specs: dict[str, SearchSpec]) -> list[Run]:
    searched_runs = [
        run
        for run in runs
        if run.role in ("trial", REPEAT_ROLE)
        and run.objective in specs
        and not specs[run.objective].has_run(run)
    ]
    run_ids = {run.run_id for run in searched_runs}
    sweep_runs = [
        run for run in runs if run.role == "sweep" and run.tags.get("source_run", "") in run_ids
    ]
    return searched_runs + sweep_runs


def _select_parent_runs(active_runs: list[Run], deleted_runs: list[Run]) -> dict[str, Run]:
    """A deleted parent run still describes its remaining trials, unless it has been replaced."""
    searched_objectives = {run.objective for run in active_runs if run.role == "trial"}
    candidates = [run for run in deleted_runs if run.objective in searched_objectives] + active_runs
    parent_runs = {run.objective: run for run in candidates if run.role == "search"}
    return dict(sorted(parent_runs.items(), key=lambda item: item[1].number))


def _create_missing_study_error(store: Store, name: str) -> BadInput:
    names = list_study_names(store)
    hint = format_choices(name, names) if names else "It has none yet: run 'ood-tuner search'."
    return BadInput(f"no study '{name}' in {store}. {hint}")
