"""The `debug` command: one trial in the calling process, with no write to the store."""

from typing import Any

import pandas as pd

from tuner.config.recipe import Recipe
from tuner.config.study import Study
from tuner.config.values import format_values
from tuner.core.epoch import EpochMetrics
from tuner.core.watcher import Watcher
from tuner.data.loaders import DeviceData
from tuner.device import Device, limit_threads
from tuner.errors import BadInput, Unfinished, format_choices
from tuner.execution.preparation import prepare_inputs
from tuner.tracking.reader import read_study
from tuner.tracking.store import Store
from tuner.training.trainer import DivergenceError, Trainer
from tuner.workflows.trials import find_trial


def run_debug_trial(
    study: Study, target: str, epoch_count: int | None, store: Store, watcher: Watcher
) -> pd.DataFrame:
    """`target` is an objective or a trial's name. An exception of the loss propagates unchanged."""
    if epoch_count is not None and epoch_count < 1:
        raise BadInput("--epochs: must be at least 1.")
    recipe = _create_recipe(study, target, store)
    training_data, _ = prepare_inputs(study, watcher.on_message)
    device = Device.select(recipe.training.precision, gpu=recipe.resources.gpus != 0)
    watcher.on_message(f"Training {target} on {device}: {format_values(recipe.values)}")
    rows: list[dict[str, Any]] = []
    with limit_threads(recipe.resources.cpus):
        try:
            trainer = _create_trainer(recipe, DeviceData(training_data, device), watcher)
            while not trainer.is_finished and len(rows) != epoch_count:
                trainer.run_epoch()
                rows.append(_create_row(trainer.history[-1]))
                watcher.on_message(
                    ", ".join(f"{key} {value:.4g}" for key, value in rows[-1].items())
                )
        except DivergenceError as error:
            raise Unfinished(f"{target} diverged: {error}.") from None
    return pd.DataFrame(rows)


def _create_recipe(study: Study, target: str, store: Store) -> Recipe:
    """A trial contributes only its values, so that it runs the current code."""
    if target in study.objectives:
        return study.create_recipe(target, study.get_published_values(target))
    objective, _, number = target.rpartition("-")
    if objective not in study.objectives or not number.isdigit():
        raise BadInput(
            f"'{target}' is neither an objective of the study nor one of their trials. "
            f"{format_choices(target, study.objectives)}"
        )
    trial = find_trial(read_study(store, study.name), target)
    values = study.get_published_values(objective)
    return study.create_recipe(
        objective, {name: trial.values.get(name, values[name]) for name in values}
    )


def _create_trainer(recipe: Recipe, data: DeviceData, watcher: Watcher) -> Trainer:
    if not recipe.pretraining_recipe:
        return Trainer(recipe, data)
    watcher.on_message("Training the warm start's shared network first.")
    shared_trainer = Trainer(recipe.pretraining_recipe, data, keep_last=True)
    while not shared_trainer.is_finished:
        shared_trainer.run_epoch()
    trainer = Trainer(recipe, data)
    trainer.load_weights(shared_trainer.create_checkpoint())
    return trainer


def _create_row(epoch: EpochMetrics) -> dict[str, Any]:
    """The keys are the names of the metrics in MLflow."""
    terms = {f"train/{name}": value for name, value in (epoch.loss_terms or {}).items()}
    validation = {"val_auroc": epoch.auroc, "val_accuracy": epoch.accuracy}
    return {"epoch": epoch.number, "train_loss": epoch.loss} | terms | validation
