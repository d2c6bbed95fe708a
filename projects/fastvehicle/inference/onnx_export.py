"""Export an inference pipeline as an ONNX graph, adapt it to a tracker, and quantize it to int8."""

import ast
import copy
import logging
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fastvehicle.inference.openvino_model import INPUT_NAME, Tracker, import_export_library
from fastvehicle.inference.torch_model import TorchModel
from fastvehicle.utils.errors import UserError

MAX_GRAPH_BYTES = 2 * 10**9  # The size limit of a protocol buffer.
_FLOAT = 1  # onnx.TensorProto.FLOAT


class _TupleOutputAdapter(nn.Module):
    """Returns the outputs of `pipeline` as a tuple, in the order of `output_names`."""

    def __init__(self, pipeline: nn.Module, output_names: list[str]) -> None:
        super().__init__()
        self.pipeline = pipeline
        self.output_names = output_names

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # Trace with planar strides. With channels-last ones, average pooling exports as a gather.
        outputs = self.pipeline(pixels.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1))
        return tuple(outputs[name] for name in self.output_names)


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """Hide the exporter's warnings about torch's internals. The caller verifies the graph."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)


@contextmanager
def _keep_small_constants() -> Iterator[None]:
    """Disable the optimizer's rules for `x + 0` and `x * 1`.

    They match constants within a tolerance, and so delete an epsilon of 1e-8 or less that prevents
    a division by zero. onnxscript has no public option that selects rules.
    """
    rewriter: Any = import_export_library("onnxscript.rewriter")
    common_rules = import_export_library("onnxscript.rewriter.rules.common")
    exact_rules = (common_rules.dropout_zero_rule, common_rules.dropout_inference_rule)
    approximate_rules = [rule for rule in rewriter._no_op.rules if rule not in exact_rules]
    default_rules = rewriter._DEFAULT_REWRITE_RULES
    rewriter._DEFAULT_REWRITE_RULES = [
        rule for rule in default_rules if rule not in approximate_rules
    ]
    try:
        yield
    finally:
        rewriter._DEFAULT_REWRITE_RULES = default_rules


def _name_nodes_by_module(graph: Any) -> None:
    """Prefix each node's name with its module's path, by which `quantize_graph` selects layers.

    Also remove the exporter's metadata, which holds stack traces with this machine's paths.
    """
    for index, node in enumerate(graph):
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        # The last scope is the operator's name. The longest one before it is the innermost module.
        module_path = max(scopes[:-1], key=len, default="").replace(".", "/")
        node.name = f"/{module_path}/{node.op_type}_{index}"
        node.metadata_props.clear()
        for value in node.outputs:
            value.metadata_props.clear()
    for element in (graph, *graph.inputs, *graph.initializers.values()):
        element.metadata_props.clear()


@torch.no_grad()
def write_graph(network: TorchModel, path: Path) -> None:
    """Export `network.pipeline` in float32, with a dynamic batch size, as one ONNX file."""
    onnx = import_export_library("onnx")
    import_export_library("onnxscript")
    pipeline = copy.deepcopy(network.pipeline).cpu().eval()
    byte_count = 4 * sum(tensor.numel() for tensor in pipeline.state_dict().values())
    if byte_count > MAX_GRAPH_BYTES:
        raise UserError(
            f"{network.source} has {byte_count / 1e9:.1f} GB of weights, but an ONNX file is "
            "limited to 2 GB."
        )
    example = torch.zeros(2, *network.card.preprocess.shape, 3, dtype=torch.uint8)
    output_names = sorted(pipeline(example), key=lambda name: name != "features")
    try:
        with _silence_exporter(), _keep_small_constants():
            program = torch.onnx.export(
                _TupleOutputAdapter(pipeline, output_names).eval(),
                (example,),
                input_names=[INPUT_NAME],
                output_names=output_names,
                dynamic_shapes=({0: "batch"},),
                opset_version=18,
                verbose=False,
            )
    except RuntimeError as error:
        cause = " ".join(str(error.__cause__ or error).split())
        raise UserError(f"{network.source} cannot be written as ONNX: {cause[:300]}") from None
    _name_nodes_by_module(program.model.graph)
    onnx.save(program.model_proto, path)


def adapt_graph_to_tracker(path: Path, tracker: Tracker, dimension: int) -> None:
    """Rewrite the graph at `path` to take the input format of `tracker` and return only `features`."""
    onnx = import_export_library("onnx")
    helper = onnx.helper
    model = onnx.load(path)
    graph = model.graph
    required_tensors = {"features"}
    reversed_nodes = []
    for node in reversed(graph.node):
        if required_tensors.intersection(node.output):
            # The graph casts its pixels to float, so they may be float already.
            node.input[:] = [
                "tracker/pixels" if name == INPUT_NAME else name for name in node.input
            ]
            required_tensors.update(node.input)
            reversed_nodes.append(node)
    initializers = [tensor for tensor in graph.initializer if tensor.name in required_tensors]
    initializers.append(helper.make_tensor("tracker/mean", _FLOAT, [1, 3, 1, 1], tracker.mean))
    initializers.append(helper.make_tensor("tracker/deviation", _FLOAT, [1, 3, 1, 1], tracker.std))
    denormalization_nodes = [
        helper.make_node("Mul", [INPUT_NAME, "tracker/deviation"], ["tracker/scaled"]),
        helper.make_node("Add", ["tracker/scaled", "tracker/mean"], ["tracker/planes"]),
        helper.make_node("Transpose", ["tracker/planes"], ["tracker/pixels"], perm=[0, 2, 3, 1]),
    ]
    nodes = denormalization_nodes + reversed_nodes[::-1]
    height, width = (axis.dim_value for axis in graph.input[0].type.tensor_type.shape.dim[1:3])
    input_info = helper.make_tensor_value_info(INPUT_NAME, _FLOAT, ["batch", 3, height, width])
    output_info = helper.make_tensor_value_info("features", _FLOAT, ["batch", dimension])
    graph.CopyFrom(helper.make_graph(nodes, graph.name, [input_info], [output_info], initializers))
    onnx.save(model, path)


class _CalibrationDataReader:
    """Implements ONNX Runtime's calibration interface for a sequence of input batches."""

    def __init__(self, batches: Sequence[np.ndarray]) -> None:
        self._batches = iter(batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        batch = next(self._batches, None)
        return None if batch is None else {INPUT_NAME: batch}


def _find_sensitive_nodes(nodes: Sequence[Any]) -> set[str]:
    """Return the names of the nodes whose quantization error affects the features most.

    They are each backbone's first convolution, and its last convolution with all later nodes.
    """
    nodes_by_call = defaultdict(list)
    stem_paths: dict[str, str] = {}
    call_counts: Counter[str] = Counter()  # With TEST.FLIP, the graph calls each backbone twice.
    for node in nodes:
        prefix = node.name.partition("/backbone/")[0]
        module_path = node.name.rpartition("/")[0]
        if node.op_type == "Conv" and stem_paths.setdefault(prefix, module_path) == module_path:
            call_counts[prefix] += 1
        nodes_by_call[prefix, call_counts[prefix]].append(node)
    names: set[str] = set()
    for call_nodes in nodes_by_call.values():
        conv_indices = [index for index, node in enumerate(call_nodes) if node.op_type == "Conv"]
        if conv_indices:
            names.add(call_nodes[conv_indices[0]].name)
            names.update(node.name for node in call_nodes[conv_indices[-1] :])
    return names


def _flatten_necks(graph: Any, onnx: Any) -> None:
    """Rewrite the `[..., 0, 0]` after fast-reid's batch-norm neck as a Flatten.

    In a quantized graph OpenVINO mistakes that norm for a dequantization, and moves it past the
    indexing without reshaping its constants.
    """
    producers = {name: node for node in graph.node for name in node.output}
    gathers = [node for node in graph.node if node.op_type == "Gather" and "/heads/" in node.name]
    for gather in gathers:
        previous = producers.get(gather.input[0])
        if not previous or previous.op_type != "Gather":
            continue
        neck = producers.get(previous.input[0])
        if neck and neck.op_type == "BatchNormalization":
            flatten = onnx.helper.make_node("Flatten", neck.output, gather.output, gather.name)
            gather.CopyFrom(flatten)


def _select_nodes_to_quantize(graph: Any) -> list[Any]:
    """Return the backbone's linear layers if it has any, as in a transformer, else its convolutions."""
    backbone_nodes = [node for node in graph.node if "/backbone/" in node.name]
    weight_names = {tensor.name for tensor in graph.initializer}
    linear_nodes = [
        node
        for node in backbone_nodes
        if node.op_type == "MatMul" and node.input[1] in weight_names
    ]
    if linear_nodes:
        return linear_nodes
    sensitive_names = _find_sensitive_nodes(backbone_nodes)
    return [
        node
        for node in backbone_nodes
        if node.op_type in ("Conv", "Relu", "Add", "MaxPool") and node.name not in sensitive_names
    ]


def quantize_graph(path: Path, calibration_batches: Sequence[np.ndarray]) -> None:
    """Quantize the backbones of the graph at `path` to int8, in place. Heads stay in float."""
    onnx = import_export_library("onnx")
    import_export_library("onnxruntime")
    quantization = import_module("onnxruntime.quantization")
    model = onnx.load(path)
    nodes = _select_nodes_to_quantize(model.graph)
    if not nodes:  # An empty list would quantize everything.
        raise UserError("--int8 quantizes a model's `backbone`, and this model has none.")
    _flatten_necks(model.graph, onnx)
    # ONNX Runtime would recommend a preprocessing step that has already been applied.
    logging.disable(logging.WARNING)
    try:
        quantization.quantize_static(
            model,
            path,
            _CalibrationDataReader(calibration_batches),
            op_types_to_quantize=sorted({node.op_type for node in nodes}),
            nodes_to_quantize=[node.name for node in nodes],
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            extra_options={
                "CalibMovingAverage": True,
                "OpTypesToExcludeOutputQuantization": ["MatMul"],
                "CalibMovingAverageConstant": 0.1,
            },
        )
    finally:
        logging.disable(logging.NOTSET)
