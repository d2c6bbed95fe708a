"""Extraction, export and search on a real GPU."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn

import fastvehicle
from fastvehicle.backends import image_loader, transfers
from fastvehicle.data.synthetic import render_vehicle
from fastvehicle.engine.model_loading import wrap_module
from fastvehicle.utils.image import Preprocess, read_image
from fastvehicle.workflows.export import export
from tests.support import build_resnet, write_varied_images

PHOTOS = [render_vehicle(number, 0, 0) for number in range(150)]


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def compute_float32_error(module, size=64):
    gpu_features, cpu_features = (
        wrap_module(module, size, device=device, precision="float32").embed(PHOTOS[:40])
        for device in ("cuda", "cpu")
    )
    return compute_relative_error(gpu_features, cpu_features)


@pytest.fixture
def limit_gpu_memory():
    """Return a function that lets torch allocate only so many more bytes."""

    def set_limit(byte_count):
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(
            (torch.cuda.memory_reserved() + byte_count) / total
        )

    yield set_limit
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_float32_features_of_a_fusion_equal_the_cpus(gmbff_run):
    gpu_features, cpu_features = (
        fastvehicle.load_model(gmbff_run, device=device, precision="float32").embed(PHOTOS)
        for device in ("cuda", "cpu")
    )
    assert compute_relative_error(gpu_features, cpu_features) < 5e-5


def test_float32_features_of_a_resnet_equal_the_cpus(capsys):
    assert compute_float32_error(build_resnet("50x")) < 5e-5
    assert capsys.readouterr().err == ""


def test_float32_tolerance_detects_tf32(monkeypatch):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the card has no TF32")
    monkeypatch.setattr(transfers, "disable_tf32", nullcontext)
    assert compute_float32_error(build_resnet("50x")) > 5e-5


@pytest.mark.parametrize(("depth", "with_ibn"), [("50x", False), ("50x", True), ("18x", False)])
@pytest.mark.real_gpu
def test_fused_kernels_give_the_float32_features(depth, with_ibn, capsys):
    resnet = build_resnet(depth, with_ibn)
    model, reference = (
        wrap_module(resnet, (70, 50), device="cuda", precision=name)
        for name in ("bfloat16", "float32")
    )
    pixels = np.stack([model.card.preprocess(photo) for photo in PHOTOS])
    expected = np.concatenate([reference.run(chunk)["features"] for chunk in np.split(pixels, 10)])
    assert compute_relative_error(model.run(pixels)["features"], expected) < 0.03
    assert model._runner._fused_module is not None
    assert capsys.readouterr().err == ""


def test_batch_norm_is_folded_on_a_gpu():
    module = wrap_module(build_resnet("18x"), 64, device="cuda")._runner.module
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in module.modules())


@pytest.mark.parametrize("preprocess", [Preprocess((224, 224)), Preprocess((40,), (32, 32))])
@pytest.mark.real_gpu
def test_image_loader_gives_pillows_pixels(preprocess, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(image_loader, "get_core_count", lambda: 3)
    monkeypatch.setattr(image_loader, "MIN_FILES_TO_START_POOL", 1)
    files = write_varied_images(tmp_path, 100, preprocess.shape)
    loader = image_loader.get_image_loader(torch.device("cuda", 0))
    slices = [slice(0, 64), slice(64, 100)]
    with loader.open_batches(files, slices, [preprocess], lambda _: ()) as batches:
        pixels = torch.cat([batch[preprocess] for batch in batches])
    expected = np.stack([preprocess(read_image(file)) for file in files])
    np.testing.assert_array_equal(pixels.cpu(), expected)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("free_bytes", "message"), [(400 * 2**20, "in batches of"), (0, "on the CPU")]
)
@pytest.mark.real_gpu
def test_embed_continues_when_out_of_memory(free_bytes, message, limit_gpu_memory, capsys):
    layers = nn.Sequential(nn.Conv2d(3, 2048, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    size, images = (64, PHOTOS[:64]) if free_bytes else (256, PHOTOS[:2])
    model = wrap_module(layers, size, device="cuda")
    expected = model.embed(images)
    limit_gpu_memory(free_bytes)
    assert compute_relative_error(model.embed(images), expected) < 5e-5
    assert message in capsys.readouterr().err


def test_embed_uses_float32_after_a_float16_overflow():
    nn.init.constant_((layer := nn.Conv2d(3, 4, 1)).weight, 5e4)
    half, single = (
        wrap_module(layer, 8, device="cuda", precision=p) for p in ("float16", "float32")
    )
    np.testing.assert_allclose(half.embed(PHOTOS), single.embed(PHOTOS), rtol=1e-3)


def test_export_of_a_gpu_model_gives_its_features(gmbff_run, tmp_path):
    pytest.importorskip("openvino")
    export(gmbff_run, tmp_path / "export")
    exported, model = (
        fastvehicle.load_model(path, precision="float32").embed(PHOTOS[:8])
        for path in (tmp_path / "export", gmbff_run)
    )
    np.testing.assert_allclose(exported, model, atol=1e-3 * abs(model).max())


def test_index_search_with_a_gpu_model_finds_an_added_image(gmbff_run, manifest, tmp_path):
    index = fastvehicle.open_index(tmp_path / "index", gmbff_run)
    files = sorted(manifest.parent.glob("images/*"))
    index.add(files[:20])
    (matches,) = index.search([np.asarray(read_image(files[7]))])
    assert matches[0].path == str(files[7])
