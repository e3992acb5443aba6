"""The `train` command: exported configs, each over several seeds, evaluated on the test sets."""

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path

from tuner.config.loader import find_configs, load_recipe
from tuner.config.recipe import Recipe, Resources
from tuner.core.progress import Progress
from tuner.core.watcher import Watcher
from tuner.data.arrays import TestData, TrainingData
from tuner.data.splits import check_shape
from tuner.errors import BadInput, prefix_errors
from tuner.evaluation.model_export import check_exportable
from tuner.execution import tune_runner
from tuner.execution.preparation import check_model_objectives, prepare_inputs
from tuner.jobs.entrypoint import get_overridden_keys
from tuner.search.plans.fixed import RunRequest
from tuner.tracking.reader import list_study_names, read_study
from tuner.tracking.store import Store
from tuner.workflows.fixed_runs import create_seeded_recipes, run_requests

UNFINGERPRINTED_DATA_KEYS = ("data.test_ood", "data.corruptions", "data.label_embeddings")
BACKBONE_FIELDS = {"name", "pretrained", "weights", "freeze"}


def run_final_training(
    configs: Sequence[Path],
    seed_count: int,
    overrides: Sequence[str],
    store: Store,
    watcher: Watcher,
) -> list[Progress]:
    """Runs one batch for each study and resource request."""
    recipes = {path: load_recipe(path, overrides) for path in find_configs(configs)}
    overridden_keys = {override.partition("=")[0].strip() for override in overrides}
    overridden_keys |= get_overridden_keys()  # Those that `submit` has already applied.
    names_other_data = any(map(_changes_training_data, overridden_keys))
    datasets: dict[Hashable, tuple[TrainingData, TestData]] = {}
    batches: dict[tuple[str, Resources], list[RunRequest]] = defaultdict(list)
    with contextlib.ExitStack() as stack:
        for resources in {recipe.resources for recipe in recipes.values()}:
            stack.enter_context(tune_runner.prestart_workers(resources))
        for path, recipe in recipes.items():
            source_data = recipe.source_data or _find_source_data(recipe, store)
            # Batches cannot share data, since each moves its images into Ray's object store.
            key = recipe.name, recipe.resources, _get_input_key(recipe), source_data
            with prefix_errors(path):
                if key not in datasets:
                    datasets[key] = prepare_inputs(recipe, watcher.on_message, source_data)
                training_data, test_data = datasets[key]
                check_model_objectives(recipe)
                check_shape(recipe, training_data.spec.source.shape)
                check_exportable(recipe, training_data.spec, training_data.label_embeddings.arrays)
                if not (names_other_data or _changes_backbone(recipe, overridden_keys)):
                    _check_source_data(training_data, source_data)
            skip_own_seed = bool(recipe.source_run) and "seed" not in overridden_keys
            tags = {"source_run": recipe.source_run} if recipe.source_run else {}
            for seeded in create_seeded_recipes(recipe, seed_count, skip_own_seed):
                name = f"{recipe.objective} final, seed {seeded.seed}"
                request = RunRequest(name, seeded, training_data, test_data, tags)
                batches[recipe.name, recipe.resources].append(request)
        return [run_requests("final", requests, store, watcher) for requests in batches.values()]


def _get_input_key(recipe: Recipe) -> Hashable:
    """Recipes with equal keys get equal results from `prepare_inputs`."""
    backbone = None
    if recipe.model.is_backbone:
        backbone = recipe.model.model_dump_json(include=BACKBONE_FIELDS), recipe.factory_path
    return recipe.data.model_dump_json(), backbone


def _changes_backbone(recipe: Recipe, overridden_keys: set[str]) -> bool:
    """The data fingerprint covers a backbone, so another one has another fingerprint."""
    backbone_keys = {"model", *(f"model.{field}" for field in BACKBONE_FIELDS)}
    return recipe.model.is_backbone and bool(backbone_keys & overridden_keys)


def _changes_training_data(key: str) -> bool:
    return key.partition(".")[0] == "data" and not key.startswith(UNFINGERPRINTED_DATA_KEYS)


def _check_source_data(data: TrainingData, source_data: str | None) -> None:
    if source_data not in (None, data.fingerprint):
        raise BadInput(
            "data: the training or validation images are not those that this config was searched "
            "on, or a backbone's weights or code differ. Restore them, or name the new data with "
            "--set data.in_distribution=PATH, or "
            "remove source_data and source_run from the config."
        )


def _find_source_data(recipe: Recipe, store: Store) -> str | None:
    """A config that release 0.1.0 exported has no `source_data`, but its search may be at hand."""
    if not recipe.source_run or recipe.name not in list_study_names(store):
        return None
    study = read_study(store, recipe.name)
    if recipe.source_run not in {run.run_id for run in study.runs}:
        return None
    parent = study.parent_runs.get(recipe.objective)
    return parent.tags["data"] if parent else None
