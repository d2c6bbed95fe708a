"""Graphs for trackers, run by ONNX Runtime on inputs normalized as each tracker does."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import yaml
from safetensors.torch import save_file

from fastvehicle import load_model
from fastvehicle.inference.openvino_model import TRACKERS, import_export_library
from tests.support import requires_onnxruntime


def normalize_like_tracker(tracker, pixels, config):
    if tracker == "ultralytics":
        return pixels / 255
    if tracker == "boxmot":
        return (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    reid_config = yaml.safe_load(config)["ReID"]
    assert reid_config["inferDims"] == [3, *pixels.shape[1:3]]
    return (pixels - np.array(reid_config["offsets"])) * reid_config["netScaleFactor"]


@pytest.mark.slow
@requires_onnxruntime
@pytest.mark.parametrize(
    ("tracker", "run_fixture"),
    [("ultralytics", "gmbff_run"), ("boxmot", "attrdc_run"), ("deepstream", "gmbff_run")],
)
def test_export_for_tracker_matches_model_features(tracker, run_fixture, cli, request, tmp_path):
    run = request.getfixturevalue(run_fixture)
    model = load_model(run, precision="float32")
    stdout = cli("export", run, "-o", tmp_path / "out", "--for", tracker, "--json")
    config = json.loads(stdout)["config"]
    assert f'"{tmp_path}/out/model.onnx"' in config
    pixels = np.random.default_rng(0).integers(
        0, 256, (5, *model.card.preprocess.shape, 3), np.uint8
    )
    session = import_export_library("onnxruntime").InferenceSession(tmp_path / "out" / "model.onnx")
    inputs = (
        normalize_like_tracker(tracker, pixels, config).transpose(0, 3, 1, 2).astype(np.float32)
    )
    (features,) = session.run(None, {"images": inputs})
    expected = model.embed(list(pixels))
    assert session.get_outputs()[0].shape == ["batch", expected.shape[1]]
    np.testing.assert_allclose(features, expected, atol=1e-3 * abs(expected).max())


def test_format_config_for_boxmot_states_required_versions():
    config = TRACKERS["boxmot"].format_config(Path("model.onnx"), (8, 8), 4)
    assert "boxmot[onnx]==25.*" in config and "Python 3.10 to 3.13" in config


@requires_onnxruntime
def test_export_for_deepstream_rejects_int8(cli, gmbff_run, tmp_path):
    arguments = "export", gmbff_run, "-o", tmp_path / "out", "--for", "deepstream", "--int8"
    assert "without it" in cli(*arguments, fails=True)


@pytest.mark.slow
def test_export_for_tracker_rejects_center_cropping_timm_model(cli, tmp_path, monkeypatch):
    file = tmp_path / "w.safetensors"
    save_file(timm.create_model("test_resnet").state_dict(), file)
    monkeypatch.setattr("fastvehicle.modeling.pretrained.fetch_hub_weights", lambda _: str(file))
    options = "-o", tmp_path / "out", "--for", "boxmot", "--json"
    assert "NAME@224" in cli("export", "timm:test_resnet", *options, fails=True)
    assert json.loads(cli("export", "timm:test_resnet@64", *options))["cosine"] > 0.9999
