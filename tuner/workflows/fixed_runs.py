"""What `train` and `sweep` share: their seeds, and running a fixed list of recipes."""

from collections.abc import Sequence

from tuner.config.recipe import Recipe
from tuner.core.progress import Progress
from tuner.core.watcher import Watcher
from tuner.errors import BadInput
from tuner.execution import tune_runner
from tuner.search.plans.fixed import FixedPlan, RunRequest
from tuner.tracking.heartbeat import publish_heartbeat
from tuner.tracking.store import Store
from tuner.workflows.repository import open_repository


def create_seeded_recipes(recipe: Recipe, seed_count: int, skip_own_seed: bool) -> list[Recipe]:
    """A winner's own seed is skipped: it was selected on that run, whose result is optimistic."""
    if seed_count < 1:
        raise BadInput("--seeds: must be at least 1.")
    first_seed = recipe.seed + 1 if skip_own_seed else recipe.seed
    seeds = range(first_seed, first_seed + seed_count)
    return [recipe.model_copy(update={"seed": seed}) for seed in seeds]


def run_requests(
    role: str, requests: Sequence[RunRequest], store: Store, watcher: Watcher
) -> Progress:
    with open_repository(store, requests[0].recipe.name, role) as repository:
        plan = FixedPlan(role, requests, repository)
        with publish_heartbeat(store, role, plan.get_progress()):
            tune_runner.run_plan(plan, watcher)
    return plan.get_progress()
