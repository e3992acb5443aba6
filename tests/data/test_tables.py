"""Parquet files, CSV files and arrays in memory as sources."""

import numpy as np
import pandas as pd
import pytest
import torch
from data_helpers import generate_images, prepare_study, read_dataset, write_tree
from table_helpers import write_csv, write_parquet

from tuner.data.array_source import is_array_source, save_array_source
from tuner.errors import BadInput

IMAGES = generate_images(40)
LABELS = np.arange(40) % 2
NAMES = ["zebra", "ant"]


def test_parquet_and_csv_give_the_study_of_the_same_arrays(workspace):
    arrays, root = np.load(workspace.data_directory / "inside.npz"), workspace.directory
    images, labels = (np.concatenate([arrays[f"{x}_train"], arrays[f"{x}_test"]]) for x in "xy")
    shards = {"train-00000-of-00002": (0, 250), "train-00001-of-00002": (250, 600)}
    for name, (start, end) in (shards | {"test-00000-of-00001": (600, 840)}).items():
        path = root / f"hub/plain_text/{name}.parquet"
        write_parquet(path, images[start:end], labels[start:end], list("dcba"))
    write_csv(root / "list.csv", images, label=labels, split=["train"] * 600 + ["Test"] * 240)
    expected = [data.fingerprint for data in prepare_study(workspace)]
    for source, classes in {"hub": "dcba", "list.csv": "0123"}.items():
        train, test = prepare_study(workspace, in_distribution=source)
        assert [train.fingerprint, test.fingerprint] == expected
        assert train.spec.classes == list(classes)


def test_parquet_reports_what_it_leaves_out(tmp_path):
    for split, labels in {"train": LABELS, "validation": LABELS, "test": [-1] * 40}.items():
        path = tmp_path / f"default/{split}/0000.parquet"
        write_parquet(path, IMAGES, labels, NAMES, "fine_label", coarse_label=LABELS)
    write_parquet(tmp_path / "default/extra/0000.parquet", IMAGES)
    dataset = read_dataset(tmp_path)
    assert list(dataset.splits) == ["train", "test"]
    assert dataset.class_names == {"0": "zebra", "1": "ant"}
    assert set(dataset.left_out) == {"default/extra/0000.parquet", "the test split", "coarse_label"}
    ood_dataset = read_dataset(tmp_path, (4, 4, 3))
    assert list(ood_dataset.splits) == ["train", "validation", "test"]
    assert ood_dataset.test.labels is None


def test_a_rewritten_parquet_file_is_decoded_again(tmp_path):
    for images in IMAGES, IMAGES[::-1]:
        path = write_parquet(tmp_path / "set.parquet", images, ["a", "b"] * 20)
        np.testing.assert_array_equal(read_dataset(path).train.inputs, images)


def test_a_parquet_file_needs_no_suffix(tmp_path):
    path = write_parquet(tmp_path / "blobs/8a3f", IMAGES, LABELS)
    np.testing.assert_array_equal(read_dataset(path).train.inputs, IMAGES)


def test_a_directory_with_parquet_annotations_is_read_as_images(tmp_path):
    write_tree(tmp_path, "a", "b")
    pd.DataFrame({"caption": ["x"]}).to_parquet(tmp_path / "captions.parquet")
    assert len(read_dataset(tmp_path).train.inputs) == 6


def test_invalid_parquet_is_refused(tmp_path):
    write_parquet(tmp_path / "two/a/train.parquet", IMAGES, LABELS)
    write_parquet(tmp_path / "two/b/train.parquet", IMAGES, LABELS)
    write_parquet(tmp_path / "names/train.parquet", IMAGES, LABELS, NAMES)
    write_parquet(tmp_path / "names/test.parquet", IMAGES, LABELS, NAMES[::-1])
    write_parquet(tmp_path / "image.parquet", [*IMAGES[:-1], b"text"], LABELS)
    write_parquet(tmp_path / "label.parquet", IMAGES, [None, *LABELS[1:].tolist()])
    write_parquet(tmp_path / "unlabelled.parquet", IMAGES)
    write_parquet(tmp_path / "empty.parquet", [])
    pd.DataFrame({"text": ["x"]}).to_parquet(tmp_path / "text.parquet")
    (tmp_path / "pointer.parquet").write_text("version 1")
    messages = {
        "two": "several configurations: a, b",
        "names": "other class names",
        "image.parquet": r"image.parquet\[39\]: the file is not a readable image",
        "label.parquet": "1 rows of its split have no integer or string in 'label'",
        "unlabelled.parquet": "train split has no labels",
        "empty.parquet": "has no rows",
        "text.parquet": "no column of image bytes, only: text",
        "pointer.parquet": "not a readable Parquet file",
    }
    for name, message in messages.items():
        with pytest.raises(BadInput, match=message):
            read_dataset(tmp_path / name)


def test_csv_labels_stay_text(tmp_path):
    labels = ["007", "NA", "1.0", "a,b"] * 10
    dataset = read_dataset(write_csv(tmp_path / "a.csv", IMAGES, label=labels, note=LABELS))
    assert dataset.train.labels.tolist() == labels
    assert list(dataset.left_out) == ["note"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no column of image paths"),
        (b"a/000.png,cat\n", "no column of image paths in its header 'a/000.png,cat'"),
        (b"path,label\n", "lists no images"),
        (b"path\na/000.png\n", "no column of labels"),
        (b"path,label\na/000.png,cat\na/001.png,\n", "line 3 has no label"),
        (b"path,label\na/000.png,cat,dog\n", "line 2 does not have 2 fields"),
        (b"path,label\n,cat\n", "line 2 has no valid path"),
        (b"path,label,split\na/000.png,cat,tset\n", "line 2 .* Did you mean 'test'"),
        (b"path,label\na/009.png,cat\n", "a/009.png is not a readable image"),
        (b"path,label\na/000.png,\xe9\n", "not CSV in UTF-8"),
    ],
)
def test_invalid_csv_is_refused(tmp_path, content, message):
    write_tree(tmp_path, "a")
    (tmp_path / "list.csv").write_bytes(content)
    with pytest.raises(BadInput, match=message):
        read_dataset(tmp_path / "list.csv")


def test_arrays_are_saved_once_for_their_content(tmp_path):
    labels = ["a", "b"] * 20
    path = save_array_source((IMAGES, labels), tmp_path, "cells")
    same_content = {"x": torch.from_numpy(IMAGES), "y": pd.Series(labels)}
    assert is_array_source(same_content)
    assert not is_array_source({"source": "cifar10"})
    assert save_array_source(same_content, tmp_path, "cells") == path
    assert save_array_source((IMAGES[::-1], labels), tmp_path, "cells") != path
    dataset = read_dataset(path)
    np.testing.assert_array_equal(dataset.train.inputs, IMAGES)
    assert dataset.train.labels.tolist() == labels
    with pytest.raises(BadInput, match="y: holds Python objects"):
        save_array_source((IMAGES, [None] * 40), tmp_path, "cells")
