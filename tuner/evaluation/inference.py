"""Batched inference, with one forward pass or with MC-Dropout."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from objectives import Network, Objective
from tuner.core.input_spec import InputSpec
from tuner.data.device_rows import DeviceRows
from tuner.data.loaders import Normalizer
from tuner.evaluation import scores
from tuner.evaluation.scores import Prediction
from tuner.models import dropout

MC_DROPOUT_PASSES = 30

MAX_BATCH_SIZE = 4096
# A CPU is fastest while a batch's activations fit in its cache.
CPU_BATCH_PIXELS = 2**16
GPU_BATCH_PIXELS = 2**19
# With no gradients, a batch can be large enough that launching its kernels is not the bottleneck.
GPU_INFERENCE_PIXELS = 2**20


class DeviceOutputs(NamedTuple):
    """`summary` is the logits of one pass, or the three tensors of `scores.average_samples`."""

    summary: tuple[Tensor, ...]
    own_scores: dict[str, Tensor]


class Predictor:
    """Its methods take `rows` as a data set stores them, and normalize them batch by batch."""

    def __init__(self, network: Network, objective: Objective, normalize: Normalizer) -> None:
        self.network, self._objective, self._normalize = network, objective, normalize
        self.spec = normalize.spec

    @property
    def has_dropout(self) -> bool:
        return dropout.has_dropout(self.network)

    def predict(self, rows: DeviceRows) -> Prediction:
        return collect_prediction(self.queue_outputs(rows))

    def queue_outputs(self, rows: DeviceRows) -> DeviceOutputs:
        """The first half of `predict`, which does not synchronize with the device."""
        self.network.eval()
        batches = split_batches(rows, self.spec, GPU_INFERENCE_PIXELS)
        return self._compute_outputs(batches, pass_count=1)

    def predict_in_fixed_batches(self, rows: Tensor, batch_size: int) -> Prediction:
        self.network.eval()
        batches = split_fixed_batches(rows, batch_size)
        padded = collect_prediction(self._compute_outputs(batches, pass_count=1))
        row_scores = {name: values[: len(rows)] for name, values in padded.scores.items()}
        return Prediction(padded.probabilities[: len(rows)], row_scores)

    def predict_with_dropout(
        self, rows: DeviceRows, pass_count: int = MC_DROPOUT_PASSES
    ) -> Prediction:
        """Dropout is on and BatchNorm is frozen. Each member of an ensemble counts as a pass."""
        dropout.enable_dropout(self.network)
        batches = split_batches(rows, self.spec, GPU_INFERENCE_PIXELS)
        return collect_prediction(self._compute_outputs(batches, pass_count))

    @torch.no_grad()
    def extract_features(self, rows: DeviceRows) -> Tensor:
        self.network.eval()
        batches = map(self._normalize, split_batches(rows, self.spec))
        return torch.cat([self.network.features(inputs) for inputs in batches])

    @torch.inference_mode()
    def _compute_outputs(self, batches: Iterable[Tensor], pass_count: int) -> DeviceOutputs:
        outputs = [self._run_passes(self._normalize(rows), pass_count) for rows in batches]
        summaries, own_scores = zip(*outputs, strict=True)
        return DeviceOutputs(
            tuple(torch.cat(tensors) for tensors in zip(*summaries, strict=True)),
            {name: torch.cat([batch[name] for batch in own_scores]) for name in own_scores[0]},
        )

    def _run_passes(self, inputs: Tensor, pass_count: int) -> DeviceOutputs:
        samples: list[Tensor] = []
        pass_scores = []
        while len(samples) < pass_count:
            outputs = self._objective.predict(self.network, inputs)
            samples += outputs.logits.reshape(-1, *outputs.logits.shape[-2:]).unbind()
            pass_scores.append(outputs.scores)
        own_scores = {
            name: torch.stack([one_pass[name] for one_pass in pass_scores]).mean(0)
            for name in pass_scores[0]
        }
        if len(samples) == 1:
            return DeviceOutputs((samples[0],), own_scores)
        return DeviceOutputs(scores.average_samples(torch.stack(samples)), own_scores)


@torch.inference_mode()
def collect_prediction(outputs: DeviceOutputs) -> Prediction:
    """Compute the scores of a `Predictor`'s outputs, and copy them to the host."""
    if len(outputs.summary) == 1:
        prediction = scores.score_logits(*outputs.summary)
    else:
        prediction = scores.score_samples(*outputs.summary)
    for name, values in outputs.own_scores.items():
        prediction.scores[name] = values.double().cpu().numpy()
    return prediction


def compute_batch_size(spec: InputSpec, pixel_count: int) -> int:
    return min(MAX_BATCH_SIZE, max(1, pixel_count // spec.network_pixel_count))


def split_batches(
    rows: DeviceRows, spec: InputSpec, gpu_pixel_count: int = GPU_BATCH_PIXELS
) -> Iterable[Tensor]:
    pixel_count = CPU_BATCH_PIXELS if rows.is_cpu else gpu_pixel_count
    return rows.split(compute_batch_size(spec, pixel_count))


def split_fixed_batches(rows: Tensor, batch_size: int) -> list[Tensor]:
    """Pad the last batch to `batch_size`, since kernels, and so rounding, depend on the shape."""
    *batches, last_batch = rows.split(batch_size)
    padding = last_batch.new_zeros(batch_size - len(last_batch), *rows.shape[1:])
    return [*batches, torch.cat([last_batch, padding])]
