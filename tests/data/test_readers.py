"""The contract of `DatasetReader`, which every implementation passes."""

import os
import subprocess
import sys

import numpy as np
import pytest
from data_helpers import generate_images, write_openood_suite, write_tree

from tuner.data.dataset import ReadOptions, Split
from tuner.data.sources.builtin import BuiltinReader
from tuner.data.sources.directory import DirectoryReader
from tuner.data.sources.npz import NpzReader
from tuner.data.sources.openood import OpenOodReader
from tuner.data.sources.registry import create_reader
from tuner.errors import BadInput

ROW_COUNTS = {
    DirectoryReader: {"train": 6, "validation": 6, "test": 6},
    NpzReader: {"train": 8, "test": 4},
    BuiltinReader: {"train": 1797},
    OpenOodReader: {"train": 50, "test": 54},
}


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    paths = [f"{split}/{name}" for split in ("train", "val", "test") for name in "ab"]
    write_tree(root / "photos", *paths)
    images, labels = generate_images(12), np.arange(12) % 2
    np.savez(
        root / "arrays",
        x_train=images[:8],
        y_train=labels[:8],
        x_test=images[8:],
        y_test=labels[8:],
    )
    write_openood_suite(root / "openood", "cifar10")
    return root


@pytest.fixture(params=ROW_COUNTS, ids=lambda reader_class: reader_class.__name__)
def reader(request, source_directory, monkeypatch):
    monkeypatch.setenv("OOD_TUNER_DATA", str(source_directory))
    sources = {
        DirectoryReader: str(source_directory / "photos"),
        NpzReader: str(source_directory / "arrays.npz"),
        BuiltinReader: "digits",
        OpenOodReader: "openood-cifar10",
    }
    reader = create_reader(sources[request.param])
    assert isinstance(reader, request.param)
    return reader


def test_every_row_is_returned_in_standard_form_with_a_label(reader):
    dataset = reader.read(ReadOptions())
    row_counts = {name: len(split.inputs) for name, split in dataset.splits.items()}
    assert row_counts == ROW_COUNTS[type(reader)]
    assert dataset.left_out == {}
    for split in dataset.splits.values():
        assert split.inputs.dtype == np.uint8
        assert split.inputs.flags.c_contiguous
        assert split.inputs.shape[1:] == dataset.train.inputs.shape[1:]
        assert split.labels.dtype.kind == "U"
        assert split.labels.shape == (len(split.inputs),)


def test_a_second_read_returns_the_same_data(reader):
    first, second = reader.read(ReadOptions()), reader.read(ReadOptions())
    for name, split in first.splits.items():
        np.testing.assert_array_equal(second.splits[name].inputs, split.inputs)
        np.testing.assert_array_equal(second.splits[name].labels, split.labels)


@pytest.mark.parametrize("shape", [(6, 10, 1), (5, 5, 3)])
def test_every_split_has_the_requested_shape(reader, shape):
    splits = reader.read(ReadOptions(shape)).splits.values()
    assert {split.inputs.shape[1:] for split in splits} == {shape}


def test_image_size_sets_the_side_and_keeps_the_channels(reader):
    channel_count = reader.read(ReadOptions()).train.inputs.shape[3]
    splits = reader.read(ReadOptions(image_size=7)).splits.values()
    assert {split.inputs.shape[1:] for split in splits} == {(7, 7, channel_count)}


def test_images_are_refused_as_feature_vectors(reader):
    with pytest.raises(BadInput, match="the in-distribution set"):
        reader.read(ReadOptions((5,)))


def test_row_hashes_identify_content_in_every_process():
    rows = np.arange(12, dtype=np.uint8).reshape(3, 2, 2, 1)[[0, 1, 0]]
    hashes = Split(rows).row_hashes.tolist()
    assert hashes[0] == hashes[2] != hashes[1]
    script = (
        "import numpy; from tuner.data.dataset import Split;"
        f"print(Split(numpy.uint8({rows.tolist()})).row_hashes.tolist())"
    )
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.strip() == str(hashes)
