"""The trials of one search, sweep or final training.

Every change goes through this class: it is committed to `record.db`, and then published.
"""

import contextlib
import time
import uuid
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Protocol

from tuner.config.digests import compute_variant_digest
from tuner.config.ranges import Space
from tuner.config.recipe import Recipe
from tuner.core.epoch import EpochMetrics
from tuner.core.progress import Progress
from tuner.core.run import REPEAT_ROLE, WARM_START_ROLE
from tuner.core.state import TrialState
from tuner.core.trial import EvaluationRecord, Trial
from tuner.core.trial_logs import merge_logs
from tuner.hashing import compute_digest
from tuner.storage.checkpoint_storage import CHECKPOINT_FILE, CheckpointStorage
from tuner.storage.provenance import collect_provenance_tags
from tuner.storage.trial_storage import TrialStorage


class Projection(Protocol):
    """A read-only copy of the record, for users to browse. Publishing must not block."""

    @property
    def last_error(self) -> str | None:
        """Why updates are not arriving, while they are not."""

    def publish_trial(self, trial: Trial) -> None: ...

    def publish_search(
        self, progress: Progress, tags: dict[str, str], study_yaml: str, is_running: bool
    ) -> None: ...


class TrialRepository:
    """A trial in `deleted_keys` is left out of `trials`, and its number is not reused.

    `sibling_records` are the study's other `record.db` files, which may list a warm-start run that
    this one needs.
    """

    def __init__(
        self,
        storage: TrialStorage,
        checkpoints: CheckpointStorage,
        projection: Projection,
        stored_trials: Sequence[Trial] = (),
        deleted_keys: Collection[str] = (),
        sibling_records: Sequence[Path] = (),
    ) -> None:
        self.storage, self.checkpoints, self.projection = storage, checkpoints, projection
        self._sibling_records = sibling_records
        self._provenance_tags = collect_provenance_tags()
        self.trials: list[Trial] = []
        # By a digest of everything that determines their weights, which is their tag `order`.
        self.warm_start_trials: dict[str, Trial] = {}
        self.previously_failed_keys = {
            trial.key for trial in stored_trials if trial.state is TrialState.FAILED
        }
        self._next_numbers: dict[str, int] = {}
        for trial in stored_trials:
            self._reserve_number(trial)
            if trial.key not in deleted_keys:
                self._index_trial(trial)
        for trial in self.warm_start_trials.values():
            projection.publish_trial(trial)

    def get_next_number(self, objective: str) -> int:
        return self._next_numbers.get(objective, 0)

    def create_trial(
        self, role: str, name: str, recipe: Recipe, space: Space, tags: dict[str, str]
    ) -> Trial:
        trial = Trial(
            key=uuid.uuid4().hex,
            study=recipe.name,
            name=name,
            role=role,
            objective=recipe.objective,
            number=self.get_next_number(recipe.objective),
            recipe=recipe,
            values=recipe.values,
            start_time=time.time(),
            tags=tags | self._provenance_tags,
        )
        self.storage.create_trial(trial, space)
        self._reserve_number(trial)
        self._index_trial(trial)
        return trial

    def get_or_create_warm_start(self, recipe: Recipe, data_fingerprint: str) -> Trial | None:
        """The run whose weights `recipe` starts from, if it has a warm start."""
        pretraining = recipe.pretraining_recipe
        if not pretraining:
            return None
        variant = compute_variant_digest(pretraining, data_fingerprint)
        identity = compute_digest([variant, pretraining.seed])
        if identity not in self.warm_start_trials:
            name = f"shared network, seed {pretraining.seed}"
            trial = self.create_trial(WARM_START_ROLE, name, pretraining, {}, {"order": identity})
            checkpoint = self._read_sibling_checkpoint(identity)
            if checkpoint:
                self.checkpoints.write_file(trial.key, CHECKPOINT_FILE, checkpoint)
        return self.warm_start_trials[identity]

    def add_epochs(
        self, trial: Trial, epochs: Sequence[EpochMetrics], tags: dict[str, str]
    ) -> None:
        """Epochs that are trained again after a resume are already recorded, and are skipped."""
        for epoch in epochs:
            if epoch.number == trial.epoch_count + 1:
                self.storage.add_epoch(trial, epoch)
                trial.add_epoch(epoch)
        trial.tags |= tags
        self.projection.publish_trial(trial)

    def add_logs(self, trial: Trial, logs: dict[str, str]) -> None:
        """They are published with the trial's next change."""
        if logs:
            trial.logs = merge_logs(trial.logs, logs)
            self.storage.save_logs(trial)

    def set_state(
        self,
        trial: Trial,
        state: TrialState,
        reason: str | None = None,
        best_epoch: EpochMetrics | None = None,
    ) -> None:
        """An active state is not stored, since it does not outlive the process."""
        trial.set_state(state, reason, best_epoch)
        if not state.is_active:
            self.storage.save_outcome(trial)
        if state in (TrialState.PRUNED, TrialState.DIVERGED):
            self.checkpoints.delete_directory(trial.key)
        self.projection.publish_trial(trial)

    def set_evaluation(self, trial: Trial, evaluation: EvaluationRecord) -> None:
        self.storage.save_evaluation(trial, evaluation)
        trial.set_evaluation(evaluation)
        self.projection.publish_trial(trial)

    def interrupt_active_trials(self) -> None:
        for trial in [*self.trials, *self.warm_start_trials.values()]:
            if trial.state.is_active:
                self.set_state(trial, TrialState.INTERRUPTED)

    def _read_sibling_checkpoint(self, identity: str) -> bytes | None:
        for path in self._sibling_records:
            with contextlib.closing(TrialStorage(path)) as storage:
                key = storage.find_completed_warm_start(identity)
            if not key:
                continue
            content = CheckpointStorage.from_environment(path.parent).read_file(
                key, CHECKPOINT_FILE
            )
            if content:
                return content
        return None

    def _index_trial(self, trial: Trial) -> None:
        if trial.role == WARM_START_ROLE:
            self.warm_start_trials[trial.tags["order"]] = trial
        else:
            self.trials.append(trial)

    def _reserve_number(self, trial: Trial) -> None:
        if trial.role not in (WARM_START_ROLE, REPEAT_ROLE):
            next_number = max(self.get_next_number(trial.objective), trial.number + 1)
            self._next_numbers[trial.objective] = next_number
