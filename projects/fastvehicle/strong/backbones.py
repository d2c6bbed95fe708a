"""Two fast-reid backbones: any timm model, and a ResNet that outputs its last two stages."""

from collections.abc import Container
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from fastvehicle.config.defaults import build_preprocess
from fastvehicle.gmbff.head import build_torchvision_resnet_backbone
from fastvehicle.modeling.pretrained import (
    choose_attention,
    create_timm_model,
    get_pretrained_config,
)
from fastvehicle.utils.errors import UserError

from fastreid.config import CfgNode
from fastreid.modeling.backbones import BACKBONE_REGISTRY

_IMAGENET_STATISTICS = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


class TimmBackbone(nn.Module):
    """Outputs (N, C, H, W) maps. A model without them outputs timm's pooled feature, as (N, C, 1, 1).

    Args:
        model: timm's model.
        statistics: The (2, 3, 1, 1) mean and standard deviation that it expects. The input is
            normalized with ImageNet's.
        has_maps: Whether `model.forward_features` returns spatial maps.

    Two buffers record how weights were trained, so that earlier checkpoints keep their features.
    Without `own_input`, the model gets ImageNet's statistics and a transformer outputs its first
    token. Without `timm_pooling`, a transformer outputs its first token or the mean of its patches.
    """

    def __init__(self, model: nn.Module, statistics: torch.Tensor, has_maps: bool) -> None:
        super().__init__()
        self.model = model
        has_patch_pooling = getattr(model, "global_pool", "token") not in ("token", "")
        lacks_class_token = getattr(model, "cls_token", True) is None
        has_prefix_tokens = getattr(model, "num_prefix_tokens", 0) > 0
        self.pools_patches = has_prefix_tokens and (has_patch_pooling or lacks_class_token)
        imagenet_mean, imagenet_std = _IMAGENET_STATISTICS
        model_mean, model_std = statistics
        scale = imagenet_std / model_std
        offset = (imagenet_mean - model_mean) / model_std
        needs_buffer = self.pools_patches or not torch.allclose(statistics, _IMAGENET_STATISTICS)
        self.register_buffer("own_input", torch.stack([scale, offset]) if needs_buffer else None)
        self.register_buffer("timm_pooling", None if has_maps else torch.ones(1))
        # The names of the model's parameters that only timm's pooling uses.
        self.pooling_parameters: list[str] = []

    def adapt_to_checkpoint(self, names: Container[str], prefix: str) -> None:
        """Drop the buffers that a checkpoint with tensors of these `names` was trained without."""
        if not any(f"{prefix}model.{name}" in names for name in self.model.state_dict()):
            return
        if f"{prefix}own_input" not in names:
            self.own_input = None
        if f"{prefix}timm_pooling" not in names:
            self.timm_pooling = None
            for name in self.pooling_parameters:
                self.model.get_parameter(name).requires_grad_(False)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        self.adapt_to_checkpoint(state, prefix)
        super()._load_from_state_dict(state, prefix, *args)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        choose_attention(self.model, images)
        if self.own_input is not None:
            images = images * self.own_input[0] + self.own_input[1]
        maps = self.model.forward_features(images)
        if self.timm_pooling is not None:
            return self.model.forward_head(maps, pre_logits=True)[..., None, None]
        if maps.ndim == 3:
            prefix_count = getattr(self.model, "num_prefix_tokens", 0)
            if not prefix_count or (self.pools_patches and self.own_input is not None):
                return maps[:, prefix_count:].mean(1)[..., None, None]
            return maps[:, 0][..., None, None]
        return _move_channels_first(self.model, maps)


def _move_channels_first(model: nn.Module, maps: torch.Tensor) -> torch.Tensor:
    return maps.permute(0, 3, 1, 2) if getattr(model, "output_fmt", "") == "NHWC" else maps


def _has_maps(model: nn.Module, features: Any) -> bool:
    if not isinstance(features, torch.Tensor) or features.ndim != 4:
        return False
    return _move_channels_first(model, features).shape[1] == model.num_features


def _find_used_parameters(model: nn.Module, output: torch.Tensor) -> set[str]:
    """Return the names of the trainable parameters on which `output` depends."""
    if not output.requires_grad:
        return set()
    trainable = {
        name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad
    }
    gradients = torch.autograd.grad(
        output.sum(), list(trainable.values()), allow_unused=True, retain_graph=True
    )
    return {name for name, gradient in zip(trainable, gradients) if gradient is not None}


@BACKBONE_REGISTRY.register()
def build_timm_backbone(cfg: CfgNode) -> nn.Module:
    """Build the timm model MODEL.BACKBONE.TIMM, a name with a weights tag: "resnet50.a1_in1k"."""
    backbone_cfg = cfg.MODEL.BACKBONE
    name = backbone_cfg.TIMM
    pretrained_cfg = get_pretrained_config(name, "MODEL.BACKBONE.TIMM")
    size_key = "INPUT.CROP.SIZE" if cfg.INPUT.CROP.ENABLED else "INPUT.SIZE_TEST"
    size = build_preprocess(cfg).shape
    try:
        model = create_timm_model(name, size, backbone_cfg.PRETRAIN, backbone_cfg.PRETRAIN_PATH)
        _freeze_first_layers(model, backbone_cfg.FROZEN_SHARE)
        features = model.eval().forward_features(torch.zeros(1, 3, *size))
        has_maps = _has_maps(model, features)
        output = features if has_maps else model.forward_head(features, pre_logits=True)
    except UserError:
        raise
    except (AssertionError, RuntimeError, ValueError, ZeroDivisionError) as error:
        raise UserError(
            f"MODEL.BACKBONE.TIMM {name} cannot run on {size_key} {list(size)}: "
            f"{str(error)[:200].rstrip('.')}. It was pretrained on {list(pretrained_cfg.input_size[1:])}."
        ) from None
    if not has_maps and output.ndim != 2:
        raise UserError(
            f"MODEL.BACKBONE.TIMM {name} outputs neither maps nor a pooled feature, but the shape "
            f"{list(output.shape)}. Choose another model."
        )
    has_tokens = isinstance(features, torch.Tensor) and features.ndim == 3
    width = model.num_features if has_maps else output.shape[1]
    # Weights without `timm_pooling` have the width of a token, which pooling may change.
    token_width = features.shape[2] if has_tokens else width
    if backbone_cfg.FEAT_DIM not in (width, token_width):
        raise UserError(
            f"{name} requires MODEL.BACKBONE.FEAT_DIM {width}, its width, got {backbone_cfg.FEAT_DIM}."
        )

    # Distributed training waits for a gradient of every trainable tensor, so freeze the unused.
    used_parameters = _find_used_parameters(model, output)
    if output.requires_grad:
        for parameter_name, parameter in model.named_parameters():
            parameter.requires_grad_(parameter_name in used_parameters)
    # A non-default MODEL.PIXEL_MEAN or PIXEL_STD overrides the pretrained model's statistics.
    configured = torch.tensor([cfg.MODEL.PIXEL_MEAN, cfg.MODEL.PIXEL_STD])[..., None, None] / 255
    if torch.allclose(configured, _IMAGENET_STATISTICS):
        statistics = torch.tensor([pretrained_cfg.mean, pretrained_cfg.std])[..., None, None]
    else:
        statistics = _IMAGENET_STATISTICS
    backbone = TimmBackbone(model.train(), statistics, has_maps)
    if has_tokens:
        backbone.pooling_parameters = sorted(
            used_parameters - _find_used_parameters(model, features)
        )
    return backbone


def _freeze_first_layers(model: nn.Module, fraction: float) -> None:
    """Freeze the first `fraction` of the layers. Skipping their gradients saves 2/3 of their cost."""
    from timm.models import group_parameters

    if not 0 <= fraction <= 1:
        raise UserError(f"MODEL.BACKBONE.FROZEN_SHARE must be in [0, 1], got {fraction}.")
    if not fraction:
        return
    layers = group_parameters(model, model.group_matcher(coarse=False))
    frozen_count = round(fraction * len(layers))
    for index in sorted(layers)[:frozen_count]:
        for name in layers[index]:
            model.get_parameter(name).requires_grad_(False)


class MultiStage(nn.Module):
    """Concatenates a ResNet's stages 4 and 3 at the size of stage 4. Stage 3 adds color and texture."""

    def __init__(self, resnet: nn.Module, last_stride: int) -> None:
        super().__init__()
        self.stride = last_stride
        for name, layer in resnet.named_children():  # Same names, so the ResNet's weights load.
            self.add_module(name, layer)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        stem = self.maxpool(self.relu(self.bn1(self.conv1(images))))
        stage3 = self.layer3(self.layer2(self.layer1(stem)))
        stage4 = self.layer4(stage3)
        if self.stride > 1:
            stage3 = functional.max_pool2d(stage3, self.stride, ceil_mode=True)
        return torch.cat([stage4, stage3], dim=1)


@BACKBONE_REGISTRY.register()
def build_multistage_resnet_backbone(cfg: CfgNode) -> nn.Module:
    """Build torchvision's ResNet, with the channels of its last two stages as the output."""
    backbone_cfg = cfg.MODEL.BACKBONE
    channels = 768 if backbone_cfg.DEPTH in ("18x", "34x") else 3072
    if channels != backbone_cfg.FEAT_DIM or backbone_cfg.WITH_NL:
        raise UserError(
            f"{backbone_cfg.NAME} requires MODEL.BACKBONE.FEAT_DIM {channels} and WITH_NL False, "
            f"got {backbone_cfg.FEAT_DIM} and {backbone_cfg.WITH_NL}."
        )
    return MultiStage(build_torchvision_resnet_backbone(cfg), backbone_cfg.LAST_STRIDE)
