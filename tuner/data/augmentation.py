"""Augmentation of N×H×W×C batches on the device, from random numbers that the caller draws."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from tuner.config.recipe import Training

# The uniform draws for each image: of the resized crop, the color jitter and the cutout.
DRAW_COUNTS = (4, 3, 2)
MAX_ASPECT_RATIO = 4 / 3
# ITU-R 601, as in Pillow and torchvision.
LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def mirror_and_shift(
    images: Tensor, mirror_flags: Tensor | None, top: Tensor, left: Tensor, padding: int
) -> Tensor:
    """Mirror the flagged images, pad all with zeros, and crop each at its offsets."""
    count, height, width, channels = images.shape
    rows = torch.arange(count, device=images.device)
    if mirror_flags is not None:
        images = torch.cat([images, images.flip(2)])
        rows = rows.add(mirror_flags, alpha=count)
    padded = F.pad(images, (0, 0, padding, padding, padding, padding)).flatten(2)
    windows = padded.unfold(1, height, 1).unfold(2, width * channels, channels)
    return windows[rows, top, left].reshape(count, height, width, channels)


def has_strong_augmentation(training: Training) -> bool:
    return training.min_crop_area < 1 or training.color_jitter > 0 or training.cutout > 0


def augment_strongly(images: Tensor, draws: Tensor, training: Training, fill: Tensor) -> Tensor:
    """Return float pixels in 0…255. `draws` has `sum(DRAW_COUNTS)` rows, uniform in 0…1."""
    crop_draws, color_draws, cutout_draws = draws.split(list(DRAW_COUNTS))
    images = images.float()
    if training.min_crop_area < 1:
        images = crop_and_resize(images, crop_draws, training.min_crop_area)
    if training.color_jitter:
        images = jitter_colors(images, color_draws, training.color_jitter)
    if training.cutout:
        images = cut_out_squares(images, cutout_draws, training.cutout, fill)
    return images


def crop_and_resize(images: Tensor, draws: Tensor, min_area: float) -> Tensor:
    """The crop's area is uniform in `min_area`…1, and its aspect ratio log-uniform."""
    area = min_area + (1 - min_area) * draws[0]
    ratio = torch.exp((2 * draws[1] - 1) * math.log(MAX_ASPECT_RATIO))
    ratio = ratio.clamp(area, 1 / area)  # So that neither side exceeds the image's.
    width, height = (area * ratio).sqrt(), (area / ratio).sqrt()
    x_center, y_center = (1 - width) * (2 * draws[2] - 1), (1 - height) * (2 * draws[3] - 1)
    xs = x_center[:, None] + width[:, None] * _get_pixel_centers(images, 2)
    ys = y_center[:, None] + height[:, None] * _get_pixel_centers(images, 1)
    grid = torch.stack(torch.broadcast_tensors(xs[:, None, :], ys[:, :, None]), -1)
    crops = F.grid_sample(images.movedim(3, 1), grid, padding_mode="border", align_corners=False)
    return crops.movedim(1, 3).contiguous()


def jitter_colors(images: Tensor, draws: Tensor, strength: float) -> Tensor:
    """Scale brightness, contrast and saturation, in this order, by factors in 1 ± `strength`."""
    brightness, contrast, saturation = (1 + strength * (2 * draws - 1))[:, :, None, None, None]
    images = (images * brightness).clamp_(0, 255)
    mean_luma = _compute_luma(images).mean((1, 2), keepdim=True)
    images = torch.lerp(mean_luma, images, contrast).clamp_(0, 255)
    return torch.lerp(_compute_luma(images), images, saturation).clamp_(0, 255)


def cut_out_squares(images: Tensor, draws: Tensor, fraction: float, fill: Tensor) -> Tensor:
    """A square's side is `fraction` of the shorter side. It is centered on a uniform pixel."""
    side = max(1, round(fraction * min(images.shape[1:3])))
    masks = []
    for length, centers in zip(images.shape[1:3], draws, strict=True):
        starts = (centers[:, None] * length).floor() - side // 2
        offsets = torch.arange(length, device=images.device) - starts
        masks.append((offsets >= 0) & (offsets < side))
    row_mask, column_mask = masks
    return torch.where(row_mask[:, :, None, None] & column_mask[:, None, :, None], fill, images)


def _get_pixel_centers(images: Tensor, axis: int) -> Tensor:
    """In `grid_sample`'s coordinates, in which the image spans −1…1."""
    length = images.shape[axis]
    return (2 * torch.arange(length, device=images.device) + 1) / length - 1


def _compute_luma(images: Tensor) -> Tensor:
    if images.shape[3] == 1:
        return images
    red, green, blue = torch.split(images, 1, 3)
    return LUMA_WEIGHTS[0] * red + LUMA_WEIGHTS[1] * green + LUMA_WEIGHTS[2] * blue
