"""Detection, classification and calibration metrics, all as fractions."""

import numpy as np
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

CALIBRATION_BIN_COUNT = 15


def compute_auroc(id_scores: np.ndarray, ood_scores: np.ndarray) -> float:
    return float(roc_auc_score(*_concatenate_scores(id_scores, ood_scores)))


def compute_detection_metrics(id_scores: np.ndarray, ood_scores: np.ndarray) -> dict[str, float]:
    """The literature defines FPR at 95% TPR with either class as positive, so both are given."""
    is_ood, scores = _concatenate_scores(id_scores, ood_scores)
    return {
        "auroc": compute_auroc(id_scores, ood_scores),
        "aupr": float(average_precision_score(is_ood, scores)),
        "fpr95_ood_positive": _compute_fpr95(is_ood, scores),
        "fpr95_id_positive": _compute_fpr95(~is_ood, -scores),
    }


def compute_balanced_accuracy(predicted: np.ndarray, labels: np.ndarray) -> float:
    """The mean recall of the classes that occur in `labels`."""
    label_counts = np.bincount(labels)
    correct_counts = np.bincount(labels, predicted == labels)
    is_present = label_counts > 0
    return float(np.mean(correct_counts[is_present] / label_counts[is_present]))


def compute_calibration_error(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """The expected calibration error, over confidence bins of equal width."""
    confidence = probabilities.max(1)
    is_correct = probabilities.argmax(1) == labels
    bins = np.ceil(confidence * CALIBRATION_BIN_COUNT).clip(1, CALIBRATION_BIN_COUNT).astype(int)
    gaps = np.bincount(bins, confidence - is_correct)
    return float(np.abs(gaps).sum() / len(labels))


def _concatenate_scores(
    id_scores: np.ndarray, ood_scores: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each input's OOD label, and its score."""
    is_ood = np.repeat([False, True], [len(id_scores), len(ood_scores)])
    return is_ood, np.concatenate([id_scores, ood_scores])


def _compute_fpr95(is_positive: np.ndarray, scores: np.ndarray) -> float:
    fpr, tpr, _ = roc_curve(is_positive, scores, drop_intermediate=False)
    return float(fpr[np.searchsorted(tpr, 0.95)])
