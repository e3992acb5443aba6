"""Training images per second: ood-tuner's loop and a plain loop, in alternating epochs."""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from benchmarks.plain import PlainLoop
from tuner.config.study import Study
from tuner.core.input_spec import InputSpec
from tuner.data.arrays import TrainingData
from tuner.data.loaders import DeviceData
from tuner.device import Device, keep_freed_memory
from tuner.training.step import StepMode
from tuner.training.trainer import Trainer

# This process's loop. Each loop runs in its own process, as it would in real use.
_run_epoch: Callable[[], float]


def generate_random_images(image_count: int) -> TrainingData:
    """CIFAR-shaped noise: pixel values do not affect the cost of a step."""
    rng = np.random.default_rng(0)
    images, outliers = rng.integers(0, 256, (2, image_count, 32, 32, 3), np.uint8)
    labels = rng.integers(0, 10, image_count)
    spec = InputSpec(shape=(32, 32, 3), classes=list("0123456789"), mean=[128] * 3, std=[74] * 3)
    return TrainingData(spec, images, labels, outliers, images, labels, {"noise": outliers})


def create_benchmark_study(
    model: str, dropout: float, training: dict[str, Any], compiled: bool | None
) -> Study:
    return Study.model_validate(
        {
            "name": "benchmark",
            "data": {"in_distribution": "noise", "outliers": "noise"},
            "model": {"name": model, "dropout": dropout},
            "training": training,
            "resources": {"compile": compiled},
            "objectives": ["contreg"],
        }
    )


def _initialize_process(loop_name: str, options: argparse.Namespace) -> None:
    global _run_epoch
    torch.set_num_threads(options.threads)
    training = {"batch_size": options.batch_size}
    study = create_benchmark_study(
        options.model, options.dropout, training, loop_name == "compiled"
    )
    recipe = study.create_recipe("contreg", study.get_published_values("contreg"))
    data = generate_random_images(options.steps * options.batch_size)
    if loop_name == "plain":
        worker_count = 4 if torch.cuda.is_available() else 0
        _run_epoch = PlainLoop(recipe, data, workers=worker_count).train
    else:
        keep_freed_memory()
        trainer = Trainer(recipe, DeviceData(data, Device.select()))
        trainer.step.mode = StepMode(compiled=loop_name == "compiled")
        _run_epoch = trainer.run_training


def _time_epoch() -> float:
    start = time.perf_counter()
    _run_epoch()  # It returns the loss, so a GPU has finished by then.
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="wrn-16-2")
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--steps", type=int, default=8, help="steps per epoch")
    parser.add_argument("--rounds", type=int, default=3, help="timed epochs, after one warm-up")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--compile", action="store_true", help="time a compiled step too")
    options = parser.parse_args()

    loop_names = ["plain", "ood-tuner"]
    if options.compile:
        loop_names.append("compiled")
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        pools = [
            stack.enter_context(
                ProcessPoolExecutor(1, spawn, _initialize_process, (loop_name, options))
            )
            for loop_name in loop_names
        ]
        rounds = [
            [pool.submit(_time_epoch).result() for pool in pools] for _ in range(1 + options.rounds)
        ]
    images_per_epoch = 2 * options.steps * options.batch_size  # ID and outliers
    print(f"{options.model}, dropout {options.dropout}, ContReg, {Device.select()}")
    medians = [statistics.median(each) for each in zip(*rounds[1:], strict=True)]
    for loop_name, first_seconds, seconds in zip(loop_names, rounds[0], medians, strict=True):
        print(
            f"  {loop_name:9} {images_per_epoch / seconds:9.1f} images/s, "
            f"ratio {medians[0] / seconds:5.2f}, "
            f"{first_seconds - seconds:3.0f} s more for the first epoch"
        )


if __name__ == "__main__":
    main()
