"""Augmentations for a batch: parameters sampled at once, and applied on a GPU.

The parameters have the distribution that torchvision gives them image by image, and resizing equals
Pillow's up to rounding.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torchvision import transforms


def _evaluate_filter(offsets: Tensor, bicubic: bool) -> Tensor:
    """Return the bicubic (Keys, with a = -0.5) or the bilinear filter at `offsets`."""
    x = offsets.abs()
    if not bicubic:
        return (1 - x).clamp(min=0)
    x = x.clamp(max=2)
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2)


def _resize_axis(
    images: Tensor, axis: int, extents: Tensor, canvas_length: int, max_scale: float, bicubic: bool
) -> Tensor:
    """Resize `axis` 2 or 3. `extents` is (N, 3): each image's start, length and new length."""
    start, length, new_length = extents.T[..., None]
    scale = length / new_length
    stretch = scale.clamp(min=1)
    radius = 2 if bicubic else 1
    outputs = torch.arange(canvas_length, device=images.device) + 0.5
    centers = outputs * scale
    tap_count = math.ceil(2 * radius * max(max_scale, 1))
    taps = torch.arange(tap_count, device=images.device)[:, None, None]
    inputs = (centers - radius * stretch + 0.5).floor() + taps  # (taps, N, canvas_length)
    weights = _evaluate_filter((inputs + 0.5 - centers) / stretch, bicubic)
    weights = weights * ((inputs >= 0) & (inputs < length) & (outputs < new_length))
    weights = weights / weights.sum(0).clamp(min=1e-6)
    indices = (inputs + start).long().clamp(0, images.shape[axis] - 1)

    tap_shape = [len(images), 1, 1, 1]
    output_shape = list(images.shape)
    tap_shape[axis] = output_shape[axis] = canvas_length
    total = images.new_zeros(())
    for index, weight in zip(indices, weights):
        pixels = images.gather(axis, index.view(tap_shape).expand(output_shape))
        total = torch.addcmul(total, pixels, weight.view(tap_shape))
    return total.round().clamp(0, 255)


def resize_boxes(
    images: Tensor,
    boxes: Tensor,
    sizes: Tensor,
    canvas: Sequence[int],
    max_scale: float = 1.0,
    bicubic: bool = True,
) -> Tensor:
    """Crop a box from each image and resize it, into the top left corner of a blank canvas.

    Args:
        images: (N, 3, H, W) floats from 0 to 255.
        boxes: (N, 4) top, left, height and width.
        sizes: (N, 2) new heights and widths.
        canvas: The height and width of the result.
        max_scale: An upper bound on the ratio of a box's side to its new length.
        bicubic: False for bilinear.
    """
    extents = torch.cat([boxes, sizes], dim=1)
    images = _resize_axis(images, 3, extents[:, 1::2], canvas[1], max_scale, bicubic)
    return _resize_axis(images, 2, extents[:, ::2], canvas[0], max_scale, bicubic)


Size = tuple[int, ...]
# How many boxes torchvision tries for one image before it uses its default.
BOX_ATTEMPTS = 10


class BatchTransform:
    """An augmentation that can be applied to a batch."""

    def get_output_size(self, size: Size) -> Size:
        """Return the height and width that images of `size` get."""
        return size

    def sample_parameters(self, generator: Generator, count: int, size: Size) -> np.ndarray:
        """Return one row of random parameters for each of `count` images of `size`."""
        raise NotImplementedError

    def transform_batch(self, images: Tensor, parameters: Tensor) -> Tensor:
        """Transform (N, 3, H, W) floats from 0 to 255, each by its row of `parameters`."""
        raise NotImplementedError


def apply_transforms(
    batch_transforms: Sequence[BatchTransform], pixels: Tensor, parameters: Sequence[Tensor]
) -> Tensor:
    """Augment (N, H, W, 3) uint8 `pixels`. Returns (N, 3, H, W) float32 in channels-last order."""
    images = pixels.permute(0, 3, 1, 2).float()
    for transform, values in zip(batch_transforms, parameters):
        images = transform.transform_batch(images, values)
    return images.contiguous(memory_format=torch.channels_last)


def _broadcast_over_pixels(values: Tensor) -> Tensor:
    return values[:, None, None, None]


def _sample_boxes(
    generator: Generator,
    count: int,
    size: Size,
    scale: Sequence[float],
    ratio: Sequence[float],
    max_size: Size,
) -> tuple[np.ndarray, np.ndarray]:
    """Sample a box for each image, by its fraction of the area and its ratio of width to height.

    Returns (count, 4) top, left, height and width, and whether any attempt fitted `max_size`.
    """
    shape = (count, BOX_ATTEMPTS)
    areas = size[0] * size[1] * generator.uniform(scale[0], scale[1], shape)
    ratios = np.exp(generator.uniform(np.log(ratio[0]), np.log(ratio[1]), shape))
    sides = np.sqrt(np.stack([areas / ratios, areas * ratios], axis=2)).round()
    fits = ((sides > 0) & (sides <= max_size)).all(axis=2)
    sides = sides[np.arange(count), fits.argmax(axis=1)]
    corners = np.floor(generator.random((count, 2)) * (size - sides + 1))
    return np.hstack([corners, sides]), fits.any(axis=1)


class _TorchvisionTransform(BatchTransform):
    def __init__(self, original: Any) -> None:
        self.original = original


class _ResizedCrop(_TorchvisionTransform):
    def get_output_size(self, size: Size) -> Size:
        return tuple(self.original.size)

    def sample_parameters(self, generator: Generator, count: int, size: Size) -> np.ndarray:
        ratio = self.original.ratio
        boxes, fits = _sample_boxes(generator, count, size, self.original.scale, ratio, size)
        height = min(size[0], round(size[1] / min(ratio)))
        width = min(size[1], round(size[0] * max(ratio)))
        boxes[~fits] = (size[0] - height) // 2, (size[1] - width) // 2, height, width
        return np.hstack([boxes, np.tile(self.original.size, (count, 1))])

    def transform_batch(self, images: Tensor, parameters: Tensor) -> Tensor:
        height, width = self.original.size
        max_scale = max(images.shape[2] / height, images.shape[3] / width)
        boxes, sizes = parameters[:, :4], parameters[:, 4:]
        return resize_boxes(images, boxes, sizes, (height, width), max_scale)


class _Pad(_TorchvisionTransform):
    def get_output_size(self, size: Size) -> Size:
        return tuple(side + 2 * self.original.padding for side in size)

    def sample_parameters(self, generator: Generator, count: int, size: Size) -> np.ndarray:
        return np.empty((count, 0))

    def transform_batch(self, images: Tensor, parameters: Tensor) -> Tensor:
        return self.original(images)


class _Crop(_TorchvisionTransform):
    def get_output_size(self, size: Size) -> Size:
        return tuple(self.original.size)

    def sample_parameters(self, generator: Generator, count: int, size: Size) -> np.ndarray:
        return generator.integers(np.subtract(size, self.original.size) + 1, size=(count, 2))

    def transform_batch(self, images: Tensor, parameters: Tensor) -> Tensor:
        height, width = self.original.size
        corners = parameters.long()
        rows = corners[:, :1] + torch.arange(height, device=images.device)
        columns = corners[:, 1:] + torch.arange(width, device=images.device)
        images = images.take_along_dim(rows[:, None, :, None], 2)
        return images.take_along_dim(columns[:, None, None, :], 3)


class _Flip(_TorchvisionTransform):
    def sample_parameters(self, generator: Generator, count: int, size: Size) -> np.ndarray:
        return generator.random((count, 1)) < self.original.p

    def transform_batch(self, images: Tensor, parameters: Tensor) -> Tensor:
        return torch.where(_broadcast_over_pixels(parameters[:, 0] > 0), images.flip(3), images)


class _ColorJitter(_TorchvisionTransform):
    """Brightness (0), contrast (1) and saturation (2) each blend the image with a gray.

    The parameters are those three operations in a random order, and then their factors.
    """

    def sample_parameters(self, generator: Generator, count: int, size: Size) -> np.ndarray:
        (jitter,) = self.original.transforms
        ranges = (jitter.brightness, jitter.contrast, jitter.saturation)
        lows, highs = np.transpose([bounds or (1, 1) for bounds in ranges])
        operations = generator.random((count, 3)).argsort(axis=1)
        factors = generator.uniform(lows[operations], highs[operations])
        factors[generator.random(count) >= self.original.p] = 1
        return np.hstack([operations, factors])

    def transform_batch(self, images: Tensor, parameters: Tensor) -> Tensor:
        for index in range(3):
            operation = _broadcast_over_pixels(parameters[:, index])
            factor = _broadcast_over_pixels(parameters[:, 3 + index])
            red, green, blue = images.split(1, dim=1)
            luma = (0.299 * red + 0.587 * green + 0.114 * blue).round()
            mean_luma = luma.mean((2, 3), keepdim=True).round()
            gray = luma * (operation == 2) + mean_luma * (operation == 1)
            images = torch.addcmul(gray, factor, images - gray).round().clamp(0, 255)
        return images


class _Erasing(_TorchvisionTransform):
    def sample_parameters(self, generator: Generator, count: int, size: Size) -> np.ndarray:
        erasing = self.original
        ratio = [1 / bound for bound in erasing.ratio[::-1]]  # Its ratio is height to width.
        max_size = (size[0] - 1, size[1] - 1)
        boxes, fits = _sample_boxes(generator, count, size, erasing.scale, ratio, max_size)
        boxes[~fits | (generator.random(count) >= erasing.p)] = 0
        return np.hstack([boxes, np.tile(np.trunc(erasing.value), (count, 1))])

    def transform_batch(self, images: Tensor, parameters: Tensor) -> Tensor:
        top, left, height, width = map(_broadcast_over_pixels, parameters.T[:4])
        rows = torch.arange(images.shape[2], device=images.device)[:, None] - top
        columns = torch.arange(images.shape[3], device=images.device) - left
        box_mask = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        return torch.where(box_mask, parameters[:, 4:, None, None], images)


_BATCH_TRANSFORMS = {
    transforms.RandomResizedCrop: _ResizedCrop,
    transforms.Pad: _Pad,
    transforms.RandomCrop: _Crop,
    transforms.RandomHorizontalFlip: _Flip,
}


def find_batch_transform(transform: Any) -> BatchTransform | None:
    """Return the batch form of one of fast-reid's or a recipe's transforms, if it has one."""
    if isinstance(transform, BatchTransform):
        return transform
    if type(transform) is transforms.RandomApply:
        (inner,) = transform.transforms
        is_supported = type(inner) is transforms.ColorJitter and not inner.hue
        return _ColorJitter(transform) if is_supported else None
    if type(transform) is transforms.RandomErasing:
        return _Erasing(transform) if len(transform.value) == 3 else None
    cls = _BATCH_TRANSFORMS.get(type(transform))
    return cls(transform) if cls else None
