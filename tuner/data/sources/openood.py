"""OpenOOD v1.5's CIFAR benchmarks (Zhang et al., 2023), from its own image lists."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tuner.config.openood import SUITES
from tuner.data.dataset import Dataset, ReadOptions, Split, conform_dataset
from tuner.data.decode_cache import decode_image_list
from tuner.data.downloads import lock_dataset_directory
from tuner.data.images import Shape
from tuner.data.sources.image_lists import list_relative_names
from tuner.errors import prefix_errors

IMAGE_SHAPE = (32, 32, 3)
IMAGE_LIST_ARCHIVE = "benchmark_imglist"
VALIDATION_ORIGIN = "tiny-imagenet"
# The training outliers, which pytorch-ood does not download. The id is on Google Drive.
OUTLIER_ARCHIVE = "tin597"
OUTLIER_ARCHIVE_ID = "1R0d8zBcUxWNXz6CPXanobniiIfQbpKzn"


@dataclass(frozen=True)
class OpenOodReader:
    """`ood_set` is "outliers", "validation" or a test set of `suite`. None is the ID set."""

    suite: str
    ood_set: str | None = None

    @property
    def _in_distribution_name(self) -> str:
        return self.suite.removeprefix("openood-")

    def read(self, options: ReadOptions) -> Dataset:
        with lock_dataset_directory("openood") as directory:
            benchmark = self._load_benchmark(directory)
            if self.ood_set == "outliers":
                _download_outliers(directory)
        with prefix_errors(self.suite):
            return conform_dataset(self._decode_dataset(benchmark, directory), options)

    def _load_benchmark(self, directory: Path) -> Any:
        import torch
        from pytorch_ood.benchmark import img

        _extract_archives(directory)
        benchmark_class = getattr(img, f"{self._in_distribution_name.upper()}_OpenOOD")
        # pytorch-ood keeps the image lists in torch.hub's directory.
        previous_hub_directory = torch.hub.get_dir()
        torch.hub.set_dir(directory)
        try:
            return benchmark_class(str(directory), transform=None)
        finally:
            torch.hub.set_dir(previous_hub_directory)

    def _decode_dataset(self, benchmark: Any, directory: Path) -> Dataset:
        def decode(image_list: Any, name: str, labels: np.ndarray | None = None) -> Split:
            images, _ = decode_image_list(
                directory, image_list.files, IMAGE_SHAPE, resize_then_crop, f"{self.suite} {name}"
            )
            return Split(images, labels, list_relative_names(image_list.files, directory))

        if self.ood_set is None:
            train, test = benchmark.train_in, benchmark.test_in
            return Dataset(
                train=decode(train, "train", np.array(train.labels).astype(str)),
                test=decode(test, "test", np.array(test.labels).astype(str)),
                # Each image is in a directory that has the name of its class.
                class_names={
                    str(label): Path(file).parent.name
                    for label, file in dict(zip(train.labels, train.files, strict=True)).items()
                },
                origin=self._in_distribution_name,
            )
        if self.ood_set == "outliers":
            from pytorch_ood.dataset.img import ImageListDataset

            list_directory = directory / f"openood_{IMAGE_LIST_ARCHIVE}" / IMAGE_LIST_ARCHIVE
            list_path = list_directory / self._in_distribution_name / f"train_{OUTLIER_ARCHIVE}.txt"
            split = decode(ImageListDataset(str(directory), str(list_path)), self.ood_set)
            # With splits of its own, none of the list is held out.
            return Dataset(train=split, validation=split, test=split, origin=OUTLIER_ARCHIVE)
        if self.ood_set == "validation":
            split = decode(benchmark.val_ood, self.ood_set)
            # With a test split of its own, none of the list is held out.
            return Dataset(train=split, test=split, origin=VALIDATION_ORIGIN)
        image_list = benchmark.test_oods[SUITES[self.suite].index(self.ood_set)]
        _, _, origin = self.ood_set.partition("-")  # "far-svhn" is from "svhn".
        return Dataset(decode(image_list, self.ood_set), origin=origin)


def resize_then_crop(image: Image.Image, shape: Shape) -> np.ndarray:
    """OpenOOD's test transform: torchvision's bilinear `Resize`, then its `CenterCrop`.

    Written with Pillow, so that the decoding processes need not import torch.
    """
    side = shape[0]
    width, height = (int(side * length / min(image.size)) for length in image.size)
    resized = image.convert("RGB").resize((width, height), Image.Resampling.BILINEAR)
    left, top = round((width - side) / 2), round((height - side) / 2)
    return np.asarray(resized.crop((left, top, left + side, top + side)))


def _download_outliers(directory: Path) -> None:
    if (directory / OUTLIER_ARCHIVE).is_dir():
        return
    import gdown

    gdown.download(id=OUTLIER_ARCHIVE_ID, output=str(directory / f"{OUTLIER_ARCHIVE}.zip"))
    _extract_archives(directory)


def _extract_archives(directory: Path) -> None:
    """Extract the archives that a user supplied, or whose extraction was interrupted."""
    # pytorch-ood takes any directory that is not empty for a complete data set.
    for partial_download in directory.glob("*/*.zip*.part"):
        partial_download.unlink()
    for archive in [*directory.glob("*.zip"), *directory.glob("*/*.zip")]:
        completion_marker = archive.with_suffix(".unpacked")
        if completion_marker.exists():
            continue
        name = f"openood_{archive.stem}" if archive.stem == IMAGE_LIST_ARCHIVE else archive.stem
        shutil.unpack_archive(archive, directory / name)
        completion_marker.touch()
