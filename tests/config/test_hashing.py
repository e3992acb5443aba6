"""The digests in stores. The expected values were computed by commit e64d815."""

import pytest

from tuner.config.digests import compute_setup_digest, compute_variant_digest
from tuner.config.recipe import Recipe, Training

RECIPE = {
    "name": "study",
    "data": {"in_distribution": "a", "outliers": "b"},
    "objective": "contreg",
    "parameters": {"lambda": -1, "weight_decay": 5e-4},
}
SMALL_RUN = {
    "model": {"name": "mlp-32", "dropout": 0},
    "training": {"epochs": 8, "lr": 0.1, "mirror": False, "precision": "fp32"},
}


def compute_digests(recipe):
    return compute_variant_digest(recipe, "f"), compute_setup_digest(recipe, "f")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ("81b51370dd30", "fa5637699f46")),
        (SMALL_RUN, ("5422f78876e9", "610a61036978")),
        ({"training": {"epochs": 8, "warm_start": True}}, ("8246393c01a5", "5cf29e8cecb4")),
        ({"training": {"warm_start": {"epochs": 4}}}, ("04bed6fd0723", "6fda576248f3")),
    ],
)
def test_digests_equal_those_of_format_1(changes, expected):
    assert compute_digests(Recipe.model_validate(RECIPE | changes)) == expected


def test_new_key_changes_digests_only_when_it_is_not_at_its_default():
    class ExtendedTraining(Training):
        warmup_epochs: int = 0

    recipe = Recipe.model_validate(RECIPE)
    at_default = recipe.model_copy(update={"training": ExtendedTraining()})
    changed = recipe.model_copy(update={"training": ExtendedTraining(warmup_epochs=5)})
    assert compute_digests(at_default) == compute_digests(recipe)
    assert not set(compute_digests(changed)) & set(compute_digests(recipe))
