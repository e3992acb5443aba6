"""A study's sources, each read once, and the rows that each entry of the study file selects."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from tuner.config.data import Source
from tuner.data import sampling
from tuner.data.dataset import Dataset, ReadOptions, Subset
from tuner.data.formatting import format_names, to_valid_unicode
from tuner.data.images import MEMORY_HINT
from tuner.data.sources.registry import create_reader
from tuner.errors import BadInput, format_choices

TEST_FRACTION = 0.2
# Two sources are the same data set if they share this fraction of the smaller one.
MIN_SHARED_FRACTION = 0.1


class SourceCache:
    """Every source gets the shape of the first one read, which is the in-distribution set."""

    def __init__(
        self, in_distribution: Source, options: ReadOptions, on_message: Callable[[str], None]
    ) -> None:
        self._in_distribution = in_distribution
        self._options = options
        self._on_message = on_message
        self._datasets: dict[str, Dataset] = {}

    def read(self, source: Source) -> Dataset:
        if source.source not in self._datasets:
            try:
                dataset = create_reader(source.source).read(self._options)
            except MemoryError:
                raise BadInput(f"{source.source} does not fit in memory. {MEMORY_HINT}") from None
            self._datasets[source.source] = dataset
            self._options = ReadOptions(dataset.train.inputs.shape[1:])
            self._report_left_out(source, dataset)
        return self._datasets[source.source]

    def get_splits(self, source: Source) -> dict[str, Subset]:
        """Return the source's own splits, restricted to `source.classes`."""
        return {
            name: self._select_classes(source, Subset.from_split(split))
            for name, split in self.read(source).splits.items()
        }

    def split_train_test(self, source: Source) -> tuple[Subset, Subset]:
        """The test rows are held out before `source.classes` applies, so every entry agrees."""
        dataset = self.read(source)
        train = Subset.from_split(dataset.train)
        if dataset.test:
            test = Subset.from_split(dataset.test)
        else:
            train, test = self.hold_out(source, train, TEST_FRACTION)
        return self._select_classes(source, train), self._select_classes(source, test)

    def hold_out(self, source: Source, subset: Subset, fraction: float) -> tuple[Subset, Subset]:
        """An OOD set of very small classes is not stratified: each would give too many rows."""
        has_large_classes = sampling.compute_median_class_size(subset) * fraction >= 1
        stratify = has_large_classes or source == self._in_distribution
        return sampling.hold_out(subset, fraction, stratify)

    def list_row_names(self, source: Source, subset: Subset) -> list[str]:
        """A row that is not a file is named by its split and its index, such as `x_test[7]`."""
        file_names = subset.split.file_names
        if file_names is not None:
            return [to_valid_unicode(file_names[row]) for row in subset.rows]
        dataset = self.read(source)
        field = next(name for name, split in dataset.splits.items() if split is subset.split)
        split_name = dataset.split_names.get(field, field if len(dataset.splits) > 1 else "row")
        return [f"{split_name}[{row}]" for row in subset.rows]

    def is_same_dataset(self, source: Source, other: Source | None) -> bool:
        """Whether two entries are one data set, or overlapping parts of one, under any names."""
        if other is None:
            return False
        origin = self.read(source).origin
        may_be_disjoint = source.classes and other.classes
        if origin and origin == self.read(other).origin and not may_be_disjoint:
            return True
        hashes, other_hashes = self._get_row_hashes(source), self._get_row_hashes(other)
        shared_count = np.isin(hashes, other_hashes).sum()
        return bool(shared_count >= MIN_SHARED_FRACTION * min(len(hashes), len(other_hashes)))

    def _get_row_hashes(self, source: Source) -> np.ndarray:
        return np.concatenate([subset.row_hashes for subset in self.get_splits(source).values()])

    def _select_classes(self, source: Source, subset: Subset) -> Subset:
        """`source.classes` has labels or class names."""
        if not source.classes:
            return subset
        if subset.labels is None:
            raise BadInput(f"{source.source} has a split with no labels. Remove 'classes'.")
        dataset = self.read(source)
        labels_by_name = {name: label for label, name in dataset.class_names.items()}
        if dataset.train.labels is not None:
            labels_by_name |= {label: label for label in np.unique(dataset.train.labels).tolist()}
        for name in source.classes:
            if name not in labels_by_name:
                choices = format_choices(name, labels_by_name)
                raise BadInput(f"{source.source} has no class '{name}'. {choices}")
        return subset[np.isin(subset.labels, [labels_by_name[name] for name in source.classes])]

    def _report_left_out(self, source: Source, dataset: Dataset) -> None:
        names_by_reason = defaultdict(list)
        for name, reason in dataset.left_out.items():
            names_by_reason[reason].append(name)
        for reason, names in names_by_reason.items():
            self._on_message(f"{source.source}: left out {format_names(names)} ({reason}).")
        for warning in dataset.warnings:
            self._on_message(f"{source.source}: {warning}")
