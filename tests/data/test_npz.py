"""The keys, labels and pixel ranges of `.npz` files."""

import numpy as np
import pytest
from data_helpers import generate_images, read_dataset

from tuner.core.input_spec import InputSpec, WhiteLevels
from tuner.data.images import convert_image
from tuner.errors import BadInput

IMAGES, LABELS = generate_images(12, side=6), np.arange(12) % 3
# Not multiples of 1/255, as after resampling.
UNIT_FLOATS = np.random.default_rng(0).uniform(0, 1, IMAGES.shape).astype(np.float32)


@pytest.fixture
def read_arrays(tmp_path):
    def read(**arrays):
        np.savez(tmp_path / "set.npz", **arrays)
        return read_dataset(tmp_path / "set.npz")

    return read


def set_first_pixel(images, value):
    images = images.copy()
    images[0, 0, 0, 0] = value
    return images


def generate_centered_sparse_images():
    """Like MNIST minus its mean, whose minimum is within the allowed overshoot."""
    images = np.where(UNIT_FLOATS > 0.9, UNIT_FLOATS, 0)
    return images - images.mean()


@pytest.mark.parametrize(
    "images",
    [
        pytest.param((UNIT_FLOATS - 0.45) / 0.22, id="normalized"),
        pytest.param((UNIT_FLOATS - 0.03) / 0.3, id="normalized-with-a-low-mean"),
        pytest.param(UNIT_FLOATS * 2 - 1, id="minus-one-to-one"),
        pytest.param(generate_centered_sparse_images(), id="centered"),
        pytest.param(generate_centered_sparse_images() * 255, id="centered-255"),
        pytest.param(set_first_pixel(UNIT_FLOATS, 1.5), id="hot-pixel-1.5"),
        pytest.param(set_first_pixel(UNIT_FLOATS, 3), id="hot-pixel-3"),
        pytest.param(set_first_pixel(UNIT_FLOATS, 255), id="hot-pixel-255"),
        pytest.param(UNIT_FLOATS / 255, id="divided-twice"),
        pytest.param(IMAGES.astype(np.uint16) * 16, id="12-bit"),
        pytest.param(set_first_pixel(IMAGES.astype(np.uint16), 65535), id="hot-pixel-16-bit"),
        pytest.param(IMAGES.astype(np.int16) - 100, id="signed"),
    ],
)
def test_a_range_that_would_be_misread_is_refused_with_its_bounds(read_arrays, images):
    with pytest.raises(BadInput) as raised:
        read_arrays(x_train=images, y_train=LABELS)
    assert f"x_train: has pixels from {images.min():g} to {images.max():g}" in str(raised.value)


def test_a_class_with_another_range_is_refused_by_name(read_arrays):
    images = UNIT_FLOATS.copy()
    images[LABELS != 2] *= 255
    with pytest.raises(BadInput, match="most images of class '2' are nearly black"):
        read_arrays(x_train=images, y_train=LABELS)


def test_one_dark_image_is_read_and_counted(read_arrays):
    images = UNIT_FLOATS.copy()
    images[0] /= 100
    dataset = read_arrays(x_train=images, y_train=LABELS)
    assert dataset.warnings == ["1 images of x_train are nearly black in 8 bits."]


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        (np.float32([-0.02, 0.2, 1.0000001]), [0, 51, 255]),
        (np.float32([-3, 51, 260]), [0, 51, 255]),
        (np.uint8([0, 1, 1]), [0, 255, 255]),
        (np.float64([0, 3, 12]), [0, 3, 12]),
        (np.float32([0, 3, 12]) / 255, [0, 3, 12]),
    ],
)
def test_pixel_values_keep_their_brightness(read_arrays, saved, expected):
    dataset = read_arrays(x_train=np.tile(saved, (2, 5, 5, 1)))
    assert dataset.train.inputs[0, 0, 0].tolist() == expected


@pytest.mark.parametrize(
    "convert",
    [
        lambda images: images,
        lambda images: images / 255,
        lambda images: images.astype(np.float32),
        lambda images: images.astype(np.int64),
        lambda images: images.astype(np.uint16),
        lambda images: images.astype(np.uint16) * 257,
        lambda images: images.astype(">u2") * np.uint16(257),
        lambda images: (images > 128).astype(np.uint8),
        lambda images: images > 128,
        lambda images: images.transpose(0, 3, 1, 2),
        lambda images: images[..., 0],
    ],
)
def test_one_image_is_converted_as_it_was_in_the_training_array(read_arrays, convert):
    images = IMAGES.copy()
    images[0] = images[0] > 128  # On its own, it could be a binary image.
    array = convert(images)
    dataset = read_arrays(x_train=array)
    shape = dataset.train.inputs.shape[1:]
    spec = InputSpec(shape=shape, classes=[], mean=[], std=[], white_levels=dataset.white_levels)
    np.testing.assert_array_equal([convert_image(row, spec) for row in array], dataset.train.inputs)


@pytest.mark.parametrize(
    ("image", "float_level"),
    [
        ((UNIT_FLOATS[0] - 0.5) / 0.25, 1),
        (set_first_pixel(UNIT_FLOATS, 2.5)[0], 1),
        (set_first_pixel(UNIT_FLOATS, 200)[0], 1),
        (UNIT_FLOATS[0], 255),
    ],
)
def test_one_image_with_an_ambiguous_range_is_refused(image, float_level):
    white_levels = WhiteLevels(floating=float_level)
    spec = InputSpec(shape=image.shape, classes=[], mean=[], std=[], white_levels=white_levels)
    with pytest.raises(BadInput, match="has pixels from"):
        convert_image(image, spec)


@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_val y_val x_test y_test",
        "x_train y_train X_valid Y_valid X_test y_test",
        "train_images train_labels val_images val_labels test_images test_labels",
        "trainX trainY validationX validationY testX testY",
    ],
)
def test_common_key_spellings_give_three_splits(read_arrays, keys):
    images, labels = np.split(IMAGES, 3), np.split(LABELS[:, None], 3)
    arrays = [array for pair in zip(images, labels, strict=True) for array in pair]
    dataset = read_arrays(**dict(zip(keys.split(), arrays, strict=True)))
    assert list(dataset.splits) == ["train", "validation", "test"]
    np.testing.assert_array_equal([split.inputs for split in dataset.splits.values()], images)
    assert dataset.test.labels.tolist() == ["2", "0", "1", "2"]
    assert dataset.left_out == {}


def test_other_arrays_are_named_and_never_loaded(read_arrays):
    dataset = read_arrays(
        x_train=IMAGES, train_features=np.ones((12, 2)), labels=LABELS, meta=np.array([object()])
    )
    assert list(dataset.left_out) == ["train_features", "labels", "meta"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": IMAGES}, "has no x_train or x_test, only: arr_0"),
        ({"X_train": IMAGES, "train_images": IMAGES}, "X_train and train_images, and each could"),
        ({"x_train": IMAGES, "x_tset": IMAGES, "y_test": LABELS}, "y_test, but no inputs.*x_tset"),
        ({"x_train": IMAGES, "y_train": np.eye(3)[LABELS]}, "one label for each row"),
        ({"x_train": IMAGES, "y_train": LABELS / 2}, "fractions"),
        ({"x_train": np.full((9, 8, 8, 4), 7)}, "fourth channel"),
        ({"x_train": np.full((9, 8, 8), np.nan)}, "NaN"),
        ({"x_train": np.full((9, 2), 1e39)}, "1e.39, which exceeds the float32 range"),
        ({"x_train": np.array([object()])}, "x_train is not a plain array"),
    ],
)
def test_invalid_arrays_are_refused(read_arrays, arrays, message):
    with pytest.raises(BadInput, match=f"set.npz: .*{message}"):
        read_arrays(**arrays)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[: len(content) // 2],
        lambda content: content[:400] + bytes(100) + content[500:],
        lambda content: content[:70] + bytes(20) + content[90:],
        lambda content: b"",
    ],
    ids=["truncated", "overwritten-data", "overwritten-header", "empty"],
)
def test_a_damaged_file_is_reported_as_damaged(tmp_path, save, damage):
    path = tmp_path / "set.npz"
    save(path, x_train=IMAGES)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(BadInput, match=r"set.npz: is damaged or incomplete"):
        read_dataset(path)


def test_a_missing_source_and_another_file_type_have_their_own_messages(tmp_path):
    with pytest.raises(BadInput, match="moved: does not exist"):
        read_dataset(tmp_path / "moved")
    np.save(tmp_path / "images.npy", IMAGES)
    with pytest.raises(BadInput, match=r"images.npy: is neither a directory nor an .npz file"):
        read_dataset(tmp_path / "images.npy")


def test_class_names_may_be_bytes_and_labels_may_start_anywhere(read_arrays):
    names = np.array([b"cat", "thé".encode()])
    dataset = read_arrays(x_train=np.eye(2), y_train=[10, 9], class_names=names)
    assert dataset.class_names == {"9": "cat", "10": "thé"}
    assert read_arrays(x_train=np.eye(2), y_train=names).train.labels.tolist() == ["cat", "thé"]
    with pytest.raises(BadInput, match="2 class_names for 3 labels"):
        read_arrays(x_train=np.eye(3), y_train=[1, 2, 3], class_names=names)
