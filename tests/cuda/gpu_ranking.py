"""Ranking on a real GPU: the torch backend's property tests, and what only CUDA can show."""

import gc

import numpy as np
import pytest
import torch

import fastvehicle
from fastvehicle.ranking.distances import VALUE_TOLERANCE, EmbeddingDistance
from fastvehicle.ranking.kernels import dispatch, torch_backend
from fastvehicle.ranking.kernels.torch_backend import TorchBackend
from fastvehicle.ranking.vectors import ConcatenatedFeatures
from tests.ranking.test_torch_backend import *  # noqa: F403
from tests.support import make_feature_set


@pytest.fixture
def device():
    return "cuda"


@pytest.fixture(params=[False, True], ids=["slow float64", "fast float64"])
def gpu_only(request, monkeypatch):
    """Send every job that requests a GPU to it, as on either kind of card."""
    monkeypatch.setattr(dispatch, "MIN_SECONDS_INITIALIZED", 0)
    monkeypatch.setattr(torch_backend, "has_fast_float64", lambda _: request.param)


@pytest.fixture
def tensor_float():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.fixture
def memory_limit():
    torch.cuda.empty_cache()
    allowed_bytes = torch.cuda.memory_reserved() + (24 << 20)
    torch.cuda.set_per_process_memory_fraction(allowed_bytes / torch.cuda.mem_get_info()[1])
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def compute_ranks(member, device, **options):
    return fastvehicle.evaluate(member, device=device, **options).outcomes.ranks


@pytest.mark.parametrize("rerank", [False, True])
@pytest.mark.real_gpu
def test_large_gallery_ranks_equal_cpu_despite_tensor_float(gpu_only, tensor_float, capsys, rerank):
    member = make_feature_set(queries=300, gallery=4000, identities=80, dimension=700, noise=6)
    expected = compute_ranks(member, "cpu", rerank=rerank)
    torch.cuda.reset_peak_memory_stats()
    np.testing.assert_array_equal(compute_ranks(member, "cuda", rerank=rerank), expected)
    assert "continues on the CPU" not in capsys.readouterr().err
    assert torch.cuda.max_memory_allocated() > member.gallery.features.nbytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_long_products_stay_within_tolerance(dtype):
    values = np.random.default_rng(0).normal(size=(256, 13824)).astype(np.float32)
    values[128:] = values[:128] + np.float32(0.01)  # Large products, whose rounding is largest.
    vectors = ConcatenatedFeatures.from_array(values)
    metric = EmbeddingDistance(vectors, vectors, "euclidean")
    backend = TorchBackend("cuda", dtype)
    with backend.activate():
        block = backend.compute_block(metric, slice(0, 256))
    exact = metric.compute_exact(*np.divmod(np.arange(256 * 256), 256)).reshape(256, 256)
    tolerance = block.tolerance[:, None] + VALUE_TOLERANCE * exact * (dtype == torch.float32)
    assert (2 * abs(block.values.cpu().numpy() - exact) / tolerance).max() < 1


@pytest.mark.real_gpu
def test_allocator_failure_falls_back_to_cpu(gpu_only, memory_limit, capsys):
    member = make_feature_set(queries=3000, gallery=20_000, identities=2000, dimension=512)
    np.testing.assert_array_equal(compute_ranks(member, "cuda"), compute_ranks(member, "cpu"))
    assert "continues on the CPU" in capsys.readouterr().err


@pytest.mark.real_gpu
def test_evaluate_releases_device_memory(gpu_only):
    compute_ranks(make_feature_set(), "cuda")  # cuBLAS keeps the workspace of its first call.
    gc.collect()
    allocated_bytes = torch.cuda.memory_allocated()
    compute_ranks(make_feature_set(gallery=2000), "cuda", rerank=True)
    assert torch.cuda.memory_allocated() == allocated_bytes


def test_absent_gpu_index_is_rejected():
    with pytest.raises(fastvehicle.UserError, match="the last GPU here is"):
        compute_ranks(make_feature_set(), f"cuda:{torch.cuda.device_count()}")
