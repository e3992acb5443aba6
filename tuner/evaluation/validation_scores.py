"""The validation scores that select an epoch: the network's own, or a post-hoc detector's."""

from collections.abc import Sequence

import numpy as np
import torch

from tuner.data.loaders import DeviceData
from tuner.evaluation.inference import Predictor
from tuner.evaluation.scores import Prediction

# A detector is fitted again after every epoch, so on fewer rows than for the test sets.
MAX_EPOCH_FIT_ROWS = 10_000


def compute_validation_scores(
    score: str, predictions: Sequence[Prediction], predictor: Predictor, data: DeviceData
) -> list[np.ndarray]:
    """`predictions` are of the ID validation set and each OOD set. A diverged network gets NaN."""
    if score in predictions[0].scores:
        return [prediction.scores[score] for prediction in predictions]
    diverged_scores = [np.full(len(prediction.classes), np.nan) for prediction in predictions]
    if not all(np.isfinite(prediction.scores["energy"]).all() for prediction in predictions):
        return diverged_scores
    # Imported here, because importing pytorch-ood takes over a second.
    from tuner.evaluation.posthoc.base import FeatureExtractor, TrainingSet
    from tuner.evaluation.posthoc.tuning import tune_detector

    extractor = FeatureExtractor(predictor, data.device)
    sets = data.validation_inputs, *data.validation_ood
    batches = [extractor.extract_batch(rows) for rows in sets]
    try:
        tuned = tune_detector(score, TrainingSet(extractor, data, MAX_EPOCH_FIT_ROWS), batches)
    except torch.linalg.LinAlgError:  # The features' covariance overflowed.
        return diverged_scores
    return [tuned.compute_scores(batch) for batch in batches]
