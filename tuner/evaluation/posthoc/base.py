"""The interface of a post-hoc detector, and the features that all detectors share."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from objectives import Network
from tuner.data.device_rows import DeviceRows
from tuner.data.loaders import DeviceData, Normalizer
from tuner.device import Device
from tuner.evaluation.inference import Predictor, split_batches

Settings = dict[str, float]
# All that a detector retains of the training set. An exported model stores it.
State = dict[str, Tensor]

MAX_FIT_ROWS = 50_000


@dataclass(frozen=True)
class FeatureBatch:
    """Rows as a data set stores them, and the network's features of them."""

    rows: DeviceRows
    features: Tensor


class FeatureExtractor:
    """A trained network. Features are computed once, for all detectors."""

    def __init__(self, predictor: Predictor, device: Device) -> None:
        self._predictor, spec = predictor, predictor.spec
        # In fp32, since bf16 would round ODIN's small perturbations away.
        self.network: Network = copy.deepcopy(predictor.network).eval().requires_grad_(False)
        self.network.precision = torch.float32
        self._normalize = Normalizer(spec, Device(device.torch_device, torch.float32))
        # Perturbations of an image are measured in pixels of 0…1.
        white_level = 255 if len(spec.shape) == 3 else 1
        self.input_std = [std / white_level for std in spec.std]

    def extract_batch(self, rows: DeviceRows) -> FeatureBatch:
        return FeatureBatch(rows, self._predictor.extract_features(rows))

    def iterate_inputs(self, batch: FeatureBatch) -> Iterator[Tensor]:
        """Yield the batch's normalized fp32 inputs, in chunks that fit the device."""
        return map(self._normalize, split_batches(batch.rows, self._predictor.spec))


class TrainingSet:
    """What detectors are fitted on. The features are computed only if one of them reads them."""

    def __init__(
        self, extractor: FeatureExtractor, data: DeviceData, max_row_count: int = MAX_FIT_ROWS
    ) -> None:
        self.extractor, self._inputs = extractor, data.inputs
        self._indices = select_indices(len(data.inputs), max_row_count)
        self.labels = data.labels[self._indices]

    @cached_property
    def features(self) -> Tensor:
        return self.extractor.extract_batch(self._inputs[self._indices]).features


class PosthocDetector(ABC):
    """`grid` has the settings that tuning tries."""

    grid: Sequence[Settings]

    def __init__(self, extractor: FeatureExtractor, state: State) -> None:
        self.extractor, self.state = extractor, state

    @classmethod
    def fit(cls, training_set: TrainingSet) -> Self:
        return cls(training_set.extractor, cls.compute_state(training_set))

    @classmethod
    def compute_state(cls, training_set: TrainingSet) -> State:
        return {}

    @abstractmethod
    def compute_scores(self, batch: FeatureBatch, grid: Sequence[Settings]) -> list[Tensor]:
        """Return one tensor per element of `grid`. Higher means more OOD."""


def select_indices(row_count: int, max_count: int) -> Tensor:
    """Return at most `max_count` evenly spaced row indices."""
    positions = torch.linspace(0, row_count - 1, min(row_count, max_count), dtype=torch.float64)
    return positions.round().long()
