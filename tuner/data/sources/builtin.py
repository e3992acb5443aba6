"""Data sets by name: downloaded once into the cache, or generated."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import ImageOps

from tuner.data.dataset import Dataset, ReadOptions, Split, conform_dataset
from tuner.data.downloads import download_and_extract, download_file, lock_dataset_directory
from tuner.data.image_files import open_image
from tuner.data.images import resize_image, standardize_images
from tuner.data.listing import list_directory
from tuner.errors import prefix_errors

ID_CENTERS = np.array([(0, 0), (6, 0), (3, 3 * 3**0.5)])
OOD_CENTERS = np.array([(-8 / 3, 4), (2, 2), (8, 4), (3.5, 8)])
LSUN_SIDE = 32


@dataclass(frozen=True)
class BuiltinReader:
    name: str

    def read(self, options: ReadOptions) -> Dataset:
        dataset = LOADERS[self.name]()
        with prefix_errors(self.name):
            return conform_dataset(dataset, options)


def _load_cifar(name: str) -> Dataset:
    from torchvision import datasets

    dataset_class = getattr(datasets, name.upper())
    with lock_dataset_directory(name) as directory:
        try:
            splits = [dataset_class(directory, train=train) for train in (True, False)]
        except RuntimeError:  # The extracted files are missing, or fail their checksums.
            archive = directory / dataset_class.filename
            download_file([dataset_class.url], archive, dataset_class.tgz_md5)
            datasets.utils.extract_archive(archive, directory)
            splits = [dataset_class(directory, train=train) for train in (True, False)]
    return _convert_torchvision(name, *splits)


def _load_mnist(name: str, class_name: str) -> Dataset:
    from torchvision import datasets

    dataset_class = getattr(datasets, class_name)
    raw_subdirectory = f"{class_name}/raw"
    with lock_dataset_directory(name, raw_subdirectory) as directory:
        try:
            splits = [dataset_class(directory, train=train) for train in (True, False)]
        except (RuntimeError, ValueError):  # The extracted files are missing or truncated.
            for filename, md5 in dataset_class.resources:
                archive = directory / raw_subdirectory / filename
                download_file([mirror + filename for mirror in dataset_class.mirrors], archive, md5)
                datasets.utils.extract_archive(archive)
            splits = [dataset_class(directory, train=train) for train in (True, False)]
    return _convert_torchvision(name, *splits)


def _convert_torchvision(name: str, train: Any, test: Any) -> Dataset:
    return Dataset(
        train=_create_split(train.data, train.targets),
        test=_create_split(test.data, test.targets),
        class_names={str(index): class_name for index, class_name in enumerate(train.classes)},
        origin=name,
    )


def _create_split(inputs: ArrayLike, labels: ArrayLike) -> Split:
    return Split(standardize_images(np.asarray(inputs)), np.asarray(labels).astype(str))


def _load_svhn() -> Dataset:
    from torchvision.datasets import SVHN

    def load_split(name: str) -> Split:
        with lock_dataset_directory("svhn") as directory:
            try:
                split = SVHN(directory, split=name)
            except RuntimeError:  # The file is missing, or fails its checksum.
                url, filename, md5 = SVHN.split_list[name]
                download_file([url], directory / filename, md5)
                split = SVHN(directory, split=name)
        return _create_split(split.data, split.labels)

    return Dataset(train=load_split("train"), test=load_split("test"), origin="svhn")


def _load_lsun(name: str, class_name: str) -> Dataset:
    """Only the central 32×32 pixels are kept, since a constant border would identify the set."""
    from pytorch_ood.dataset import img

    directory = download_and_extract(name, getattr(img, class_name))
    images = []
    for file in list_directory(directory).images:
        image, _ = open_image(Path(file))
        image = ImageOps.crop(image, border=(image.width - LSUN_SIDE) // 2)
        images.append(resize_image(image, (LSUN_SIDE, LSUN_SIDE, 3)))
    return Dataset(Split(np.stack(images)), origin="lsun")


def _load_digits() -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return Dataset(_create_split(digits.images / 16, digits.target))


def _generate_gaussians(centers: np.ndarray) -> Dataset:
    generator = np.random.default_rng(len(centers))

    def generate_split(rows_per_class: int) -> Split:
        labels = np.repeat(np.arange(len(centers)), rows_per_class)
        return _create_split(generator.normal(centers[labels], 0.2**0.5), labels)

    return Dataset(train=generate_split(4000), test=generate_split(1000))


def _generate_uniform() -> Dataset:
    id_points = _generate_gaussians(ID_CENTERS).train.inputs[:]
    low, high = id_points.min(0) - 5, id_points.max(0) + 5
    points = standardize_images(np.random.default_rng(0).uniform(low, high, (43_000, 2)))
    return Dataset(train=Split(points[:40_000]), test=Split(points[40_000:]))


LOADERS: dict[str, Callable[[], Dataset]] = {
    "cifar10": partial(_load_cifar, "cifar10"),
    "cifar100": partial(_load_cifar, "cifar100"),
    "fashion-mnist": partial(_load_mnist, "fashion-mnist", "FashionMNIST"),
    "mnist": partial(_load_mnist, "mnist", "MNIST"),
    "svhn": _load_svhn,
    "lsun-crop": partial(_load_lsun, "lsun-crop", "LSUNCrop"),
    "lsun-resize": partial(_load_lsun, "lsun-resize", "LSUNResize"),
    "digits": _load_digits,
    "gaussians": partial(_generate_gaussians, ID_CENTERS),
    "gaussians-ood": partial(_generate_gaussians, OOD_CENTERS),
    "gaussians-uniform": _generate_uniform,
}
