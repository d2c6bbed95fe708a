"""Resident images, worker processes, and the fallbacks for GPU out-of-memory errors."""

import itertools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from fastvehicle import UserError
from fastvehicle.engine.loader import build, image_cache
from fastvehicle.engine.loader.build import TrainDataset
from fastvehicle.engine.loader.image_cache import DecodedImageCache
from tests.recipes import VIT, get_losses, run_steps, start_trainer
from tests.support import HANG_TIMEOUT, SINGLE, build_tiny_overrides, run_python, train_tiny_run

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked on Linux")


@pytest.fixture
def set_free_bytes(monkeypatch):
    """Let the CPU take the path of a GPU that has this much free memory."""

    def build_train_dataset(cfg, images, on_device):
        return TrainDataset(cfg, images, on_device=True)

    monkeypatch.setattr(build, "TrainDataset", build_train_dataset)
    return lambda count: monkeypatch.setattr(image_cache, "get_available_bytes", lambda _: count)


@pytest.fixture
def two_workers(monkeypatch):
    monkeypatch.setattr(build, "get_worker_count", lambda *_: 2)


def assert_same_batches(actual, expected):
    for first, second in zip(actual, expected, strict=True):
        assert first.pop("img_paths") == second.pop("img_paths")
        torch.testing.assert_close(first, second, rtol=0, atol=0)


def read_batches(recipe, output_directory, manifest, start, count):
    with start_trainer(recipe, output_directory, manifest) as trainer:
        loader = trainer.data_loader
    loader.seek(start)
    return loader.is_resident, list(itertools.islice(loader, count))


@pytest.mark.parametrize("recipe", ["branch", "strong"])
@pytest.mark.parametrize("start", [0, 4])
def test_resident_batches_equal_those_of_the_workers(
    recipe, start, set_free_bytes, two_workers, manifest, tmp_path
):
    set_free_bytes(48 * 32 * 32 * 3)
    was_resident, expected = read_batches(recipe, tmp_path, manifest, 0, 9)
    set_free_bytes(2**30)
    is_resident, actual = read_batches(recipe, tmp_path, manifest, start, 9 - start)
    assert is_resident and not was_resident
    assert_same_batches(actual, expected[start:])


@pytest.mark.slow
def test_resident_images_upload_once_for_all_branches(
    set_free_bytes, manifest, tmp_path, monkeypatch
):
    set_free_bytes(2**30)
    read_rows = []
    read = DecodedImageCache.__getitem__

    def record_rows(cache, rows):
        read_rows.extend(rows)
        return read(cache, rows)

    monkeypatch.setattr(DecodedImageCache, "__getitem__", record_rows)
    train_tiny_run("gmbff_custom.yml", tmp_path, manifest, "MODEL.GMBFF.DIMS", [16, 32])
    assert sorted(read_rows) == list(range(48))


def test_seek_discards_prefetched_batches(two_workers, manifest, tmp_path):
    with start_trainer("branch", tmp_path, manifest) as trainer:
        batches = iter(trainer.data_loader)
    expected = list(itertools.islice(batches, 5))
    trainer.data_loader.seek(2)
    assert_same_batches(list(itertools.islice(batches, 3)), expected[2:])


@pytest.mark.slow
def test_workers_start_once_in_unlabelled_training(two_workers, manifest, tmp_path, monkeypatch):
    started = []
    start = multiprocessing.process.BaseProcess.start
    monkeypatch.setattr(
        multiprocessing.process.BaseProcess, "start", lambda worker: started.append(start(worker))
    )
    train_tiny_run("unlabelled_custom.yml", tmp_path, manifest, *VIT, "SOLVER.MAX_EPOCH", 3)
    assert len(started) == 2


def inject_out_of_memory_errors(trainer, failure_count):
    failures = iter(range(failure_count))

    def raise_error(*_):
        if next(failures, None) is not None:
            raise torch.OutOfMemoryError

    trainer.model.register_forward_pre_hook(raise_error)


@pytest.mark.parametrize("failure_count", [1, 2])
def test_run_step_retries_after_out_of_memory(failure_count, set_free_bytes, manifest, tmp_path):
    set_free_bytes(2**30)
    with start_trainer("branch", tmp_path, manifest) as expected:
        run_steps(expected, 5)
    with start_trainer("branch", tmp_path, manifest) as trainer:
        run_steps(trainer, 2)
        inject_out_of_memory_errors(trainer, failure_count)
        run_steps(trainer, 3)
    assert trainer.context.data.resident_images.pixels is None
    assert get_losses(trainer) == get_losses(expected)


def test_run_step_out_of_memory_error_names_batch_size(manifest, tmp_path):
    with start_trainer("branch", tmp_path, manifest) as trainer:
        inject_out_of_memory_errors(trainer, 9)
        with pytest.raises(UserError, match=r"out of memory at step 1.*IMS_PER_BATCH \(8\)"):
            trainer.run_step()


UNGUARDED_SCRIPT = """
import json, multiprocessing, sys
import fastvehicle
from fastvehicle.engine.loader import build
from fastvehicle.config.loading import load_config
from fastvehicle.engine.loader import workers
from fastreid.engine import DefaultTrainer
from fastreid.engine.hooks import CallbackHook

def report_workers(trainer):
    if trainer.iter == 2:
        print("workers", json.dumps([child.pid for child in multiprocessing.active_children()]))
        sys.stdout.flush()
        sys.stdin.read()

build.get_worker_count = workers.get_worker_count = lambda *_: 2
cls = {"fastvehicle": fastvehicle.VehicleTrainer, "fastreid": DefaultTrainer}[sys.argv[1]]
trainer = cls(load_config("gmbff_custom.yml", sys.argv[2:]))
trainer.register_hooks([CallbackHook(after_step=report_workers)])
trainer.train()
"""


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "is_file"), [("fastvehicle", True), ("fastreid", True), ("fastreid", False)]
)
def test_script_without_a_main_guard_runs_once(trainer, is_file, manifest, tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    script = [tmp_path / "script.py"] if is_file else ["-c", UNGUARDED_SCRIPT]
    (tmp_path / "run").mkdir()
    settings = build_tiny_overrides(tmp_path / "run", manifest, *SINGLE)
    output = run_python(*script, trainer, *settings, stdin=subprocess.DEVNULL)
    assert output.count("workers [") == 1


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@linux_only
@pytest.mark.slow
def test_workers_exit_when_the_trainer_is_killed(manifest, tmp_path):
    settings = map(str, build_tiny_overrides(tmp_path, manifest, *SINGLE))
    command = [sys.executable, "-c", UNGUARDED_SCRIPT, "fastvehicle", *settings]
    with subprocess.Popen(command, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        line = next(line for line in job.stdout if line.startswith("workers ["))
        os.kill(job.pid, signal.SIGKILL)
    pids = json.loads(line.removeprefix("workers "))
    deadline = time.monotonic() + HANG_TIMEOUT
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert len(pids) == 2 and not any(map(is_running, pids))
