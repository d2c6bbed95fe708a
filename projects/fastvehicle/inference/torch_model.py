"""The PyTorch implementation of `Model`."""

import inspect
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastvehicle.backends.cpu import keep_freed_memory
from fastvehicle.backends.device import is_out_of_memory
from fastvehicle.backends.image_loader import get_image_loader
from fastvehicle.backends.precision import disable_tf32, resolve_dtype
from fastvehicle.backends.transfers import enqueue_model
from fastvehicle.inference.fused_resnet import fuse_for_gpu
from fastvehicle.inference.model import Model, ModelCard, Outputs, PendingResult, Pixels, write_rows
from fastvehicle.inference.runner import Runner, copy_to_cpu
from fastvehicle.modeling.ensemble import InferencePipeline, Tensors
from fastvehicle.modeling.weights import is_identity_classifier
from fastvehicle.utils.io import compute_digest, compute_file_digest
from fastvehicle.utils.parallel import make_slices

# Non-tensor attributes of torch's layers and of this package's modules that affect a feature.
_GEOMETRY_ATTRIBUTES = ("stride", "padding", "ceil_mode", "mode", "size")
_ATTRIBUTES = frozenset((*_GEOMETRY_ATTRIBUTES, "flip", "unit", "weights", "temperature", "hsv"))


class TorchModel(Model):
    """Runs an InferencePipeline without modifying it: an optimized copy is built on first use.

    `settings` are the config keys that built it, and `networks` are the models that it fuses or
    projects. `card.parameters` is computed here, and so is `card.digest` if it is empty.
    """

    def __init__(
        self,
        pipeline: InferencePipeline,
        card: ModelCard,
        source: str,
        settings: Mapping[str, Any],
        networks: Sequence["TorchModel"] = (),
    ) -> None:
        self.source = source
        self.settings = settings
        self._networks = networks
        self.device = next(chain(pipeline.parameters(), pipeline.buffers())).device
        self.pipeline = pipeline.to(self.device)
        self.is_on_gpu = self.device.type != "cpu"
        self.dtype = resolve_dtype(card.precision, self.device)
        self.precision = str(self.dtype).removeprefix("torch.")
        if self.device.type == "cuda":
            self.loader = get_image_loader(self.device)
        self._gpu_lock = threading.Lock() if self.is_on_gpu else nullcontext()

        parameters = _exclude_classifiers(pipeline.named_parameters())
        buffers = _exclude_classifiers(pipeline.named_buffers())
        digest = card.digest or _compute_model_digest(
            pipeline, card, settings, parameters + buffers
        )
        parameter_count = sum(parameter.numel() for parameter in parameters)
        self.card = replace(card, digest=digest, parameters=parameter_count)

    @property
    def networks(self) -> Sequence["TorchModel"]:
        return self._networks or [self]

    def combine_outputs(self, outputs: Sequence[Outputs]) -> Outputs:
        if not self._networks:
            return outputs[0]
        try:
            return _combine_outputs(self.pipeline, outputs, self.device)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        return _combine_outputs(copy_to_cpu(self.pipeline), outputs, torch.device("cpu"))

    def get_runtime_key(self) -> str:
        """Include the source files of the model's classes, because users edit custom models."""
        layer_types = {type(layer) for layer in self.pipeline.modules()}
        modules = {inspect.getmodule(base) for cls in layer_types for base in cls.__mro__}
        files = {getattr(module, "__file__", None) for module in modules}
        source_digests = [
            compute_file_digest(file)
            for file in sorted(filter(None, files))
            if Path(file).is_file()
        ]
        return compute_digest(
            self.device.type, self.dtype, torch.__version__, source_digests, self.settings
        )

    @cached_property
    def _runner(self) -> Runner:
        return self._create_runner(self.dtype)

    @cached_property
    def _float32_runner(self) -> Runner:
        return self._create_runner(torch.float32)

    def _create_runner(self, dtype: torch.dtype) -> Runner:
        if not self.is_on_gpu:
            keep_freed_memory()
        # cuDNN's fused ReLU may turn NaN into 0, and so hide the overflow that `submit_batch` detects.
        can_fuse = self.device.type == "cuda" and dtype != torch.float16
        shape = self.card.preprocess.shape
        return Runner(self.pipeline, self.device, dtype, shape, fuse_for_gpu if can_fuse else None)

    @contextmanager
    def prepare_threads(self, thread_count: int) -> Iterator[None]:
        """Divide torch's threads among the callers.

        One thread per batch is faster than several threads on one batch, and overlaps decoding.
        """
        with self._gpu_lock:
            self._runner.prepare()  # Before the threads start.
        previous_thread_count = torch.get_num_threads()
        torch.set_num_threads(max(1, previous_thread_count // thread_count))
        try:
            yield
        finally:
            torch.set_num_threads(previous_thread_count)

    def run(self, pixels: np.ndarray) -> Outputs:
        get_result = self.submit_batch(pixels)
        outputs, _ = get_result()
        return outputs

    def submit_batch(self, pixels: Pixels) -> PendingResult:
        get_result = self._submit_to_runner(self._runner, pixels)
        if self.dtype != torch.float16:
            return get_result

        def retry_on_overflow() -> tuple[Outputs, float]:
            outputs, seconds = get_result()
            if np.isfinite(outputs["features"]).all():
                return outputs, seconds
            get_float32_result = self._submit_to_runner(self._float32_runner, pixels)
            return get_float32_result()

        return retry_on_overflow

    def _submit_to_runner(self, runner: Runner, pixels: Pixels) -> PendingResult:
        inputs = torch.as_tensor(pixels)
        with self._gpu_lock, torch.inference_mode():
            if self.device.type == "cuda":
                get_tensors = enqueue_model(runner, inputs, self.device)
            else:
                get_tensors = _run_synchronously(runner, inputs)

        def get_arrays() -> tuple[Outputs, float]:
            tensors, seconds = get_tensors()
            return {name: values.numpy() for name, values in tensors.items()}, seconds

        return get_arrays


def _run_synchronously(runner: Runner, inputs: torch.Tensor) -> Callable[[], tuple[Tensors, float]]:
    """Run a batch now. Like `enqueue_model`, returns a getter of its outputs and elapsed seconds."""
    start_time = time.perf_counter()
    tensors = {name: values.cpu() for name, values in runner(inputs).items()}
    seconds = time.perf_counter() - start_time
    return lambda: (tensors, seconds)


def _exclude_classifiers(items: Iterable[tuple[str, torch.Tensor]]) -> list[torch.Tensor]:
    """Drop identity classifiers. No feature depends on them, and they may be randomly initialized."""
    return [tensor for name, tensor in items if not is_identity_classifier(name)]


def _compute_model_digest(
    pipeline: InferencePipeline,
    card: ModelCard,
    settings: Mapping[str, Any],
    tensors: Sequence[torch.Tensor],
) -> str:
    """Hash what determines a model's features. Indexes store this, so its inputs must never change."""
    layer_attributes = [
        [(name, value) for name, value in vars(layer).items() if name in _ATTRIBUTES]
        for layer in pipeline.modules()
    ]
    arrays = (tensor.detach().cpu().contiguous().numpy().ravel() for tensor in tensors)
    pooling = settings["MODEL.HEADS.POOL_LAYER"]
    return compute_digest(card.preprocess, pooling, layer_attributes, *arrays)


def _combine_outputs(
    pipeline: InferencePipeline, outputs: Sequence[Outputs], device: torch.device
) -> Outputs:
    """Apply `pipeline.combine_outputs` on `device` to each network's arrays, in chunks of rows."""
    combined: Outputs = {}
    row_count = len(outputs[0]["features"])
    for rows in make_slices(row_count, 1024):
        inputs = [
            {name: torch.tensor(values[rows], device=device) for name, values in arrays.items()}
            for arrays in outputs
        ]
        with disable_tf32():
            tensors = pipeline.combine_outputs(inputs)
        chunk = {name: values.cpu().numpy() for name, values in tensors.items()}
        write_rows(combined, chunk, rows, row_count)
    return combined
