"""The fallbacks of GPU extraction, with failures injected on the CPU."""

import numpy as np
import pytest
import torch
from torch import nn

import fastvehicle
from fastvehicle.inference import torch_model
from fastvehicle.inference.runner import Runner
from fastvehicle.modeling.ensemble import InferencePipeline

PIXELS = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (40, 4, 4, 3), np.uint8))


class LimitedModel(nn.Module):
    """Raises `error` for a float64 batch of more than `capacity` images. The CPU copy is float32."""

    def __init__(self, capacity=1000, error=None):
        super().__init__()
        self.backbone = nn.Conv2d(3, 2, 1)
        self.capacity = capacity
        self.error = error or torch.OutOfMemoryError("CUDA out of memory")

    def forward(self, inputs):
        is_on_device = next(self.parameters()).dtype == torch.float64
        if is_on_device and len(inputs["images"]) > self.capacity:
            raise self.error
        return self.backbone(inputs["images"]).flatten(1)


def create_runner(model, fuse_kernels=None):
    """Return a runner, and the expected features of `PIXELS`."""
    pipeline = InferencePipeline(model, flip=False, unit=False)
    runner = Runner(pipeline, torch.device("cpu"), torch.float64, (4, 4), fuse_kernels)
    return runner, pipeline(PIXELS)["features"].detach()


def assert_features_match(runner, expected):
    torch.testing.assert_close(runner(PIXELS)["features"], expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    "error",
    [None, RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate")],
)
def test_runner_halves_batches_until_they_fit(error, capsys):
    assert_features_match(*create_runner(LimitedModel(7, error)))
    assert capsys.readouterr().err.splitlines()[-1].endswith("in batches of 5.")


def test_runner_uses_the_cpu_when_one_image_does_not_fit(capsys):
    assert_features_match(*create_runner(LimitedModel(0)))
    assert capsys.readouterr().err.splitlines()[-1].endswith("on the CPU.")


def test_runner_keeps_the_reduced_batch_size_until_prepare(capsys):
    runner, _ = create_runner(LimitedModel(20))
    runner(PIXELS)
    runner(PIXELS)
    runner.prepare()
    runner(PIXELS)
    assert capsys.readouterr().err.count("in batches of 20") == 2


def test_runner_raises_other_errors():
    runner, _ = create_runner(LimitedModel(0, RuntimeError("shape mismatch")))
    with pytest.raises(RuntimeError, match="shape mismatch"):
        runner(PIXELS)


def test_runner_drops_fused_kernels_that_fail(capsys):
    def raise_error(pixels):
        raise RuntimeError("no kernel image\nsecond line")

    runner, expected = create_runner(LimitedModel(), lambda module: raise_error)
    assert_features_match(runner, expected)
    assert_features_match(runner, expected)
    assert capsys.readouterr().err == (
        "Extracting without fused kernels (RuntimeError: no kernel image).\n"
    )


def test_runner_fuses_no_kernels_for_a_few_images():
    runner, _ = create_runner(LimitedModel(), lambda module: pytest.fail("fused"))
    assert len(runner(PIXELS[:4])["features"]) == 4


def test_combine_outputs_uses_the_cpu_when_the_device_is_out_of_memory(gmbff_run, monkeypatch):
    model = fastvehicle.load_model(gmbff_run)
    outputs = [member.describe(PIXELS.numpy()) for member in model.networks]
    expected = model.combine_outputs(outputs)["features"]
    combine_outputs = torch_model._combine_outputs

    def fail_on_device(pipeline, *arguments):
        if pipeline is model.pipeline:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return combine_outputs(pipeline, *arguments)

    monkeypatch.setattr(torch_model, "_combine_outputs", fail_on_device)
    np.testing.assert_array_equal(model.combine_outputs(outputs)["features"], expected)
