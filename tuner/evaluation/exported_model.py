"""A trained model, loaded from its files: it gives each input a class, a score and a verdict."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import safetensors.numpy
import safetensors.torch
from pydantic import ValidationError

import objectives
from tuner.data.loaders import Normalizer
from tuner.device import Device
from tuner.errors import BadInput
from tuner.evaluation.inference import Predictor, compute_batch_size, split_fixed_batches
from tuner.evaluation.model_format import (
    DETECTOR_FILE,
    METADATA_FILE,
    WEIGHTS_FILE,
    ModelMetadata,
    restore_network,
)
from tuner.evaluation.scores import MAX_SCORE
from tuner.evaluation.threshold import FALSE_POSITIVE_RATE, MIN_CALIBRATION_COUNT
from tuner.models import registry
from tuner.models.frozen import BACKBONE_FILE, FrozenBackbone
from tuner.redaction import format_one_line

if TYPE_CHECKING:
    from tuner.evaluation.posthoc.tuning import TunedDetector

# The fixed batch size, in pixels, by device type. A single input costs one whole batch.
BATCH_PIXELS = {"cpu": 2**13, "cuda": 2**17}
# A ReLU network grows more confident far from its data, until it overflows. By Chebyshev's
# inequality, at most one ID input in a million has a given feature beyond this z-score.
MAX_Z_SCORE = 1000
LOAD_ERRORS = (OSError, KeyError, ValidationError, RuntimeError, safetensors.SafetensorError)


class ModelOutputs(NamedTuple):
    """One element per input. An input that the network cannot score has the class None."""

    classes: list[str | None]
    scores: np.ndarray
    verdicts: list[str]

    def to_columns(self) -> dict[str, list[Any]]:
        return {"class": self.classes, "ood_score": self.scores.tolist(), "verdict": self.verdicts}

    def to_dataframe(self) -> pd.DataFrame:
        columns: dict[str, Any] = self.to_columns()
        # In a string column, None would become NaN, which is not valid in a server's JSON.
        columns["class"] = pd.Series(columns["class"], dtype=object)
        return pd.DataFrame(columns)


class ExportedModel:
    def __init__(self, data_directory: Path) -> None:
        try:
            content = (data_directory / METADATA_FILE).read_bytes()
            self.metadata = ModelMetadata.model_validate_json(content)
            if self.metadata.objective not in objectives.get_builtin_objectives():
                raise BadInput(
                    f"{data_directory}: its objective overrides 'predict' or changes the network, "
                    "and loading a model never runs a user's code."
                )
            weights = safetensors.torch.load_file(data_directory / WEIGHTS_FILE)
            network, objective = restore_network(self.metadata, weights)
            self._device = Device.select("fp32" if self.metadata.precision == "fp32" else "auto")
            self.backbone = self._load_backbone(data_directory / BACKBONE_FILE)
            self.network = registry.move_network(network, self._device)
            normalizer = Normalizer(self.metadata.inputs, self._device)
            self._predictor = Predictor(network, objective, normalizer)
            self._detector = self._load_detector(data_directory / DETECTOR_FILE)
        except LOAD_ERRORS as error:
            raise BadInput(
                f"{data_directory}: not a model that this release reads "
                f"({format_one_line(error, 200)}). Give a model directory written by "
                "'ood-tuner export', or a run id."
            ) from None

    @property
    def missing_threshold_message(self) -> str | None:
        if self.metadata.threshold is not None:
            return None
        return (
            f"The model gives no verdicts: a threshold with a {float(FALSE_POSITIVE_RATE):.0%} "
            f"false positive rate needs {MIN_CALIBRATION_COUNT} in-distribution test inputs, and "
            f"its study had {self.metadata.calibration_count}. Add data and train it again."
        )

    def predict(self, rows: np.ndarray) -> ModelOutputs:
        """`rows` have the model's input shape: uint8 images, or float32 feature vectors."""
        spec = self.metadata.inputs
        pixel_count = BATCH_PIXELS[self._device.torch_device.type]
        if self.backbone:
            rows = self.backbone.extract_features(
                rows, compute_batch_size(spec.source, pixel_count)
            )
        is_extreme = self._find_extreme_rows(rows)
        if is_extreme.any():
            rows = np.where(is_extreme[:, None], np.float32(0), rows)  # KNN refuses an overflow.
        tensor = self._device.to_tensor(rows)
        batch_size = compute_batch_size(spec, pixel_count)
        prediction = self._predictor.predict_in_fixed_batches(tensor, batch_size)
        if self._detector:
            extractor = self._detector.detector.extractor
            batches = map(extractor.extract_batch, split_fixed_batches(tensor, batch_size))
            scores = np.concatenate(list(map(self._detector.compute_scores, batches)))[: len(rows)]
        elif self.metadata.format == 1 and self.metadata.score == "confidence":
            scores = -prediction.probabilities.max(1)
        else:
            scores = prediction.scores[self.metadata.score]
        is_invalid = ~np.isfinite(scores) | (scores == MAX_SCORE) | is_extreme
        scores = np.where(is_invalid, MAX_SCORE, scores)
        class_names = np.array(self.metadata.inputs.classes, object)[prediction.classes]
        class_names[is_invalid] = None
        return ModelOutputs(class_names.tolist(), scores, self._assign_verdicts(scores))

    def _load_backbone(self, path: Path) -> FrozenBackbone | None:
        image_spec = self.metadata.inputs.images
        if not image_spec:
            return None
        weights = safetensors.numpy.load_file(path)
        return FrozenBackbone(self.metadata.model, image_spec, weights, self._device)

    def _load_detector(self, path: Path) -> "TunedDetector | None":
        if self.metadata.detector_settings is None:
            return None
        # Imported here, because importing pytorch-ood takes over a second.
        from tuner.evaluation.posthoc.base import FeatureExtractor
        from tuner.evaluation.posthoc.tuning import DETECTOR_CLASSES, TunedDetector

        state = safetensors.torch.load_file(path, str(self._device.torch_device))
        extractor = FeatureExtractor(self._predictor, self._device)
        detector = DETECTOR_CLASSES[self.metadata.score](extractor, state)
        return TunedDetector(detector, self.metadata.detector_settings)

    def _find_extreme_rows(self, rows: np.ndarray) -> np.ndarray:
        """Feature vectors are unbounded, unlike pixels."""
        spec = self.metadata.inputs
        if len(spec.source.shape) == 3:
            return np.zeros(len(rows), bool)
        z_scores = np.abs(rows - np.array(spec.mean)) / np.array(spec.std)
        return np.asarray(z_scores.max(1) > MAX_Z_SCORE)

    def _assign_verdicts(self, scores: np.ndarray) -> list[str]:
        if self.metadata.threshold is None:
            return ["unknown"] * len(scores)
        return ["ood" if score > self.metadata.threshold else "id" for score in scores]
