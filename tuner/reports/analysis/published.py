"""The results that Mitros and Mac Namee published, which tables show beside the measured ones.

The paper's Table 4 is omitted: its errors, of up to 717, are not percentages.
"""
# One line for each of the paper's rows.
# ruff: noqa: E501

import re

# Checked against the repository kirk86/RAIOOD.
DIFFERENCES_NOTE = (
    "Published figures are from Mitros and Mac Namee: WRN-28-10 trained for 300 epochs, or for the "
    "Gaussians a 3-layer MLP. The authors' code differs from this training: it also has dropout "
    "before the classifier, and before each block's second BatchNorm rather than after it; it "
    "averages logits under MC-Dropout, clips gradients at norm 10, uses PyTorch's default "
    "initialisation, and augments with colour jitter and rotation."
)
METHODS = (
    *("cross_entropy", "cross_entropy_mcd", "ce_l1", "ce_l1_mcd"),
    *("contreg", "contreg_mcd", "contrank", "contrank_mcd"),
    *("dpn", "swag", "jem"),
)
# Table 2, and Table 1 for the Gaussians; in the order of METHODS.
ACCURACY = {
    "cifar10": (95.06, 96.22, 90.66, 90.33, 90.76, 90.31, 89.01, 91.96, 88.10, 96.53, 92.83),
    "svhn": (96.67, 96.90, 95.34, 94.85, 95.25, 94.75, 94.97, 82.34, 90.10, 97.06, 96.13),
    "fashionmnist": (95.27, 95.40, 93.89, 91.37, 93.68, 93.01, 93.40, 93.13, 93.20, 93.80, 83.21),
    "cifar100": (77.44, 78.39, 62.30, 60.35, 72.78, 64.04, 64.32, 60.43, 79.34, 78.61, 77.86),
    "gaussians": (100, 100, None, None, 100, None, 100, None),
}
OUTLIERS = {"cifar10": "cifar100", "svhn": "cifar10", "fashionmnist": "cifar10", "cifar100": "svhn"}
# Entropy from Table 5, confidence from Table 3, and the Gaussians from Table 1.
AUROC: dict[str, dict[tuple[str, str], tuple[float | None, ...]]] = {
    "entropy": {
        ("cifar10", "cifar100"): (86.27, 89.92, 95.74, 95.99, 92.74, 93.62, 94.92, 96.60, 85.60, 91.89, 87.35),
        ("cifar10", "svhn"): (89.72, 96.25, 96.72, 97.51, 99.33, 98.36, 95.40, 96.96, 98.90, 98.62, 89.22),
        ("cifar10", "lsun"): (88.83, 92.04, 95.31, 96.45, 93.11, 93.62, 95.21, 95.61, 83.30, 95.12, 89.84),
        ("svhn", "cifar100"): (93.19, 94.33, 99.87, 99.85, 99.86, 99.78, 99.93, 99.20, 99.10, 95.97, 92.34),
        ("svhn", "cifar10"): (94.58, 94.97, 99.99, 99.91, 99.97, 99.93, 99.98, 99.22, 99.60, 96.03, 92.85),
        ("svhn", "lsun"): (92.97, 93.31, 99.90, 99.91, 99.91, 99.87, 99.97, 99.26, 99.70, 95.71, 91.82),
        ("fashionmnist", "cifar100"): (91.20, 93.75, 99.98, 99.96, 99.92, 99.91, 99.97, 99.95, 99.50, 96.19, 62.79),
        ("fashionmnist", "cifar10"): (94.59, 96.06, 99.99, 99.98, 99.97, 99.97, 99.99, 99.96, 99.60, 94.28, 64.76),
        ("fashionmnist", "lsun"): (93.34, 97.40, 99.99, 99.98, 99.97, 99.96, 99.99, 99.96, 99.80, 99.05, 65.38),
        ("cifar100", "cifar10"): (78.25, 80.70, 68.74, 66.93, 74.04, 68.25, 69.56, 69.47, 85.15, 84.92, 77.64),
        ("cifar100", "svhn"): (81.52, 85.59, 99.98, 99.71, 99.76, 98.98, 99.95, 99.79, 92.64, 94.16, 81.22),
        ("cifar100", "lsun"): (77.22, 76.58, 63.67, 62.31, 71.39, 64.21, 61.47, 61.32, 86.38, 87.22, 77.54),
        ("gaussians", "gaussiansood"): (61.61, 73.63, None, None, 99.99, None, 99.99, None),
    },
    "confidence": {
        ("cifar10", "cifar100"): (86.15, None, None, None, 92.23, None, 94.23, None),
        ("cifar10", "svhn"): (89.60, None, None, None, 99.18, None, 95.40, None),
        ("cifar10", "lsun"): (88.54, None, None, None, 92.44, None, 94.77, None),
        ("cifar100", "cifar10"): (73.41, None, None, None, 72.94, None, 68.89, None),
        ("cifar100", "svhn"): (71.44, None, None, None, 99.68, None, 99.95, None),
        ("cifar100", "lsun"): (75.38, None, None, None, 70.50, None, 62.17, None),
        ("gaussians", "gaussiansood"): (61.64, 75.14, None, None, 99.99, None, 99.99, None),
    },
    "mutual_information": {
        ("gaussians", "gaussiansood"): (63.62, 73.56, None, None, 99.99, None, 99.99, None),
    },
}  # fmt: skip
# The rest of Table 3, which the paper took from each method's own paper; by objective and score.
RELATED_METHODS = (
    ("cross_entropy", "mahalanobis"),
    ("cross_entropy", "odin"),
    ("msrep", "output_norm"),
    ("outlier_exposure", "confidence"),
    ("energy", "energy"),
)
RELATED = {
    ("cifar10", "cifar100"): (93.90, 85.59, 91.23, 93.30, 92.60),
    ("cifar10", "svhn"): (97.62, 91.96, 99.48, 98.40, 90.96),
    ("cifar10", "lsun"): (96.30, 90.35, 96.05, 97.60, 94.24),
    ("cifar100", "cifar10"): (81.34, 74.54, 81.49, 75.70, 76.61),
    ("cifar100", "svhn"): (86.01, 67.26, 87.42, 86.66, 73.99),
    ("cifar100", "lsun"): (93.90, 78.94, 79.05, 79.71, 79.23),
}


def has_pairing(in_distribution: str, outliers: str) -> bool:
    """Whether the paper trained on this in-distribution set with these outliers."""
    name = _normalize_name(in_distribution)
    return name == "gaussians" or OUTLIERS.get(name) == _normalize_name(outliers)


def get_accuracy(in_distribution: str, method: str) -> float | None:
    return _get_value(ACCURACY.get(_normalize_name(in_distribution), ()), method)


def get_auroc(in_distribution: str, ood_set: str, score: str, method: str) -> float | None:
    pair = _normalize_name(in_distribution), _normalize_name(ood_set)
    related = dict(zip(RELATED_METHODS, RELATED.get(pair, ()), strict=False))
    return related.get((method, score)) or _get_value(AUROC.get(score, {}).get(pair, ()), method)


def _get_value(row: tuple[float | None, ...], method: str) -> float | None:
    return dict(zip(METHODS, row, strict=False)).get(method)


def _normalize_name(name: str) -> str:
    # The paper does not say which LSUN variant it used.
    return re.sub(r"(?<=^lsun).*|[-_ ]", "", name.lower())
