"""CPU inference: oneDNN layers with fused ReLU and sum, and the C allocator's settings.

The layers call the operators that torch.compile lowers to, so that no compiler is needed.
"""

import ctypes
import platform

import torch
from torch import nn

from fastreid.modeling.backbones.resnet import BasicBlock, Bottleneck

_ops = torch.ops.mkldnn
_USUAL_ROWS = 1024  # Tokens in a slice of images. It only guides the layout.


class _PackedConvolution(nn.Module):
    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
        self.weight = conv.weight
        self.bias = conv.bias
        self._packed: dict[torch.Size, torch.Tensor] = {}

    def pack_weight(self, x: torch.Tensor) -> torch.Tensor:
        """Return the weight in the best layout for the size of `x`. The latest layout is cached."""
        packed = self._packed.get(x.shape[1:])
        if packed is None:
            packed = _ops._reorder_convolution_weight(self.weight, *self.geometry, x.shape)
            self._packed = {x.shape[1:]: packed}
        return packed

    def forward(self, x: torch.Tensor, activation: str = "none") -> torch.Tensor:
        convolve = _ops._convolution_pointwise
        return convolve(x, self.pack_weight(x), self.bias, *self.geometry, activation, [], "")

    def add_to(self, residual: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        """Return `relu(residual + conv(x))`, written over `residual`."""
        convolve = _ops._convolution_pointwise_.binary
        return convolve(
            residual, x, self.pack_weight(x), self.bias, *self.geometry, "add", 1.0, "relu", [], ""
        )


class _PackedLinear(nn.Module):
    """Keeps the plain weights, too: some models read them instead of calling the layer."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = linear.weight
        self.bias = linear.bias
        self._packed = _ops._reorder_linear_weight(linear.weight, _USUAL_ROWS)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _ops._linear_pointwise(x.contiguous(), self._packed, self.bias, "none", [], "")


class _FusedBlock(nn.Module):
    """Overwrites its input, which in a ResNet nothing else reads."""

    def __init__(self, block: nn.Module, stages: list[tuple[nn.Conv2d, nn.Module]]) -> None:
        super().__init__()
        self.convs = nn.ModuleList(_PackedConvolution(conv) for conv, _ in stages)
        self.norms = nn.ModuleList(norm for _, norm in stages[:-1])
        self.shortcut = block.downsample or nn.Identity()
        if block.downsample:
            self.shortcut[0] = _PackedConvolution(self.shortcut[0])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = out = x.contiguous(memory_format=torch.channels_last)
        for conv, norm in zip(self.convs, self.norms):
            if isinstance(norm, nn.Identity):
                out = conv(out, "relu")
            else:  # Instance norm cannot be folded.
                out = norm(conv(out)).relu_().contiguous(memory_format=torch.channels_last)
        return self.convs[-1].add_to(self.shortcut(x), out)


def list_fusable_stages(block: nn.Module) -> list[tuple[nn.Conv2d, nn.Module]]:
    """Return a ResNet block's (conv, norm) pairs, or [] unless the last conv feeds the sum."""
    if type(block) not in (BasicBlock, Bottleneck):
        return []
    numbers = (1, 2, 3) if type(block) is Bottleneck else (1, 2)
    stages = [(getattr(block, f"conv{n}"), getattr(block, f"bn{n}")) for n in numbers]
    is_fusable = isinstance(stages[-1][1], nn.Identity) and isinstance(block.se, nn.Identity)
    return stages if is_fusable else []


def fuse_for_cpu(backbone: nn.Module, dtype: torch.dtype) -> None:
    """Replace linear layers and fast-reid's ResNet blocks, whose norms must be folded already."""
    is_x86 = torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()
    if not is_x86 or (dtype == torch.bfloat16 and not torch.cpu._is_avx512_bf16_supported()):
        return
    for name, block in backbone.named_children():
        if type(block) is nn.Linear:
            setattr(backbone, name, _PackedLinear(block))
        if stages := list_fusable_stages(block):
            setattr(backbone, name, _FusedBlock(block, stages))
        else:
            fuse_for_cpu(block, dtype)


def keep_freed_memory() -> None:
    """Make glibc reuse large buffers. Mapping them again costs a CPU model half of its time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold = -1  # mallopt's parameter numbers.
        mmap_max = -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)
