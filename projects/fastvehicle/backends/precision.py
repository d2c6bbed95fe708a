"""Low precision for backbones only. Heads, losses and distances stay in float32."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn

from fastvehicle.backends.compilation import CompiledBackbone
from fastvehicle.utils.constants import PRECISIONS
from fastvehicle.utils.errors import check_choice

_tf32_lock = threading.Lock()
_tf32_restore_stack = ExitStack()
_tf32_user_count = 0


def resolve_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the dtype that `precision` names. "auto" is the 16-bit type that the hardware is fast in.

    That is bfloat16 from Ampere on and float16 on Volta and Turing. Older cards have none.
    """
    check_choice("MODEL.PRECISION", precision, PRECISIONS)
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        if generation > 7:
            return torch.bfloat16
        return torch.float16 if generation == 7 else torch.float32
    has_bfloat16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if has_bfloat16 else torch.float32


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Keep a GPU from rounding float32 products and convolutions to TensorFloat-32.

    The switch is torch's and holds for every thread, so it stays off until the last one leaves.
    """
    global _tf32_user_count
    with _tf32_lock:
        if not _tf32_user_count:
            _tf32_restore_stack.enter_context(_override_tf32_switches())
        _tf32_user_count += 1
    try:
        yield
    finally:
        with _tf32_lock:
            _tf32_user_count -= 1
            if not _tf32_user_count:
                _tf32_restore_stack.close()


@contextmanager
def _override_tf32_switches() -> Iterator[None]:
    """Set both generations of torch's switches: reading an older one raises if they disagree."""
    backends = torch.backends
    operators = (
        backends.cuda.matmul,
        backends.mkldnn.matmul,
        backends.cudnn.conv,
        backends.cudnn.rnn,
    )
    precisions = [operator.fp32_precision for operator in operators]
    # Where the user has set only the newer switches, the older ones are at these defaults.
    allows_tf32, matmul_precision = True, "highest"
    with suppress(RuntimeError):
        allows_tf32 = backends.cudnn.allow_tf32
    with suppress(RuntimeError):
        matmul_precision = torch.get_float32_matmul_precision()
    backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
    for operator in operators:
        operator.fp32_precision = "ieee"
    yield
    backends.cudnn.allow_tf32 = allows_tf32
    torch.set_float32_matmul_precision(matmul_precision)
    for operator, precision in zip(operators, precisions):
        operator.fp32_precision = precision


def iterate_backbones(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Yield (parent, backbone) for each submodule named `backbone`."""
    for name, child in list(model.named_children()):
        if name == "backbone":
            yield model, child
        else:
            yield from iterate_backbones(child)


def convert_to_float32(maps: Any) -> Any:
    """Return a backbone's output as heads expect it: float32 and contiguous."""
    if isinstance(maps, list | tuple):
        return [convert_to_float32(item) for item in maps]
    if isinstance(maps, torch.Tensor):
        return maps.to(torch.float32, memory_format=torch.contiguous_format)
    return maps


@contextmanager
def autocast_backbones(
    model: nn.Module,
    dtype: torch.dtype,
    device: torch.device,
    compiled: Mapping[nn.Module, CompiledBackbone] | None = None,
) -> Iterator[None]:
    """Run the model's backbones under autocast, for training. Those in `compiled` use their graphs."""

    def wrap_forward(backbone: nn.Module) -> Callable[..., Any]:
        forward = backbone.forward
        graph = (compiled or {}).get(backbone)

        def run_forward(*args: Any, **kwargs: Any) -> Any:
            if graph and graph.is_enabled:
                if len(args) == 1 and not kwargs and isinstance(args[0], torch.Tensor):
                    return convert_to_float32(graph(forward, args[0]))
                graph.disable("it takes other arguments than one tensor of images")
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                return convert_to_float32(forward(*args, **kwargs))

        return run_forward

    modules = list(dict.fromkeys(backbone for _, backbone in iterate_backbones(model)))
    for backbone in modules:
        backbone.forward = wrap_forward(backbone)
    try:
        yield
    finally:
        for backbone in modules:
            del backbone.forward


@contextmanager
def use_eval_mode(model: torch.nn.Module) -> Iterator[None]:
    """Put `model` in evaluation mode, and afterwards restore the mode of each layer."""
    modes = [(layer, layer.training) for layer in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for layer, mode in modes:
            layer.training = mode
