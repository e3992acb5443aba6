"""The checkpoint format: safetensors, with the epoch history as JSON in the tensor `notes`."""

import json
from dataclasses import dataclass
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor

from tuner.core.epoch import EpochMetrics, deserialize_epoch, serialize_epoch


@dataclass(frozen=True)
class Checkpoint:
    """Its tensors are copies, so another thread can serialize it while training continues."""

    tensors: dict[str, Tensor]
    history: list[EpochMetrics]
    scaler_state: dict[str, Any]

    def serialize(self) -> bytes:
        tensors = {name: tensor.cpu() for name, tensor in self.tensors.items()}
        history = [serialize_epoch(epoch) for epoch in self.history]
        notes = json.dumps({"history": history, "scaler": self.scaler_state})
        tensors["notes"] = torch.frombuffer(bytearray(notes, "utf-8"), dtype=torch.uint8)
        return safetensors.torch.save(tensors, {"format": "1"})

    @classmethod
    def deserialize(cls, content: bytes) -> Self:
        tensors = safetensors.torch.load(content)
        notes = json.loads(tensors.pop("notes").numpy().tobytes())
        return cls(
            tensors, [deserialize_epoch(epoch) for epoch in notes["history"]], notes["scaler"]
        )
