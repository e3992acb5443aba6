"""The names of test inputs, and the images of the worst-ranked ones."""

import numpy as np
import pytest
from backbone_helpers import load_backbone_study, write_factory
from data_helpers import prepare_study, write_tree
from PIL import Image

from tuner.data import arrays, thumbnails
from tuner.evaluation.failures import collect_failures
from tuner.execution.preparation import preview_inputs


def create_scores(test):
    generator = np.random.default_rng(0)
    return {f"{key}/energy": generator.normal(size=len(rows)) for key, rows in test.sets.items()}


def test_each_name_identifies_its_row_in_the_source(workspace):
    root = workspace.directory / "photos"
    write_tree(root, "cat", "dög", count=60)
    outliers_path = workspace.directory / "outliers.npz"
    outliers = np.random.default_rng(0).integers(0, 256, (200, 4, 4, 3), np.uint8)
    np.savez(outliers_path, images=outliers)
    test_ood = [{"source": str(outliers_path), "limit": 20}]
    data = {"in_distribution": str(root), "outliers": str(outliers_path), "test_ood": test_ood}
    _, test = prepare_study(workspace, **data)
    assert {name.split("/")[0] for name in test.names["id"]} == {"cat", "dög"}
    files = [np.asarray(Image.open(root / name)) for name in test.names["id"]]
    np.testing.assert_array_equal(files, test.inputs)
    rows = [int(name.removeprefix("images[")[:-1]) for name in test.names["ood/outliers"]]
    np.testing.assert_array_equal(outliers[rows], test.ood["outliers"])


def test_a_frozen_backbones_features_keep_their_images_and_names(workspace):
    keys = write_factory(workspace.directory)
    keys["model"]["freeze"] = True
    test = preview_inputs(load_backbone_study(workspace, **keys), print).test_data
    assert test.inputs.ndim == 2
    failures = collect_failures(create_scores(test), "energy", test)
    rows = failures["failures/ood/unseen/indices"]
    images = np.load(workspace.data_directory / "unseen.npz")["x_test"]
    np.testing.assert_array_equal(failures["failures/ood/unseen/images"], images[rows])
    assert test.names["ood/unseen"][rows[0]] == f"x_test[{rows[0]}]"


def test_feature_vectors_have_failures_without_images():
    test = arrays.TestData(np.zeros((20, 5)), np.zeros(20), {"a": np.zeros((3, 5))})
    scores = create_scores(test)
    assert thumbnails.create_test_thumbnails(test) == {}
    failures = collect_failures(scores, "energy", test)
    assert list(failures) == ["failures/id/indices", "failures/ood/a/indices"]
    id_scores, ood_scores = scores["id/energy"], scores["ood/a/energy"]
    assert list(id_scores[failures["failures/id/indices"]]) == sorted(id_scores)[:-9:-1]
    assert list(ood_scores[failures["failures/ood/a/indices"]]) == sorted(ood_scores)


@pytest.mark.parametrize(("max_bytes", "shape"), [(2**28, (32, 64, 1)), (40 * 100, (5, 10, 1))])
def test_thumbnails_stand_in_for_a_frozen_backbones_images(monkeypatch, max_bytes, shape):
    monkeypatch.setattr(thumbnails, "MAX_TOTAL_BYTES", max_bytes)
    # Each image is filled with its index.
    images = np.tile(np.arange(20, dtype=np.uint8).reshape(-1, 1, 1, 1), (1, 100, 200, 1))
    created = thumbnails.create_test_thumbnails(
        arrays.TestData(images, np.zeros(20), {"a": images})
    )
    features = np.zeros((20, 5))
    test = arrays.TestData(features, np.zeros(20), {"a": features}, thumbnails=created)
    failures = collect_failures(create_scores(test), "energy", test)
    assert failures["failures/ood/a/images"].shape == (8, *shape)
    pixels = failures["failures/ood/a/images"][:, 0, 0, 0]
    np.testing.assert_array_equal(pixels, failures["failures/ood/a/indices"])
