"""The `search` command: run, resume or extend a study."""

from tuner.config.study import Study
from tuner.core.progress import Progress
from tuner.core.watcher import Watcher
from tuner.evaluation.model_export import check_exportable
from tuner.execution import tune_runner
from tuner.execution.preparation import prepare_inputs
from tuner.search.plans.search import SearchPlan
from tuner.search.related_studies import load_related_values, save_winners
from tuner.storage.trial_storage import RECORD_FILE, read_data_fingerprint
from tuner.tracking.store import Store
from tuner.workflows.repository import open_repository


def run_search(
    study: Study, store: Store, watcher: Watcher, start_time: float | None = None
) -> Progress:
    """`start_time` is when `search.budget` began, on the clock of `time.monotonic`."""
    with tune_runner.prestart_workers(study.resources):
        work_directory = store.get_work_directory(study.name, "search")
        stored_fingerprint = read_data_fingerprint(work_directory / RECORD_FILE)
        training_data, test_data = prepare_inputs(study, watcher.on_message, stored_fingerprint)
        embeddings = training_data.label_embeddings.arrays
        for objective in study.objectives:
            recipe = study.create_recipe(objective, study.get_published_values(objective))
            check_exportable(recipe, training_data.spec, embeddings)
        related_values = {}
        if study.search.related_studies:
            related_values = load_related_values(work_directory, training_data.fingerprint)
        with open_repository(store, study.name, "search") as repository:
            plan = SearchPlan(
                study, training_data, test_data, repository, watcher, start_time, related_values
            )
            try:
                tune_runner.run_plan(plan, watcher)
            finally:
                plan.publish_search(is_running=False)
            progress = plan.get_progress()
            save_winners(work_directory, progress, training_data.fingerprint)
    return progress
