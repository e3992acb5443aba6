"""Peak memory and speed of training on a data set that is several times a memory cap.

The cap is `ulimit -d`, on a process that converts the set, trains, and reads a whole epoch. Its
timed rounds alternate with those of a process that has a small set in memory. The page cache is
not under the cap, so the set is evicted from it before each round. It needs Linux.
"""

import argparse
import math
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
import zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from numpy.lib import format as npy_format

from tuner.config.study import Study
from tuner.data.cache_directory import CACHE_VARIABLE
from tuner.data.device_rows import StreamedRows
from tuner.data.loaders import DeviceData
from tuner.data.splits import prepare_data
from tuner.device import Device, keep_freed_memory
from tuner.training.trainer import Trainer

CLASS_COUNT = 10
HELD_OUT_COUNT = 200
IN_MEMORY_COUNT = 4000
WRITTEN_CHUNK_SIZE = 1000

# This process's trainer.
_trainer: Trainer


def write_noise(path: Path, image_count: int, side: int, seed: int) -> None:
    """Write an `.npz` file in chunks. Pixel values do not affect the cost of a step."""
    generator = np.random.default_rng(seed)
    counts = {"train": image_count, "val": HELD_OUT_COUNT, "test": HELD_OUT_COUNT}
    with zipfile.ZipFile(path, "w") as archive:
        for split, count in counts.items():
            with archive.open(f"y_{split}.npy", "w", force_zip64=True) as file:
                np.save(file, np.arange(count) % CLASS_COUNT)
            with archive.open(f"x_{split}.npy", "w", force_zip64=True) as file:
                header = {"descr": "|u1", "fortran_order": False, "shape": (count, side, side, 3)}
                npy_format.write_array_header_1_0(file, header)
                for start in range(0, count, WRITTEN_CHUNK_SIZE):
                    row_count = min(WRITTEN_CHUNK_SIZE, count - start)
                    file.write(generator.bytes(row_count * side * side * 3))


def evict_from_page_cache(directory: Path) -> None:
    for path in directory.rglob("*.rows"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _prepare_trainer(source: Path, options: argparse.Namespace) -> bool:
    """Return whether its inputs are streamed."""
    global _trainer
    torch.set_num_threads(1)
    keep_freed_memory()
    study = Study.model_validate(
        {
            "name": "benchmark",
            "data": {"in_distribution": str(source), "outliers": str(source.with_stem("outliers"))},
            "model": {"name": options.model},
            "training": {"batch_size": options.batch_size},
            "objectives": ["cross_entropy"],
        }
    )
    recipe = study.create_recipe("cross_entropy", study.get_published_values("cross_entropy"))
    data, _ = prepare_data(study)
    _trainer = Trainer(recipe, DeviceData(data, Device.select(gpu=False)))
    return isinstance(_trainer.data.inputs, StreamedRows)


def _time_steps(step_count: int, seed: int) -> float:
    """The first step is not timed: it waits for its batch, once in an epoch."""
    _trainer.step.start_epoch(seed)
    _trainer.step.run(0, 0)
    start = time.perf_counter()
    for _ in range(step_count):
        _trainer.step.run(0, 0)
    return time.perf_counter() - start


def _read_epoch() -> tuple[float, int]:
    """Return the images per second without training, and the process's peak resident bytes."""
    _trainer.run_validation()
    sampler = _trainer.step.sampler
    sampler.start_epoch(seed=0)
    start = time.perf_counter()
    for _ in range(sampler.step_count):
        sampler.sample_batch()
    rate = sampler.images_per_epoch / (time.perf_counter() - start)
    return rate, _trainer.data.device.get_peak_memory()


def _limit_child_process(pool: ProcessPoolExecutor, cap_bytes: int) -> None:
    """Start the pool's process under the cap, which ood-tuner reads when it is imported."""
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (cap_bytes, limits[1]))
    try:
        pool.submit(os.getpid).result()
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def run_benchmark(directory: Path, options: argparse.Namespace) -> None:
    cap_bytes, row_bytes = int(options.cap * 2**30), options.side**2 * 3
    image_count = math.ceil(options.factor * cap_bytes / row_bytes)
    counts = {"large": image_count, "small": IN_MEMORY_COUNT, "outliers": HELD_OUT_COUNT}
    for seed, (name, count) in enumerate(counts.items()):
        write_noise(directory / f"{name}.npz", count, options.side, seed)

    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as capped, ProcessPoolExecutor(1, spawn) as uncapped:
        _limit_child_process(capped, cap_bytes)
        start = time.perf_counter()
        if not capped.submit(_prepare_trainer, directory / "large.npz", options).result():
            raise SystemExit("The set fits in memory. Raise --factor.")
        preparation_seconds = time.perf_counter() - start
        uncapped.submit(_prepare_trainer, directory / "small.npz", options).result()
        rounds = []
        for seed in range(1 + options.rounds):
            evict_from_page_cache(directory)
            pools = uncapped, capped
            rounds.append(
                [pool.submit(_time_steps, options.steps, seed).result() for pool in pools]
            )
        read_rate, peak_bytes = capped.submit(_read_epoch).result()

    memory_seconds, mapped_seconds = map(statistics.median, zip(*rounds[1:], strict=True))
    images_per_round = options.steps * options.batch_size
    print(f"{options.model}, {image_count:,} images of {options.side} pixels, one CPU thread")
    print(f"  data set     {image_count * row_bytes / 2**30:8.2f} GiB")
    print(f"  cap          {options.cap:8.2f} GiB")
    print(f"  peak memory  {peak_bytes / 2**30:8.2f} GiB")
    print(f"  preparation  {preparation_seconds:8.0f} s")
    print(f"  in memory    {images_per_round / memory_seconds:8.1f} images/s")
    print(f"  mapped       {images_per_round / mapped_seconds:8.1f} images/s")
    print(f"  speed ratio  {memory_seconds / mapped_seconds:8.2f}")
    print(f"  reading only {read_rate:8.0f} images/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cap", type=float, default=1.5, help="the memory cap, in GiB")
    parser.add_argument("--factor", type=float, default=3, help="the set's size over the cap")
    parser.add_argument("--model", default="wrn-10-1")
    parser.add_argument("--side", type=int, default=64, help="the image size, in pixels")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--steps", type=int, default=20, help="steps per round")
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds, after one warm-up")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.environ[CACHE_VARIABLE] = directory
        run_benchmark(Path(directory), options)


if __name__ == "__main__":
    main()
