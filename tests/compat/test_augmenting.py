"""Batch transforms against torchvision's and Pillow's, which work image by image."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import ks_2samp
from torchvision import transforms
from torchvision.transforms import functional

from fastvehicle.backends.device import seed_everything
from fastvehicle.data.synthetic import render_vehicle
from fastvehicle.engine.loader.transforms import (
    apply_transforms,
    find_batch_transform,
    resize_boxes,
)
from fastvehicle.strong.recipe import LowResolution, Tone

BICUBIC, BILINEAR = Image.Resampling.BICUBIC, Image.Resampling.BILINEAR
SIZE = (48, 40)
IMAGES = [render_vehicle(number, 0, 0).resize(SIZE[::-1]) for number in range(12)]


def crop_and_resize(image, top, left, height, width, new_height, new_width):
    return image.crop((left, top, left + width, top + height)).resize(
        (int(new_width), int(new_height)), BICUBIC
    )


def jitter_colors(image, *parameters):
    operations = [
        functional.adjust_brightness,
        functional.adjust_contrast,
        functional.adjust_saturation,
    ]
    for index, factor in zip(parameters[:3], parameters[3:]):
        image = operations[int(index)](image, factor)
    return image


def erase_box(image, top, left, height, width, *color):
    pixels = np.array(image)
    pixels[int(top) : int(top + height), int(left) : int(left + width)] = color
    return pixels


def lower_resolution(image, *parameters):
    small = image.resize((int(parameters[7]), int(parameters[6])), BILINEAR)
    return small.resize(image.size, BICUBIC)


def change_tone(image, gamma, *gains):
    return (255 * np.array(gains) * (np.array(image) / 255) ** gamma).round().clip(0, 255)


JITTER = transforms.RandomApply([transforms.ColorJitter(0.4, 0.3, 0.2)], 0.8)
# Each transform, what it does to one image with given parameters, and the largest pixel error.
CASES = {
    "resized crop": (
        transforms.RandomResizedCrop((36, 44), (0.3, 1), (0.7, 1.3), BICUBIC),
        crop_and_resize,
        6,
    ),
    "central crop": (
        transforms.RandomResizedCrop((33, 40), (0.9, 1), (1.2, 2), BICUBIC),
        crop_and_resize,
        6,
    ),
    "crop": (
        transforms.RandomCrop((40, 36)),
        lambda image, y, x: image.crop((x, y, x + 36, y + 40)),
        0,
    ),
    "flip": (
        transforms.RandomHorizontalFlip(0.3),
        lambda image, flip: functional.hflip(image) if flip else image,
        0,
    ),
    "pad": (
        transforms.Pad(3, padding_mode="edge"),
        lambda image: functional.pad(image, 3, padding_mode="edge"),
        0,
    ),
    "jitter": (JITTER, jitter_colors, 4),
    "erasing": (transforms.RandomErasing(0.7, value=[123.7, 116.3, 103.5]), erase_box, 0),
    "low resolution": (LowResolution(0.6), lower_resolution, 2),
    "tone": (Tone(0.1), change_tone, 1),
}


def augment_batch(transform, images):
    batch_transform = find_batch_transform(transform)
    parameters = batch_transform.sample_parameters(np.random.default_rng(0), len(images), SIZE)
    pixels = torch.from_numpy(np.stack(images))
    result = apply_transforms([batch_transform], pixels, [torch.from_numpy(parameters).float()])
    return result.permute(0, 2, 3, 1).numpy(), parameters


@pytest.mark.parametrize("name", CASES)
def test_transform_batch_equals_the_image_by_image_reference(name):
    transform, reference, tolerance = CASES[name]
    actual, parameters = augment_batch(transform, IMAGES)
    expected = np.stack([reference(image, *row) for image, row in zip(IMAGES, parameters.tolist())])
    errors = np.abs(actual - expected)
    assert errors.max() <= tolerance and errors.mean() <= tolerance / 4


@pytest.mark.parametrize("name", [name for name in CASES if name != "pad"])
def test_sample_parameters_has_the_distribution_of_the_original_transform(name):
    transform = CASES[name][0]
    rows, columns = np.indices(SIZE)
    pixels = np.stack([4 * rows, 5 * columns, 200 * (rows // 4 % 2)], axis=2).astype(np.uint8)
    actual = augment_batch(transform, [pixels] * 600)[0]
    seed_everything(0)
    if name == "erasing":
        image = torch.from_numpy(pixels).permute(2, 0, 1)
        expected = np.stack([transform(image).permute(1, 2, 0) for _ in range(600)])
    else:
        expected = np.stack([transform(Image.fromarray(pixels)) for _ in range(600)])

    def compute_statistics(images):
        regions = (images[:, :12, :12], images[:, -12:, -12:], images[:, :, 15:20], images[:, 9:14])
        means = [region.mean((1, 2)) for region in regions]
        return (np.hstack([*means, images.std((1, 2))]) / 3 + 0.123).round()

    assert ks_2samp(compute_statistics(actual), compute_statistics(expected)).statistic.max() < 0.12


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.tuples(*[st.integers(1, 30)] * 4), st.integers(0, 9), st.booleans())
def test_resize_boxes_equals_pillow(sides, corner, bicubic):
    height, width, new_height, new_width = sides
    # Pillow resizes either axis first, which matters only where the first pass clips.
    pixels = np.random.default_rng(sides).integers(64, 192, size=(*SIZE, 3), dtype=np.uint8)
    box = Image.fromarray(pixels[corner : corner + height, corner : corner + width])
    expected = box.resize((new_width, new_height), BICUBIC if bicubic else BILINEAR)
    actual = resize_boxes(
        torch.from_numpy(pixels).permute(2, 0, 1)[None].float(),
        torch.tensor([[corner, corner, height, width]]).float(),
        torch.tensor([[new_height, new_width]]).float(),
        (new_height, new_width),
        max(height / new_height, width / new_width),
        bicubic,
    )
    assert np.abs(actual[0].permute(1, 2, 0).numpy() - np.array(expected)).max() <= 2
