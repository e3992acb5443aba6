"""A study's training, validation and test splits."""

import pickle
import shutil
import weakref

import numpy as np
import pytest
from data_helpers import (
    assert_disjoint,
    generate_images,
    get_row_set,
    prepare_study,
    write_images,
    write_tree,
)
from helpers import generate_patterns, write_image_directory

from tuner.config.loader import find_study, load_study
from tuner.core.input_spec import WhiteLevels
from tuner.data.corruptions import CORRUPTIONS
from tuner.data.loaders import DeviceData
from tuner.data.splits import prepare_data
from tuner.device import Device
from tuner.errors import BadInput
from tuner.training.trainer import Trainer


@pytest.fixture
def id_path(workspace):
    return str(workspace.data_directory / "inside.npz")


@pytest.fixture
def outlier_path(workspace):
    return str(workspace.data_directory / "outliers.npz")


def save_arrays(workspace, name, **arrays):
    np.savez(workspace.directory / name, **arrays)
    return f"{name}.npz"


def get_ood_counts(train, test):
    """The numbers of training, validation and test images of a study with one OOD set."""
    (validation,), (test_ood,) = train.validation_ood.values(), test.ood.values()
    return len(train.outliers), len(validation), len(test_ood)


def test_splits_are_disjoint_and_stratified(workspace):
    train, test = prepare_study(workspace)
    assert_disjoint(train, test)
    assert np.bincount(train.validation_labels).tolist() == [45] * 4
    assert test.marks == {"outliers": "*†", "unseen": ""}


@pytest.mark.parametrize(
    ("name", "fingerprints"),
    [
        ("digits", ("d8231a9470c8d3b2", "c437d01eed1ee245")),
        ("gaussians", ("a3be03c51a694fba", "3fba46efe3bbb147")),
    ],
)
def test_shipped_studies_keep_their_stored_fingerprints(name, fingerprints):
    train, test = prepare_data(load_study(find_study(name)))
    assert_disjoint(train, test)
    assert "" in test.marks.values()
    assert (train.fingerprint, test.fingerprint) == fingerprints


@pytest.mark.parametrize("source", ["copy.npz", "unlabelled.npz", "copy/train", "copy/test"])
def test_the_outliers_are_recognized_in_another_form(workspace, outlier_path, source):
    arrays = np.load(outlier_path)
    shutil.copy(outlier_path, workspace.directory / "copy.npz")
    save_arrays(workspace, "unlabelled", x_train=arrays["x_train"])
    if source.startswith("copy/"):
        write_image_directory(workspace.directory / source, arrays[source.replace("copy/", "x_")])
    train, test = prepare_study(workspace, validation_ood=[source], test_ood=[source])
    assert_disjoint(train, test)
    assert list(test.marks.values()) == ["*†"]


def test_a_separate_validation_set_gets_only_the_validation_mark(workspace):
    train, test = prepare_study(workspace, validation_ood=f"{workspace.data_directory}/unseen.npz")
    assert_disjoint(train, test)
    assert test.marks == {"outliers": "*", "unseen": "†"}


def test_duplicated_and_unused_data_is_reported(workspace, id_path):
    arrays, messages = dict(np.load(id_path)), []
    arrays["x_test"][:7] = arrays["x_train"][:7]
    source = save_arrays(workspace, "leaky", **arrays, weights=np.ones(3))
    assert_disjoint(*prepare_study(workspace, messages, in_distribution=source))
    assert [message.removeprefix(f"{workspace.directory}/") for message in messages] == [
        "leaky.npz: left out weights (not the inputs or labels of a split).",
        "7 of leaky's images for testing are duplicates of images in an earlier split, and are "
        "left out.",
        "unseen: 600 of the 600 images in its train split are not used by this study.",
    ]


def test_a_source_s_own_validation_split_is_used(workspace):
    paths = [f"{split}/{name}" for split in ("train", "val", "test") for name in "ab"]
    id_images = write_tree(workspace.directory / "photos", *paths)
    ood_images = write_tree(workspace.directory / "other", "train", "val", "test", count=50)
    train, test = prepare_study(
        workspace, in_distribution="photos", outliers="other", test_ood=None
    )
    actual = {"train": train.inputs, "val": train.validation_inputs, "test": test.inputs}
    for split, images in actual.items():
        assert get_row_set(images) == get_row_set(
            [*id_images[f"{split}/a"], *id_images[f"{split}/b"]]
        )
    np.testing.assert_array_equal(train.outliers, ood_images["train"])
    np.testing.assert_array_equal(train.validation_ood["other"], ood_images["val"])


def test_a_class_without_test_images_is_reported(workspace):
    write_tree(workspace.directory / "photos", "train/a", "train/b", "test/a")
    messages = []
    prepare_study(workspace, messages, in_distribution="photos")
    assert "photos has no test images of class b." in messages


def test_classes_and_limit_select_a_balanced_sample(workspace, id_path):
    source = {"source": id_path, "classes": [1, 3], "limit": 200}
    train, test = prepare_study(workspace, in_distribution=source)
    assert train.spec.classes == ["1", "3"]
    assert np.bincount(train.labels).tolist() == [70, 70]
    assert (len(train.validation_labels), len(test.labels)) == (60, 120)


def test_an_override_adds_a_limit_to_a_source_given_as_a_string(workspace):
    study = load_study(workspace.write_study(), ["data.outliers.limit=100"])
    assert (
        len(prepare_data(study)[0].outliers) == 72
    )  # Each of 12 classes gives 2 or 3 to validation.


@pytest.mark.parametrize(
    ("count", "expected"), [(88, (20, 50, 18)), (200, (110, 50, 40)), (1000, (720, 80, 200))]
)
def test_at_least_50_outliers_are_held_out_for_validation(workspace, count, expected):
    source = save_arrays(workspace, "few", x_train=generate_images(count, side=8))
    train, test = prepare_study(workspace, outliers=source, test_ood=None, validation_fraction=0.1)
    assert get_ood_counts(train, test) == expected
    assert_disjoint(train, test)


@pytest.mark.parametrize(
    ("key", "count", "message"),
    [
        ("outliers", 50, "needs 88: 50 for validation, 20 for training, and 20% for testing"),
        ("outliers", 86, "needs 88"),
        ("validation_ood", 30, "needs 63: 50 for validation, and 20% for testing"),
    ],
)
def test_too_few_ood_images_are_refused_with_the_number_needed(workspace, key, count, message):
    source = save_arrays(workspace, "few", x_train=generate_images(count, side=8))
    with pytest.raises(BadInput, match=f"data.{key}: few has {count} images, and {message}"):
        prepare_study(workspace, **{key: source})


def test_few_outliers_suffice_for_training_beside_a_separate_validation_set(workspace):
    source = save_arrays(workspace, "few", x_train=generate_images(25, side=8))
    validation_source = f"{workspace.data_directory}/unseen.npz"
    train, _ = prepare_study(workspace, outliers=source, validation_ood=validation_source)
    assert len(train.outliers) == 14


def test_a_small_outlier_limit_does_not_shrink_validation(workspace, outlier_path):
    train, _ = prepare_study(workspace, outliers={"source": outlier_path, "limit": 10})
    assert (len(train.outliers), len(train.validation_ood["outliers"])) == (7, 50)


@pytest.mark.parametrize(("class_size", "expected_count"), [(30, 24), (100, 51), (250, 60)])
def test_a_small_id_validation_split_is_enlarged(workspace, class_size, expected_count):
    images, labels = generate_patterns(range(3), class_size, 50)
    source = save_arrays(workspace, "few", x_train=images, y_train=labels)
    train, _ = prepare_study(workspace, in_distribution=source, validation_fraction=0.1)
    assert len(train.validation_labels) == expected_count


def test_every_class_is_trained_on_however_small(workspace):
    labels = np.repeat(range(4), [200, 1, 2, 3])
    source = save_arrays(workspace, "rare", x_train=generate_images(206), y_train=labels)
    train, test = prepare_study(workspace, in_distribution=source)
    assert np.bincount(train.labels).tolist()[1:] == [1, 1, 1]
    assert len(train.labels) + len(train.validation_labels) + len(test.labels) == 206


def test_outliers_with_a_class_each_are_split_like_unlabelled_ones(workspace):
    source = save_arrays(workspace, "faces", x_train=generate_images(250), y_train=np.arange(250))
    train, test = prepare_study(workspace, outliers=source, test_ood=None)
    assert get_ood_counts(train, test) == (140, 60, 50)


def test_a_set_that_is_only_tested_on_is_used_whole(workspace):
    write_images(workspace.directory / "flat", 100)
    write_images(workspace.directory / "new", 20)
    train, test = prepare_study(workspace, outliers="flat", test_ood=["flat", "new"])
    assert_disjoint(train, test)
    assert {name: len(images) for name, images in test.ood.items()} == {"flat": 20, "new": 20}


def test_the_id_training_set_determines_shape_and_statistics(workspace):
    gray_levels = np.arange(100, dtype=np.uint8)[:, None, None]
    source = save_arrays(workspace, "gray", x_train=np.broadcast_to(gray_levels, (100, 20, 12)))
    train, _ = prepare_study(workspace, outliers=source)
    assert train.outliers.shape[1:] == (8, 8, 3)
    assert (train.outliers == train.outliers[:, :1, :1, :1]).all()
    assert train.spec.mean == pytest.approx(train.inputs.mean((0, 1, 2)))
    assert train.spec.std == pytest.approx(train.inputs.std((0, 1, 2)))


@pytest.mark.parametrize(
    ("convert", "white_levels"),
    [
        (lambda x, y: (x / 255, y), WhiteLevels()),
        (lambda x, y: (x.astype(np.float32), y), WhiteLevels(floating=255)),
        (lambda x, y: (x.astype(np.int64), y.astype(float)), WhiteLevels()),
        (lambda x, y: (x.transpose(0, 3, 1, 2), y[:, None] + 1), WhiteLevels()),
        (lambda x, y: (x.astype(np.uint16) * 257, y * 10 - 5), WhiteLevels(integer=65535)),
        (lambda x, y: (np.insert(x, 3, 255, axis=3), y), WhiteLevels()),
    ],
)
def test_equivalent_arrays_give_the_same_fingerprint(workspace, id_path, convert, white_levels):
    original, arrays = np.load(id_path), {}
    for inputs, labels in ("x_train", "y_train"), ("x_test", "y_test"):
        arrays[inputs], arrays[labels] = convert(original[inputs], original[labels])
    train, _ = prepare_study(workspace, in_distribution=save_arrays(workspace, "other", **arrays))
    assert train.fingerprint == prepare_study(workspace)[0].fingerprint
    assert train.spec.white_levels == white_levels


@pytest.mark.parametrize("convert", [lambda x: x, lambda x: x[:, None] / 255])
def test_grayscale_arrays_need_no_trailing_channel_axis(workspace, convert):
    images, labels = generate_patterns([0, 1], 20, 50)
    expected_source = save_arrays(workspace, "nhwc", x_train=images[..., :1], y_train=labels)
    source = save_arrays(workspace, "other", x_train=convert(images[..., 0]), y_train=labels)
    train, _ = prepare_study(workspace, in_distribution=source)
    expected, _ = prepare_study(workspace, in_distribution=expected_source)
    assert train.fingerprint == expected.fingerprint
    assert train.spec.mean == pytest.approx([train.inputs.mean()])


def test_a_directory_gives_the_same_fingerprint_as_arrays(workspace, id_path):
    arrays = np.load(id_path)
    for split in "train", "test":
        directory = workspace.directory / "photos" / split
        write_image_directory(directory, arrays[f"x_{split}"], arrays[f"y_{split}"])
    train, _ = prepare_study(workspace, in_distribution="photos")
    assert train.fingerprint == prepare_study(workspace)[0].fingerprint
    assert train.spec.classes == [f"class é {label}" for label in range(4)]


@pytest.mark.parametrize(
    ("class_count", "class_size", "side"), [(2, 20, 21), (1000, 3, 8), (3, 10, 96)]
)
def test_any_class_count_trains_at_any_size(workspace, outlier_path, class_count, class_size, side):
    labels = np.arange(class_count * class_size) % class_count
    data = {
        "in_distribution": save_arrays(
            workspace, "id", x_train=generate_images(len(labels)), y_train=labels
        ),
        "outliers": {"source": outlier_path, "limit": 30},
        "test_ood": None,
        "image_size": side,
    }
    study = load_study(
        workspace.write_study(data=data, model={"name": "wrn-10-1"}, training={"crop": True})
    )
    train, _ = prepare_data(study)
    assert train.outliers.shape[1:] == train.inputs.shape[1:] == (side, side, 3)
    recipe = study.create_recipe("contrank", study.get_published_values("contrank"))
    trainer = Trainer(recipe, DeviceData(train, Device.select()))
    trainer.run_epoch()
    prediction = trainer.predictor.predict(trainer.data.inputs[:1])
    assert prediction.probabilities.shape == (1, class_count)


@pytest.mark.parametrize("key", ["outliers", "validation_ood", "test_ood"])
def test_the_id_set_is_refused_as_ood(workspace, id_path, key):
    with pytest.raises(BadInput, match=f"data.{key}: inside is the in-distribution data"):
        prepare_study(workspace, **{key: id_path})


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({}, "has a split with no labels"),
        ({"y_train": [0, 1] * 5}, "has a split with no labels"),
        ({"y_train": [0] * 10, "y_test": [0] * 10}, "has only one class"),
        ({"y_train": [0, 1] * 5, "y_test": [1, 2] * 5}, "class '2' has test images, but no train"),
    ],
)
def test_invalid_id_labels_are_refused(workspace, labels, message):
    images = generate_images(20)
    source = save_arrays(workspace, "bad", x_train=images[:10], x_test=images[10:], **labels)
    with pytest.raises(BadInput, match=f"data.in_distribution: {message}"):
        prepare_study(workspace, in_distribution=source)


def test_release_frees_the_inputs_and_keeps_the_keys(workspace):
    train, test = prepare_study(workspace)
    expected_keys = [data.key for data in pickle.loads(pickle.dumps((train, test)))]
    references = [weakref.ref(train.inputs), weakref.ref(train.outliers)]
    references += [weakref.ref(test.inputs), weakref.ref(test.ood["unseen"])]
    train.release()
    test.release()
    assert all(reference() is None for reference in references)
    assert [train.key, test.key] == expected_keys


def test_a_corruption_directory_is_read_and_its_other_files_are_named(workspace):
    images, labels = generate_patterns(range(4), 5, 1)
    directory, messages = workspace.directory / "Patterns-C", []
    directory.mkdir()
    np.save(directory / "labels.npy", np.tile(labels, 5))
    for name in (*CORRUPTIONS, "spatter"):
        np.save(directory / f"{name}.npy", np.tile(images, (5, 1, 1, 1)))
    corrupted = prepare_study(workspace, messages, corruptions="Patterns-C")[1].corrupted
    assert (corrupted.name, len(corrupted.inputs)) == ("Patterns-C", 15)
    assert corrupted.labels.tolist() == labels.tolist() * 5
    assert "left out spatter.npy" in messages[-1]
    (directory / "fog.npy").unlink()
    with pytest.raises(BadInput, match=r"data.corruptions: .*fog.npy is missing"):
        prepare_study(workspace, corruptions="Patterns-C")


def test_generated_corruptions_are_deterministic_and_grow_with_severity(workspace, id_path):
    pytest.importorskip("imagecorruptions", exc_type=ImportError)
    data = {"in_distribution": {"source": id_path, "limit": 12}, "corruptions": "generated"}
    first, second = (prepare_study(workspace, **data)[1].corrupted for _ in range(2))
    np.testing.assert_equal(first.inputs, second.inputs)
    assert first.name == "generated"
    contrast_by_severity = first.inputs["contrast"].reshape(5, 12, -1).std(2).mean(1)
    assert (np.diff(contrast_by_severity) < 0).all()
