"""The arrays that are sent to a worker. A trial receives no test data."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tuner.core.input_spec import InputSpec
from tuner.data.dataset import compute_fingerprint
from tuner.data.mapped_rows import Rows

# The key of the in-distribution test set. See `get_ood_key` for the others.
ID_KEY = "id"


def get_ood_key(set_name: str) -> str:
    return f"ood/{set_name}"


@dataclass(frozen=True)
class LabelEmbeddings:
    arrays: list[np.ndarray] = field(default_factory=list)
    fingerprint: str = ""


@dataclass
class TrainingData:
    """`fingerprint` excludes the label embeddings, which only some objectives depend on."""

    spec: InputSpec
    inputs: Rows
    labels: np.ndarray
    outliers: Rows
    validation_inputs: Rows
    validation_labels: np.ndarray
    validation_ood: dict[str, Rows]
    label_embeddings: LabelEmbeddings = LabelEmbeddings()
    pretrained_weights: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def key(self) -> str:
        return self.fingerprint + self.label_embeddings.fingerprint

    @cached_property
    def fingerprint(self) -> str:
        return compute_fingerprint(
            self.inputs,
            self.labels,
            self.outliers,
            self.validation_inputs,
            self.validation_labels,
            *self.validation_ood.values(),
        )

    def release(self) -> None:
        """Free the inputs by replacing them with empty arrays. The fingerprint is unchanged."""
        _ = self.fingerprint  # Cached while the inputs exist.
        self.inputs = self.outliers = self.validation_inputs = np.empty(0)
        self.validation_ood = dict.fromkeys(self.validation_ood, np.empty(0))


@dataclass(frozen=True)
class CorruptedData:
    """`inputs` has each corruption's images at all severities. They share `labels`."""

    name: str
    inputs: dict[str, np.ndarray]
    labels: np.ndarray


@dataclass
class TestData:
    """`marks` has * for an OOD set that supplied outliers, and † for one used in validation."""

    inputs: Rows
    labels: np.ndarray
    ood: dict[str, Rows]
    marks: dict[str, str] = field(default_factory=dict)
    corrupted: CorruptedData | None = None
    # Each row's file name, by the keys of `sets`. Not part of the fingerprint.
    names: dict[str, list[str]] = field(default_factory=dict)
    # Each row's image, by the same keys, if `inputs` are a frozen backbone's features.
    thumbnails: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def sets(self) -> dict[str, Rows]:
        """Every set's inputs, by the prefix of its arrays in `scores.npz`."""
        return {ID_KEY: self.inputs} | {get_ood_key(name): rows for name, rows in self.ood.items()}

    @property
    def key(self) -> str:
        return self.fingerprint

    @cached_property
    def fingerprint(self) -> str:
        names = np.array([*self.ood, self.corrupted.name if self.corrupted else ""])
        return compute_fingerprint(self.inputs, self.labels, names, *self.ood.values())

    def release(self) -> None:
        """Free the inputs by replacing them with empty arrays. The fingerprint is unchanged."""
        _ = self.fingerprint  # Cached while the inputs exist.
        self.inputs = np.empty(0)
        self.ood = dict.fromkeys(self.ood, np.empty(0))
        self.names, self.thumbnails = {}, {}
        if self.corrupted:
            self.corrupted = replace(self.corrupted, inputs={})
