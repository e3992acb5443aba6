"""A frozen backbone, which turns images into the feature vectors that a head is trained on."""

import numpy as np
import torch

from tuner.config.model import Model
from tuner.core.input_spec import InputSpec
from tuner.device import Device
from tuner.models import registry
from tuner.models.weights import Weights, convert_to_tensors

# The file of an exported model that holds the backbone's weights.
BACKBONE_FILE = "backbone.safetensors"
# By device type, and at the backbone's input size.
BATCH_PIXELS = {"cpu": 2**18, "cuda": 2**23}


class FrozenBackbone:
    """`spec` is that of the images."""

    def __init__(self, model: Model, spec: InputSpec, weights: Weights, device: Device) -> None:
        # A trial's seeded random numbers must not depend on whether its process built this.
        with torch.random.fork_rng(devices=[]):
            self.network = registry.build_network(model, spec)
        self.network.body.load_state_dict(convert_to_tensors(weights, prefix="body."))
        self._device = device
        registry.move_network(self.network, self._device).eval()
        self._mean = torch.tensor(spec.mean, device=device.torch_device)
        self._std = torch.tensor(spec.std, device=device.torch_device)
        batch_pixel_count = BATCH_PIXELS[device.torch_device.type]
        self.batch_size = max(1, batch_pixel_count // spec.network_pixel_count)

    @torch.inference_mode()
    def extract_features(self, rows: np.ndarray, batch_size: int | None = None) -> np.ndarray:
        """With `batch_size`, each batch is padded to it, so rounding is equal for any `rows`."""
        features = []
        step = batch_size or self.batch_size
        for start in range(0, len(rows), step):
            batch = self._device.to_tensor(rows[start : start + step])
            row_count = len(batch)
            if batch_size:
                batch = torch.cat([batch, batch.new_zeros(step - row_count, *batch.shape[1:])])
            inputs = ((batch - self._mean) / self._std).movedim(-1, 1)
            features.append(self.network.features(inputs)[:row_count])
        if not features:
            return np.empty((0, self.network.head.in_features), np.float32)
        return torch.cat(features).cpu().numpy()
