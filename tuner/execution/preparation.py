"""A setup's data as its trials get it: with the model's weights, or as a backbone's features."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from tuner.config import plugins
from tuner.config.recipe import Setup
from tuner.core.input_spec import InputSpec
from tuner.data.arrays import TestData, TrainingData
from tuner.data.mapped_rows import Rows
from tuner.data.normalization import compute_statistics
from tuner.data.splits import prepare_data
from tuner.data.thumbnails import create_test_thumbnails
from tuner.device import Device, limit_threads
from tuner.errors import BadInput
from tuner.execution.feature_extraction import FeatureTable, extract_missing_features
from tuner.hashing import compute_digest
from tuner.models.frozen import FrozenBackbone
from tuner.models.pretrained import LoadedModel, describe_backbone, load_model

type MessageHandler = Callable[[str], None]


class InputPreview(NamedTuple):
    """A frozen backbone's features are zeros, unless they are cached."""

    training_data: TrainingData
    test_data: TestData
    # The time that one worker needs for the features that are not cached.
    extraction_seconds: float = 0


def prepare_inputs(
    setup: Setup, on_message: MessageHandler = lambda _: None, stored_fingerprint: str | None = None
) -> tuple[TrainingData, TestData]:
    """`prepare_data` for any model. The training data's fingerprint also covers a backbone."""
    if not setup.model.is_backbone:
        return prepare_data(setup, on_message, stored_fingerprint)
    training_data, test_data, model = _load_data_and_model(setup, on_message)
    if not setup.model.freeze:
        return training_data, test_data
    table = FeatureTable(_list_arrays(training_data, test_data), setup, model, on_message)
    extract_missing_features(table, setup, model, on_message)
    return _replace_arrays(training_data, test_data, table, model)


def preview_inputs(setup: Setup, on_message: MessageHandler) -> InputPreview:
    """As `prepare_inputs`, but it times a batch of features instead of computing them all."""
    if not setup.model.freeze:
        return InputPreview(*prepare_inputs(setup, on_message))
    training_data, test_data, model = _load_data_and_model(setup, on_message)
    table = FeatureTable(_list_arrays(training_data, test_data), setup, model, on_message)
    seconds = 0.0
    if table.missing_count:
        seconds = table.missing_count * _measure_row_seconds(setup, model, training_data.inputs)
    return InputPreview(*_replace_arrays(training_data, test_data, table, model), seconds)


def check_model_objectives(setup: Setup) -> None:
    """Raise `BadInput` for an objective that cannot train the setup's model."""
    model = setup.model
    for name in setup.objective_names:
        objective = plugins.get_objective(name)
        if model.freeze and objective.needs_square_images:
            raise BadInput(
                f"model.freeze: {name} transforms images, and a frozen backbone gives it feature "
                "vectors. Remove it, or fine-tune the model."
            )
        if model.is_backbone and not model.freeze and not objective.batch_norm:
            raise BadInput(
                f"model.name: {name} builds its network without BatchNorm, which needs a built-in "
                "model with random weights. Remove it, or set model.freeze."
            )


def _load_data_and_model(
    setup: Setup, on_message: MessageHandler
) -> tuple[TrainingData, TestData, LoadedModel]:
    check_model_objectives(setup)
    backbone = describe_backbone(setup)
    max_image_size = backbone.image_size if backbone else None
    image_data, test_data = prepare_data(setup, on_message, max_image_size=max_image_size)
    spec = image_data.spec.model_copy(update={"backbone": backbone})
    model = load_model(setup.model, spec, on_message)
    training_data = replace(image_data, spec=model.spec, pretrained_weights=model.weights)
    training_data.fingerprint = compute_digest([image_data.fingerprint, model.fingerprint])
    return training_data, test_data, model


def _list_arrays(training_data: TrainingData, test_data: TestData) -> list[Rows]:
    return [
        training_data.inputs,
        training_data.outliers,
        training_data.validation_inputs,
        *training_data.validation_ood.values(),
        test_data.inputs,
        *test_data.ood.values(),
        *(test_data.corrupted.inputs.values() if test_data.corrupted else ()),
    ]


def _replace_arrays(
    training_data: TrainingData, test_data: TestData, table: FeatureTable, model: LoadedModel
) -> tuple[TrainingData, TestData]:
    """The fingerprints stay those of the images, since features are rounded by each device."""
    features_by_id = dict(zip(map(id, table.arrays), table.features, strict=True))

    def get_features(arrays: Mapping[str, Rows]) -> dict[str, Any]:
        return {name: features_by_id[id(rows)] for name, rows in arrays.items()}

    inputs = features_by_id[id(training_data.inputs)]
    mean, std = compute_statistics(inputs)
    spec = InputSpec(
        shape=inputs.shape[1:], classes=model.spec.classes, mean=mean, std=std, images=model.spec
    )
    training_features = replace(
        training_data,
        spec=spec,
        inputs=inputs,
        outliers=features_by_id[id(training_data.outliers)],
        validation_inputs=features_by_id[id(training_data.validation_inputs)],
        validation_ood=get_features(training_data.validation_ood),
    )
    training_features.fingerprint = training_data.fingerprint
    corrupted = test_data.corrupted
    test_features = replace(
        test_data,
        inputs=features_by_id[id(test_data.inputs)],
        ood=get_features(test_data.ood),
        thumbnails=create_test_thumbnails(test_data),
        corrupted=corrupted and replace(corrupted, inputs=get_features(corrupted.inputs)),
    )
    test_features.fingerprint = compute_digest([test_data.fingerprint, model.fingerprint])
    return training_features, test_features


def _measure_row_seconds(setup: Setup, model: LoadedModel, rows: Rows) -> float:
    device = Device.select(setup.training.precision, gpu=setup.resources.gpus != 0)
    backbone = FrozenBackbone(setup.model, model.spec, model.weights, device)
    batch = rows[: backbone.batch_size]
    with limit_threads(setup.resources.cpus):
        backbone.extract_features(batch)  # The first call selects kernels.
        start_time = time.perf_counter()
        backbone.extract_features(batch)
        return (time.perf_counter() - start_time) / len(batch)
