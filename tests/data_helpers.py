"""Small data sets on disk, for the tests of `tuner.data`."""

import itertools
import zlib

import numpy as np
from PIL import Image

from tuner.config.loader import load_study
from tuner.data.dataset import ReadOptions
from tuner.data.sources.registry import create_reader
from tuner.data.splits import prepare_data


def generate_images(count, seed=0, side=4):
    """Uniform noise, so that no two images are equal."""
    return np.random.default_rng(seed).integers(0, 256, (count, side, side, 3), np.uint8)


def write_images(directory, count=3, suffix="png"):
    """Write and return images that differ from those of every other directory."""
    images = generate_images(count, seed=zlib.crc32(bytes(directory)))
    directory.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(directory / f"{index:03}.{suffix}")
    return images


def write_tree(root, *relative_paths, count=3):
    return {path: write_images(root / path, count) for path in relative_paths}


def read_dataset(source, shape=None, image_size=None):
    """Without `shape`, the source is read as the in-distribution set."""
    return create_reader(str(source)).read(ReadOptions(shape, image_size))


def prepare_study(workspace, messages=None, **data):
    study = load_study(workspace.write_study(data=data))
    return prepare_data(study, [].append if messages is None else messages.append)


def get_row_set(array):
    return {row.tobytes() for row in array}


def assert_disjoint(train, test):
    arrays = [train.inputs, train.validation_inputs, test.inputs, train.outliers]
    arrays += [np.concatenate(list(sets.values())) for sets in (train.validation_ood, test.ood)]
    for rows, other_rows in itertools.combinations(map(get_row_set, arrays), 2):
        assert rows
        assert other_rows
        assert not rows & other_rows


def write_openood_suite(root, suite):
    """Write OpenOOD's layout. List number `n` has `50 + 2 * n` images, in two classes."""
    other_cifar = "cifar100" if suite == "cifar10" else "cifar10"
    list_directory = root / "openood_benchmark_imglist/benchmark_imglist" / suite
    list_directory.mkdir(parents=True)
    test_sets = [other_cifar, "tin", "mnist", "svhn", "texture", "places365"]
    list_names = [f"train_{suite}", f"val_{suite}", f"test_{suite}", "val_tin"]
    list_names += [f"test_{name}" for name in test_sets]
    for number, list_name in enumerate(list_names):
        split, _, dataset = list_name.partition("_")
        lines = []
        for label, class_name in enumerate(["sea_lion", "apple"]):
            directory = root / dataset / split / class_name
            write_images(directory, 25 + number)
            lines += [f"{file.relative_to(root)} {label}\n" for file in sorted(directory.iterdir())]
        (list_directory / f"{list_name}.txt").write_text("".join(lines))
