"""The driver keeps no images of its own while trials train on the copy in Ray's object store."""

import weakref

import pytest

from tuner import api
from tuner.config.loader import load_study
from tuner.data.splits import prepare_data
from tuner.execution import preparation
from tuner.tracking.store import Store
from tuner.workflows import search


def test_search_frees_its_images_before_trials_end(workspace, monkeypatch):
    study = load_study(workspace.write_study(objectives=["cross_entropy"], search={"trials": 1}))
    references, live_counts = [], []

    def prepare_and_track_data(*arguments):
        training, test = prepare_data(*arguments)
        arrays = [training.inputs, training.outliers, training.validation_inputs, test.inputs]
        arrays += [*training.validation_ood.values(), *test.ood.values()]
        references.extend(map(weakref.ref, arrays))
        return training, test

    class ReferenceCounter(api.Watcher):
        def on_trial_end(self, run):
            live_counts.append(sum(reference() is not None for reference in references))

    monkeypatch.setattr(preparation, "prepare_data", prepare_and_track_data)
    progress = search.run_search(study, Store(workspace.store), ReferenceCounter())
    assert references
    assert live_counts == [0]
    assert progress.winners["cross_entropy"].test_metrics["test_accuracy"] > 0.5


@pytest.mark.slow
def test_two_studies_on_the_same_images_are_trained_by_one_command(workspace):
    study = load_study(workspace.write_study())
    recipe = study.create_recipe("contreg", study.get_published_values("contreg"))
    configs = [workspace.directory / f"{name}.yaml" for name in ("first", "second")]
    for path in configs:
        path.write_text(recipe.model_copy(update={"name": path.stem}).to_yaml())
    first, second = api.train(configs, 1, store=workspace.store).test_accuracy
    assert first == second > 0.5
