"""Evaluates a finished run on the test sets. docs/tracking.md lists the metrics and arrays."""

import io
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import numpy as np
import safetensors.numpy
import torch

from objectives import Network, Objective
from tuner.config.recipe import Recipe
from tuner.data.arrays import TestData, get_ood_key
from tuner.data.device_rows import DeviceRows, move_rows
from tuner.data.loaders import DeviceData
from tuner.data.mapped_rows import Rows
from tuner.evaluation import metrics
from tuner.evaluation.failures import collect_failures
from tuner.evaluation.inference import Predictor
from tuner.evaluation.model_export import create_metadata
from tuner.evaluation.model_format import DETECTOR_FILE, serialize_model, serialize_tensors
from tuner.evaluation.scores import Prediction
from tuner.models.frozen import BACKBONE_FILE

if TYPE_CHECKING:
    from tuner.evaluation.posthoc.tuning import TunedDetector

# Format 1 has no array `format`, and stores `confidence` and `odin` as minus the largest softmax.
SCORES_FORMAT = 2
MC_DROPOUT_SUFFIX = "_mcd"
SURFACE_GRID_SIZE = 160

ScoresByName = dict[str, np.ndarray]


class TrainedRun(Protocol):
    recipe: Recipe
    data: DeviceData
    network: Network
    objective: Objective
    predictor: Predictor


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    files: dict[str, bytes]
    # The settings that each post-hoc detector was tuned to.
    detectors: dict[str, dict[str, float]]


@dataclass(frozen=True)
class _Results:
    metrics: dict[str, float] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    def add_scores(
        self, id_scores: ScoresByName, ood_scores: dict[str, ScoresByName], suffix: str = ""
    ) -> None:
        """`ood_scores` are by the name of their test set."""
        for score, id_values in id_scores.items():
            self.arrays[f"id/{score}{suffix}"] = id_values
            for set_name, set_scores in ood_scores.items():
                key = f"{set_name}/{score}{suffix}"
                self.arrays[f"ood/{key}"] = set_scores[score]
                values = metrics.compute_detection_metrics(id_values, set_scores[score])
                for metric, value in values.items():
                    self.metrics[f"test_{metric}/{key}"] = value


def evaluate_on_test_sets(trainer: TrainedRun, test: TestData) -> Evaluation:
    recipe, predictor, data = trainer.recipe, trainer.predictor, trainer.data
    torch.manual_seed(recipe.seed)
    results = _Results(arrays={"format": np.array(SCORES_FORMAT), "labels": test.labels})
    results.metrics["test_count"] = len(test.inputs)
    for set_name, rows in test.ood.items():
        results.metrics[f"test_count/{set_name}"] = len(rows)

    _evaluate_predictions(results, predictor.predict, data, test, suffix="")
    if predictor.has_dropout:
        predict = predictor.predict_with_dropout
        _evaluate_predictions(results, predict, data, test, MC_DROPOUT_SUFFIX)
    detector_names = list(recipe.detectors or ())
    has_detector_score = f"id/{recipe.score}" not in results.arrays
    if has_detector_score and recipe.score not in detector_names:
        detector_names.append(recipe.score)
    detectors = _evaluate_detectors(results, trainer, test, detector_names)
    if test.inputs.shape[1:] == (2,):
        results.arrays.update(_compute_decision_surface(trainer, test))
    results.arrays["classes"] = np.array(data.spec.classes)
    for key, row_names in test.names.items():
        results.arrays[f"names/{key}"] = np.array(row_names)
    results.arrays.update(collect_failures(results.arrays, recipe.score, test))

    scores_file = io.BytesIO()
    np.savez_compressed(scores_file, allow_pickle=False, **results.arrays)
    files = {"scores.npz": scores_file.getvalue()}
    # The validation inputs select the epoch and the winner, so their scores are biased low.
    calibration_scores = results.arrays[f"id/{recipe.score}"]
    metadata = create_metadata(
        recipe,
        data.spec,
        data.label_embeddings,
        trainer.network,
        trainer.objective,
        calibration_scores,
    )
    model_files = {}
    if has_detector_score:
        metadata.detector_settings = detectors[recipe.score].settings
        model_files[DETECTOR_FILE] = serialize_tensors(detectors[recipe.score].detector.state)
    model_files |= serialize_model(metadata, trainer.network)
    if data.spec.images:
        model_files[BACKBONE_FILE] = safetensors.numpy.save(data.pretrained_weights)
    for name, content in model_files.items():
        files[f"model/data/{name}"] = content
    detector_settings = {name: tuned.settings for name, tuned in detectors.items()}
    return Evaluation(results.metrics, files, detector_settings)


def _evaluate_predictions(
    results: _Results,
    predict_tensor: Callable[[DeviceRows], Prediction],
    data: DeviceData,
    test: TestData,
    suffix: str,
) -> None:
    def predict(rows: Rows) -> Prediction:
        return predict_tensor(move_rows(rows, data.device))

    prediction = predict(test.inputs)
    classes, labels = prediction.classes, test.labels
    results.arrays[f"predicted{suffix}"] = classes
    classification_metrics = {
        "accuracy": float(np.mean(classes == labels)),
        "balanced_accuracy": metrics.compute_balanced_accuracy(classes, labels),
        "ece": metrics.compute_calibration_error(prediction.probabilities, labels),
    }
    for metric, value in classification_metrics.items():
        results.metrics[f"test_{metric}{suffix}"] = value
    ood_scores = {}
    for set_name, rows in test.ood.items():
        ood_prediction = predict(rows)
        ood_scores[set_name] = ood_prediction.scores
        results.arrays[f"predicted{suffix}/{get_ood_key(set_name)}"] = ood_prediction.classes
    results.add_scores(prediction.scores, ood_scores, suffix)

    if test.corrupted:
        error_rates = []
        for corruption, rows in test.corrupted.inputs.items():
            error_rate = float(np.mean(predict(rows).classes != test.corrupted.labels))
            results.metrics[f"test_corruption_error{suffix}/{corruption}"] = error_rate
            error_rates.append(error_rate)
        results.metrics[f"test_mce{suffix}"] = float(np.mean(error_rates))


def _evaluate_detectors(
    results: _Results, trainer: TrainedRun, test: TestData, names: list[str]
) -> dict[str, "TunedDetector"]:
    if not names:
        return {}
    # Imported here, because importing pytorch-ood takes over a second.
    from tuner.evaluation.posthoc.base import FeatureExtractor
    from tuner.evaluation.posthoc.tuning import tune_detectors

    extractor = FeatureExtractor(trainer.predictor, trainer.data.device)
    detectors = tune_detectors(extractor, trainer.data, names)

    def compute_scores(rows: Rows) -> ScoresByName:
        batch = extractor.extract_batch(move_rows(rows, trainer.data.device))
        return {name: tuned.compute_scores(batch) for name, tuned in detectors.items()}

    id_scores = compute_scores(test.inputs)
    results.add_scores(id_scores, {name: compute_scores(rows) for name, rows in test.ood.items()})
    for name, tuned in detectors.items():
        results.metrics[f"detector_val_auroc/{name}"] = tuned.auroc
    return detectors


def _compute_decision_surface(trainer: TrainedRun, test: TestData) -> dict[str, np.ndarray]:
    """Return the arrays from which the report plots two-dimensional data."""
    if not isinstance(trainer.data.inputs, torch.Tensor):
        return {}  # Too many points to plot.
    id_points, ood_points = test.inputs[:], {name: rows[:] for name, rows in test.ood.items()}
    points = np.concatenate([id_points, *ood_points.values()])
    x, y = np.linspace(points.min(0) - 1, points.max(0) + 1, SURFACE_GRID_SIZE, dtype=np.float32).T
    grid = np.stack(np.meshgrid(x, y), -1)
    surface = trainer.predictor.predict(trainer.data.device.to_tensor(grid.reshape(-1, 2)))
    return {
        "plane/train": trainer.data.inputs.cpu().numpy(),
        "plane/train_labels": trainer.data.labels.cpu().numpy(),
        "plane/test": id_points,
        **{f"plane/ood/{name}": rows for name, rows in ood_points.items()},
        "plane/grid": grid,
        "plane/probabilities": surface.probabilities.astype(np.float32),
    }
