"""Compares the test metrics of one recipe in both precisions, over several seeds."""

import argparse
import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch

from tuner.config.study import Study
from tuner.data.loaders import DeviceData
from tuner.data.splits import prepare_data
from tuner.device import Device, keep_freed_memory
from tuner.evaluation.evaluator import evaluate_on_test_sets
from tuner.training.trainer import Trainer

PRECISIONS = ("fp32", "bf16")


def compute_test_metrics(study: Study, run: tuple[str, int]) -> dict[str, float]:
    """Return the test accuracy and every AUROC, in percent."""
    precision, seed = run
    torch.set_num_threads(1)
    keep_freed_memory()
    (objective,) = study.objectives
    recipe = study.create_recipe(objective, study.get_published_values(objective))
    recipe = recipe.model_copy(update={"seed": seed})
    data, test = prepare_data(study)
    trainer = Trainer(recipe, DeviceData(data, Device.select(precision)))
    while not trainer.is_finished:
        trainer.run_epoch()
    return {
        name: 100 * value
        for name, value in evaluate_on_test_sets(trainer, test).metrics.items()
        if name.startswith(("test_accuracy", "test_auroc"))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("in_distribution", type=Path)
    parser.add_argument("outliers", type=Path)
    parser.add_argument("--objective", default="contreg")
    parser.add_argument("--model", default="wrn-10-1")
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    study = Study.model_validate(
        {
            "name": "benchmark",
            "data": {
                "in_distribution": str(options.in_distribution),
                "outliers": str(options.outliers),
                "image_size": options.image_size,
            },
            "model": {"name": options.model, "dropout": 0},
            "training": {"epochs": options.epochs, "lr": 0.1},
            "objectives": [options.objective],
        }
    )
    runs = itertools.product(PRECISIONS, range(options.seeds))
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        results = list(pool.map(partial(compute_test_metrics, study), runs))
    for name in results[0]:
        table = np.reshape([result[name] for result in results], (len(PRECISIONS), -1))
        cells = (
            f"{precision} {row.mean():.2f} ± {row.std(ddof=1):.2f}"
            for precision, row in zip(PRECISIONS, table, strict=True)
        )
        print(f"{name}: {', '.join(cells)}")


if __name__ == "__main__":
    main()
