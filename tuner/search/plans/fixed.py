"""The plan of final training and of sweeps: a fixed list of recipes, each trained in full."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tuner.config import plugins
from tuner.config.digests import compute_variant_digest
from tuner.config.recipe import Recipe
from tuner.core.progress import ObjectiveProgress, Progress
from tuner.core.search_spec import SearchSpec
from tuner.core.state import TrialState
from tuner.core.trial import Trial
from tuner.data.arrays import TestData, TrainingData
from tuner.hashing import compute_digest
from tuner.search.compatibility import compute_dependency_fingerprint
from tuner.search.plans.base import Plan, Task, needs_evaluation
from tuner.storage.trial_repository import TrialRepository


@dataclass(frozen=True)
class RunRequest:
    """Requests with one `identity`, which is stored as the tag `order`, are trained only once."""

    name: str
    recipe: Recipe
    training_data: TrainingData
    test_data: TestData | None
    tags: dict[str, str] = field(default_factory=dict)

    @cached_property
    def variant(self) -> str:
        data = self.training_data
        fingerprint = data.fingerprint + compute_dependency_fingerprint(self.recipe.objective, data)
        return compute_variant_digest(self.recipe, fingerprint)

    @property
    def identity(self) -> str:
        return compute_digest([self.variant, self.recipe.seed, self.tags])


class FixedPlan(Plan):
    """All `requests` belong to one study and have equal resources."""

    def __init__(
        self, role: str, requests: Sequence[RunRequest], repository: TrialRepository
    ) -> None:
        self.repository, self.resources, self._role = repository, requests[0].recipe.resources, role
        self._requests = {request.identity: request for request in requests}
        datasets = [data for each in requests for data in (each.training_data, each.test_data)]
        self.datasets = list({data.key: data for data in datasets if data}.values())
        self._trials: dict[str, Trial] = {}
        for trial in repository.trials:
            request = self._requests.get(trial.tags["order"])
            if request:
                trial.recipe = request.recipe
                self._trials[request.identity] = trial
            repository.projection.publish_trial(trial)
        self._pending = [each for each in self._requests.values() if self._needs_task(each)]

    def count_remaining_tasks(self) -> int:
        return len(self._pending)

    def get_next_task(self) -> Task | None:
        if not self._pending:
            return None
        request = self._pending.pop(0)
        if request.identity not in self._trials:
            tags = request.tags | {"order": request.identity, "variant": request.variant}
            self._trials[request.identity] = self.repository.create_trial(
                self._role, request.name, request.recipe, {}, tags
            )
        return Task(self._trials[request.identity], request.training_data, request.test_data)

    def on_trial_end(self, trial: Trial) -> None:
        is_evaluated = self._requests[trial.tags["order"]].test_data is not None
        if trial.state is TrialState.COMPLETED and not is_evaluated:
            self.repository.checkpoints.delete_directory(trial.key)

    def get_progress(self) -> Progress:
        recipes = [request.recipe for request in self._requests.values()]
        objectives = []
        for objective, recipe in {recipe.objective: recipe for recipe in recipes}.items():
            run_count = sum(other.objective == objective for other in recipes)
            epoch_count = recipe.training.own_stage.epochs
            spec = SearchSpec(
                objective=objective,
                title=plugins.get_title(objective),
                trial_count=run_count,
                epoch_count=epoch_count,
                epoch_budget=run_count * epoch_count,
                space={},
                score=recipe.score,
                min_accuracy=None,
            )
            runs = [trial for trial in self._trials.values() if trial.objective == objective]
            objectives.append(ObjectiveProgress(spec, runs))
        warm_start_runs = list(self.repository.warm_start_trials.values())
        return Progress(recipes[0].name, objectives, warm_start_runs)

    def _needs_task(self, request: RunRequest) -> bool:
        trial = self._trials.get(request.identity)
        if not trial or not trial.state.is_final:
            return True
        if trial.state is not TrialState.COMPLETED or not request.test_data:
            return False
        return needs_evaluation(trial, request.test_data)
