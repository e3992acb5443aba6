"""The time and memory to read a directory of images, with a cold and a warm cache."""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from tuner.config.study import Study
from tuner.data.splits import prepare_data

DIGITS = {
    "in_distribution": {"source": "digits", "classes": [0, 1]},
    "outliers": {"source": "digits", "classes": [2]},
}


def write_images(directory: Path, count: int, side: int) -> None:
    rng = np.random.default_rng(count)
    for number in range(count):
        class_directory = directory / str(number % 100)
        class_directory.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 256, (side, side + number % 8, 3), np.uint8)
        Image.fromarray(pixels).save(class_directory / f"{number}.jpg")


def measure_loading(directory: Path) -> tuple[float, float]:
    """Return the seconds taken, and the increase of the peak resident set size in megabytes."""
    data = {"in_distribution": str(directory), "outliers": "digits"}
    study = Study.model_validate({"name": "loading", "data": data, "objectives": ["contreg"]})
    prepare_data(Study.model_validate(dict(study, data=data | DIGITS)))  # Triggers the imports.
    initial_kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start = time.perf_counter()
    prepare_data(study)
    added_kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_kilobytes
    return time.perf_counter() - start, added_kilobytes / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", nargs="+", type=int, default=[10_000, 100_000])
    parser.add_argument("--side", type=int, default=64)
    options = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    for count in options.counts:
        with tempfile.TemporaryDirectory() as root:
            os.environ["OOD_TUNER_DATA"] = f"{root}/cache"
            directory = Path(root, "images")
            write_images(directory, count, options.side)
            for cache_state in "first", "cached":
                with ProcessPoolExecutor(1, spawn) as executor:
                    seconds, megabytes = executor.submit(measure_loading, directory).result()
                print(
                    f"{count} images, {cache_state}: {seconds:.1f} s, {megabytes:.0f} MB",
                    flush=True,
                )


if __name__ == "__main__":
    main()
