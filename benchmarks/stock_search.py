"""One search on the stock stack: Tune, OptunaSearch, ASHA and MLflowLoggerCallback.

`benchmarks.search` runs it in a subprocess. It writes its winner's metrics as JSON.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import optuna
import ray
import torch
from ray import tune
from ray.air.integrations.mlflow import MLflowLoggerCallback
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

from benchmarks.plain import PlainLoop
from tuner.config.loader import load_study
from tuner.config.ranges import Range
from tuner.config.study import Study
from tuner.data.arrays import TrainingData
from tuner.data.splits import prepare_data


def train_trial(config: dict[str, float], study: Study, data: TrainingData, expert: bool) -> None:
    (objective,) = study.objectives
    loop = PlainLoop(study.create_recipe(objective, config), data, expert)
    for epoch in range(1, study.training.epochs + 1):
        loss = loop.train_epoch()
        accuracy, auroc = loop.evaluate(
            data.validation_inputs, data.validation_labels, data.validation_ood
        )
        metrics = {"loss": loss, "val_accuracy": accuracy, "val_auroc": auroc}
        if epoch < study.training.epochs:
            tune.report(metrics)
            continue
        with tempfile.TemporaryDirectory() as directory:
            torch.save(loop.network.state_dict(), Path(directory, "weights.pt"))
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(directory))


def to_tune_domain(bounds: Range) -> Any:
    if bounds.is_fixed:
        return bounds.low
    if bounds.log:
        return tune.loguniform(bounds.low, bounds.high)
    return tune.uniform(bounds.low, bounds.high)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path, help="with one objective")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--expert", action="store_true", help="reused actors, channels-last, bf16")
    options = parser.parse_args()
    study = load_study(options.study)
    (objective,) = study.objectives
    data, test = prepare_data(study)
    space = {name: to_tune_domain(bounds) for name, bounds in study.get_space(objective).items()}

    ray.init(include_dashboard=False)
    trainable = tune.with_parameters(train_trial, study=study, data=data, expert=options.expert)
    results = tune.Tuner(
        tune.with_resources(trainable, {"cpu": 1, "gpu": int(torch.cuda.is_available())}),
        param_space=space,
        tune_config=tune.TuneConfig(
            metric="val_auroc",
            mode="max",
            num_samples=study.search.trials,
            search_alg=OptunaSearch(sampler=optuna.samplers.TPESampler(seed=study.search.seed)),
            scheduler=ASHAScheduler(max_t=study.training.epochs),
            reuse_actors=options.expert,
        ),
        run_config=tune.RunConfig(
            storage_path=str(options.directory),
            callbacks=[
                MLflowLoggerCallback(
                    f"sqlite:///{options.directory}/mlflow.db", experiment_name="s"
                )
            ],
        ),
    ).fit()

    # Only trials that ran to the end saved weights, so only they can win.
    best = max((each for each in results if each.checkpoint), key=lambda r: r.metrics["val_auroc"])
    loop = PlainLoop(study.create_recipe(objective, best.config), data, options.expert)
    loop.network.load_state_dict(torch.load(Path(best.checkpoint.path, "weights.pt")))
    accuracy, auroc = loop.evaluate(test.inputs, test.labels, test.ood)
    epochs = sum(each.metrics["training_iteration"] for each in results)
    metrics = {"accuracy": accuracy, "auroc": auroc, "epochs": epochs}
    metrics["training_seconds"] = sum(each.metrics["time_total_s"] for each in results)
    (options.directory / "winner.json").write_text(json.dumps(metrics))


if __name__ == "__main__":
    main()
