"""The test inputs that a score ranks worst, as arrays for `scores.npz`."""

from collections.abc import Mapping

import numpy as np

from tuner.data.arrays import ID_KEY, TestData
from tuner.data.thumbnails import create_thumbnails

FAILURE_COUNT = 8


def collect_failures(
    arrays: Mapping[str, np.ndarray], score: str, test: TestData
) -> dict[str, np.ndarray]:
    """Select the ID inputs with the highest `score`, and each OOD set's with the lowest."""
    failures = {}
    for key, rows in test.sets.items():
        scores = arrays[f"{key}/{score}"]
        ranking = np.argsort(-scores if key == ID_KEY else scores, kind="stable")
        indices = ranking[:FAILURE_COUNT]
        failures[f"failures/{key}/indices"] = indices
        if key in test.thumbnails:
            failures[f"failures/{key}/images"] = test.thumbnails[key][indices]
        elif rows.ndim == 4:
            failures[f"failures/{key}/images"] = create_thumbnails(rows[indices])
    return failures
