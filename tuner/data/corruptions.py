"""Corrupted test images: in CIFAR-10-C's format (Hendrycks and Dietterich, 2019), or generated."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from tuner.data.arrays import CorruptedData, TestData
from tuner.data.downloads import download_and_extract
from tuner.data.formatting import format_names
from tuner.data.images import conform_images, standardize_images
from tuner.errors import BadInput, prefix_errors

CORRUPTIONS = (
    *("gaussian_noise", "shot_noise", "impulse_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness"),
    *("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
SEVERITIES = range(1, 6)
MAX_GENERATED_COUNT = 500
# The smallest side that imagecorruptions accepts.
MIN_GENERATED_SIDE = 32
# These corruptions do not use NumPy's global generator.
SEEDED_CORRUPTIONS = ("impulse_noise", "glass_blur")
PYTORCH_OOD_CLASSES = {"cifar10-c": "CIFAR10C", "cifar100-c": "CIFAR100C"}


def load_corruptions(
    source: str,
    test: TestData,
    classes: list[str],
    on_message: Callable[[str], None] = lambda _: None,
) -> CorruptedData:
    """`classes` are the in-distribution labels, in the order of the network's outputs."""
    if test.inputs.ndim != 4:
        raise BadInput("only images can be corrupted. Remove this key.")
    if source == "generated":
        return _generate_corruptions(test)
    if source in PYTORCH_OOD_CLASSES:
        from pytorch_ood.dataset import img

        directory = download_and_extract(source, getattr(img, PYTORCH_OOD_CLASSES[source]))
        return _read_corruptions(directory, test, classes)

    directory = Path(source)
    corrupted = _read_corruptions(directory, test, classes)
    used_names = {f"{name}.npy" for name in ("labels", *CORRUPTIONS)}
    unused_names = sorted({path.name for path in directory.iterdir()} - used_names)
    if unused_names:
        on_message(f"{source}: left out {format_names(unused_names)} (not a standard corruption).")
    return corrupted


def _read_corruptions(directory: Path, test: TestData, classes: list[str]) -> CorruptedData:
    labels = _load_array(directory / "labels.npy").reshape(-1).astype(int)
    class_numbers = _match_classes(directory, labels, classes)
    is_selected = np.isin(labels, class_numbers)
    inputs = {}
    for name in CORRUPTIONS:
        path = directory / f"{name}.npy"
        images = _load_array(path)
        with prefix_errors(path):
            if len(images) != len(labels):
                raise BadInput(
                    f"has {len(images)} images for {len(labels)} labels. Download it again."
                )
            if not is_selected.all():
                images = images[is_selected]
            inputs[name] = conform_images(standardize_images(images), test.inputs.shape[1:])
    return CorruptedData(
        directory.name, inputs, np.searchsorted(class_numbers, labels[is_selected])
    )


def _match_classes(directory: Path, labels: np.ndarray, classes: list[str]) -> list[int]:
    """Return the number that `labels` has for each of `classes`."""
    present_numbers = set(labels.tolist())
    if all(label.isdecimal() for label in classes):
        class_numbers = [int(label) for label in classes]
    elif len(present_numbers) == len(classes):
        # Class directories: CIFAR numbers its classes in the alphabetical order of their names.
        class_numbers = list(range(len(classes)))
    else:
        raise BadInput(
            f"{directory} has {len(present_numbers)} classes, and the in-distribution set has "
            f"{len(classes)}. Name that set's own corruptions, or 'generated'."
        )
    if not set(class_numbers) <= present_numbers:
        raise BadInput(
            f"{directory} lacks some in-distribution classes. Name another, or 'generated'."
        )
    return class_numbers


def _load_array(path: Path) -> np.ndarray:
    try:
        return np.asarray(np.load(path, mmap_mode="r"))
    except FileNotFoundError:
        raise BadInput(
            f"{path} is missing. The directory needs labels.npy and one .npy file for each of: "
            f"{', '.join(CORRUPTIONS)}."
        ) from None
    except (OSError, ValueError, EOFError):
        raise BadInput(f"{path} is damaged or unreadable. Download or copy it again.") from None


def _generate_corruptions(test: TestData) -> CorruptedData:
    try:
        from imagecorruptions import corrupt
    except ImportError as error:
        raise BadInput(
            f"'generated' needs an extra ({error}). Install it: pip install '.[corruptions]'."
        ) from None

    shape = test.inputs.shape[1:]
    rows = np.random.RandomState(0).permutation(len(test.inputs))[:MAX_GENERATED_COUNT]
    scale = max(1, MIN_GENERATED_SIDE / min(shape[:2]))
    enlarged_shape = round(shape[0] * scale), round(shape[1] * scale), 3
    clean_images = conform_images(test.inputs[rows], enlarged_shape)

    def corrupt_images(name: str) -> np.ndarray:
        images = []
        for severity in SEVERITIES:
            for image in clean_images:
                options = {"seed": np.random.randint(2**31)} if name in SEEDED_CORRUPTIONS else {}
                images.append(np.asarray(corrupt(image, severity, name, **options)))
        return conform_images(np.stack(images), shape)

    random_state = np.random.get_state()
    np.random.seed(0)
    try:
        inputs = {name: corrupt_images(name) for name in CORRUPTIONS}
    finally:
        np.random.set_state(random_state)
    return CorruptedData("generated", inputs, np.tile(test.labels[rows], len(SEVERITIES)))
