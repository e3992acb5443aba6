"""The plan of a search: each objective's trials, then repeats, then test evaluations."""

import time
from collections import defaultdict
from dataclasses import replace

from tuner.config import plugins
from tuner.config.objective_names import strip_label
from tuner.config.search import GRID_SAMPLER
from tuner.config.study import Study
from tuner.config.values import Value
from tuner.core.progress import HEARTBEAT_SECONDS, Progress
from tuner.core.repeats import link_repeats
from tuner.core.run import BASELINE, PUBLISHED_TAG, REPEAT_ROLE, REVISION_TAG
from tuner.core.selection import (
    Selection,
    get_best_accuracy,
    get_completed,
    get_pareto_front,
    select_best_epoch,
    select_winner,
)
from tuner.core.state import TrialState
from tuner.core.trial import Trial
from tuner.core.watcher import Watcher
from tuner.data.arrays import TestData, TrainingData
from tuner.hashing import compute_digest
from tuner.search import compatibility
from tuner.search.budget import TimeBudget
from tuner.search.grid import GridSampler, is_tried_grid_point
from tuner.search.paused_trials import PausedTrials
from tuner.search.plans.base import Plan, Task, needs_evaluation
from tuner.search.related_studies import RelatedValues
from tuner.search.repeats import RepeatQueue
from tuner.search.revisions import select_revisions
from tuner.search.samplers.base import Sampler
from tuner.search.samplers.policy import SAMPLER_TAG, select_sampler
from tuner.search.schedulers.base import Decision
from tuner.search.specs import create_specs
from tuner.storage.trial_repository import TrialRepository


class SearchPlan(Plan):
    def __init__(
        self,
        study: Study,
        training_data: TrainingData,
        test_data: TestData,
        repository: TrialRepository,
        watcher: Watcher,
        start_time: float | None = None,
        related_values: RelatedValues | None = None,
    ) -> None:
        """`start_time` is when `search.budget` began, on the clock of `time.monotonic`."""
        self.repository, self.resources = repository, study.resources
        self.datasets = [training_data, test_data]
        self._study, self._watcher = study, watcher
        self._related_values = related_values or {}
        self._training_data, self._test_data = training_data, test_data
        self._check_identity()
        stored_specs = select_revisions(study, training_data, repository, watcher.on_message)
        revisions = {spec.objective: spec.revision for spec in stored_specs}
        # Of each objective's current revision, without repeats.
        self._trials: dict[str, list[Trial]] = defaultdict(list)
        for trial in repository.trials:
            if trial.role == "trial" and trial.revision == revisions.get(trial.objective, 1):
                self._trials[trial.objective].append(trial)
        link_repeats(repository.trials)
        self._repeats = RepeatQueue(study.search.repeats, self._trials, repository)
        self._specs = create_specs(
            study, training_data, test_data, stored_specs, self._trials, watcher.on_message
        )
        self._save_specs()
        # A plugin objective may have been removed from the study, and its code with it.
        known_objectives = plugins.list_objective_names(study)
        self._loaded_objectives = [
            name for name in self._specs if strip_label(name) in known_objectives
        ]
        self._budget = None
        if study.search.budget_seconds:
            deadline = (start_time or time.monotonic()) + study.search.budget_seconds
            self._budget = TimeBudget(deadline, self._specs, self._trials)
        self._paused = PausedTrials(self._specs, self._trials, self._is_out_of_time)
        self._paused.trials += [
            trial
            for name, spec in self._specs.items()
            if name in study.objectives or name == BASELINE
            for trial in self._trials[name][: spec.trial_count]
            if not trial.state.is_final
        ]
        self._pareto_fronts = {name: get_pareto_front(self._trials[name]) for name in self._specs}
        self._evaluation_requested: set[Trial] = set()
        self.publish_search(is_running=self.count_remaining_tasks() > 0)
        self._resume_stored_trials()

    def count_remaining_tasks(self) -> int:
        unsampled_count = sum(map(self._count_unsampled_trials, self._specs))
        task_count = unsampled_count + len(self._paused.trials)
        return task_count or self._count_remaining_repeats() or len(self._get_trials_to_evaluate())

    def get_next_task(self) -> Task | None:
        self._prune_paused_trials()
        if resumed_trial := self._paused.take_trial(Decision.CONTINUE):
            return Task(resumed_trial, self._training_data)
        open_objectives = {name for name in self._specs if self._count_unsampled_trials(name)}
        # Round robin, so that concurrent trials seldom belong to one sampler.
        for name in sorted(self._specs, key=lambda name: len(self._trials[name])):
            if name in open_objectives and (new_trial := self._sample_trial(name)):
                return Task(new_trial, self._training_data)
        if deferred_trial := self._paused.take_trial(Decision.DEFER):
            return Task(deferred_trial, self._training_data)
        # A winner is final once its objective's trials and the baseline's have all ended.
        active_trials = [trial for trial in self.repository.trials if trial.state.is_active]
        open_objectives |= {trial.objective for trial in active_trials if trial.role == "trial"}
        if BASELINE in open_objectives:
            open_objectives = set(self._specs)
        if repeat := self._take_repeat(open_objectives):
            return Task(repeat, self._training_data)
        open_objectives |= {trial.objective for trial in active_trials if trial.state.is_active}
        for trial in self._get_trials_to_evaluate():
            if trial.is_published or trial.objective not in open_objectives:
                self._evaluation_requested.add(trial)
                return Task(trial, self._training_data, self._test_data)
        return None

    def get_speculative_task(self) -> Task | None:
        trial = self._paused.take_speculative_trial()
        return Task(trial, self._training_data, is_speculative=True) if trial else None

    def should_evict(self, speculative_trial: Trial) -> bool:
        return self._paused.should_evict(speculative_trial)

    def get_progress(self) -> Progress:
        runs = [trial for trials in self._trials.values() for trial in trials]
        runs += self.repository.warm_start_trials.values()
        return Progress.from_search(self._study.name, self._specs.values(), runs)

    def get_rungs(self, trial: Trial) -> frozenset[int]:
        if trial.role == REPEAT_ROLE:
            return frozenset()
        # If epochs are searched, a short trial's rung may be scaled onto its last epoch.
        return frozenset(self._paused.get_rungs(trial)) - {trial.recipe.training.own_stage.epochs}

    def should_pause(self, trial: Trial) -> bool:
        return self._paused.should_pause(trial, self.worker_count)

    def is_failure_tolerable(self, trial: Trial) -> bool:
        has_completed_peer = bool(get_completed(self._trials[trial.objective]))
        return trial.state is TrialState.FAILED and has_completed_peer

    def on_trial_pause(self, trial: Trial) -> None:
        self._paused.trials.append(trial)

    def on_trial_end(self, trial: Trial) -> None:
        if trial.state is not TrialState.COMPLETED:
            return
        self.repository.storage.save_standings(self.get_progress().objectives)
        if trial.role == REPEAT_ROLE:
            self.repository.checkpoints.delete_directory(trial.key)
            return
        candidates = [*self._pareto_fronts[trial.objective], trial]
        self._pareto_fronts[trial.objective] = get_pareto_front(candidates)
        for candidate in candidates:
            if not self._needs_checkpoint(candidate):
                self.repository.checkpoints.delete_directory(candidate.key)

    def on_tick(self) -> None:
        self._apply_budget()
        if time.monotonic() - self._last_publish_time >= HEARTBEAT_SECONDS:
            self.publish_search(is_running=True)

    def publish_search(self, is_running: bool) -> None:
        self._last_publish_time = time.monotonic()
        tags = {
            "in_distribution": self._study.data.in_distribution.label,
            "data": self._training_data.fingerprint,
        }
        study_yaml = self._study.to_yaml()
        progress = self.get_progress()
        self.repository.projection.publish_search(progress, tags, study_yaml, is_running)
        self.repository.storage.save_standings(progress.objectives)

    def _check_identity(self) -> None:
        storage = self.repository.storage
        identity = compatibility.get_study_identity(self._study, self._training_data)
        if self.repository.trials:
            compatibility.check_identity(storage.attributes["identity"], identity, self._study.name)
        else:
            storage.set_attribute("identity", identity)
            storage.set_attribute("accuracy_metric", "balanced")
        self.uses_format_1_metrics = "accuracy_metric" not in storage.attributes

    def _save_specs(self) -> None:
        stored_specs = [spec.serialize() for spec in self._specs.values()]
        self.repository.storage.set_attribute("goals", stored_specs)

    def _resume_stored_trials(self) -> None:
        repository = self.repository
        checkpoint_keys = repository.checkpoints.list_keys()
        current_trials = {trial for trials in self._trials.values() for trial in trials}
        for trial in repository.trials:
            is_current = trial in current_trials
            if is_current and trial.objective in self._loaded_objectives:
                # An equal recipe, except for paths, test sets and resources, which may change.
                recipe = self._study.create_recipe(trial.objective, trial.values)
                # The study file cannot state the score of an objective that it no longer has.
                score = self._specs[trial.objective].score
                trial.recipe = recipe.model_copy(update={"score": score})
            if trial in self._paused.trials:
                repository.set_state(trial, TrialState.WAITING)
            else:
                repository.projection.publish_trial(trial)
            if is_current and trial.key in checkpoint_keys and not self._needs_checkpoint(trial):
                repository.checkpoints.delete_directory(trial.key)  # A killed command left it.
        if current_trials:
            ended_count = sum(trial.state.is_final for trial in current_trials)
            name = self._study.name
            self._watcher.on_message(f"'{name}' has {ended_count} ended trials on record.")
        if self.uses_format_1_metrics and self.count_remaining_tasks():
            self._watcher.on_message(
                "Release 0.1.0 began this search, so it keeps that release's selection rules and "
                "unbalanced accuracy. For the current rules, start a new study with --set name=…"
            )

    def _needs_checkpoint(self, trial: Trial) -> bool:
        if not trial.state.is_final or trial.is_published:
            return True
        if trial in self._pareto_fronts[trial.objective]:
            return True
        selection = self._select_winner(trial.objective)
        return trial in self._repeats.select_trials(trial.objective, selection)

    def _count_remaining_repeats(self) -> int:
        return len(self._repeats.runs) + sum(
            self._repeats.count_unqueued_runs(name, self._select_winner(name))
            for name in self._study.objectives
        )

    def _take_repeat(self, open_objectives: set[str]) -> Trial | None:
        """One that would end after `search.budget` is left for the next command."""
        for name in self._study.objectives:
            if name not in open_objectives:
                for run in self._repeats.queue_runs(name, self._select_winner(name)):
                    self.repository.set_state(run, TrialState.WAITING)
        while self._repeats.runs:
            run = self._repeats.runs.pop(0)
            if not self._budget or self._budget.can_complete(run):
                return run
            self.repository.set_state(run, TrialState.INTERRUPTED)
        return None

    def _count_unsampled_trials(self, objective: str) -> int:
        return max(0, self._specs[objective].trial_count - len(self._trials[objective]))

    def _apply_budget(self) -> None:
        """Once every planned trial exists the plan is final, since the finalists then train."""
        if not self._budget or not any(map(self._count_unsampled_trials, self._specs)):
            return
        for name, planned in self._budget.plan_specs(self.worker_count).items():
            self._specs[name] = replace(
                self._specs[name],
                trial_count=planned.trial_count,
                epoch_budget=planned.epoch_budget,
            )
        self._save_specs()

    def _is_out_of_time(self, trial: Trial) -> bool:
        """An objective with no winner continues even after the deadline."""
        if not self._budget or not trial.history or trial.is_published:
            return False
        if self._budget.can_complete(trial):
            return False
        return self._select_winner(trial.objective).winner is not None

    def _prune_paused_trials(self) -> None:
        """Pruning one trial can decide another's rank, so each is decided anew."""
        while trial := self._paused.take_trial(Decision.STOP):
            uses_outliers = plugins.get_objective(trial.objective).uses_outliers
            best_epoch = select_best_epoch(trial.history, uses_outliers)
            self.repository.set_state(trial, TrialState.PRUNED, best_epoch=best_epoch)
            self._watcher.on_trial_end(trial)

    def _sample_trial(self, objective: str) -> Trial | None:
        """None means that the sampler must wait for a running trial."""
        spec, peers = self._specs[objective], self._trials[objective]
        number, tags = self.repository.get_next_number(objective), {}
        if peers:
            sampler = self._select_sampler(objective)
            if not sampler:
                return None
            values = self._suggest_values(sampler, objective, number)
            if is_tried_grid_point(values, spec.space, peers):
                sampler = GridSampler()
                values = self._suggest_values(sampler, objective, number)
            tags[SAMPLER_TAG] = sampler.name
        else:
            values = self._study.get_published_values(objective)
            is_exact = values == self._study.get_unclipped_values(objective, spec.space)
            tags[PUBLISHED_TAG] = "true" if is_exact else "clipped"
        if spec.revision > 1:
            tags[REVISION_TAG] = str(spec.revision)
        if spec.searched_space != spec.space:
            self._specs[objective] = replace(spec, searched_space=spec.space)
            self._save_specs()
        recipe = self._study.create_recipe(objective, values)
        name = f"{objective}-{number:03}"
        peers.append(self.repository.create_trial("trial", name, recipe, spec.space, tags))
        return peers[-1]

    def _select_sampler(self, objective: str) -> Sampler | None:
        if self._study.search.sampler == GRID_SAMPLER:
            return GridSampler()
        return select_sampler(
            self._study.search.sampler,
            self._specs[objective],
            self._trials[objective],
            self._trials[BASELINE],
            self._related_values.get(objective, ()),
        )

    def _suggest_values(self, sampler: Sampler, objective: str, number: int) -> dict[str, Value]:
        # The seed differs for each trial, or a resumed search would repeat its suggestions.
        seed = int(compute_digest((self._study.search.seed, objective, number)), 16) % 2**32
        accuracy_floor = self._select_winner(objective).accuracy_floor
        space = self._specs[objective].space
        return sampler.suggest_values(space, self._trials[objective], accuracy_floor, seed)

    def _select_winner(self, objective: str) -> Selection[Trial]:
        baseline_accuracy = get_best_accuracy(self._trials[BASELINE])
        min_accuracy = self._study.search.min_accuracy
        return select_winner(self._trials[objective], baseline_accuracy, min_accuracy)

    def _get_trials_to_evaluate(self) -> list[Trial]:
        """Each winner, and the trial with the published values for a report to compare it with."""
        candidates = []
        for name in self._loaded_objectives:
            candidates.append(self._select_winner(name).winner)
            candidates += [each for each in get_completed(self._trials[name]) if each.is_published]
        return [
            trial
            for trial in dict.fromkeys(candidates)
            if trial
            and trial not in self._evaluation_requested
            and needs_evaluation(trial, self._test_data)
        ]
