"""For generated directories and arrays, every input is used or named, or the source is refused."""

import tempfile
from pathlib import Path

import numpy as np
from data_helpers import generate_images, get_row_set, read_dataset
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from tuner.config.study import Study
from tuner.data.splits import prepare_data
from tuner.errors import BadInput

DETERMINISTIC = settings(derandomize=True, database=None, deadline=None, max_examples=60)
OTHER_NAMES = ["train", "val", "Test", "test1", "images", "masks", "@eaDir", ".git", "ground_truth"]
FILE_KINDS = ["png", "png", "JPEG", "tga", "dcm", "txt", "link", "directory"]
LAYOUTS = [
    [],
    ["a", "b"],
    ["train/a", "train/b"],
    ["train/a", "train/b", "val/a", "test/a", "test/b"],
    ["a/train/good", "a/test/good", "a/test/bent", "b/train", "b/test"],
]
directory_paths = st.lists(st.sampled_from(["a", "b", "é c", *OTHER_NAMES]), max_size=3)


def write_entry(path, kind, index):
    """An image is filled with the gray level `8 * index`, which identifies it after decoding."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind == "link":
        path.symlink_to("missing")
    elif kind == "directory":
        path.mkdir()
    elif kind in ("dcm", "txt"):
        path.write_text("not an image")
    else:
        Image.new("L", (4, 4), 8 * index).save(path)


@settings(DETERMINISTIC, max_examples=120)
@given(
    layout=st.sampled_from(LAYOUTS),
    extra_entries=st.lists(st.tuples(directory_paths, st.sampled_from(FILE_KINDS)), max_size=5),
    shape=st.sampled_from([None, (4, 4, 1)]),
)
def test_every_file_is_used_once_or_named(layout, extra_entries, shape):
    entries = [(path.split("/"), "png") for path in layout] + extra_entries
    paths = [Path(*parts, f"{index}.{kind}") for index, (parts, kind) in enumerate(entries)]
    with tempfile.TemporaryDirectory() as root:
        for index, (path, (_, kind)) in enumerate(zip(paths, entries, strict=True)):
            write_entry(root / path, kind, index)
        try:
            dataset = read_dataset(root, shape)
        except BadInput as error:
            assert root in str(error)  # noqa: PT017  (either outcome is valid)
            assert extra_entries or not layout
            return
    used_indices = []
    for split in dataset.splits.values():
        indices = np.rint(split.inputs[:, 0, 0, 0] / 8).astype(int).tolist()
        used_indices += indices
        if shape is None:
            assert all(
                label in paths[i].parts for i, label in zip(indices, split.labels, strict=True)
            )
    for index, path in enumerate(paths):
        is_named = any(str(each) in dataset.left_out for each in (path, *path.parents))
        if entries[index][1] != "directory":
            assert used_indices.count(index) == (0 if is_named else 1), path


INPUT_KEYS = ["x_train", "X_train", "train_images", "x", "x_val", "valid_data", "X_test", "x_extra"]
LABEL_KEYS = ["y_train", "labels", "val_labels", "y_test", "y_extra"]


@DETERMINISTIC
@given(keys=st.lists(st.sampled_from(INPUT_KEYS + LABEL_KEYS), min_size=1, unique=True))
@example(keys=["x_train", "y_train", "X_test", "y_test"])
def test_every_array_is_used_once_or_named(keys):
    arrays = {}
    for index, key in enumerate(keys):
        shape = (3, 4, 4) if key in INPUT_KEYS else (3,)
        arrays[key] = np.full(shape, 10 + index, np.uint8)
    with tempfile.TemporaryDirectory() as root:
        np.savez(Path(root, "set.npz"), **arrays)
        try:
            dataset = read_dataset(Path(root, "set.npz"))
        except BadInput as error:
            assert any(key in str(error) for key in keys)  # noqa: PT017  (either outcome is valid)
            return
    used_keys = []
    for split in dataset.splits.values():
        used_keys.append(keys[split.inputs.flat[0] - 10])
        if split.labels is not None:
            used_keys.append(keys[int(split.labels[0]) - 10])
    assert sorted([*used_keys, *dataset.left_out]) == sorted(keys)


@settings(DETERMINISTIC, max_examples=150)
@given(
    scale=st.sampled_from([1e-6, 0.004, 0.5, 1, 2, 4, 20, 255, 1023, 4095, 65535]),
    offset=st.sampled_from([0, -0.05, -0.5]),
    hot_pixel=st.sampled_from([1, 2.5, 200]),
    dtype=st.sampled_from(["f4", "f8", "u1", "u2", "i4"]),
)
def test_pixels_are_refused_or_keep_their_contrast(scale, offset, hot_pixel, dtype):
    values = (generate_images(6, side=8) / 255 + offset) * scale
    values.flat[0] = hot_pixel * scale
    if np.dtype(dtype).kind != "f":
        values = values.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    array = values.astype(dtype)
    with tempfile.TemporaryDirectory() as root:
        np.savez(Path(root, "set.npz"), x_train=array)
        try:
            images = read_dataset(Path(root, "set.npz")).train.inputs
        except BadInput as error:
            assert f"from {array.min():g} to {array.max():g}" in str(error)  # noqa: PT017
            assert dtype != "u1"
            return
    if array[1:].std():
        assert np.corrcoef(images[1:].ravel(), array[1:].ravel())[0, 1] > 0.99


@settings(DETERMINISTIC, max_examples=30)
@given(
    class_sizes=st.lists(st.integers(3, 120), min_size=2, max_size=4),
    outlier_count=st.integers(88, 800),
    fraction=st.sampled_from([0.01, 0.1, 0.5]),
)
def test_the_splits_partition_the_rows(class_sizes, outlier_count, fraction):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    images, outliers = generate_images(len(labels), seed=1), generate_images(outlier_count, seed=2)
    with tempfile.TemporaryDirectory() as root:
        np.savez(Path(root, "id.npz"), x_train=images, y_train=labels)
        np.savez(Path(root, "ood.npz"), x_train=outliers)
        data = {"in_distribution": f"{root}/id.npz", "outliers": f"{root}/ood.npz"}
        data["validation_fraction"] = fraction
        study = Study.model_validate({"name": "x", "data": data, "objectives": ["contreg"]})
        train, test = prepare_data(study)
    id_splits = [train.inputs, train.validation_inputs, test.inputs]
    ood_splits = [train.outliers, train.validation_ood["ood"], test.ood["ood"]]
    for splits, expected in (id_splits, images), (ood_splits, outliers):
        rows = np.concatenate(splits)
        assert len(rows) == len(expected)
        assert get_row_set(rows) == get_row_set(expected)
    assert set(train.labels) == set(labels)
    assert len(train.validation_ood["ood"]) >= 50
    assert len(train.outliers) >= 20
