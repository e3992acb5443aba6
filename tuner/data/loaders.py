"""Training batches, gathered and augmented on the device from uint8 data."""

import itertools

import numpy as np
import torch
from torch import Tensor

from objectives import Batch
from tuner.config.recipe import Training
from tuner.core.input_spec import InputSpec
from tuner.data import augmentation
from tuner.data.arrays import TrainingData
from tuner.data.device_rows import DeviceRows, StreamedRows, move_rows
from tuner.device import Device


class Normalizer:
    """From stored rows to a network's input: normalised, and for images channels-last NCHW."""

    def __init__(self, spec: InputSpec, device: Device) -> None:
        self.spec, self._dtype = spec, device.dtype
        # Spread over a whole row, since broadcasting over three channels does not vectorise.
        self.mean, self._std = (
            torch.tensor(values, device=device.torch_device).expand(spec.shape).contiguous()
            for values in (spec.mean, spec.std)
        )

    def __call__(self, rows: Tensor) -> Tensor:
        inputs = (rows - self.mean).div_(self._std).to(self._dtype)
        return inputs.permute(0, 3, 1, 2) if inputs.ndim == 4 else inputs


class DeviceData:
    """A study's training and validation data, moved once and shared by a worker's trials."""

    def __init__(self, data: TrainingData, device: Device) -> None:
        self.spec, self.device = data.spec, device
        self.inputs, self.labels = move_rows(data.inputs, device), device.to_tensor(data.labels)
        self.outliers = move_rows(data.outliers, device)
        self.validation_inputs = move_rows(data.validation_inputs, device)
        self.validation_labels = data.validation_labels
        self.validation_ood = [move_rows(rows, device) for rows in data.validation_ood.values()]
        self.label_embeddings = data.label_embeddings.arrays
        self.pretrained_weights = data.pretrained_weights
        self.normalize = Normalizer(data.spec, device)
        device.synchronize()  # Trials read these tensors from other streams.

    @property
    def byte_count(self) -> int:
        """The bytes that are resident on the device."""
        sets = [self.inputs, self.outliers, self.validation_inputs, *self.validation_ood]
        return sum(rows.nbytes for rows in sets if isinstance(rows, Tensor))


class BatchSampler:
    """An epoch's batches, read from static buffers by a step index that is on the device.

    The row order and the augmentations are drawn on the CPU, so they are equal on every device.
    One seed gives the same labelled batches, with or without outliers, streamed or not.
    """

    def __init__(self, data: DeviceData, training: Training, with_outliers: bool) -> None:
        self._data = data
        self.step_count = training.count_steps(len(data.inputs))
        batch_size = min(training.batch_size, len(data.inputs))
        pools = [(data.inputs, batch_size)]
        if with_outliers:
            pools.append((data.outliers, training.outlier_batch_size or batch_size))
        self._samplers = [
            _PoolSampler(rows, data, training, self.step_count, size) for rows, size in pools
        ]
        self.images_per_epoch = self.step_count * sum(size for _, size in pools)
        self._step_index = torch.zeros(1, dtype=torch.int64, device=data.device.torch_device)

    def start_epoch(self, seed: int) -> None:
        for offset, sampler in enumerate(self._samplers):
            sampler.start_epoch(seed + offset)
        self._step_index.zero_()

    def stage_batch(self) -> None:
        """Copy the next streamed rows to the device. Call it before each replay of a CUDA graph."""
        for sampler in self._samplers:
            sampler.stage_rows()

    def sample_batch(self) -> Batch:
        """After the epoch's last batch, it repeats the first."""
        if any(sampler.is_streamed for sampler in self._samplers) and not self._is_capturing():
            self.stage_batch()
        samples = [sampler.sample_inputs(self._step_index) for sampler in self._samplers]
        self._step_index.add_(1).remainder_(self.step_count)
        images, indices = samples[0]
        outliers = samples[1][0] if len(samples) > 1 else images[:0]
        return Batch(images, self._data.labels.index_select(0, indices), outliers)

    def _is_capturing(self) -> bool:
        return self._data.device.is_cuda and torch.cuda.is_current_stream_capturing()


class _PoolSampler:
    """The batches of one pool of rows: the labelled inputs, or the outliers."""

    def __init__(
        self,
        rows: DeviceRows,
        data: DeviceData,
        training: Training,
        step_count: int,
        batch_size: int,
    ) -> None:
        self._rows, self._training, self._normalize = rows, training, data.normalize
        device, shape = data.device.torch_device, data.spec.shape
        self._has_images = len(shape) == 3
        # A resized crop replaces the shift.
        has_shift = training.crop and training.min_crop_area == 1
        self._padding = min(shape[:2]) // 8 if has_shift else 0
        # For each step and image: its row, mirror flag, top offset and left offset.
        self._draws = torch.zeros(step_count, 4, batch_size, dtype=torch.int64, device=device)
        self._strong_draws: Tensor | None = None
        if self._has_images and augmentation.has_strong_augmentation(training):
            draw_count = sum(augmentation.DRAW_COUNTS)
            self._strong_draws = torch.zeros(step_count, draw_count, batch_size, device=device)
        self.is_streamed = isinstance(rows, StreamedRows)
        if self.is_streamed:
            dtype = torch.uint8 if self._has_images else torch.float32
            self._staged_rows = torch.zeros(batch_size, *shape, dtype=dtype, device=device)
            self._start_streaming(np.zeros((1, batch_size), np.int64))

    def start_epoch(self, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        draws = self._draw_epoch(generator)
        self._draws.copy_(draws)
        if self._strong_draws is not None:
            self._strong_draws.copy_(torch.rand(self._strong_draws.shape, generator=generator))
        if self.is_streamed:
            self._start_streaming(draws[:, 0].numpy())

    def stage_rows(self) -> None:
        if self.is_streamed:
            self._staged_rows.copy_(next(self._batches), non_blocking=True)

    def sample_inputs(self, step_index: Tensor) -> tuple[Tensor, Tensor]:
        """Return the step's normalized inputs, and their row indices."""
        indices, mirror_flags, top, left = self._draws.index_select(0, step_index)[0]
        if isinstance(self._rows, StreamedRows):
            inputs = self._staged_rows
        else:
            inputs = self._rows.index_select(0, indices)
        if self._has_images:
            flags = mirror_flags if self._training.mirror else None
            inputs = augmentation.mirror_and_shift(inputs, flags, top, left, self._padding)
        if self._strong_draws is not None:
            draws = self._strong_draws.index_select(0, step_index)[0]
            fill = self._normalize.mean
            inputs = augmentation.augment_strongly(inputs, draws, self._training, fill)
        return self._normalize(inputs), indices

    def _start_streaming(self, batches: np.ndarray) -> None:
        assert isinstance(self._rows, StreamedRows)
        self._batches = self._rows.prefetch_batches(itertools.cycle(batches))

    def _draw_epoch(self, generator: torch.Generator) -> Tensor:
        step_count, _, batch_size = self._draws.shape
        row_count, draw_count = len(self._rows), step_count * batch_size
        permutations = [
            torch.randperm(row_count, generator=generator) for _ in range(0, draw_count, row_count)
        ]
        draws = torch.zeros(self._draws.shape, dtype=torch.int64)
        draws[:, 0] = torch.cat(permutations)[:draw_count].view(step_count, batch_size)
        if self._has_images:
            offset_count = 2 * self._padding + 1
            columns = draws[:, 1:] if self._training.mirror else draws[:, 2:]
            # The range is a multiple of both moduli, so both remainders are uniform.
            columns.copy_(torch.randint(2 * offset_count, columns.shape, generator=generator))
            draws[:, 1] %= 2
            draws[:, 2:] %= offset_count
        return draws
