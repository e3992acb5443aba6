"""The utilization of a cluster's slots: logical CPUs, with trials that only sleep."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import ray

from benchmarks.overhead import write_study
from tuner import api
from tuner.core.trial import Trial
from tuner.execution import cluster

SLEEPING_OBJECTIVE = """
import time
from objectives.contreg import ContReg

class Sleeper(ContReg):
    def loss(self, model, batch):
        time.sleep({seconds})
        return super().loss(model, batch)
"""
# Enough for early stopping to use every rung.
STEP_COUNT, EPOCH_COUNT = 40, 8


class TrialCollector(api.Watcher):
    def __init__(self) -> None:
        self.trials: list[Trial] = []

    def on_trial_end(self, run: Trial) -> None:
        self.trials.append(run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slots", type=int, default=32)
    parser.add_argument("--trials", type=int, default=400)
    parser.add_argument("--seconds", type=float, default=5, help="of an epoch")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, cluster.isolate_local_ray():
        directory, collector = Path(scratch), TrialCollector()
        (directory / "sleeper.py").write_text(
            SLEEPING_OBJECTIVE.format(seconds=options.seconds / STEP_COUNT)
        )
        ray.init("local", num_cpus=options.slot_count, num_gpus=0, log_to_driver=False)
        overrides = ["code=sleeper.py", "objectives=[sleeper]", f"search.trials={options.trials}"]
        overrides += [f"training={{epochs: {EPOCH_COUNT}, batch_size: 7}}", "search.min_accuracy=0"]
        api.search(
            write_study(directory, 4), overrides, store=directory / "store", watcher=collector
        )
        ray.shutdown()
    print_utilization(collector.trials, options.slot_count)


def print_utilization(trials: list[Trial], slot_count: int) -> None:
    epochs = [epoch for trial in trials for epoch in trial.history]
    intervals = np.array([(epoch.end_time - epoch.seconds, epoch.end_time) for epoch in epochs])
    starts, ends = intervals[intervals[:, 0].argsort()].T
    last_start = max(trial.history[0].end_time - trial.history[0].seconds for trial in trials)
    running_counts = [np.sum((starts <= start) & (start < ends)) for start in starts]
    window_starts = {
        "the first epoch": starts[0],
        f"{max(running_counts)} ran at once": starts[np.argmax(running_counts)],
    }
    print(f"Until the last of {len(trials)} trials started, {slot_count} slots were busy:")
    for event, window_start in window_starts.items():
        window_seconds = last_start - window_start
        busy_seconds = np.diff(intervals.clip(window_start, last_start)).sum()
        utilization = busy_seconds / (slot_count * window_seconds)
        print(f"  {utilization:.1%} of the {window_seconds:.0f} s since {event}")


if __name__ == "__main__":
    main()
