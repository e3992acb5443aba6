"""The batch sampler's recipe keys: the outlier batch size, and the stronger augmentations."""

import numpy as np
import pytest
import torch
from data_helpers import generate_images
from torchvision.transforms.v2 import functional as reference

from tuner.config.recipe import Training
from tuner.core.input_spec import InputSpec
from tuner.data import augmentation
from tuner.data.arrays import TrainingData
from tuner.data.dataset import compute_fingerprint
from tuner.data.loaders import BatchSampler, DeviceData
from tuner.device import Device

CPU = Device(torch.device("cpu"), torch.float32)
STRONG = {"cutout": 0.5, "color_jitter": 0.4, "min_crop_area": 0.3}


def create_data(images, mean=0):
    channel_count = images.shape[3]
    statistics = {"mean": [mean] * channel_count, "std": [1] * channel_count}
    spec = InputSpec(shape=images.shape[1:], classes=["a", "b"], **statistics)
    labels = np.arange(len(images)) % 2
    return DeviceData(
        TrainingData(spec, images, labels, 255 - images[:25], images, labels, {}), CPU
    )


def sample_epoch(data, seed=3, with_outliers=True, **training):
    sampler = BatchSampler(data, Training(**{"batch_size": 8, **training}), with_outliers)
    sampler.start_epoch(seed)
    batches = [sampler.sample_batch() for _ in range(sampler.step_count)]
    return [torch.cat(tensors).numpy() for tensors in zip(*batches, strict=True)]


def test_default_batches_are_those_of_stored_runs():
    data = create_data(generate_images(40, side=16))
    assert compute_fingerprint(*sample_epoch(data)) == "23708f27b70f200f"


@pytest.mark.parametrize("outlier_batch_size", [1, 20, 64])
def test_outlier_batch_size_changes_only_the_outliers(outlier_batch_size):
    data = create_data(generate_images(40, side=16))
    expected_images, expected_labels, _ = sample_epoch(data, **STRONG)
    images, labels, outliers = sample_epoch(data, outlier_batch_size=outlier_batch_size, **STRONG)
    np.testing.assert_array_equal(images, expected_images)
    np.testing.assert_array_equal(labels, expected_labels)
    assert len(outliers) == 5 * outlier_batch_size


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("key", STRONG)
def test_each_key_is_seeded_and_keeps_the_row_order(key, channel_count):
    data = create_data(generate_images(40, side=16)[:, :12, :, :channel_count].copy())
    plain_images, plain_labels, plain_outliers = sample_epoch(data)
    images, labels, outliers = sample_epoch(data, **{key: STRONG[key]})
    assert images.shape == plain_images.shape
    assert (images != plain_images).any((1, 2, 3)).all()
    assert (outliers != plain_outliers).any((1, 2, 3)).all()
    np.testing.assert_array_equal(labels, plain_labels)
    np.testing.assert_array_equal(
        sample_epoch(data, with_outliers=False, **{key: STRONG[key]})[0], images
    )


def test_cutout_fills_one_square_with_the_mean():
    data = create_data(np.full((200, 16, 16, 3), 200, np.uint8), mean=90)
    images = sample_epoch(data, cutout=0.5, crop=False)[0]
    assert set(np.unique(images)) == {0, 110}
    masks = images[:, 0] == 0
    heights, widths = masks.any(2).sum(1), masks.any(1).sum(1)
    np.testing.assert_array_equal(masks.sum((1, 2)), heights * widths)
    assert set(heights) == set(widths) == {4, 5, 6, 7, 8}


def test_resized_crop_stays_inside_the_image_and_has_the_drawn_area():
    side, draws = 200, torch.rand(4, 50, generator=torch.Generator().manual_seed(0))
    coordinates = torch.stack(torch.meshgrid(*[torch.arange(float(side))] * 2, indexing="ij"), -1)
    crops = augmentation.crop_and_resize(coordinates.expand(50, -1, -1, -1), draws, 0.2)
    heights, widths = ((crops[:, -1, -1] - crops[:, 0, 0]) / (side - 1)).T
    torch.testing.assert_close(heights * widths, 0.2 + 0.8 * draws[0], atol=0.01, rtol=0)
    assert 0.74 < (widths / heights).min() < 0.85
    assert 1.2 < (widths / heights).max() < 1.34
    assert crops[:, 0, 0].max() > side / 4


def test_color_jitter_agrees_with_torchvision():
    images = torch.from_numpy(generate_images(5, side=8)).float()
    draws = torch.rand(3, 5, generator=torch.Generator().manual_seed(0))
    actual = augmentation.jitter_colors(images, draws, 0.6)
    for index, (brightness, contrast, saturation) in enumerate((0.4 + 1.2 * draws.T).tolist()):
        expected = reference.adjust_brightness(images[index].movedim(2, 0) / 255, brightness)
        expected = reference.adjust_contrast(expected, contrast)
        expected = reference.adjust_saturation(expected, saturation)
        torch.testing.assert_close(actual[index], 255 * expected.movedim(0, 2), atol=0.1, rtol=0)
