"""The model of any trial. A search evaluates only a few, so another is trained from its recipe."""

import tempfile
from pathlib import Path

from tuner.config.recipe import Recipe
from tuner.core.run import Run
from tuner.core.state import TrialState
from tuner.core.watcher import Watcher
from tuner.errors import Unfinished, prefix_errors
from tuner.tracking.reader import TrackedStudy, read_study

EXPORT_ROLE = "export"


def get_or_train_model_run(study: TrackedStudy, trial: Run, watcher: Watcher) -> Run:
    """Return the run that has the trial's model and test metrics."""
    run = _find_model_run(study, trial)
    if run:
        return run
    watcher.on_message(f"{trial.name} has no saved model, so it is trained in full, with its seed.")
    _train_trial(study, trial, watcher)
    study = read_study(study.store, study.name)
    run = _find_model_run(study, trial)
    if not run:
        reasons = [
            run.reason
            for run in _list_export_runs(study, trial)
            if run.state is TrialState.DIVERGED
        ]
        cause = reasons[0] if reasons else "its run was deleted in MLflow"
        raise Unfinished(f"{trial.name} has no model: {cause}.")
    return run


def _list_export_runs(study: TrackedStudy, trial: Run) -> list[Run]:
    return [run for run in study.get_runs(EXPORT_ROLE) if run.tags["source_run"] == trial.run_id]


def _find_model_run(study: TrackedStudy, trial: Run) -> Run | None:
    return next(
        (run for run in [trial, *_list_export_runs(study, trial)] if run.test_metrics), None
    )


def _train_trial(study: TrackedStudy, trial: Run, watcher: Watcher) -> None:
    # These import torch and Ray, which an export without training does not need.
    from tuner.config import plugins
    from tuner.execution import tune_runner
    from tuner.execution.preparation import prepare_inputs
    from tuner.search.plans.fixed import RunRequest
    from tuner.workflows.fixed_runs import run_requests
    from tuner.workflows.sweep import check_inputs_unchanged

    recipe = study.load_recipe(trial)
    with tempfile.TemporaryDirectory() as directory, tune_runner.prestart_workers(recipe.resources):
        with prefix_errors(trial.name):
            plugins.load_plugins(_use_tracked_code(study, trial, recipe, Path(directory)))
            fingerprint = study.parent_runs[trial.objective].tags["data"]
            training_data, test_data = prepare_inputs(recipe, watcher.on_message, fingerprint)
            check_inputs_unchanged(study, trial.objective, training_data)
        tags = {"source_run": str(trial.run_id)}
        request = RunRequest(f"{trial.name} export", recipe, training_data, test_data, tags)
        watcher.on_finish(run_requests(EXPORT_ROLE, [request], study.store, watcher))


def _use_tracked_code(study: TrackedStudy, trial: Run, recipe: Recipe, directory: Path) -> Recipe:
    """The plugin's file may have been edited or deleted since the trial ran."""
    if "code" not in trial.tags:
        return recipe
    code_directory = study.download_artifact(trial, "code", directory)
    paths = [str(code_directory / Path(path).name) for path in recipe.plugin_paths]
    return recipe.model_copy(update={"code": paths})
