"""What can be shown of the GPU paths, and of other machines, on this one."""

import os
import signal
import subprocess
import sys
import tarfile
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gdown.exceptions import FileURLRetrievalError

from fastvehicle import UserError, get_cfg
from fastvehicle.backends import device
from fastvehicle.inference import model as models
from fastvehicle.modeling.pretrained import wrap_build_backbone
from fastvehicle.modeling.weights import read_checkpoint
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.utils import numba_jit, parallel
from fastvehicle.utils.image import Preprocess
from tests.support import (
    HANG_TIMEOUT,
    SINGLE,
    build_tiny_overrides,
    load_single_config,
    train_single,
)

from fastreid.data import build_reid_test_loader
from fastreid.solver import build_optimizer


@pytest.fixture
def garbage_in_new_tensors():
    torch.use_deterministic_algorithms(True)  # torch then fills uninitialised memory with NaN.
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("garbage_in_new_tensors")
@pytest.mark.parametrize("nesterov", [False, True])
def test_build_optimizer_sgd_equals_torch_sgd_after_a_first_step_overflow(nesterov):
    cfg = get_cfg()
    cfg.merge_from_list(["SOLVER.OPT", "SGD", "SOLVER.NESTEROV", nesterov, "SOLVER.BASE_LR", 0.1])
    cfg.SOLVER.WEIGHT_DECAY = 0.0
    final_weights = []
    for is_fastvehicle in (True, False):
        torch.manual_seed(0)
        layer, scaler = torch.nn.Linear(3, 1), torch.amp.GradScaler("cpu")
        reference = torch.optim.SGD(layer.parameters(), 0.1, cfg.SOLVER.MOMENTUM, nesterov=nesterov)
        optimizer = build_optimizer(cfg, layer)[0] if is_fastvehicle else reference
        for size in (1e38, 1.0, 2.0, 3.0):
            optimizer.zero_grad()
            scaler.scale(layer(torch.full((3,), size)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        final_weights.append(layer.weight.detach())
    torch.testing.assert_close(*final_weights)


class OnGpu(models.Model):
    """Takes 0.1 ms for each image, by a clock of its own."""

    is_on_gpu, source, card = True, "gpu", models.ModelCard("gpu", Preprocess((8, 8)), "cosine")

    def __init__(self):
        self.clock, self.threads = 0.0, set()

    def run(self, pixels):
        self.clock += 1e-4 * len(pixels)
        self.threads.add(threading.current_thread())
        return {"features": pixels[:, 0, 0].astype(np.float32)}

    def get_runtime_key(self):
        return ""


@pytest.fixture
def gpu_extraction(monkeypatch):
    model = OnGpu()
    monkeypatch.setattr(models, "get_core_count", lambda: 8)
    monkeypatch.setattr(models, "time", SimpleNamespace(perf_counter=lambda: model.clock))
    images = [np.full((8, 8, 3), number % 251, np.uint8) for number in range(700)]
    return model, models.run_models([model], images)[0]


def test_run_models_calls_a_gpu_model_in_order_from_the_calling_thread(gpu_extraction):
    model, extracted = gpu_extraction
    assert model.threads == {threading.current_thread()}
    assert extracted.outputs["features"][:, 0].tolist() == [n % 251 for n in range(700)]


def test_gpu_time_per_image_is_independent_of_the_decoder_count(gpu_extraction):
    assert gpu_extraction[1].ms_per_image == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("limit", "siblings", "cores"), [("1", "4", 8), ("1", "1", 1), ("2", "4", 2)]
)
def test_get_core_count_divides_the_cores_under_torchrun(limit, siblings, cores, monkeypatch):
    monkeypatch.setattr(parallel, "_count_usable_cores", lambda: 32)
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", siblings)
    assert parallel.get_core_count() == cores


@pytest.mark.parametrize(
    ("name", "cause"),
    [("cuda:5", "last GPU here is cuda:1"), ("gpu", "must be cpu, cuda or cuda:N")],
)
def test_check_device_rejects_an_absent_device(name, cause, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    device.check_device("cuda:1")
    with pytest.raises(UserError, match=cause):
        device.check_device(name)


def test_describe_training_device_explains_an_unusable_gpu(monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old.")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(device.shutil, "which", lambda _: "nvidia-smi")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    assert device.describe_training_device(torch.device("cpu"), torch.float32, 0).endswith(
        "is too old."
    )


def test_train_logs_the_device_precision_and_worker_count(manifest, tmp_path, capsys):
    train_single(tmp_path, manifest, "MODEL.PRECISION", "float32")
    line = f"on cpu (threads: {torch.get_num_threads()}) in float32, loader workers: 0."
    assert line in capsys.readouterr().err and line in RunDirectory(tmp_path).log.read_text()


def test_build_reid_test_loader_uses_the_configured_device(manifest, tmp_path):
    cfg = load_single_config(tmp_path, manifest, "MODEL.DEVICE", "meta")
    loader, _ = build_reid_test_loader(cfg, dataset_name="Manifest")
    assert next(iter(loader))["images"].is_meta


SIGNALLED_JOB = """
import sys
from fastvehicle import VehicleTrainer
from fastvehicle.engine.loader import build
from fastvehicle.config.loading import load_config
from fastreid.engine.hooks import CallbackHook

def wait_for_the_signal(trainer):
    if trainer.iter == 2:
        print("now", flush=True)
        input()

build.get_worker_count = lambda *_: 2
trainer = VehicleTrainer(load_config("gmbff_custom.yml", sys.argv[1:]))
trainer.register_hooks([CallbackHook(after_step=wait_for_the_signal)])
trainer.train()
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(signal, "sigwaitinfo"), reason="needs to know a signal's sender")
def test_sigterm_to_the_process_group_saves_a_checkpoint(manifest, tmp_path):
    settings = map(str, build_tiny_overrides(tmp_path, manifest, *SINGLE, "SOLVER.MAX_EPOCH", 5))
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", SIGNALLED_JOB, *settings]
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as job:
        next(line for line in job.stdout if line == "now\n")
        os.killpg(job.pid, signal.SIGTERM)
        with pytest.raises(subprocess.TimeoutExpired):
            job.wait(0.5)  # Time for the workers to die, if they were going to.
        _, errors = job.communicate("\n", timeout=HANG_TIMEOUT)
    assert "Continue with --resume" in errors and "DataLoader worker" not in errors
    assert RunDirectory(tmp_path).checkpoints[-1] == RunDirectory(
        tmp_path
    ).get_step_checkpoint_path(3)


def test_kernel_compiles_without_a_cache_directory():
    scope = {}
    exec("def double(x):\n    return 2 * x", scope)  # numba finds no place for a fileless function.
    assert numba_jit._compile_kernel(scope["double"])(4) == 8


def test_read_checkpoint_error_names_the_tar_format(tmp_path):
    (tmp_path / "pickle").write_bytes(b"")
    with tarfile.open(tmp_path / "old.pth", "w") as archive:
        archive.add(tmp_path / "pickle", "pickle")
    with pytest.raises(UserError, match=r"old\.pth is a tar archive"):
        read_checkpoint(tmp_path / "old.pth")


def test_gdown_failure_names_the_pretrain_path_key():
    def build(_):
        raise FileURLRetrievalError("too many users have viewed this file")

    cfg = get_cfg()
    cfg.merge_from_list(["MODEL.BACKBONE.PRETRAIN", True, "MODEL.BACKBONE.WITH_IBN", True])
    with pytest.raises(UserError, match="PRETRAIN_PATH"):
        wrap_build_backbone(build)(cfg)
