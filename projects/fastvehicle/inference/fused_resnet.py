"""Run fast-reid's ResNet on fused GPU kernels.

Convolution, bias, residual and ReLU become one cuDNN kernel. Each replaced module is verified
against the original once for each batch size.
"""

import copy
from itertools import chain

import torch
from torch import nn
from torch.nn import functional

from fastvehicle.backends.cpu import list_fusable_stages
from fastvehicle.backends.device import is_out_of_memory, log_fallback

from fastreid.modeling.backbones.resnet import ResNet

# The relative error allowed for one block: a multiple of its dtype's epsilon, with a lower bound
# that applies to float32.
_TOLERANCE_EPSILONS = 4
_MIN_TOLERANCE = 1e-4
# Smaller batches come from short jobs, which would not amortize Triton's start-up time.
MIN_POOLING_KERNEL_BATCH_SIZE = 128


def convolve_without_bias(conv: nn.Conv2d, inputs: torch.Tensor) -> torch.Tensor:
    """Return `conv(inputs)` without its bias, which torch would add in a second kernel."""
    return functional.conv2d(inputs, conv.weight, None, *_get_geometry(conv))


def convolve_with_relu(
    conv: nn.Conv2d, inputs: torch.Tensor, bias: torch.Tensor, residual: torch.Tensor | None = None
) -> torch.Tensor:
    """Return `relu(convolve_without_bias(conv, inputs) + bias + residual)`. Only CUDA fuses them."""
    geometry = _get_geometry(conv)
    if not inputs.is_cuda:
        outputs = functional.conv2d(inputs, conv.weight, bias, *geometry)
        return (outputs if residual is None else outputs + residual).relu()
    if residual is None:
        return torch.cudnn_convolution_relu(inputs, conv.weight, bias, *geometry)
    return torch.cudnn_convolution_add_relu(inputs, conv.weight, residual, 1, bias, *geometry)


def _get_geometry(conv: nn.Conv2d) -> tuple:
    return conv.stride, conv.padding, conv.dilation, conv.groups


class _VerifiedModule(nn.Module):
    """Runs `fused`, and raises ValueError if it differs from `reference` for a new batch size."""

    def __init__(self, name: str, fused: nn.Module, reference: nn.Module) -> None:
        super().__init__()
        self.name = name
        self.fused = fused
        self.reference = reference
        self.verified_sizes: set[int] = set()  # Kernels are chosen by batch size.

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs = self.fused(inputs)
        if len(inputs) not in self.verified_sizes:
            expected = self.reference(inputs)
            scale = torch.linalg.vector_norm(expected, dtype=torch.float32)
            error = torch.linalg.vector_norm(outputs - expected, dtype=torch.float32)
            tolerance = max(_MIN_TOLERANCE, _TOLERANCE_EPSILONS * torch.finfo(expected.dtype).eps)
            if not error <= tolerance * scale:  # Also true for NaN, which the unfused path reports.
                raise ValueError(f"{self.name} has a relative error of {error / scale:.2g}")
            self.verified_sizes.add(len(inputs))
        return outputs


class _FusedBlock(nn.Module):
    """A residual block. The last convolution also adds the bias of the shortcut's convolution."""

    def __init__(self, block: nn.Module, stages: list[tuple[nn.Conv2d, nn.Module]]) -> None:
        super().__init__()
        self.stages = stages
        self.poisoned_sizes: set[int] = set()
        self.shortcut = block.downsample
        self.bias = stages[-1][0].bias
        if self.shortcut:
            self.bias = nn.Parameter(self.bias + self.shortcut[0].bias, requires_grad=False)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        is_new_size = len(inputs) not in self.poisoned_sizes
        self.poisoned_sizes.add(len(inputs))
        outputs = inputs
        for conv, norm in self.stages[:-1]:
            if isinstance(norm, nn.Identity):
                if is_new_size:
                    # torch passes the uninitialized output to cuDNN as a residual with a factor of
                    # 0. The next call reuses this memory, so a kernel that reads it fails its check.
                    convolve_with_relu(conv, outputs, conv.bias).fill_(torch.nan)
                outputs = convolve_with_relu(conv, outputs, conv.bias)
            else:  # Instance norm cannot be folded.
                outputs = norm(conv(outputs)).relu_()
        residual = convolve_without_bias(self.shortcut[0], inputs) if self.shortcut else inputs
        return convolve_with_relu(self.stages[-1][0], outputs, self.bias, residual)


class _FusedStem(nn.Module):
    """Pools before the bias and the ReLU, which gives the same values from a quarter of the data."""

    has_kernel_failed = False  # Shared, so that a process logs one line for all its networks.

    def __init__(self, conv: nn.Conv2d, pool: nn.MaxPool2d) -> None:
        super().__init__()
        self.conv = conv
        self.pool = pool

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        maps = convolve_without_bias(self.conv, inputs)
        # The kernel's offsets are int32.
        is_supported = len(maps) >= MIN_POOLING_KERNEL_BATCH_SIZE and maps.numel() < 2**31
        if is_supported and not self.has_kernel_failed:
            try:
                from fastvehicle.backends.triton_kernels import pool_with_relu

                return pool_with_relu(maps, self.conv.bias, self.pool.padding)
            except Exception as error:  # Triton may be missing, or lack a C compiler.
                if is_out_of_memory(error):
                    raise
                _FusedStem.has_kernel_failed = True
                log_fallback("Pooling with torch's kernel: the fused one is unusable", error)
        return self.pool(maps).add_(self.conv.bias.view(-1, 1, 1)).relu_()


def _has_fusable_stem(layer: nn.Module) -> bool:
    if type(layer) is not ResNet or not isinstance(layer.bn1, nn.Identity):
        return False
    pool = layer.maxpool
    geometry = [
        getattr(pool, name, None) for name in ("kernel_size", "stride", "padding", "ceil_mode")
    ]
    return type(pool) is nn.MaxPool2d and geometry in ([3, 2, 0, True], [3, 2, 1, False])


def fuse_for_gpu(module: nn.Module) -> nn.Module:
    """Return a copy of `module` that shares its weights, whose norms must be folded already."""
    tensors = chain(module.parameters(), module.buffers())
    fused = copy.deepcopy(module, {id(tensor): tensor for tensor in tensors})
    for name, layer in list(fused.named_modules()):
        stages = list_fusable_stages(layer)
        if stages:
            fused.set_submodule(name, _VerifiedModule(name, _FusedBlock(layer, stages), layer))
        elif _has_fusable_stem(layer):
            reference = nn.Sequential(layer.conv1, layer.relu, layer.maxpool)
            stem = _FusedStem(layer.conv1, layer.maxpool)
            layer.conv1 = _VerifiedModule(f"{name}.conv1", stem, reference)
            layer.relu = nn.Identity()
            layer.maxpool = nn.Identity()
    return fused
