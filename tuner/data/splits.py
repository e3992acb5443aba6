"""A study's training, validation and test data. No image is in more than one of them.

The splits depend on the data alone, never on a run's seed.
"""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tuner.config import plugins
from tuner.config.data import Data, Source
from tuner.config.recipe import Setup
from tuner.core.input_spec import InputSpec
from tuner.data.arrays import ID_KEY, TestData, TrainingData, get_ood_key
from tuner.data.corruptions import load_corruptions
from tuner.data.dataset import ReadOptions, Subset
from tuner.data.embeddings import load_embeddings
from tuner.data.formatting import format_names
from tuner.data.images import Shape
from tuner.data.normalization import compute_statistics
from tuner.data.sampling import sample_rows
from tuner.data.source_cache import TEST_FRACTION, SourceCache
from tuner.errors import BadInput, prefix_errors

# With 50 OOD images, the standard error of an AUROC of 0.75 is about 0.04; with 5, over 0.1.
MIN_VALIDATION_COUNT = 50
# The largest fraction of the in-distribution training split that is held out to reach that count.
MAX_RAISED_FRACTION = 1 / 3
MIN_TRAINING_OUTLIER_COUNT = 20
MAX_VALIDATION_OOD_COUNT = 5000


def prepare_data(
    setup: Setup,
    on_message: Callable[[str], None] = lambda _: None,
    stored_fingerprint: str | None = None,
    max_image_size: int | None = None,
) -> tuple[TrainingData, TestData]:
    """`on_message` receives a message for all data that was given and is not used.

    `stored_fingerprint` is that of a search to continue. One that release 0.1.0 began had no
    minimum validation size, and gets the same splits again. `max_image_size` replaces
    `data.image_size` with an upper bound, for a network that enlarges its inputs itself.
    """
    options = ReadOptions(image_size=setup.data.image_size)
    if max_image_size:
        options = ReadOptions(image_size=max_image_size, keep_smaller=True)
    if stored_fingerprint:
        messages: list[str] = []
        with contextlib.suppress(BadInput):  # The second attempt raises it again.
            training_data, test_data = _split_data(
                setup, options, messages.append, min_validation_count=1
            )
            if training_data.fingerprint == stored_fingerprint:
                for message in messages:
                    on_message(message)
                return training_data, test_data
            del training_data, test_data
    return _split_data(setup, options, on_message, MIN_VALIDATION_COUNT)


def _split_data(
    setup: Setup, options: ReadOptions, on_message: Callable[[str], None], min_validation_count: int
) -> tuple[TrainingData, TestData]:
    config = setup.data
    splitter = _Splitter(config, options, on_message, min_validation_count)
    with prefix_errors("data.in_distribution"):
        train, validation, test = splitter.split_in_distribution()
        classes = _list_classes(train, validation, test)
    check_shape(setup, train.inputs.shape[1:])

    # In this order: an image that occurs twice stays in the earlier split.
    with prefix_errors("data.outliers"):
        outliers = splitter.select_outliers()
    with prefix_errors("data.validation_ood" if config.validation_ood else "data.outliers"):
        validation_ood = splitter.select_validation_ood()
    with prefix_errors("data.in_distribution"):
        test = splitter.select_test_rows(config.in_distribution, test)
    with prefix_errors("data.test_ood"):
        test_ood = splitter.select_test_ood()
    splitter.report_unused_rows()

    dataset = splitter.sources.read(config.in_distribution)
    mean, std = compute_statistics(train.inputs)
    spec = InputSpec(
        shape=train.inputs.shape[1:],
        classes=[dataset.class_names.get(label, label) for label in classes],
        mean=mean,
        std=std,
        white_levels=dataset.white_levels,
    )
    test_data = TestData(
        test.inputs,
        _encode_labels(test, classes),
        {name: subset.inputs for name, subset in test_ood.items()},
        {source.label: splitter.get_marks(source) for source in config.test_sets},
    )
    test_data.names[ID_KEY] = splitter.sources.list_row_names(config.in_distribution, test)
    for source in config.test_sets:
        row_names = splitter.sources.list_row_names(source, test_ood[source.label])
        test_data.names[get_ood_key(source.label)] = row_names
    if config.corruptions:
        with prefix_errors("data.corruptions"):
            test_data.corrupted = load_corruptions(
                config.corruptions, test_data, classes, on_message
            )
    with prefix_errors("data.label_embeddings"):
        label_embeddings = load_embeddings(config.label_embeddings or [], spec.classes)
    training_data = TrainingData(
        spec,
        train.inputs,
        _encode_labels(train, classes),
        train.inputs[:0].copy() if outliers is None else outliers.inputs,
        validation.inputs,
        _encode_labels(validation, classes),
        {name: subset.inputs for name, subset in validation_ood.items()},
        label_embeddings,
    )
    return training_data, test_data


def check_shape(setup: Setup, shape: Shape) -> None:
    is_image = len(shape) == 3
    accepts_vectors = setup.model.name.startswith("mlp") or setup.model.factory_name
    if not is_image and not accepts_vectors:
        raise BadInput(
            f"model.name: {setup.model.name} needs images, not rows of numbers. Use mlp."
        )
    is_square = is_image and shape[0] == shape[1]
    for objective in setup.objective_names:
        if plugins.get_objective(objective).needs_square_images and not is_square:
            raise BadInput(f"{objective} needs square images. Set data.image_size, or remove it.")


class _Splitter:
    """Assigns rows to splits, and omits each row whose content an earlier split contains."""

    def __init__(
        self,
        config: Data,
        options: ReadOptions,
        on_message: Callable[[str], None],
        min_validation_count: int,
    ) -> None:
        self.sources = SourceCache(config.in_distribution, options, on_message)
        self._config = config
        self._on_message = on_message
        # The row hashes of the training and validation splits, and of the test splits. Test
        # splits may share rows with each other.
        self._used_hashes = np.empty(0, np.int64)
        self._test_hashes = np.empty(0, np.int64)
        self._min_validation_count = min_validation_count
        self._min_validation_ood_count = math.ceil(
            min_validation_count / len(config.validation_sets)
        )

    def split_in_distribution(self) -> tuple[Subset, Subset, Subset]:
        """Return the training rows, the validation rows, and the candidate test rows."""
        source = self._config.in_distribution
        train, test = self.sources.split_train_test(source)
        train = sample_rows(train, source.limit)
        validation = self.sources.get_splits(source).get("validation")
        if validation is None:
            train, validation = self._hold_out_validation(source, train)
        else:
            validation = sample_rows(validation, source.limit)
        _list_classes(train, validation, test)  # Missing labels explain an empty split better.
        self._mark_used(train)
        validation = self._remove_used(source, validation, "validation")
        self._mark_used(validation)
        for name, subset in {"validation": validation, "test": test}.items():
            missing_classes = sorted(_get_label_set(train) - _get_label_set(subset))
            if missing_classes:
                self._on_message(
                    f"{source.label} has no {name} images of class {format_names(missing_classes)}."
                )
        return train, validation, test

    def select_outliers(self) -> Subset | None:
        source = self._config.outliers
        if source is None:
            return None
        self._check_not_in_distribution(source)
        outliers = sample_rows(self.sources.split_train_test(source)[0], source.limit)
        if not self.sources.read(source).validation:
            outliers, _ = self.sources.hold_out(source, outliers, self._config.validation_fraction)
        outliers = self._remove_used(source, outliers, "training")
        for validation_source in self._config.validation_sets:
            outliers = self._reserve_for_validation(validation_source, outliers)
        self._mark_used(outliers)
        return outliers

    def select_validation_ood(self) -> dict[str, Subset]:
        subsets = {}
        min_count = self._min_validation_ood_count
        for source in self._config.validation_sets:
            self._check_not_in_distribution(source)
            has_own_split = self.sources.read(source).validation is not None
            is_outlier_set = self.sources.is_same_dataset(source, self._config.outliers)
            candidates = self._remove_used(
                source,
                self._get_validation_candidates(source),
                "validation",
                expect_duplicates=is_outlier_set and not has_own_split,
            )
            if len(candidates) < min_count:
                raise self._create_shortage_error(source, min_count - len(candidates))
            max_count = min(source.limit or MAX_VALIDATION_OOD_COUNT, MAX_VALIDATION_OOD_COUNT)
            subsets[source.label] = sample_rows(candidates, max(max_count, min_count))
        for subset in subsets.values():
            self._mark_used(subset)
        return subsets

    def select_test_ood(self) -> dict[str, Subset]:
        subsets = {}
        for source in self._config.test_sets:
            self._check_not_in_distribution(source)
            splits = self.sources.get_splits(source)
            expect_duplicates = "test" not in splits and bool(self.get_marks(source))
            candidates = splits.get("test", splits["train"])
            subsets[source.label] = self.select_test_rows(source, candidates, expect_duplicates)
        return subsets

    def select_test_rows(
        self, source: Source, candidates: Subset, expect_duplicates: bool = False
    ) -> Subset:
        subset = self._remove_used(source, candidates, "testing", expect_duplicates)
        subset = sample_rows(subset, source.limit)
        self._test_hashes = np.concatenate([self._test_hashes, subset.row_hashes])
        return subset

    def get_marks(self, source: Source) -> str:
        config, marks = self._config, ""
        if self.sources.is_same_dataset(source, config.outliers):
            marks += "*"
        if any(self.sources.is_same_dataset(source, other) for other in config.validation_sets):
            marks += "†"
        return marks

    def report_unused_rows(self) -> None:
        """Report the rows of the user's own files that neither a split nor `limit` accounts for."""
        config = self._config
        used_hashes = np.concatenate([self._used_hashes, self._test_hashes])
        entries = [config.outliers, *config.validation_sets, *config.test_sets]
        sources = {source.label: source for source in entries if source}
        for source in sources.values():
            if source.limit or not Path(source.source).is_absolute():
                continue
            for name, subset in self.sources.get_splits(source).items():
                unused_count = np.isin(subset.row_hashes, used_hashes, invert=True).sum()
                if unused_count:
                    self._on_message(
                        f"{source.label}: {unused_count} of the {len(subset)} images in its "
                        f"{name} split are not used by this study."
                    )

    def _hold_out_validation(self, source: Source, rows: Subset) -> tuple[Subset, Subset]:
        fraction = self._config.validation_fraction
        train, validation = self.sources.hold_out(source, rows, fraction)
        if len(validation) >= self._min_validation_count:
            return train, validation
        raised_fraction = min(self._min_validation_count / len(rows), MAX_RAISED_FRACTION)
        train, enlarged = self.sources.hold_out(source, rows, max(fraction, raised_fraction))
        if len(enlarged) > len(validation):
            self._on_message(
                f"{source.label}: {len(enlarged)} images are held out for validation, because "
                f"data.validation_fraction gives only {len(validation)}."
            )
        return train, enlarged

    def _get_validation_candidates(self, source: Source) -> Subset:
        splits = self.sources.get_splits(source)
        if "validation" in splits:
            return splits["validation"]
        return self.sources.split_train_test(source)[0]

    def _reserve_for_validation(self, source: Source, outliers: Subset) -> Subset:
        """Return `outliers` without the rows that `source` needs to reach the minimum count."""
        if not self.sources.is_same_dataset(source, self._config.outliers):
            return outliers
        candidates = self._get_validation_candidates(source)
        candidates = candidates[~np.isin(candidates.row_hashes, self._used_hashes)]
        is_outlier = np.isin(candidates.row_hashes, outliers.row_hashes)
        missing_count = self._min_validation_ood_count - int((~is_outlier).sum())
        if missing_count <= 0 or not is_outlier.any():
            return outliers
        spare_count = len(outliers) - MIN_TRAINING_OUTLIER_COUNT
        if missing_count > spare_count:
            raise self._create_shortage_error(source, missing_count - spare_count)
        reserved = sample_rows(candidates[is_outlier], missing_count)
        self._on_message(
            f"{source.label}: {len(reserved)} more outliers are held out, because validation "
            f"needs {self._min_validation_ood_count}."
        )
        return outliers[~np.isin(outliers.row_hashes, reserved.row_hashes)]

    def _create_shortage_error(self, source: Source, missing_count: int) -> BadInput:
        splits = self.sources.get_splits(source)
        needs = f"{self._min_validation_ood_count} for validation"
        if "validation" in splits:
            count, location = len(splits["validation"]), " in its validation split"
        else:
            count, location = len(splits["train"]), ""
            if self.sources.is_same_dataset(source, self._config.outliers):
                needs += f", {MIN_TRAINING_OUTLIER_COUNT} for training"
            if "test" in splits:
                location = " in its train split"
            else:
                missing_count = math.ceil(missing_count / (1 - TEST_FRACTION))
                needs += f", and {TEST_FRACTION:.0%} for testing"
        return BadInput(
            f"{source.label} has {count} images{location}, and needs {count + missing_count}: "
            f"{needs}. With fewer, the validation AUROC is too noisy to select trials on."
        )

    def _check_not_in_distribution(self, source: Source) -> None:
        if self.sources.is_same_dataset(source, self._config.in_distribution):
            raise BadInput(
                f"{source.label} is the in-distribution data. Name another set, or other classes."
            )

    def _mark_used(self, subset: Subset) -> None:
        self._used_hashes = np.concatenate([self._used_hashes, subset.row_hashes])

    def _remove_used(
        self, source: Source, subset: Subset, purpose: str, expect_duplicates: bool = False
    ) -> Subset:
        unused = subset[~np.isin(subset.row_hashes, self._used_hashes)]
        if not len(unused):
            raise BadInput(f"{source.label} has no images left for {purpose}. Add more.")
        if len(unused) < len(subset) and not expect_duplicates:
            self._on_message(
                f"{len(subset) - len(unused)} of {source.label}'s images for {purpose} are "
                "duplicates of images in an earlier split, and are left out."
            )
        return unused


def _get_label_set(subset: Subset) -> set[str]:
    if subset.labels is None:
        raise BadInput(
            "has a split with no labels. Put each image in its class's directory, "
            "or save a y_ array for each x_ array."
        )
    return set(np.unique(subset.labels).tolist())


def _list_classes(train: Subset, validation: Subset, test: Subset) -> list[str]:
    """Return the labels in the order of the network's outputs."""
    classes = sorted(_get_label_set(train))
    if all(label.removeprefix("-").isdecimal() for label in classes):
        classes.sort(key=int)
    if len(classes) < 2:
        raise BadInput("has only one class. A classifier needs at least two.")
    for name, subset in {"validation": validation, "test": test}.items():
        untrained_classes = sorted(_get_label_set(subset) - set(classes))
        if untrained_classes:
            raise BadInput(
                f"class '{untrained_classes[0]}' has {name} images, but no training images. "
                "Add some, or select the other classes with 'classes'."
            )
    return classes


def _encode_labels(subset: Subset, classes: list[str]) -> np.ndarray:
    assert subset.labels is not None
    indices = {label: index for index, label in enumerate(classes)}
    return np.array([indices[label] for label in subset.labels], np.int64)
