"""The split conformal threshold of an exported model's verdicts."""

import math
from fractions import Fraction

import numpy as np

FALSE_POSITIVE_RATE = Fraction(1, 20)
# With fewer scores, even the largest is exceeded more often than `FALSE_POSITIVE_RATE`.
MIN_CALIBRATION_COUNT = math.ceil(1 / FALSE_POSITIVE_RATE) - 1


def compute_threshold(id_scores: np.ndarray) -> float | None:
    """Return a value that a new ID score exceeds with at most `FALSE_POSITIVE_RATE` probability.

    The new score's rank among the n + 1 is uniform, provided that `id_scores` took no part in
    training or selecting the model. None means that there are too few scores.
    """
    if len(id_scores) < MIN_CALIBRATION_COUNT:
        return None
    rank = math.ceil((len(id_scores) + 1) * (1 - FALSE_POSITIVE_RATE))
    return float(np.sort(id_scores)[rank - 1])
