"""The two-stream attribute network: color from HSV, and vehicle type from RGB at three scales."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torchvision.models import resnet50, vgg

from fastvehicle.attrdc.backbones import AttributeBackbone
from fastvehicle.data.dataset import UNKNOWN_CLASS
from fastvehicle.utils.errors import UserError, check_choice

from fastreid.config import CfgNode
from fastreid.modeling.meta_arch import META_ARCH_REGISTRY

# The paper's Table 3: each backbone's builder, and the channels of the maps that its type
# stream classifies.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], Sequence[int]]] = {
    "dense": (AttributeBackbone, AttributeBackbone.WIDTHS),
    "cnn": (lambda: AttributeBackbone(dense=False), AttributeBackbone.WIDTHS[-1:]),
    "vgg16": (lambda: vgg.make_layers(vgg.cfgs["D"], batch_norm=True), [512]),
    "resnet50": (lambda: nn.Sequential(*list(resnet50().children())[:-2]), [2048]),
}


def convert_rgb_to_hsv(images: torch.Tensor) -> torch.Tensor:
    """Convert (N, 3, H, W) RGB in [0, 255] to HSV in [0, 1]. Gray pixels have H = S = 0."""
    red, green, blue = images.unbind(1)
    value = torch.maximum(torch.maximum(red, green), blue)
    chroma = value - torch.minimum(torch.minimum(red, green), blue)
    divisor = chroma.clamp(min=1e-6)
    sector = torch.where(
        value == red,
        (green - blue) / divisor,
        torch.where(value == green, 2 + (blue - red) / divisor, 4 + (red - green) / divisor),
    )
    hue = torch.where(sector < 0, sector + 6, sector) / 6
    return torch.stack([hue, chroma / value.clamp(min=1e-6), value / 255], dim=1)


def fuse_scale_probabilities(probabilities: torch.Tensor) -> torch.Tensor:
    """Fuse (scales, N, classes) probabilities into (N, classes) scores whose argmax is the prediction.

    The score is `sum(f ** 2) / sum(f)` over the scales. Only a class that is the argmax of some
    scale may be predicted, so the other scores are clamped to just below the best of those.
    """
    scores = (probabilities**2).sum(0) / probabilities.sum(0).clamp(min=1e-30)
    classes = torch.arange(scores.shape[1], device=scores.device)
    is_candidate = (probabilities.argmax(2, keepdim=True) == classes).float().amax(0) > 0
    best_scores = (scores * is_candidate).amax(1, keepdim=True)
    return torch.where(is_candidate, scores, torch.minimum(scores, 0.999 * best_scores))


class Stream(nn.Module):
    """A backbone, and a classifier on each of its last `len(widths)` maps."""

    def __init__(self, backbone: nn.Module, widths: Sequence[int], class_count: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.classifiers = nn.ModuleList(nn.Linear(width, class_count) for width in widths)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Return (scales, N, classes) logits."""
        outputs = self.backbone(images)
        scales = outputs[-len(self.classifiers) :] if isinstance(outputs, list) else [outputs]
        logits = [head(maps.mean((2, 3))) for head, maps in zip(self.classifiers, scales)]
        return torch.stack(logits)


@META_ARCH_REGISTRY.register()
class AttributeNet(nn.Module):
    """A color stream and a type stream. Each is None if its attribute has no classes."""

    pair_losses = ()

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__()
        attribute_cfg = cfg.MODEL.ATTRIBUTES
        check_choice("MODEL.ATTRIBUTES.NETWORK", attribute_cfg.NETWORK, list(NETWORKS))
        color_count = len(attribute_cfg.COLORS)
        type_count = len(attribute_cfg.TYPES)
        if not color_count and not type_count:
            raise UserError("The attribute network needs color or type labels, and there are none.")
        build_backbone, widths = NETWORKS[attribute_cfg.NETWORK]
        self.hsv = attribute_cfg.HSV
        self.color_stream = (
            Stream(build_backbone(), widths[-1:], color_count) if color_count else None
        )
        self.type_stream = Stream(build_backbone(), widths, type_count) if type_count else None

    @property
    def device(self) -> torch.device:
        """The device of the parameters. fast-reid requires this property of a model."""
        return next(self.parameters()).device

    def compute_logits(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return each stream's (scales, N, classes) logits for (N, 3, H, W) RGB in [0, 255]."""
        images = images.float()
        rgb = images / 127.5 - 1
        logits = {}
        if self.color_stream is not None:
            logits["color"] = self.color_stream(convert_rgb_to_hsv(images) if self.hsv else rgb)
        if self.type_stream is not None:
            logits["type"] = self.type_stream(rgb)
        return logits

    def outputs(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return the (N, classes) `color_prob` and `type_prob`, and both concatenated as `features`."""
        probabilities = {}
        for name, logits in self.compute_logits(images).items():
            # With one scale, the fused scores equal its probabilities.
            scores = fuse_scale_probabilities(logits.softmax(2))
            probabilities[f"{name}_prob"] = scores / scores.sum(1, keepdim=True)
        return {**probabilities, "features": torch.cat(list(probabilities.values()), dim=1)}

    def forward(self, inputs: dict[str, torch.Tensor]) -> Any:
        if not self.training:
            return self.outputs(inputs["images"])["features"]
        losses = {}
        for name, logits in self.compute_logits(inputs["images"]).items():
            targets = inputs[name].repeat(len(logits))
            loss_sum = functional.cross_entropy(logits.flatten(0, 1), targets, reduction="sum")
            labeled_count = (targets != UNKNOWN_CLASS).sum().clamp(min=1)
            losses[f"loss_{name}"] = loss_sum / labeled_count
        return losses
