"""A data set from a directory of images."""

from dataclasses import dataclass, replace
from pathlib import Path

from tuner.data.dataset import Dataset, ReadOptions
from tuner.data.sources.directory_layout import find_layout
from tuner.data.sources.image_lists import ListedSplit, check_images_expected, decode_dataset
from tuner.data.sources.split_names import SPLITS_BY_NAME

TINY_IMAGENET_INDEX = "wnids.txt"


@dataclass(frozen=True)
class DirectoryReader:
    path: Path

    def read(self, options: ReadOptions) -> Dataset:
        check_images_expected(self.path, options)
        layout = find_layout(self.path, needs_labels=options.is_in_distribution)
        files = [file for split in layout.splits.values() for file in split.files]
        splits = {
            name: ListedSplit(len(split.files), split.labels)
            for name, split in layout.splits.items()
        }
        dataset = decode_dataset(self.path, files, splits, options)
        return replace(dataset, origin=self._find_origin(), left_out=layout.left_out)

    def _find_origin(self) -> str | None:
        root = self.path.parent if self.path.name.lower() in SPLITS_BY_NAME else self.path
        return "tiny-imagenet" if (root / TINY_IMAGENET_INDEX).is_file() else None
