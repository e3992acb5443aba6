"""Data sets that exceed the memory limit give the results of those in memory."""

import pickle
import shutil
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from data_helpers import generate_images, prepare_study, read_dataset
from helpers import write_image_directory
from table_helpers import write_csv, write_parquet

from tuner.config.loader import load_study
from tuner.data import memory_limit
from tuner.data.device_rows import StreamedRows
from tuner.data.loaders import DeviceData
from tuner.data.mapped_rows import MappedRows
from tuner.data.splits import prepare_data
from tuner.device import Device
from tuner.errors import BadInput, Unfinished
from tuner.evaluation.evaluator import evaluate_on_test_sets
from tuner.training.trainer import Trainer


@pytest.fixture
def limit_memory(monkeypatch, tmp_path):
    monkeypatch.setenv("OOD_TUNER_DATA", str(tmp_path / "cache"))

    def set_limit(byte_count=20_000):
        monkeypatch.setattr("tuner.data.images.MAX_DATASET_BYTES", byte_count)
        monkeypatch.setattr("tuner.data.mapped_rows.CHUNK_BYTES", byte_count // 4)

    return set_limit


def write_source(workspace, kind):
    arrays, root = np.load(workspace.data_directory / "inside.npz"), workspace.directory
    images, labels = arrays["x_train"], arrays["y_train"]
    match kind:
        case "directory":
            write_image_directory(root / "photos", images, labels)
            return root / "photos"
        case "csv":
            return write_csv(root / "list.csv", images, label=labels)
        case "parquet":
            return write_parquet(root / "set.parquet", images, labels)
        case "floats":
            # Only the last chunk shows that the range is 0…255.
            images = images.transpose(0, 3, 1, 2).astype(np.float32)
            images[:30] = images[:30] > 128
    np.savez_compressed(root / "set.npz", x=images, y=labels)
    return root / "set.npz"


@pytest.mark.parametrize("image_size", [None, 12])
@pytest.mark.parametrize("kind", ["npz", "floats", "directory", "csv", "parquet"])
def test_mapped_source_has_the_same_splits(workspace, limit_memory, kind, image_size):
    data = {"in_distribution": str(write_source(workspace, kind)), "image_size": image_size}
    expected_train, expected_test = prepare_study(workspace, **data)
    limit_memory()
    for _ in "written", "cached":
        train, test = prepare_study(workspace, **data)
        assert isinstance(train.inputs, MappedRows)
        assert (train.key, test.key) == (expected_train.key, expected_test.key)
        assert train.spec == expected_train.spec


def test_a_set_that_is_resized_beyond_the_limit_is_mapped(limit_memory):
    expected = read_dataset("digits", image_size=32).train.inputs
    limit_memory(10**6)
    actual = read_dataset("digits", image_size=32).train.inputs
    assert isinstance(actual, MappedRows)
    np.testing.assert_array_equal(actual[:], expected)


def test_mapped_feature_vectors_have_the_same_statistics(workspace, limit_memory):
    generator = np.random.default_rng(0)
    for name in "a", "b":
        features = generator.normal(3, 2, (500, 20))
        np.savez(workspace.directory / name, x=features, y=np.arange(500) % 2)
    data = {"in_distribution": "a.npz", "outliers": "b.npz", "test_ood": []}
    expected, _ = prepare_study(workspace, **data)
    limit_memory()
    actual, _ = prepare_study(workspace, **data)
    assert isinstance(actual.inputs, MappedRows)
    assert actual.key == expected.key
    np.testing.assert_allclose(actual.spec.mean, expected.inputs.mean(0), rtol=1e-5)
    np.testing.assert_allclose(actual.spec.std, expected.inputs.std(0), rtol=1e-5)


def test_streamed_training_and_evaluation_are_bit_identical(workspace, limit_memory):
    training = {"epochs": 2, "crop": True, "cutout": 0.3, "outlier_batch_size": 48}
    study = load_study(workspace.write_study(training=training, detectors=["odin", "knn"]))
    recipe = study.create_recipe("contreg", study.get_published_values("contreg"))

    def train_and_evaluate():
        data, test = pickle.loads(pickle.dumps(prepare_data(study)))
        trainer = Trainer(recipe, DeviceData(data, Device.select("fp32", gpu=False)))
        while not trainer.is_finished:
            trainer.run_epoch()
        return trainer, evaluate_on_test_sets(trainer, test).metrics

    expected, expected_metrics = train_and_evaluate()
    limit_memory()
    actual, metrics = train_and_evaluate()
    assert isinstance(actual.data.outliers, StreamedRows)
    assert isinstance(actual.data.validation_inputs, StreamedRows)
    assert metrics == expected_metrics
    weights = actual.network.state_dict(), expected.network.state_dict()
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_preparation_allocates_a_fraction_of_the_set(workspace, limit_memory):
    images = generate_images(2000, side=96)
    np.savez(workspace.directory / "large", x=images, y=np.arange(2000) % 2)
    np.savez(workspace.directory / "other", x=generate_images(200, seed=1))
    study = load_study(
        workspace.write_study(
            data={"in_distribution": "large.npz", "outliers": "other.npz", "test_ood": []}
        )
    )
    limit_memory(2**21)
    tracemalloc.start()
    try:
        data = prepare_data(study)
        assert all(each.key for each in data)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < images.nbytes / 8
    assert len(pickle.dumps(data)) < images.nbytes / 100


def test_a_changed_source_replaces_its_entry_and_a_damaged_entry_is_rewritten(
    tmp_path, limit_memory
):
    limit_memory()
    for seed in 0, 1:
        images = generate_images(500, seed)
        np.savez(tmp_path / "set", x=images)
        rows = read_dataset(tmp_path / "set.npz").train.inputs
        np.testing.assert_array_equal(rows[np.array([499, 0, 7])], images[[499, 0, 7]])
    assert list(rows.path.parent.glob("*.rows")) == [rows.path]
    rows.path.write_bytes(b"truncated")
    np.testing.assert_array_equal(read_dataset(tmp_path / "set.npz").train.inputs[:], images)
    rows.path.unlink()
    with pytest.raises(Unfinished, match="OOD_TUNER_DATA to a directory that all nodes share"):
        rows[:1]


def test_invalid_mapped_sources_are_refused_and_leave_no_entry(tmp_path, limit_memory, monkeypatch):
    images = generate_images(500)
    with_nan = images / 255
    with_nan[-1] = np.nan
    np.savez(tmp_path / "nan", x=with_nan)
    np.savez(tmp_path / "fortran", x=np.asfortranarray(images))
    np.savez(tmp_path / "valid", x=images)
    write_parquet(tmp_path / "set.parquet", [*images, b"text"], [0] * 501)
    limit_memory()
    messages = {"nan.npz": "NaN", "fortran.npz": "Fortran order", "set.parquet": r"\[500\]"}
    for name, message in messages.items():
        with pytest.raises(BadInput, match=message):
            read_dataset(tmp_path / name)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    with pytest.raises(BadInput, match=r"GiB free\. Set OOD_TUNER_DATA"):
        read_dataset(tmp_path / "valid.npz")
    assert not list((tmp_path / "cache/mapped").iterdir())


@pytest.mark.parametrize(
    ("entry", "limit_path"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_the_memory_limit_follows_the_cgroup(tmp_path, monkeypatch, entry, limit_path):
    (tmp_path / "cgroup").write_text(f"{entry}\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / limit_path).parent.mkdir(parents=True)
    (tmp_path / limit_path).write_text("123456\n")
    monkeypatch.setattr(memory_limit, "PROCESS_CGROUP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(memory_limit, "CGROUP_ROOT", tmp_path)
    assert memory_limit.read_memory_limit() == 123456
