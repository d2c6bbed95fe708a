"""Train in channels-last order, except in the layers that cannot."""

import torch
from torch import nn

from fastreid.layers.batch_norm import GhostBatchNorm

# The float32 lanes of an AVX-512 register. With AVX2's 8 lanes, 2 to 7 input channels crash.
_SIMD_WIDTH = 16


def _make_input_contiguous(_: nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple:
    return inputs[0].contiguous(), *inputs[1:]


def _require_contiguous_input(layer: nn.Module) -> None:
    if _make_input_contiguous not in layer._forward_pre_hooks.values():
        layer.register_forward_pre_hook(_make_input_contiguous)


def _is_narrow_strided_pointwise(layer: nn.Module) -> bool:
    return (
        isinstance(layer, nn.Conv2d)
        and layer.kernel_size == (1, 1)
        and layer.stride != (1, 1)
        and layer.in_channels < _SIMD_WIDTH
    )


def guard_convolutions(model: nn.Module) -> None:
    """Keep the convolutions whose channels-last backward pass crashes in contiguous order.

    In torch 2.16, oneDNN corrupts memory for a strided 1x1 convolution with fewer input channels
    than SIMD lanes, such as the stem of RepVGG and MobileOne. torch selects channels-last if
    either the input or the weight has it. Calling this again changes nothing.
    """
    for layer in filter(_is_narrow_strided_pointwise, model.modules()):
        if layer.weight.device.type == "cpu":
            # `contiguous()` would keep the strides, which for a 1x1 kernel fit both formats.
            layer.weight.data = layer.weight.data.clone(memory_format=torch.contiguous_format)
            _require_contiguous_input(layer)


def convert_to_channels_last(model: nn.Module) -> nn.Module:
    """Convert `model` in place for training on channels-last batches, and return it."""
    # Ghost batch norm calls `view` on its input, which needs contiguous order.
    ghost_backbones = [
        backbone
        for name, backbone in model.named_modules()
        if name.rpartition(".")[2] == "backbone"
        and any(isinstance(layer, GhostBatchNorm) for layer in backbone.modules())
    ]
    for backbone in ghost_backbones:
        _require_contiguous_input(backbone)
    if not ghost_backbones:
        model.to(memory_format=torch.channels_last)
    guard_convolutions(model)
    return model
