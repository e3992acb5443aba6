"""An exported model for use in Python: its `nn.Module`, its preprocessing and its verdicts."""

import copy
from collections import OrderedDict
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from objectives import Network
from tuner.core.input_spec import InputSpec
from tuner.data.loaders import Normalizer
from tuner.device import Device
from tuner.evaluation.exported_model import ExportedModel
from tuner.evaluation.model_inputs import convert_inputs
from tuner.models import registry

CPU = Device(torch.device("cpu"), torch.float32)


class LoadedModel:
    """`module(preprocess(images))` gives the logits of `classes`, and `predict` the verdicts.

    `module` is a copy on the CPU, in fp32 and in eval mode. Changing it does not affect `predict`.
    """

    def __init__(self, exported_model: ExportedModel) -> None:
        self._model = exported_model
        metadata = exported_model.metadata
        self._spec = metadata.inputs.source
        self.classes = metadata.inputs.classes
        self.score, self.threshold = metadata.score, metadata.threshold
        self.module = _copy_network(exported_model)

    def preprocess(self, inputs: Any) -> Tensor:
        """Resize and normalize `inputs` as in training, to N×C×H×W or N×D."""
        rows = convert_inputs(inputs, self._spec)
        return Normalizer(self._spec, CPU)(CPU.to_tensor(rows))

    def predict(self, inputs: Any) -> pd.DataFrame:
        """Return the columns `class`, `ood_score` and `verdict`, with one row per input."""
        return self._model.predict(convert_inputs(inputs, self._spec)).to_dataframe()

    def __repr__(self) -> str:
        name, shape = self._model.metadata.model.name, "×".join(map(str, self._spec.shape))
        return f"<LoadedModel {name}: {shape} inputs, {len(self.classes)} classes, {self.score}>"


class Standardize(nn.Module):
    def __init__(self, spec: InputSpec) -> None:
        super().__init__()
        self.mean, self.std = nn.Buffer(torch.tensor(spec.mean)), nn.Buffer(torch.tensor(spec.std))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.std


def _copy_network(model: ExportedModel) -> Network:
    """A frozen backbone becomes the first part of the network's body."""
    network = copy.deepcopy(model.network)
    if model.backbone:
        layers: OrderedDict[str, nn.Module] = OrderedDict(
            backbone=copy.deepcopy(model.backbone.network.body),
            standardize=Standardize(model.metadata.inputs),
            hidden=network.body,
        )
        network.body = nn.Sequential(layers)
    return registry.move_network(network, CPU).eval()
