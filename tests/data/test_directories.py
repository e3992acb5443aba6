"""The splits and classes that are found in a directory."""

import unicodedata

import numpy as np
import pytest
from data_helpers import read_dataset, write_images, write_tree

from tuner.data import listing
from tuner.errors import BadInput

OOD_SHAPE = (4, 4, 3)


def assert_split_has(split, *image_arrays):
    np.testing.assert_array_equal(split.inputs, np.concatenate(image_arrays))


def get_classes(split):
    return sorted(set(split.labels))


@pytest.mark.parametrize(
    ("paths", "classes", "splits"),
    [
        ("apple train tulip", ["apple", "train", "tulip"], ["train"]),
        ("invalid valid", ["invalid", "valid"], ["train"]),
        ("mask no_mask", ["mask", "no_mask"], ["train"]),
        ("bullet_train c d e test_tube", ["bullet_train", "c", "d", "e", "test_tube"], ["train"]),
        ("a/images b/images", ["a", "b"], ["train"]),
        ("train/a train/b", ["a", "b"], ["train"]),
        ("Training/a Training/b val/a val/b", ["a", "b"], ["train", "test"]),
        ("a/train a/test b/train b/test", ["a", "b"], ["train", "test"]),
    ],
)
def test_splits_are_distinguished_from_classes(tmp_path, paths, classes, splits):
    write_tree(tmp_path, *paths.split())
    dataset = read_dataset(tmp_path)
    assert (get_classes(dataset.train), list(dataset.splits)) == (classes, splits)
    assert dataset.left_out == {}


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ("train/a train/b test2", "test2, train could be splits or classes.*give .*/train as"),
        ("train/a train/b unlabelled", "train, unlabelled could be splits or classes"),
        ("train test1", "test1, train could be splits or classes"),
        ("seg_train/seg_train/a seg_test/seg_test/a", "seg_test, seg_train could be splits"),
        ("eval/a eval/b train/a train/b", "eval, train could be splits or classes"),
        ("fold1/a fold1/b fold2/a fold2/b", "fold1, fold2 could be splits or classes"),
        ("v2/train/a v2/test/a", "v2 would be the only class. If it is the data set, give"),
        ("train/a/train train/a/test train/b", "a would be one class, including its test images"),
        ("a/train a/test b", "a would be one class, including its test images"),
        (
            "k1/train/a k1/train/b k1/test/a k2/train/a k2/test/a",
            "k1 would be one class.*that path",
        ),
        ("train/a val/a valid/a", "val and valid could each be the validation split"),
        ("a b .", "000.png has no label"),
    ],
)
def test_an_ambiguous_layout_is_refused(tmp_path, paths, message):
    write_tree(tmp_path, *paths.split())
    with pytest.raises(BadInput, match=message):
        read_dataset(tmp_path)


def test_an_unlabelled_test_directory_and_other_siblings_are_named(tmp_path):
    images = write_tree(tmp_path, "train/a", "train/b", "val/a", "val/b", "test", "samples", ".")
    dataset = read_dataset(tmp_path)
    assert_split_has(dataset.test, images["val/a"], images["val/b"])
    assert set(dataset.left_out) == {"test", "samples", "000.png", "001.png", "002.png"}


def test_tiny_imagenet_is_read_as_it_is_extracted(tmp_path):
    paths = "train/n01/images", "train/n02/images", "val/images", "test/images"
    images = write_tree(tmp_path, *paths)
    (tmp_path / "wnids.txt").write_text("n01\nn02\n")
    annotations = tmp_path / "val/val_annotations.txt"
    lines = ["002.png\tn01\t0\t0\t3\t3", "000.png\tn02\t0\t0\t3\t3", "001.png\tn01\t0\t0\t3\t3"]
    annotations.write_text("\r\n".join(lines))
    dataset = read_dataset(tmp_path)
    assert_split_has(dataset.test, images["val/images"])
    assert dataset.test.labels.tolist() == ["n02", "n01", "n01"]
    assert set(dataset.left_out) == {"test", "wnids.txt"}
    assert dataset.origin == read_dataset(tmp_path / "train").origin == "tiny-imagenet"
    assert_split_has(read_dataset(tmp_path, OOD_SHAPE).test, images["test/images"])
    annotations.write_text("\n".join(lines[:2]))
    with pytest.raises(BadInput, match=r"val_annotations.txt has no line for .*001.png"):
        read_dataset(tmp_path)


def test_mvtec_is_read_without_its_masks_and_defects(tmp_path):
    parts = "train/good", "test/good", "test/bent", "ground_truth/bent"
    images = write_tree(tmp_path, *[f"{name}/{part}" for name in ("nut", "pin") for part in parts])
    dataset = read_dataset(tmp_path)
    assert_split_has(dataset.train, images["nut/train/good"], images["pin/train/good"])
    assert_split_has(dataset.test, images["nut/test/good"], images["pin/test/good"])
    assert get_classes(dataset.test) == ["nut", "pin"]
    expected = {"nut/ground_truth", "nut/test/bent", "pin/ground_truth", "pin/test/bent"}
    assert set(dataset.left_out) == expected
    as_ood = read_dataset(tmp_path, OOD_SHAPE)
    assert len(as_ood.train.inputs) == 18
    assert set(as_ood.left_out) == {"nut/ground_truth", "pin/ground_truth"}


def test_masks_beside_images_are_left_out(tmp_path):
    images = write_tree(tmp_path, "a/images", "a/masks", "b/images", "b/lung masks/left")
    dataset = read_dataset(tmp_path)
    assert_split_has(dataset.train, images["a/images"], images["b/images"])
    assert set(dataset.left_out) == {"a/masks", "b/lung masks"}


def test_system_entries_documents_and_own_output_are_not_classes(tmp_path):
    images = write_tree(tmp_path, "a", "b")
    system_paths = ["@eaDir", "a/@eaDir", "#recycle", "__MACOSX", "b/.ipynb_checkpoints"]
    write_tree(tmp_path, *system_paths, "paper/figures")
    files = ["paper/.ood-tuner-report", "docs/README.md", "a/notes.txt", "b/Thumbs.db"]
    for path in [*files, "configs/contreg/MLmodel", "ood-runs/mlflow.db"]:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).touch()
    dataset = read_dataset(tmp_path)
    assert_split_has(dataset.train, images["a"], images["b"])
    assert {dataset.left_out[path] for path in system_paths} == {listing.HIDDEN}
    assert dataset.left_out["paper"] == dataset.left_out["ood-runs"] == listing.OWN_OUTPUT
    assert dataset.left_out["a/notes.txt"] == listing.NOT_AN_IMAGE


def test_a_class_may_be_named_report(tmp_path):
    write_tree(tmp_path, "letter", "report")
    assert get_classes(read_dataset(tmp_path).train) == ["letter", "report"]


@pytest.mark.parametrize("suffix", ["tga", "jp2", "pcx", "qoi"])
def test_a_class_in_a_less_common_format_is_read(tmp_path, suffix):
    images = write_images(tmp_path / "a"), write_images(tmp_path / "b", suffix=suffix)
    assert_split_has(read_dataset(tmp_path).train, *images)


def write_dicom_class(directory):
    directory.mkdir()
    (directory / "scan.dcm").write_bytes(bytes(200))


@pytest.mark.parametrize("parent", [".", "train"])
@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda path: path.symlink_to("/unmounted/fox"), "fox is a link to /unmounted/fox, which"),
        (lambda path: path.symlink_to("."), "fox is a link to a directory above it"),
        (lambda path: path.symlink_to("fox"), "fox (cannot be read|is a link)"),
        (lambda path: path.mkdir(), "fox holds no images. If it is a class"),
        (write_dicom_class, "fox holds no images in a supported format, only scan.dcm"),
    ],
)
def test_a_class_that_cannot_be_read_is_refused_by_name(tmp_path, parent, create, message):
    write_tree(tmp_path / parent, "a", "b")
    create(tmp_path / parent / "fox")
    with pytest.raises(BadInput, match=message):
        read_dataset(tmp_path)


def test_a_class_name_is_the_same_in_either_unicode_form(tmp_path):
    for split, form in {"train": "NFC", "test": "NFD"}.items():
        write_tree(tmp_path / split, *[unicodedata.normalize(form, x) for x in ("café", "thé")])
    dataset = read_dataset(tmp_path)
    assert get_classes(dataset.train) == get_classes(dataset.test) == ["café", "thé"]


def test_loose_ood_images_beside_a_directory_with_a_split_name_are_read(tmp_path):
    images = write_tree(tmp_path, ".", "val")
    assert_split_has(read_dataset(tmp_path, OOD_SHAPE).train, images["."], images["val"])
