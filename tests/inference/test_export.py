import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fastvehicle import UserError, load_model
from fastvehicle.inference import onnx_export, openvino_model
from fastvehicle.modeling import ensemble
from fastvehicle.workflows import export
from tests.support import (
    HANG_TIMEOUT,
    requires_onnxruntime,
    run_python,
    train_single,
    train_tiny_run,
)


@pytest.mark.slow
@pytest.mark.parametrize("model_name", ["gmbff", "attrdc", "attrdc/dc", "compressed"])
def test_export_equals_pytorch_at_any_batch_size(
    model_name, cli, gmbff_run, attrdc_run, manifest, tmp_path
):
    existing_runs = {"gmbff": gmbff_run, "attrdc": attrdc_run, "attrdc/dc": attrdc_run / "dc"}
    run = existing_runs.get(model_name, tmp_path / "run")
    if model_name == "compressed":
        train_tiny_run(
            "strong_small_custom.yml", run, manifest, "TEST.PCA.DIM", 8, "TEST.FLIP.ENABLED", True
        )
    assert json.loads(cli("export", run, "-o", tmp_path / "out", "--json"))["cosine"] > 0.9999
    files = sorted(manifest.parent.glob("images/*"))[:33]
    expected = load_model(run, precision="float32").describe(files)
    actual = load_model(tmp_path / "out", precision="float32").describe(files)
    assert list(actual) and set(actual) == set(expected)
    for name in expected:
        np.testing.assert_allclose(
            actual[name], expected[name], atol=1e-3 * abs(expected[name]).max()
        )
    assert "exists already" in cli("export", run, "-o", tmp_path / "out", fails=True)


@pytest.mark.slow
@requires_onnxruntime
def test_export_int8_reports_accuracy_and_runs_without_torch_or_telemetry(
    threads, cli, gmbff_run, manifest, tmp_path
):
    assert "in int8" in cli("export", gmbff_run, "-o", tmp_path / "out", "--int8")
    code = """import sys; from fastvehicle.cli.main import main
model, data, out = sys.argv[1:]
assert not main(["embed", model, data, "-o", out + ".npz"]) and not main(["index", model, data, "-o", out])
assert not main(["search", out, data, "--top", "1"])
print([name for name in sys.modules if name == "torch" or "telemetry" in name])"""
    assert run_python("-c", code, tmp_path / "out", manifest, tmp_path / "index").endswith("[]\n")


@pytest.mark.slow
def test_export_writes_nothing_when_outputs_differ(cli, gmbff_run, tmp_path, monkeypatch):
    original_write_graph = export.write_graph

    def write_modified_graph(network, path):
        network.pipeline.model.weights[0] *= 4
        original_write_graph(network, path)

    monkeypatch.setattr(export, "write_graph", write_modified_graph)
    assert "differ from PyTorch" in cli("export", gmbff_run, "-o", tmp_path / "out", fails=True)
    assert not list(tmp_path.iterdir())


def test_export_error_names_extra_for_missing_library(cli, gmbff_run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert "[export]" in cli("export", gmbff_run, "-o", tmp_path / "out", fails=True)


@pytest.mark.slow
@requires_onnxruntime
def test_export_int8_supports_transformer_with_batch_norm_neck(cli, manifest, tmp_path):
    vit_overrides = [
        "MODEL.BACKBONE.NAME",
        "build_timm_backbone",
        "MODEL.BACKBONE.TIMM",
        "test_vit",
    ]
    train_tiny_run(
        "strong_custom.yml",
        tmp_path / "run",
        manifest,
        *vit_overrides,
        "MODEL.BACKBONE.FEAT_DIM",
        64,
    )
    checks = json.loads(cli("export", tmp_path / "run", "-o", tmp_path / "out", "--int8", "--json"))
    assert checks["cosine"] > 0.999 and 0.9 < checks["int8_cosine"] < checks["cosine"]


def test_export_int8_error_explains_missing_onnxruntime_on_python_315(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr(
        openvino_model, "sys", SimpleNamespace(modules=sys.modules, version_info=(3, 15))
    )
    with pytest.raises(UserError, match=r"no build .* Export on Python 3\.14"):
        export.export("run", "out", int8=True)


@pytest.fixture(scope="module")
def flip_graph_path(manifest, tmp_path_factory):
    """The graph of a network that calls its backbone twice."""
    directory = tmp_path_factory.mktemp("flipping")
    train_single(directory / "run", manifest, "TEST.FLIP.ENABLED", True)
    export.export(directory / "run", directory / "out")
    return directory / "out" / "model.onnx"


def test_write_graph_keeps_epsilon_in_denominator(tmp_path):
    class DivideByEpsilon(torch.nn.Module):
        def forward(self, images):
            return 1e-9 / (images.clamp(max=-10).relu() + 1e-9)

    model = load_model(DivideByEpsilon(), size=8)
    export.write_graph(model, tmp_path / "model.onnx")
    graph = openvino_model.import_export_library("openvino").compile_model(
        tmp_path / "model.onnx", "CPU"
    )
    np.testing.assert_allclose(graph(np.zeros((1, 8, 8, 3), np.uint8))[0], 1, rtol=0.01)


@pytest.mark.slow
def test_write_graph_omits_source_paths(flip_graph_path):
    source_file_name = Path(ensemble.__file__).name
    assert source_file_name.encode() not in flip_graph_path.read_bytes()


def test_quantize_graph_skips_first_and_last_convolution_of_each_backbone_call(flip_graph_path):
    graph = openvino_model.import_export_library("onnx").load(flip_graph_path).graph
    convolutions = [node for node in graph.node if node.op_type == "Conv"]
    names = [node.name for node in convolutions if "/backbone/" in node.name]
    skipped = set(names) - {node.name for node in onnx_export._select_nodes_to_quantize(graph)}
    call_length = len(names) // 2
    assert skipped == {names[0], names[call_length - 1], names[call_length], names[-1]}


@pytest.mark.slow
def test_export_command_prints_its_result_last(gmbff_run, tmp_path):
    command = [sys.executable, "-m", "fastvehicle", "export", gmbff_run, "-o", tmp_path / "out"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=HANG_TIMEOUT)
    assert process.stderr == f"Saved {tmp_path / 'out'}\n"


FORK_SCRIPT = """
import multiprocessing, pickle, sys, threading
import numpy as np
from fastvehicle import load_model

model = load_model(sys.argv[1])
image = np.zeros((8, 8, 3), np.uint8)
stop_event = threading.Event()
assert np.array_equal(model.embed(image), pickle.loads(pickle.dumps(model)).embed(image))

def embed_repeatedly():
    while not stop_event.is_set():
        model.embed([image] * 2)

threading.Thread(target=embed_repeatedly).start()
for _ in range(12):
    child = multiprocessing.get_context("fork").Process(target=model.embed, args=[image], daemon=True)
    child.start()
    child.join(int(sys.argv[2]))
    if child.exitcode != 0:
        break
stop_event.set()
print(child.exitcode)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_openvino_model_survives_pickling_and_fork_during_inference(gmbff_run, tmp_path):
    export.export(gmbff_run, tmp_path / "out")
    assert run_python("-c", FORK_SCRIPT, tmp_path / "out", HANG_TIMEOUT // 2).split()[-1] == "0"
