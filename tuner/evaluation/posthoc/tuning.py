"""Selects each detector's settings by validation AUROC."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from tuner.data.loaders import DeviceData
from tuner.evaluation import metrics
from tuner.evaluation.posthoc import dose, feature_based, gaussian, input_perturbation
from tuner.evaluation.posthoc.base import (
    FeatureBatch,
    FeatureExtractor,
    PosthocDetector,
    Settings,
    TrainingSet,
    select_indices,
)
from tuner.evaluation.scores import replace_non_finite

DETECTOR_CLASSES: dict[str, type[PosthocDetector]] = {
    "odin": input_perturbation.ODIN,
    "mahalanobis": gaussian.Mahalanobis,
    "dose": dose.DoSE,
    "knn": feature_based.KNN,
    "vim": feature_based.ViM,
    "react": feature_based.ReAct,
    "ash": feature_based.ASH,
    "rmds": gaussian.RelativeMahalanobis,
    "mahalanobis_l2": gaussian.NormalizedMahalanobis,
    "scale": feature_based.SCALE,
    "fdbd": feature_based.FDBD,
    "nnguide": feature_based.NNGuide,
}
# Per validation set.
MAX_TUNING_ROWS = 1000


@dataclass(frozen=True)
class TunedDetector:
    detector: PosthocDetector
    settings: Settings
    # On the validation sets. An exported model does not store it.
    auroc: float = math.nan

    def compute_scores(self, batch: FeatureBatch) -> np.ndarray:
        (scores,) = self.detector.compute_scores(batch, [self.settings])
        return _to_finite_array(scores)


def tune_detectors(
    extractor: FeatureExtractor, data: DeviceData, names: Sequence[str]
) -> dict[str, TunedDetector]:
    batches = [
        extractor.extract_batch(rows[select_indices(len(rows), MAX_TUNING_ROWS)])
        for rows in (data.validation_inputs, *data.validation_ood)
    ]
    training_set = TrainingSet(extractor, data)
    return {name: tune_detector(name, training_set, batches) for name in names}


def tune_detector(
    name: str, training_set: TrainingSet, batches: Sequence[FeatureBatch]
) -> TunedDetector:
    """The first of `batches` is in-distribution. AUROC is the mean over the others."""
    detector = DETECTOR_CLASSES[name].fit(training_set)
    scores_by_set = [detector.compute_scores(_subsample(batch), detector.grid) for batch in batches]
    aurocs = []
    for set_scores in zip(*scores_by_set, strict=True):
        id_scores, *ood_sets = map(_to_finite_array, set_scores)
        aurocs.append(np.mean([metrics.compute_auroc(id_scores, scores) for scores in ood_sets]))
    best_index = int(np.argmax(aurocs))
    return TunedDetector(detector, detector.grid[best_index], float(aurocs[best_index]))


def _subsample(batch: FeatureBatch) -> FeatureBatch:
    indices = select_indices(len(batch.rows), MAX_TUNING_ROWS)
    return FeatureBatch(batch.rows[indices], batch.features[indices])


def _to_finite_array(scores: Tensor) -> np.ndarray:
    return replace_non_finite(scores.detach().double().cpu().numpy())
