"""Run an InferencePipeline on its device, with fallbacks for kernel failures and out-of-memory errors.

`copy_for_inference` builds the module that runs: folded batch norm, channels-last, low precision.
"""

import copy
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from fastvehicle.backends.cpu import fuse_for_cpu
from fastvehicle.backends.device import is_out_of_memory, log_fallback
from fastvehicle.backends.precision import convert_to_float32, disable_tf32, iterate_backbones
from fastvehicle.modeling.ensemble import InferencePipeline, Tensors
from fastvehicle.utils.logging import logger

# Smaller batches are bound by kernel launches, and would not amortize the fused kernels' start-up.
MIN_FUSED_BATCH_SIZE = 32


class _LowPrecisionBackbone(nn.Module):
    """Runs `backbone` in `dtype` and channels-last format, and returns float32."""

    def __init__(self, backbone: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.inner = backbone.to(dtype, memory_format=torch.channels_last)
        self.dtype = dtype

    def forward(self, images: torch.Tensor) -> Any:
        return convert_to_float32(
            self.inner(images.to(self.dtype, memory_format=torch.channels_last))
        )


@torch.no_grad()
@disable_tf32()
def copy_for_inference(model: nn.Module, dtype: torch.dtype, example: torch.Tensor) -> nn.Module:
    """Return a copy of `model` whose backbones have folded batch norms and run in `dtype`.

    `example` is a (1, 3, H, W) image on the model's device.
    """
    model = copy.deepcopy(model).eval().requires_grad_(False)
    for parent, backbone in iterate_backbones(model):
        parent.backbone = _LowPrecisionBackbone(_fold_batch_norms(backbone, example), dtype)
        if example.device.type == "cpu":
            fuse_for_cpu(parent.backbone.inner, dtype)
    return model


def _get_last_output(output: Any) -> torch.Tensor:
    return output[-1] if isinstance(output, list | tuple) else output


def _fold_batch_norms(backbone: nn.Module, example: torch.Tensor) -> nn.Module:
    """Return a copy with each batch norm folded into its convolution, or `backbone` if that differs."""
    folded = copy.deepcopy(backbone)
    pairs, expected = _trace_conv_norm_pairs(folded, example)
    if not pairs:
        return folded
    for conv, norm_name in pairs:
        norm = folded.get_submodule(norm_name)
        statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
        conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
        parent_name, _, attribute = norm_name.rpartition(".")
        setattr(folded.get_submodule(parent_name), attribute, nn.Identity())
    # Tracing cannot detect a second consumer of a convolution's output, but this comparison does.
    error = (_get_last_output(folded(example)) - expected).norm()
    return folded if error <= 1e-3 * expected.norm() else backbone


def _trace_conv_norm_pairs(backbone: nn.Module, example: torch.Tensor) -> tuple[list, torch.Tensor]:
    """Run `backbone` on `example` to find the norms that read a convolution's output directly.

    Returns the (convolution, norm name) pairs in which both are called once, and the output.
    """
    names = {layer: name for name, layer in backbone.named_modules()}
    conv_outputs: dict[int, tuple[nn.Module, torch.Tensor]] = {}
    call_counts: Counter[nn.Module] = Counter()
    pairs = []

    def record_call(layer: nn.Module, inputs: tuple, output: torch.Tensor) -> None:
        call_counts[layer] += 1
        if isinstance(layer, nn.Conv2d):
            conv_outputs[id(output)] = layer, output  # The reference prevents reuse of the id.
        elif id(inputs[0]) in conv_outputs:
            conv, _ = conv_outputs[id(inputs[0])]
            pairs.append((conv, layer))

    layers = [layer for layer in names if type(layer) is nn.Conv2d or _is_foldable_norm(layer)]
    handles = [layer.register_forward_hook(record_call) for layer in layers]
    expected = _get_last_output(backbone(example))
    for handle in handles:
        handle.remove()
    foldable_pairs = [
        (conv, names[norm]) for conv, norm in pairs if call_counts[conv] == call_counts[norm] == 1
    ]
    return foldable_pairs, expected


def _is_foldable_norm(layer: nn.Module) -> bool:
    """Return whether `layer` is only a batch norm. timm's subclasses also apply an activation."""
    has_default_forward = type(layer).forward in (nn.BatchNorm2d.forward, nn.SyncBatchNorm.forward)
    return has_default_forward and getattr(layer, "running_mean", None) is not None


def copy_to_cpu(pipeline: InferencePipeline) -> InferencePipeline:
    """Return a copy of `pipeline` on the CPU, without allocating memory on its device."""
    tensors = chain(pipeline.parameters(), pipeline.buffers())
    copies = {id(tensor): tensor.detach().cpu() for tensor in tensors}
    for parameter in pipeline.parameters():
        copies[id(parameter)] = nn.Parameter(copies[id(parameter)], requires_grad=False)
    return copy.deepcopy(pipeline, copies)


class Runner:
    """Maps (N, H, W, 3) uint8 pixels on any device to the pipeline's float32 outputs.

    `fuse_kernels` returns a faster copy of a module, which is dropped if it raises. If `device` runs
    out of memory, batches are halved, and if a single image does not fit, the CPU is used.
    """

    def __init__(
        self,
        pipeline: InferencePipeline,
        device: torch.device,
        dtype: torch.dtype,
        shape: tuple[int, int],
        fuse_kernels: Callable[[nn.Module], nn.Module] | None = None,
    ) -> None:
        self._pipeline = pipeline
        self._device = device
        self._dtype = dtype
        self._shape = shape
        self._fuse_kernels = fuse_kernels
        self._fused_module: nn.Module | None = None
        self._max_batch_size: int | None = None

    def _build_module(
        self, pipeline: InferencePipeline, device: torch.device, dtype: torch.dtype
    ) -> nn.Module:
        example = torch.randn(1, 3, *self._shape, generator=torch.Generator().manual_seed(0))
        return copy_for_inference(pipeline, dtype, example.to(device))

    @cached_property
    def module(self) -> nn.Module:
        """The pipeline's copy for inference, without fused GPU kernels."""
        return self._build_module(self._pipeline, self._device, self._dtype)

    @cached_property
    def _cpu_module(self) -> nn.Module:
        return self._build_module(copy_to_cpu(self._pipeline), torch.device("cpu"), torch.float32)

    def prepare(self) -> None:
        """Build `module` if it fits, and reset the batch size limit: memory may have been freed."""
        self._max_batch_size = None
        try:
            self.module  # noqa: B018
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise

    def __call__(self, pixels: torch.Tensor) -> Tensors:
        while self._max_batch_size != 0:
            batch_size = min(self._max_batch_size or len(pixels), len(pixels))
            try:
                return _run_in_batches(self._run_on_device, pixels, batch_size)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            self._max_batch_size = batch_size // 2
            action = f"in batches of {batch_size // 2}" if batch_size > 1 else "on the CPU"
            logger.warning(
                f"{self._device} is out of memory at batch size {batch_size}. Extracting {action}."
            )
        return _run_in_batches(self._cpu_module, pixels.cpu(), 8)

    def _run_on_device(self, pixels: torch.Tensor) -> Tensors:
        module = self.module
        pixels = pixels.to(self._device)
        if self._fuse_kernels and len(pixels) >= MIN_FUSED_BATCH_SIZE:
            try:
                if self._fused_module is None:
                    self._fused_module = self._fuse_kernels(module)
                return self._fused_module(pixels)
            except Exception as error:
                # cuDNN reports an unsupported fusion as it does a failed allocation. A true lack of
                # memory recurs on the unfused path.
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                self._fuse_kernels = None
                self._fused_module = None
                log_fallback("Extracting without fused kernels", error)
        return module(pixels)


def _run_in_batches(
    run: Callable[[torch.Tensor], Tensors], pixels: torch.Tensor, batch_size: int
) -> Tensors:
    outputs = [run(batch) for batch in pixels.split(batch_size)]
    return {name: torch.cat([batch[name] for batch in outputs]).float() for name in outputs[0]}
