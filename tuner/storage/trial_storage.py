"""`record.db`: Optuna's SQLite storage, with one Optuna study for each objective and revision.

Each change is one transaction. A failed or interrupted trial stays RUNNING in Optuna's terms, since
Optuna allows no change to a finished trial and the next command retries it.
"""

import contextlib
import sqlite3
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.storages import RDBStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, create_trial
from optuna.trial import TrialState as OptunaState
from sqlalchemy.exc import DatabaseError

from tuner.config.metrics import METRICS
from tuner.config.ranges import Space, parse_domain, to_optuna_distributions
from tuner.core.epoch import EpochMetrics, deserialize_epoch, serialize_epoch
from tuner.core.progress import ObjectiveProgress
from tuner.core.run import REPEAT_ROLE, WARM_START_ROLE
from tuner.core.selection import get_completed
from tuner.core.state import TrialState
from tuner.core.trial import EvaluationRecord, Trial
from tuner.errors import BadInput, Unfinished
from tuner.storage import optuna_tables, trial_format
from tuner.storage.optuna_tables import Standing
from tuner.storage.sqlite import (
    ENGINE_OPTIONS,
    create_database_atomically,
    get_sqlite_uri,
    is_corruption_error,
)

RECORD_FILE = "record.db"
FORMAT_VERSION = 1
OPTUNA_STATES = {
    TrialState.COMPLETED: OptunaState.COMPLETE,
    TrialState.PRUNED: OptunaState.PRUNED,
    TrialState.DIVERGED: OptunaState.FAIL,
}
# An Optuna study with no trials, whose user attributes describe the whole record.
ATTRIBUTES_STUDY = "_notes"


@contextlib.contextmanager
def translate_storage_errors(path: Path) -> Iterator[None]:
    """Turn a damaged database at `path`, or a full or failing disk under it, into one message."""
    try:
        yield
    except (optuna.exceptions.StorageInternalError, DatabaseError) as error:
        database_error = error if isinstance(error, DatabaseError) else error.__cause__
        cause = getattr(database_error, "orig", database_error)
        if not isinstance(cause, sqlite3.Error):
            raise
        if is_corruption_error(cause):
            raise _create_damage_error(path, cause) from None
        raise Unfinished(
            f"could not write to {path}: {cause}. What was saved is intact, and the same command "
            "resumes once the disk is writable and has free space."
        ) from None


def read_data_fingerprint(path: Path) -> str | None:
    """The fingerprint of the training data of the search that is recorded at `path`, if any."""
    if not path.exists():
        return None
    with contextlib.closing(TrialStorage(path)) as storage:
        fingerprint: str | None = storage.attributes.get("identity", {}).get("data")
    return fingerprint


class TrialStorage:
    def __init__(self, path: Path) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with create_database_atomically(path) as temporary_path:
            if temporary_path:
                _initialize_database(temporary_path)
        if not path.stat().st_size:  # SQLite would take it for a new database.
            raise _create_damage_error(path, "it is empty")
        with translate_storage_errors(path):
            self._storage = RDBStorage(get_sqlite_uri(path), engine_kwargs=ENGINE_OPTIONS)
            self._study_ids = {
                study.study_name: self._storage.get_study_id_from_name(study.study_name)
                for study in self._storage.get_all_studies()
            }
        if ATTRIBUTES_STUDY not in self._study_ids:
            raise _create_damage_error(path, "its tables are missing")
        self.attributes = self._storage.get_study_user_attrs(self._study_ids[ATTRIBUTES_STUDY])
        if self.attributes["format"] != FORMAT_VERSION:
            raise BadInput(f"{path} was written by a later release. Upgrade ood-tuner.")
        # The Optuna study and trial number of each trial key, and the ids looked up from those.
        self._locations: dict[str, tuple[int, int]] = {}
        self._trial_ids: dict[str, int] = {}
        # By the name of their Optuna study: every trial, and each parameter's latest distribution.
        self._trials: dict[str, list[Trial]] = defaultdict(list)
        self._distributions: dict[str, dict[str, BaseDistribution]] = defaultdict(dict)
        self._standings: dict[Trial, Standing] = {}

    def close(self) -> None:
        _close_storage(self._storage)

    def set_attribute(self, name: str, value: Any) -> None:
        self._storage.set_study_user_attr(self._study_ids[ATTRIBUTES_STUDY], name, value)
        self.attributes[name] = value

    def load_trials(self) -> list[Trial]:
        """A trial with no stored outcome is INTERRUPTED: its process was killed."""
        trials = []
        self._trials.clear()
        for name, study_id in self._study_ids.items():
            for frozen in self._storage.get_all_trials(study_id, deepcopy=False):
                trial = self._deserialize_trial(frozen)
                self._locations[trial.key] = study_id, frozen.number
                if frozen.state == OptunaState.RUNNING:
                    self._sync_optuna_state(trial)  # A kill can separate it from the outcome.
                trials.append(trial)
                self._trials[name].append(trial)
                self._distributions[name] |= frozen.distributions
        return trials

    def get_trial_keys(self) -> set[str]:
        """Of the trials that this object has loaded or created."""
        return self._locations.keys() | self._trial_ids.keys()

    def find_completed_warm_start(self, identity: str) -> str | None:
        """Return that run's key. This only reads, so another process may be using the record."""
        if WARM_START_ROLE not in self._study_ids:
            return None
        study_id = self._study_ids[WARM_START_ROLE]
        for frozen in self._storage.get_all_trials(study_id, states=[OptunaState.COMPLETE]):
            stored = frozen.user_attrs["trial"]
            if stored["tags"]["order"] == identity:
                return str(stored["key"])
        return None

    def create_trial(self, trial: Trial, space: Space) -> None:
        name = _get_study_name(trial)
        if name not in self._study_ids:
            is_minimized = METRICS[trial.metric].is_minimized
            direction = StudyDirection.MINIMIZE if is_minimized else StudyDirection.MAXIMIZE
            self._study_ids[name] = self._storage.create_new_study([direction], name)
        distributions = to_optuna_distributions(space)
        self._update_distributions(name, space, distributions)
        frozen = create_trial(
            state=OptunaState.RUNNING,
            params={parameter: trial.values[parameter] for parameter in distributions},
            distributions=distributions,
            user_attrs={"name": trial.name, "trial": trial_format.serialize_trial(trial)},
        )
        self._trial_ids[trial.key] = self._storage.create_new_trial(self._study_ids[name], frozen)
        self._trials[name].append(trial)

    def add_epoch(self, trial: Trial, epoch: EpochMetrics) -> None:
        trial_id, name = self._get_trial_id(trial), f"epoch {epoch.number}"
        value = METRICS[trial.metric].convert_utility(epoch.utility)
        self._storage.set_trial_intermediate_value(trial_id, epoch.number, value)
        self._storage.set_trial_user_attr(trial_id, name, serialize_epoch(epoch))

    def save_logs(self, trial: Trial) -> None:
        self._storage.set_trial_user_attr(self._get_trial_id(trial), "logs", trial.logs)

    def save_outcome(self, trial: Trial) -> None:
        outcome = trial_format.serialize_outcome(trial)
        self._storage.set_trial_user_attr(self._get_trial_id(trial), "end", outcome)
        self._sync_optuna_state(trial)

    def save_standings(self, objectives: Iterable[ObjectiveProgress]) -> None:
        """Make Optuna's constraints and best trials follow the accuracy floors and the winners."""
        standings: dict[Trial, Standing] = {}
        for objective in objectives:
            standings |= self._compute_standings(objective)
        changes = {
            self._get_trial_id(trial): standing
            for trial, standing in standings.items()
            if self._standings.get(trial) != standing
        }
        if changes:
            optuna_tables.write_standings(self._storage.engine, changes)
        self._standings = standings

    def save_evaluation(self, trial: Trial, evaluation: EvaluationRecord) -> None:
        # Not a trial attribute, because the trial is finished in Optuna by now.
        self.set_attribute(f"scoring {trial.key}", trial_format.serialize_evaluation(evaluation))
        if self.attributes.get(f"invalid scoring {trial.key}"):
            self.set_attribute(f"invalid scoring {trial.key}", False)

    def invalidate_evaluation(self, trial: Trial) -> None:
        """The metrics stay in the file, but are not loaded until the trial is evaluated again."""
        self.set_attribute(f"invalid scoring {trial.key}", True)
        trial.clear_evaluation()

    def _compute_standings(self, objective: ObjectiveProgress) -> dict[Trial, Standing]:
        """This includes the trials that the user deleted in MLflow, which cannot win either."""
        assert objective.selection
        floor, winner = objective.selection.accuracy_floor, objective.winner
        name = _format_study_name(objective.spec.objective, objective.spec.revision)
        standings = {}
        for trial in get_completed(self._trials[name]):
            is_passed_over = False
            if winner and trial is not winner:
                is_passed_over = trial.utility >= winner.utility
            standings[trial] = Standing(floor - trial.accuracy, is_passed_over)
        return standings

    def _update_distributions(
        self, study_name: str, space: Space, distributions: dict[str, BaseDistribution]
    ) -> None:
        for name, distribution in distributions.items():
            if self._distributions[study_name].setdefault(name, distribution) == distribution:
                continue
            values = {
                self._get_trial_id(trial): trial.values[name]
                for trial in self._trials[study_name]
                if name in trial.values and space[name].contains(parse_domain(trial.values[name]))
            }
            engine, study_id = self._storage.engine, self._study_ids[study_name]
            optuna_tables.replace_distribution(engine, study_id, name, distribution, values)
            self._distributions[study_name][name] = distribution

    def _get_trial_id(self, trial: Trial) -> int:
        if trial.key not in self._trial_ids:
            study_id, number = self._locations[trial.key]
            trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, number)
            self._trial_ids[trial.key] = trial_id
        return self._trial_ids[trial.key]

    def _sync_optuna_state(self, trial: Trial) -> None:
        if not trial.state.is_final:
            return
        trial_id, values = self._get_trial_id(trial), None
        if trial.state is not TrialState.DIVERGED:
            values = [trial.metric_value]
            self._storage.set_trial_user_attr(trial_id, "val_accuracy", trial.accuracy)
        self._storage.set_trial_state_values(trial_id, OPTUNA_STATES[trial.state], values)

    def _deserialize_trial(self, frozen: FrozenTrial) -> Trial:
        attributes = frozen.user_attrs
        trial = trial_format.deserialize_trial(attributes["trial"])
        trial.logs = attributes.get("logs", {})
        while stored_epoch := attributes.get(f"epoch {trial.epoch_count + 1}"):
            trial.add_epoch(deserialize_epoch(stored_epoch))
        if "end" in attributes:
            trial_format.apply_outcome(trial, attributes["end"])
        else:
            end_time = trial.history[-1].end_time if trial.history else trial.start_time
            trial.set_state(TrialState.INTERRUPTED, end_time=end_time)
        stored_evaluation = self.attributes.get(f"scoring {trial.key}")
        if stored_evaluation and not self.attributes.get(f"invalid scoring {trial.key}"):
            trial.set_evaluation(trial_format.deserialize_evaluation(stored_evaluation))
        return trial


def _get_study_name(trial: Trial) -> str:
    if trial.role == WARM_START_ROLE:
        return WARM_START_ROLE
    name = _format_study_name(trial.objective, trial.revision)
    return f"{name} (repeats)" if trial.role == REPEAT_ROLE else name


def _format_study_name(objective: str, revision: int) -> str:
    return objective if revision == 1 else f"{objective} (revision {revision})"


def _initialize_database(path: Path) -> None:
    storage = RDBStorage(get_sqlite_uri(path))
    study_id = storage.create_new_study([StudyDirection.MAXIMIZE], ATTRIBUTES_STUDY)
    storage.set_study_user_attr(study_id, "format", FORMAT_VERSION)
    storage.set_study_user_attr(study_id, "id", uuid.uuid4().hex)
    _close_storage(storage)


def _close_storage(storage: RDBStorage) -> None:
    storage.remove_session()
    storage.engine.dispose()


def _create_damage_error(path: Path, cause: object) -> BadInput:
    return BadInput(
        f"{path} is damaged ({cause}). Restore it from a backup, or start a new study with "
        "--set name=…. The runs that are in MLflow can still be exported and reported."
    )
