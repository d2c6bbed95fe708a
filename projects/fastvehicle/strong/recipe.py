"""The strong recipe, which trains one Baseline network and adds only backbones and augmentations.

The augmentations simulate other cameras, so that a model cannot rely on sharpness or color balance.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from PIL import Image

from fastvehicle.config.compatibility import KeyScope
from fastvehicle.engine.loader.transforms import BatchTransform, Size, resize_boxes
from fastvehicle.engine.recipes import RECIPE_REGISTRY, Recipe
from fastvehicle.strong import backbones  # noqa: F401 (registration)

from fastreid.config import CfgNode

MIN_SCALE = 0.25
MAX_SCALE = 0.8


def _scale_size(size: Size, scale: float) -> list[int]:
    return [max(1, int(side * scale)) for side in size]


@dataclass(frozen=True)
class LowResolution(BatchTransform):
    """With `probability`, downsample the image to between 25% and 80% and upsample it again."""

    probability: float

    def __call__(self, image: Image.Image) -> Image.Image:
        scale = random.uniform(MIN_SCALE, MAX_SCALE) if random.random() < self.probability else 1
        width, height = _scale_size(image.size, scale)
        small = image.resize((width, height), Image.Resampling.BILINEAR)
        return small.resize(image.size, Image.Resampling.BICUBIC)

    def sample_parameters(self, generator: Generator, count: int, size: Size) -> np.ndarray:
        scales = generator.uniform(MIN_SCALE, MAX_SCALE, count)
        scales[generator.random(count) >= self.probability] = 1
        return np.array([[0, 0, *size, 0, 0, *_scale_size(size, scale)] for scale in scales])

    def transform_batch(self, images: torch.Tensor, parameters: torch.Tensor) -> torch.Tensor:
        full_boxes = parameters[:, :4]
        small_boxes = parameters[:, 4:]
        size = images.shape[2:]
        min_height, min_width = _scale_size(size, MIN_SCALE)
        max_scale = max(size[0] / min_height, size[1] / min_width)
        small = resize_boxes(images, full_boxes, small_boxes[:, 2:], size, max_scale, bicubic=False)
        return resize_boxes(small, small_boxes, full_boxes[:, 2:], size)


@dataclass(frozen=True)
class Tone(BatchTransform):
    """Scale each channel by up to `exp(strength)`, and change gamma by three times as much."""

    strength: float

    def __call__(self, image: Image.Image) -> Image.Image:
        gamma_root, *gains = (math.exp(random.uniform(-1, 1) * self.strength) for _ in range(4))
        curves = np.outer(gains, np.linspace(0, 1, 256) ** gamma_root**3)
        return image.point((255 * curves.clip(0, 1)).round().astype(int).ravel().tolist())

    def sample_parameters(self, generator: Generator, count: int, size: Size) -> np.ndarray:
        return np.exp(generator.uniform(-1, 1, (count, 4)) * self.strength) ** [3, 1, 1, 1]

    def transform_batch(self, images: torch.Tensor, parameters: torch.Tensor) -> torch.Tensor:
        gamma = parameters[:, :1, None, None]
        gains = parameters[:, 1:, None, None]
        return (255 * gains * (images / 255) ** gamma).round().clamp(max=255)


@RECIPE_REGISTRY.register()
class StrongRecipe(Recipe):
    """Adds keys that are valid in any config."""

    effects = {"MODEL.BACKBONE.FROZEN_SHARE": KeyScope.TRAINING}

    @staticmethod
    def add_config(cfg: CfgNode) -> None:
        # The probability of `LowResolution`, and the strength of `Tone`.
        cfg.INPUT.LOW_RESOLUTION = 0.0
        cfg.INPUT.TONE = 0.0
        # For build_timm_backbone: a timm model's name, and the fraction of its layers to freeze.
        cfg.MODEL.BACKBONE.update(TIMM="", FROZEN_SHARE=0.0)

    @staticmethod
    def augmentations(cfg: CfgNode) -> list[Callable[[Any], Any]]:
        transforms: list[Callable[[Any], Any]] = []
        if cfg.INPUT.LOW_RESOLUTION:
            transforms.append(LowResolution(cfg.INPUT.LOW_RESOLUTION))
        if cfg.INPUT.TONE:
            transforms.append(Tone(cfg.INPUT.TONE))
        return transforms
