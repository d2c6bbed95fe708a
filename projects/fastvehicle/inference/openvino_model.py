"""Run an exported model with OpenVINO, without torch.

This module also defines each tracker's input format and configuration, and imports the optional
export libraries with their telemetry disabled.
"""

import json
import os
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from fastvehicle.inference.model import Model, ModelCard, Outputs
from fastvehicle.runs.migration import upgrade_export
from fastvehicle.utils.constants import PRECISIONS
from fastvehicle.utils.errors import UserError, check_choice
from fastvehicle.utils.io import compute_digest, compute_file_digest, read_json, write_json
from fastvehicle.utils.parallel import ReadWriteLock, get_core_count

GRAPH_FILE = "model.onnx"
METADATA_FILE = "export.json"
INPUT_NAME = "images"
OUTPUT_NAMES = {"features", "color_prob", "type_prob", "dc_map"}
INPUT_DESCRIPTION = "uint8 RGB, (batch, height, width, 3), upright; {} resize to size, centre crop"
_COMPILE_LOCK = threading.Lock()
# Blocks forks during inference: the child would wait forever for the inference thread.
_FORK_LOCK = ReadWriteLock().register_fork_handlers()


def import_export_library(name: str) -> ModuleType:
    """Import onnx, onnxscript, onnxruntime or openvino, with telemetry disabled."""
    # ONNX Runtime reads this variable on import. OpenVINO sends telemetry from its converter, which
    # is unused here, and which it imports unless that raises ImportError.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    converter_module = "openvino.tools.ovc"
    should_block = name == "openvino" and converter_module not in sys.modules
    try:
        if should_block:
            sys.modules[converter_module] = None  # type: ignore[assignment]
        return import_module(name)
    except ImportError:
        if name == "onnxruntime" and sys.version_info >= (3, 15):
            raise UserError(
                "int8 export needs onnxruntime, which the `export` extra omits on Python 3.15 and "
                "later because it has no build for them. Export on Python 3.14, or without --int8. "
                "An int8 export loads on every supported version."
            ) from None
        raise UserError(
            f'Exports need {name}, which is not installed. In the checkout, run: pip install ".[export]"'
        ) from None
    finally:
        if should_block:
            del sys.modules[converter_module]


@dataclass(frozen=True)
class Tracker:
    """A tracker's input format: float RGB of shape (batch, 3, height, width), as (pixel - mean) / std.

    `config_template` has the fields `path`, `height`, `width` and `dimension`.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    config_template: str

    @property
    def input_description(self) -> str:
        """The `input` entry of export.json."""
        formula = f"(pixel - {list(self.mean)}) / {list(self.std)}"
        return f"float32 RGB, (batch, 3, height, width), upright, resized to size: {formula}"

    def normalize_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Convert (N, H, W, 3) uint8 pixels to the graph's (N, 3, H, W) float32 input."""
        values = (pixels - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        return np.ascontiguousarray(values.transpose(0, 3, 1, 2))

    def format_config(self, graph_path: Path, shape: tuple[int, int], dimension: int) -> str:
        """Return the configuration that makes the tracker use the graph at `graph_path`."""
        # A JSON string is a valid literal in both YAML and Python.
        path = json.dumps(str(graph_path.absolute()), ensure_ascii=False)
        height, width = shape
        return self.config_template.format(
            path=path, height=height, width=width, dimension=dimension
        )


_ULTRALYTICS_CONFIG = """\
# In a copy of ultralytics' botsort.yaml, which you then give as tracker=, set:
with_reid: True
model: {path}"""
_BOXMOT_CONFIG = """\
# Needs boxmot 25, which runs on Python 3.10 to 3.13: pip install "boxmot[onnx]==25.*"
# The tracker's environment does not need fastvehicle.
from boxmot import BotSort

tracker = BotSort(reid_weights={path})"""
_DEEPSTREAM_CONFIG = """\
# In the tracker's config, such as config_tracker_NvDeepSORT.yml, remove the keys tltEncodedModel,
# tltModelKey and modelEngineFile, and set the following. They have not been tried with DeepStream.
ReID:
  onnxFile: {path}
  inferDims: [3, {height}, {width}]
  reidFeatureSize: {dimension}
  inputOrder: 0
  colorFormat: 0
  offsets: [0.0, 0.0, 0.0]
  netScaleFactor: 1.0
  keepAspc: 0
  addFeatureNormalization: 1"""

TRACKERS = {
    "ultralytics": Tracker((0, 0, 0), (255, 255, 255), _ULTRALYTICS_CONFIG),
    # ImageNet's mean and standard deviation, times 255.
    "boxmot": Tracker((123.675, 116.28, 103.53), (58.395, 57.12, 57.375), _BOXMOT_CONFIG),
    "deepstream": Tracker((0, 0, 0), (1, 1, 1), _DEEPSTREAM_CONFIG),
}


def write_export_metadata(directory: Path, card: ModelCard, checks: Mapping[str, Any]) -> None:
    """Write export.json beside the graph. `checks` holds measurements, and any tracker under "for"."""
    input_description = INPUT_DESCRIPTION.format(card.preprocess.interpolation)
    if "for" in checks:
        input_description = TRACKERS[checks["for"]].input_description
    metadata = {
        "input": input_description,
        "graph": compute_file_digest(directory / GRAPH_FILE),
        **checks,
        **card.to_dict(),
    }
    write_json(directory / METADATA_FILE, metadata)


class OpenVINOModel(Model):
    """The export in `directory`. `precision` defaults to that of the model that was exported."""

    def __init__(self, directory: Path, precision: str | None = None) -> None:
        self._openvino = import_export_library("openvino")
        metadata = read_json(directory / METADATA_FILE)
        graph_path = directory / GRAPH_FILE
        if not graph_path.exists():
            raise UserError(f"{directory} has no {GRAPH_FILE}. Export the model again.")
        self._graph_bytes = graph_path.read_bytes()
        if compute_digest(self._graph_bytes) != metadata.get("graph"):
            raise UserError(f"{graph_path} has changed since its export. Export it again.")
        card = ModelCard.from_dict(upgrade_export(metadata))
        precision = precision or card.precision
        check_choice("precision", precision, PRECISIONS)
        self.source = str(directory.resolve())
        self.card = replace(
            card,
            name=Path(self.source).name,
            precision=precision,
            digest=compute_digest(metadata["graph"], card.preprocess),
        )
        self._core = self._openvino.Core()
        has_bfloat16 = "BF16" in self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        use_bfloat16 = precision == "bfloat16" or (precision == "auto" and has_bfloat16)
        self._precision_hint = "bf16" if use_bfloat16 else "f32"
        if metadata["int8"]:
            self.precision = "int8"
        else:
            self.precision = "bfloat16" if use_bfloat16 else "float32"
        self._thread_state = threading.local()
        self._tracker = TRACKERS[metadata["for"]] if "for" in metadata else None

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenVINOModel, (Path(self.source), self.card.precision)

    def get_runtime_key(self) -> str:
        return f"{self._openvino.__version__} {self._precision_hint}"

    @cached_property
    def _compiled_model(self) -> Any:
        properties = {
            "INFERENCE_PRECISION_HINT": self._precision_hint,
            "NUM_STREAMS": get_core_count(),
            "INFERENCE_NUM_THREADS": get_core_count(),
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        }
        # A graph that is read from memory cannot reference external files.
        graph = self._core.read_model(self._graph_bytes)
        compiled_model = self._core.compile_model(graph, "CPU", properties)
        # OpenVINO's bindings deadlock if two threads make the process's first call concurrently.
        warmup_pixels = np.zeros((1, *self.card.preprocess.shape, 3), np.uint8)
        compiled_model.create_infer_request().infer(self._build_inputs(warmup_pixels))
        return compiled_model

    def _build_inputs(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        if self._tracker:
            return {INPUT_NAME: self._tracker.normalize_pixels(pixels)}
        return {INPUT_NAME: np.asarray(pixels)}

    def run(self, pixels: np.ndarray) -> Outputs:
        with _FORK_LOCK.read_lock():
            if not hasattr(self._thread_state, "request"):
                with _COMPILE_LOCK:
                    self._thread_state.request = self._compiled_model.create_infer_request()
            results = self._thread_state.request.infer(self._build_inputs(pixels))
        outputs = {}
        for port, values in results.items():
            # A tensor has the names of all the tensors that the compiler merged into it.
            for name in port.names & OUTPUT_NAMES:
                outputs[name] = np.asarray(values, np.float32)
        return outputs
