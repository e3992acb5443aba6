"""The overhead per trial, over many trivial trials, and the time to read them back."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import yaml

from tuner import api
from tuner.core.run import Run

TRIALS_PER_SAMPLE = 200


class ResourceSampler(api.Watcher):
    """Records the time, and the memory of all processes, at a fixed interval of trials."""

    def __init__(self) -> None:
        self.ended_count = 0
        self.samples: list[tuple[float, float]] = []

    def on_trial_end(self, run: Run) -> None:
        self.ended_count += 1
        if self.ended_count % TRIALS_PER_SAMPLE == 0:
            processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
            megabytes = sum(process.memory_info().rss for process in processes) / 2**20
            self.samples.append((time.perf_counter(), megabytes))


def write_study(directory: Path, trials: int) -> Path:
    rng = np.random.default_rng(0)
    labels = np.arange(400) % 2
    np.savez(directory / "inside", x_train=rng.normal(labels[:, None], 1, (400, 3)), y_train=labels)
    np.savez(directory / "outside", x_train=rng.normal(0.5, 0.5, (400, 3)))
    study = {
        "name": "trivial",
        "data": {"in_distribution": "inside.npz", "outliers": "outside.npz"},
        "model": {"name": "mlp-8"},
        "training": {"epochs": 1, "batch_size": 64, "lr": 0.5},
        "search": {"trials": trials // 4},
        "objectives": ["cross_entropy", "ce_l1", "contreg", "contrank"],
    }
    (directory / "study.yaml").write_text(yaml.safe_dump(study))
    return directory / "study.yaml"


def time_command(repeat_count: int, *arguments: object) -> float:
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        command = [Path(sys.executable).with_name("ood-tuner"), *map(str, arguments)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--keep", type=Path, help="use this directory, and keep it afterwards")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = options.keep or Path(temporary_directory)
        directory.mkdir(exist_ok=True)
        sampler, start_time, store = ResourceSampler(), time.perf_counter(), directory / "store"
        api.search(write_study(directory, options.trials), store=store, watcher=sampler)
        print(f"search of {sampler.ended_count} trials: {time.perf_counter() - start_time:.1f} s")
        for index, (sample_time, megabytes) in enumerate(sampler.samples, 1):
            trial_seconds = (sample_time - start_time) / TRIALS_PER_SAMPLE
            print(
                f"  up to {index * TRIALS_PER_SAMPLE}: "
                f"{trial_seconds:.3f} s a trial, {megabytes:.0f} MB"
            )
            start_time = sample_time
        print(f"--help: {time_command(5, '--help'):.2f} s")
        print(f"status: {time_command(3, 'status', 'trivial', '--store', store):.2f} s")
        report = ["report", "trivial", "-o", directory / "report", "--store", store]
        print(f"report: {time_command(1, *report):.1f} s")


if __name__ == "__main__":
    main()
