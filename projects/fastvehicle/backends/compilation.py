"""torch.compile for the training step, checked against eager execution before it is used."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

# CUDA graphs are warmed up in the first call, recorded in the second and replayed from the third.
CALLS_UNTIL_REPLAY = 3
# A backbone needs another graph when its layers are unfrozen, for example.
MAX_COMPILATIONS = 3
# The relative error that is allowed beyond twice the eager error. A ReLU that rounds to the other
# side of zero changes a gradient far more than an output.
TOLERANCES = {"outputs": 1e-3, "buffers": 1e-3, "gradients": 5e-2}
MAX_MEAN_PIXEL_ERROR = 0.1

Report = Callable[[str], None]


class MismatchError(RuntimeError):
    """Compiled code does not compute what eager code does."""


def _call_with_autocast(forward: Callable[..., Any], dtype: torch.dtype, images: Tensor) -> Any:
    with torch.autocast(images.device.type, dtype, enabled=dtype != torch.float32):
        return forward(images)


@cache
def _compile_function(function: Callable[..., Any], use_cuda_graphs: bool) -> Callable[..., Any]:
    """Compile `function` once in a process. Networks of one architecture then share its graphs."""
    options = {"triton.cudagraphs": use_cuda_graphs, "fallback_random": True}
    return torch.compile(function, fullgraph=True, dynamic=False, options=options)


@contextmanager
def _allow_compilation() -> Iterator[None]:
    """Let one process compile many architectures, as in a sweep. torch's default limit is eight."""
    with torch._dynamo.config.patch(recompile_limit=256):
        yield


def _describe_error(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0][:200].rstrip(".")
    return first_line if type(error) is MismatchError else f"{type(error).__name__}: {first_line}"


class CompiledBackbone:
    """Runs a backbone's forward pass through a compiled graph, or eagerly while it has none.

    A call that no checked graph serves runs eagerly, and `compile_pending` then compiles for its
    input between two steps. If that fails, `report` gets the reason and every later call is eager.
    """

    def __init__(self, backbone: nn.Module, dtype: torch.dtype, report: Report) -> None:
        self.backbone = backbone
        self.dtype = dtype
        self.report = report
        self.is_enabled = True
        self.compilation_count = 0
        self._pending_images: Tensor | None = None

    def __call__(self, forward: Callable[..., Any], images: Tensor) -> Any:
        """Return `forward(images)` under autocast. `forward` is the backbone's own method."""
        if self.is_enabled and self.compilation_count:
            try:
                with torch.compiler.set_stance("fail_on_recompile"):
                    return self._call_compiled(forward, images)
            except RuntimeError as error:
                if "fail_on_recompile" not in str(error):
                    raise
        if self.is_enabled:
            self._pending_images = images.detach().requires_grad_(images.requires_grad)
        return _call_with_autocast(forward, self.dtype, images)

    def _call_compiled(self, forward: Callable[..., Any], images: Tensor) -> Any:
        compiled = _compile_function(_call_with_autocast, images.is_cuda)
        # The next replay overwrites a graph's outputs, which a head may keep.
        return pytree.tree_map_only(Tensor, Tensor.clone, compiled(forward, self.dtype, images))

    def compile_pending(self) -> None:
        """Compile and check a graph for the last input that ran eagerly, if there was one."""
        images = self._pending_images
        self._pending_images = None
        if images is None or not self.is_enabled:
            return
        if self.compilation_count == MAX_COMPILATIONS:
            return self.disable("its input shape or its Python state keeps changing")
        try:
            with _allow_compilation():
                self._check_graph(images)
        except Exception as error:  # The compiler and the user's code can raise anything.
            torch.compiler.reset()  # A wrong graph must not serve another network.
            return self.disable(_describe_error(error))
        self.compilation_count += 1

    def disable(self, reason: str) -> None:
        """Run eagerly from now on."""
        self.is_enabled = False
        self.report(f"Training {type(self.backbone).__name__} without compilation: {reason}.")

    def _check_graph(self, images: Tensor) -> None:
        """Compare the compiled and the eager pass with a float32 one, on a copy of the backbone.

        Two correct 16-bit passes can differ widely, so the eager error sets the scale.
        """
        backbone = copy.deepcopy(self.backbone)

        def run_eagerly(dtype: torch.dtype) -> dict[str, Tensor]:
            return self._run_pass(
                backbone, lambda: _call_with_autocast(backbone.forward, dtype, images)
            )

        eager = run_eagerly(self.dtype)
        is_benchmarking = torch.backends.cudnn.benchmark
        torch.backends.cudnn.benchmark = False  # Tuning float32 kernels for one pass takes seconds.
        try:
            reference = run_eagerly(torch.float32)
        finally:
            torch.backends.cudnn.benchmark = is_benchmarking
        torch.cuda.empty_cache()  # CUDA graphs allocate from a pool of their own.
        for _ in range(CALLS_UNTIL_REPLAY):
            torch.compiler.cudagraph_mark_step_begin()
            compiled = self._run_pass(
                backbone, lambda: self._call_compiled(backbone.forward, images)
            )
        for name, expected in reference.items():
            scale = expected.norm().clamp(min=1e-30)
            error = float((compiled[name] - expected).norm() / scale)
            limit = 2 * float((eager[name] - expected).norm() / scale) + TOLERANCES[name]
            if not error <= limit:
                raise MismatchError(
                    f"the compiled {name} have a relative error of {error:.2g}, above {limit:.2g}"
                )

    def _run_pass(self, backbone: nn.Module, forward: Callable[[], Any]) -> dict[str, Tensor]:
        """Run `backbone` forward and backward from the original's buffers and a fixed seed."""
        with torch.no_grad():
            for buffer, original in zip(backbone.buffers(), self.backbone.buffers()):
                buffer.copy_(original)
        torch.manual_seed(0)
        outputs = _concatenate_tensors(pytree.tree_leaves(forward()))
        parameters = [parameter for parameter in backbone.parameters() if parameter.requires_grad]
        gradients: Any = []
        if parameters and outputs.requires_grad:
            torch.manual_seed(1)
            direction = torch.randn_like(outputs) / len(outputs) ** 0.5
            gradients = torch.autograd.grad(outputs, parameters, direction, materialize_grads=True)
        buffers = [buffer for buffer in backbone.buffers() if buffer.is_floating_point()]
        return {
            "outputs": outputs.detach(),
            "buffers": _concatenate_tensors(buffers),
            "gradients": _concatenate_tensors(gradients),
        }


def _concatenate_tensors(values: Any) -> Tensor:
    tensors = [value.flatten().float() for value in values if isinstance(value, Tensor)]
    return torch.cat(tensors) if tensors else torch.zeros(0)


class CompiledAugmentation:
    """Runs `function`, which returns images from 0 to 255, compiled if its first result agrees."""

    def __init__(self, function: Callable[..., Tensor], report: Report) -> None:
        self.function = function
        self.report = report
        self._selected: Callable[..., Tensor] | None = None

    def __call__(self, *arguments: Any) -> Tensor:
        if self._selected is None:
            self._selected = self._select_implementation(*arguments)
        return self._selected(*arguments)

    def _select_implementation(self, *arguments: Any) -> Callable[..., Tensor]:
        expected = self.function(*arguments)
        try:
            compiled = _compile_function(self.function, False)
            with _allow_compilation():
                error = float((compiled(*arguments) - expected).abs().mean())
            if not error <= MAX_MEAN_PIXEL_ERROR:
                raise MismatchError(f"the compiled pixels differ by {error:.2g} on average")
        except Exception as error:  # The compiler can raise anything.
            self.report(f"Augmenting without compilation: {_describe_error(error)}.")
            return self.function
        return compiled
