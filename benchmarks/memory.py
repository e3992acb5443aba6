"""How many copies of the data a node holds, with one trial running and with several.

Each search runs on a small set and on a large one. What the large one adds to the processes'
proportional set size, in which a shared page counts once, is divided by what it adds to the data.
"""

import argparse
import contextlib
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import ray
import yaml

from tuner import api
from tuner.core.progress import Progress
from tuner.execution import cluster

IMAGE_SHAPE, MIN_IMAGE_COUNT = (64, 64, 3), 1000


class MemoryMeter(api.Watcher):
    """Measures once, when every slot's trial has passed over all the data, and ends the search."""

    def __init__(self, slot_count: int) -> None:
        self._slot_count = slot_count
        self.byte_count = 0

    def on_progress(self, progress: Progress) -> None:
        if sum(run.epoch_count > 0 for run in progress.runs) == self._slot_count:
            processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
            self.byte_count = sum(process.memory_full_info().pss for process in processes)
            raise KeyboardInterrupt


def write_study(directory: Path, image_count: int) -> Path:
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(image_count, *IMAGE_SHAPE), dtype=np.uint8)
    outliers = rng.integers(256, size=(200, *IMAGE_SHAPE), dtype=np.uint8)
    np.savez(directory / "inside", x_train=images, y_train=np.arange(image_count) % 2)
    np.savez(directory / "outside", x_train=outliers)
    study = {
        "data": {"in_distribution": "inside.npz", "outliers": "outside.npz"},
        "model": {"name": "mlp-8"},
        "training": {"epochs": 100_000, "lr": 1e-4},
        "search": {"early_stopping": False, "min_accuracy": 0},
        "objectives": ["cross_entropy"],
    }
    (directory / "study.yaml").write_text(yaml.safe_dump(study))
    return directory / "study.yaml"


def measure_memory(study: Path, slot_count: int) -> int:
    meter = MemoryMeter(slot_count)
    with cluster.isolate_local_ray(), tempfile.TemporaryDirectory() as store:
        ray.init("local", num_cpus=slot_count, log_to_driver=False)
        with contextlib.suppress(KeyboardInterrupt):
            api.search(study, [f"search.trials={slot_count}"], store=store, watcher=meter)
        ray.shutdown()
    return meter.byte_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=100_000)
    parser.add_argument("--slots", nargs="+", type=int, default=[1, 4])
    options = parser.parse_args()
    measurements: dict[int, list[int]] = {slot_count: [] for slot_count in options.slot_count}
    # A new process for each search, so that none inherits another's memory.
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with pool, tempfile.TemporaryDirectory() as scratch:
        for image_count in MIN_IMAGE_COUNT, options.images:
            study = write_study(Path(scratch), image_count)
            for slot_count, sizes in measurements.items():
                sizes.append(pool.submit(measure_memory, study, slot_count).result())
    added_bytes = (options.images - MIN_IMAGE_COUNT) * np.prod(IMAGE_SHAPE)
    for slot_count, (small, large) in measurements.items():
        print(
            f"{slot_count} at a time: {small / 1e6:.0f} MB, and {large / 1e6:.0f} MB with "
            f"{added_bytes / 1e6:.0f} MB more data: {(large - small) / added_bytes:.2f} copies"
        )


if __name__ == "__main__":
    main()
