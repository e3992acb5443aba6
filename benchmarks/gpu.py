"""The GPU path beside a plain bf16 channels-last loop, and how busy a search keeps the GPU."""

import argparse
import datetime
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
import yaml

from benchmarks.epoch import create_benchmark_study, generate_random_images
from benchmarks.plain import PlainLoop
from tuner.data.loaders import DeviceData
from tuner.device import Device
from tuner.training.calibration import calibrate
from tuner.training.streams import Coroutine, TrialStream
from tuner.training.trainer import Trainer
from tuner.training.trial_group import TrialGroup

BATCH_SIZE = 128
DROPOUT = 0.25
# One trial of the paper's recipe: 300 epochs of 45,000 images.
PAPER_STEP_COUNT = 300 * 351
TIMED_EPOCH_COUNT = 2


class TimedMember:
    """Trains one epoch for each call of `iterate`, with a trainer that outlives the call."""

    trial_limit = None

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def iterate(self, stream: TrialStream, clock: Callable[[], float]) -> Coroutine[None]:
        coroutine = self.trainer.iterate_training()
        while True:
            with self.trainer.stream.activate():
                condition = next(coroutine, StopIteration)
            if condition is StopIteration:
                return
            yield condition

    def switch_to_eager(self, error: Exception) -> bool:
        return False

    def handle_error(self, error: Exception) -> None:
        raise error


def measure_images_per_second(run_epoch: Callable[[], object], image_count: int) -> float:
    run_epoch()
    start = time.perf_counter()
    for _ in range(TIMED_EPOCH_COUNT):
        run_epoch()
    return TIMED_EPOCH_COUNT * image_count / (time.perf_counter() - start)


def compare_with_plain_loop(model: str, step_count: int) -> str:
    study = create_benchmark_study(model, DROPOUT, {"batch_size": BATCH_SIZE}, compiled=None)
    recipe = study.create_recipe("contreg", study.get_published_values("contreg"))
    images, image_count = (
        generate_random_images(step_count * BATCH_SIZE),
        2 * step_count * BATCH_SIZE,
    )
    data = DeviceData(images, Device.select())

    # The plain loop has two DataLoaders, which get all but two of the cores.
    loader_workers = max(1, min(8, len(os.sched_getaffinity(0)) // 2 - 1))
    plain_loop = PlainLoop(recipe, images, expert=True, workers=loader_workers)
    plain_rate = measure_images_per_second(plain_loop.train_epoch, image_count)
    del plain_loop
    torch.backends.cudnn.benchmark = False  # The plain loop's setting, which workers do not use.

    start = time.perf_counter()
    calibration = calibrate(recipe, data, PAPER_STEP_COUNT)
    calibration_seconds = time.perf_counter() - start
    members = [TimedMember(Trainer(recipe, data)) for _ in range(calibration.trial_limit)]
    for member in members:
        member.trainer.step.mode = calibration.mode
    group = TrialGroup(data.device)

    def run_group_epoch() -> None:
        for member in members:
            group.add(member)
        while group.members:
            group.advance()

    single_rate = measure_images_per_second(members[0].trainer.run_training, image_count)
    shared_rate = measure_images_per_second(run_group_epoch, len(members) * image_count)
    return (
        f"{model}: plain loop {plain_rate:,.0f} images/s; {calibration.mode.name}, after "
        f"{calibration_seconds:.0f} s of calibration {calibration.mode.reason}\n"
        f"  1 trial: {single_rate:,.0f} images/s, {single_rate / plain_rate:.2f}× plain\n"
        f"  {len(members)} sharing: {shared_rate:,.0f} images/s, "
        f"{shared_rate / plain_rate:.2f}× plain"
    )


def write_synthetic_sets(directory: Path) -> list[Path]:
    """Two sets of CIFAR's size, whose classes are noisy copies of random templates."""
    rng, paths = np.random.default_rng(0), [directory / "inside.npz", directory / "outliers.npz"]
    for path in paths:
        templates = rng.integers(0, 64, (10, 4, 4, 3), np.uint8).repeat(8, 1).repeat(8, 2)
        labels = rng.integers(0, 10, 60_000)
        images = templates[labels] + rng.integers(0, 192, (60_000, 32, 32, 3), np.uint8)
        np.savez(
            path,
            x_train=images[:50_000],
            y_train=labels[:50_000],
            x_test=images[50_000:],
            y_test=labels[50_000:],
        )
    return paths


def read_utilization(log: Path) -> list[tuple[float, float]]:
    """The time and the busy fraction of each line that `nvidia-smi` wrote in full."""
    samples = []
    for line in log.read_text().splitlines()[:-1]:
        timestamp, percent = line.split(", ")
        moment = datetime.datetime.strptime(timestamp, "%Y/%m/%d %H:%M:%S.%f")
        samples.append((moment.timestamp(), float(percent) / 100))
    return samples


def measure_search(directory: Path, sets: list[Path], epoch_count: int) -> str:
    from tuner.storage.trial_storage import TrialStorage

    study = {
        "name": "benchmark",
        "data": {"in_distribution": str(sets[0].resolve()), "outliers": str(sets[1].resolve())},
        "model": {"name": "wrn-16-2", "dropout": DROPOUT},
        "training": {"epochs": epoch_count},
        "search": {"trials": 16},
        "objectives": ["contreg", "contrank"],
    }
    path, log = directory / "study.yaml", directory / "utilization.csv"
    path.write_text(yaml.safe_dump(study))
    gpu_id = f"GPU-{torch.cuda.get_device_properties().uuid}"
    query = ["--query-gpu=timestamp,utilization.gpu", "--format=csv,noheader,nounits"]
    command = [Path(sys.executable).with_name("ood-tuner"), "search", path, "--store", directory]
    with (
        log.open("w") as file,
        subprocess.Popen(["nvidia-smi", "-i", gpu_id, *query, "-lms", "100"], stdout=file) as smi,
    ):
        start = time.time()
        try:
            subprocess.run(command, check=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": gpu_id})
        finally:
            smi.terminate()
        seconds = time.time() - start

    (record_path,) = directory.glob("studies/*/search/record.db")
    trials = TrialStorage(record_path).load_trials()
    epochs = [epoch for trial in trials for epoch in trial.history]
    first_step = min(epoch.end_time - epoch.seconds * epoch.concurrent_trials for epoch in epochs)
    last_step = max(epoch.end_time for epoch in epochs)
    busy = [value for moment, value in read_utilization(log) if first_step <= moment <= last_step]
    modes = ", ".join(sorted({trial.tags["step_mode"] for trial in trials}))
    return (
        f"Search: {len(trials)} trials, {len(epochs)} epochs, {modes}, {seconds:.0f} s in all\n"
        f"  first step after {first_step - start:.0f} s; GPU {fmean(busy):.1%} busy in the "
        f"{last_step - first_step:.0f} s to the last step"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=["steps", "search"])
    parser.add_argument("--data", nargs=2, type=Path, help="in-distribution set and outliers")
    parser.add_argument("--epochs", type=int, default=16, help="of the search's full trials")
    parser.add_argument("--store", type=Path, help="a new directory, to keep the search in")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("No GPU is visible.")
    parts = options.parts or ["steps", "search"]
    lines = [f"{torch.cuda.get_device_name()}, torch {torch.__version__}"]
    if "steps" in parts:
        lines.append(compare_with_plain_loop("wrn-28-10", step_count=80))
        lines.append(compare_with_plain_loop("wrn-16-2", step_count=351))
        print("\n".join(lines), flush=True)
        Device.select().release_memory()
    if "search" in parts:
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = options.store or Path(temporary_directory)
            directory.mkdir(exist_ok=True)
            sets = options.data or write_synthetic_sets(directory)
            lines.append(measure_search(directory, sets, options.epochs))
    print("\n" + "\n".join(lines))


if __name__ == "__main__":
    main()
