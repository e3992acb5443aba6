"""`search.repeats`: each objective's top trials, trained with further seeds."""

from collections.abc import Collection, Mapping, Sequence

from tuner.config.search import Repeats
from tuner.core.run import REPEAT_ROLE, REPEATED_TRIAL_TAG, REVISION_TAG
from tuner.core.selection import Selection, get_completed, get_rank_key
from tuner.core.trial import Trial
from tuner.storage.trial_repository import TrialRepository

# `train` and `sweep` use the seeds after the search's, which selection must not have seen.
SEED_OFFSET = 10_000


class RepeatQueue:
    """`trials` is the search's live mapping, by objective. Without `settings` it stays empty."""

    def __init__(
        self,
        settings: Repeats | None,
        trials: Mapping[str, Sequence[Trial]],
        repository: TrialRepository,
    ) -> None:
        self._settings, self._trials, self._repository = settings, trials, repository
        self._queued_objectives: set[str] = set()
        self.runs: list[Trial] = []

    def select_trials(self, objective: str, selection: Selection[Trial]) -> list[Trial]:
        """The winner and the next best that reach the floor, and any that were repeated before."""
        if not self._settings or not selection.winner:
            return []
        completed = get_completed(self._trials[objective])
        feasible = [trial for trial in completed if trial.accuracy >= selection.accuracy_floor]
        ranking = dict.fromkeys([selection.winner, *sorted(feasible, key=get_rank_key)[::-1]])
        top_trials = list(ranking)[: self._settings.top]
        selected = [trial for trial in completed if trial in top_trials or trial.repeats]
        return selected if len(selected) > 1 else []

    def count_unqueued_runs(self, objective: str, selection: Selection[Trial]) -> int:
        if objective in self._queued_objectives:
            return 0
        return len(self._list_unfinished(objective, selection))

    def queue_runs(self, objective: str, selection: Selection[Trial]) -> list[Trial]:
        """Call once the objective's trials have ended. Returns the runs that it adds."""
        if objective in self._queued_objectives:
            return []
        self._queued_objectives.add(objective)
        unfinished = self._list_unfinished(objective, selection)
        runs = [self._get_or_create_run(trial, seed) for trial, seed in unfinished]
        self.runs += runs
        return runs

    def _list_unfinished(
        self, objective: str, selection: Selection[Trial]
    ) -> Collection[tuple[Trial, int]]:
        """Seed by seed, so that a search that stops early has compared the trials on some."""
        trials = self.select_trials(objective, selection)
        if not self._settings or not trials:
            return []
        first_seed = trials[0].seed + SEED_OFFSET
        return [
            (trial, seed)
            for seed in range(first_seed, first_seed + self._settings.seeds)
            for trial in trials
            if not any(run.seed == seed and run.state.is_final for run in trial.repeats)
        ]

    def _get_or_create_run(self, trial: Trial, seed: int) -> Trial:
        recipe = trial.recipe.model_copy(update={"seed": seed})
        for run in trial.repeats:
            if run.seed == seed and isinstance(run, Trial):
                run.recipe = recipe
                return run
        tags = {REPEATED_TRIAL_TAG: trial.name}
        if REVISION_TAG in trial.tags:
            tags[REVISION_TAG] = trial.tags[REVISION_TAG]
        name = f"{trial.name} repeat, seed {seed}"
        run = self._repository.create_trial(REPEAT_ROLE, name, recipe, {}, tags)
        trial.repeats = [*trial.repeats, run]
        return run
