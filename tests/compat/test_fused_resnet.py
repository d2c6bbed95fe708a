"""The GPU's fused ResNet, run on the CPU. Triton's interpreter runs the pooling kernel."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from fastvehicle.inference import fused_resnet, runner
from fastvehicle.inference.fused_resnet import fuse_for_gpu
from tests.support import build_resnet

IMAGES = torch.randn(2, 3, 34, 30, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def fold_norms(monkeypatch):
    """Return a function that makes a backbone's inference copy as a GPU gets it."""
    monkeypatch.setattr(runner, "fuse_for_cpu", lambda *_: None)

    def fold(backbone, dtype=torch.float32):
        model = nn.ModuleDict({"backbone": backbone})
        return runner.copy_for_inference(model, dtype, IMAGES[:1]).backbone

    return fold


@pytest.fixture
def pooling_kernel(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(fused_resnet, "MIN_POOLING_KERNEL_BATCH_SIZE", 1)
    monkeypatch.setattr(fused_resnet._FusedStem, "has_kernel_failed", False)
    return pytest.importorskip("fastvehicle.backends.triton_kernels", exc_type=ImportError)


@pytest.mark.parametrize(
    ("depth", "with_ibn", "dtype", "tolerance"),
    [
        ("18x", False, torch.float32, 1e-5),
        ("50x", True, torch.float32, 1e-3),
        ("50x", False, torch.bfloat16, 0.03),
    ],
)
def test_fuse_for_gpu_keeps_the_output(fold_norms, depth, with_ibn, dtype, tolerance):
    resnet = build_resnet(depth, with_ibn)
    expected = resnet(IMAGES)
    actual = fuse_for_gpu(fold_norms(resnet, dtype))(IMAGES)
    assert (actual - expected).norm() < tolerance * expected.norm()


def test_fuse_for_gpu_leaves_its_argument_unchanged(fold_norms):
    module = fold_norms(build_resnet("18x"))
    layers = list(module.modules())
    fuse_for_gpu(module)(IMAGES)
    assert list(module.modules()) == layers


@pytest.mark.parametrize("factor", [1.1, float("nan")])
def test_wrong_convolution_is_detected(fold_norms, monkeypatch, factor):
    convolve = fused_resnet.convolve_with_relu
    monkeypatch.setattr(fused_resnet, "convolve_with_relu", lambda *args: factor * convolve(*args))
    with pytest.raises(ValueError, match=r"layer1\.0 has a relative error"):
        fuse_for_gpu(fold_norms(build_resnet("18x"), torch.bfloat16))(IMAGES)


def test_wrong_pooling_kernel_is_detected(fold_norms, pooling_kernel, monkeypatch):
    pool = pooling_kernel.pool_with_relu
    monkeypatch.setattr(pooling_kernel, "pool_with_relu", lambda *args: pool(*args).flip(3))
    with pytest.raises(ValueError, match="conv1 has a relative error"):
        fuse_for_gpu(fold_norms(build_resnet("18x")))(IMAGES)


def test_failing_pooling_kernel_is_logged_once(fold_norms, pooling_kernel, monkeypatch, capsys):
    monkeypatch.setattr(pooling_kernel, "pool_with_relu", None)
    module = fold_norms(build_resnet("18x"))
    for _ in range(2):
        torch.testing.assert_close(fuse_for_gpu(module)(IMAGES), module(IMAGES))
    assert capsys.readouterr().err.count("Pooling with torch's kernel") == 1


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("shape", [(8, 11), (7, 6)])
def test_pool_with_relu_equals_torch(pooling_kernel, padding, shape):
    maps = torch.randn(3, 4, *shape)
    bias = torch.randn(4) - 1
    activations = (maps + bias.view(-1, 1, 1)).relu()
    expected = functional.max_pool2d(activations, 3, 2, padding, ceil_mode=not padding)
    assert torch.equal(pooling_kernel.pool_with_relu(maps, bias, padding), expected)
