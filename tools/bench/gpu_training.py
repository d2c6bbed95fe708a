"""A training step on a GPU: ours, fast-reid's, and a plain compiled loop on one resident batch.

Each variant has a process of its own. They compile at the same time, and are timed in turn.
"""

import itertools
import multiprocessing
import os
import shutil
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bench import peer
from bench.harness import Bench

BATCH_SIZE, IDENTITY_COUNT, EMBEDDING_DIM = 64, 576, 2048
IMAGE_COUNT = IDENTITY_COUNT * 8
WARM_UP_STEPS, TIMED_STEPS, ROUND_COUNT = 10, 100, 3
CONFIGS = {"a GMBFF branch's step": "gmbff_veri.yml", "strong_veri.yml's step": "strong_veri.yml"}

Steps = Callable[[int], None]
_state: dict[str, Any] = {}


def _write_manifest(bench: Bench) -> Path:
    """List copies of the benchmark's JPEG files, with as many identities as VeRi trains on."""
    directory = bench.scratch_directory / "gpu_training"
    directory.mkdir()
    sources = itertools.cycle(sorted(bench.manifest.parent.glob("*.jpg")))
    lines = ["path,id,camera,split"]
    for index, source in zip(range(IMAGE_COUNT), sources):
        shutil.copy(source, directory / f"{index}.jpg")
        lines.append(f"{index}.jpg,{index // 8},{index % 4},train")
    (directory / "manifest.csv").write_text("\n".join(lines))
    return directory / "manifest.csv"


def _build_trainer(config: str, manifest: Path, should_compile: bool) -> Steps:
    """Return a function that runs our trainer's steps with its hooks, as a run does."""
    from fastvehicle import VehicleTrainer
    from fastvehicle.config.loading import load_config
    from fastvehicle.engine.events import AsyncEventStorage
    from fastvehicle.engine.recipes import get_recipe
    from fastvehicle.workflows.trainer import LOSS_FETCH_PERIOD

    settings = ["DATASETS.NAMES", "Manifest", "DATASETS.TESTS", [], "DATASETS.MANIFEST", manifest]
    settings += ["MODEL.BACKBONE.PRETRAIN", False, "MODEL.COMPILE", should_compile]
    settings += ["MODEL.GMBFF.DIMS", [EMBEDDING_DIM], "OUTPUT_DIR", manifest.with_name("run")]
    (cfg,) = get_recipe(load_config(config, settings)).networks().values()
    trainer = VehicleTrainer(cfg)
    trainer.iter = trainer.epoch = 0
    trainer.storage = AsyncEventStorage().__enter__()
    trainer.before_train()

    def run_steps(count: int) -> None:
        for _ in range(count):
            trainer.before_step()
            trainer.run_step()
            trainer.after_step()
            trainer.iter += 1
            if trainer.iter % LOSS_FETCH_PERIOD == 0:
                trainer.storage.flush()
        if not all(graph.is_enabled for graph in trainer.training_step.compiled_backbones.values()):
            raise RuntimeError(f"{config} fell back to the eager step.")

    return run_steps


def _build_plain_loop(config: str) -> Steps:
    """Return the steps of the same network in plain PyTorch, compiled whole, with cross-entropy."""
    import timm
    import torchvision

    if config == "gmbff_veri.yml":
        size, width = 224, EMBEDDING_DIM
        backbone = torchvision.models.resnet50()
        backbone.fc = nn.Linear(2048, width, bias=False)
    else:
        size, width = 252, 384
        backbone = timm.create_model("vit_small_patch14_dinov2", img_size=size, num_classes=0)
    torch.backends.cudnn.benchmark = True
    model = nn.Sequential(backbone, nn.BatchNorm1d(width), nn.Linear(width, IDENTITY_COUNT))
    model.to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)
    images = torch.randn(BATCH_SIZE, size, size, 3, device="cuda").permute(0, 3, 1, 2)
    targets = torch.randint(IDENTITY_COUNT, (BATCH_SIZE,), device="cuda")

    def compute_loss() -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return nn.functional.cross_entropy(model(images), targets)

    # As in our trainer, the first step is eager, so cuDNN tunes its kernels on an idle card.
    functions = itertools.chain(
        [compute_loss], itertools.repeat(torch.compile(compute_loss, mode="reduce-overhead"))
    )

    def run_steps(count: int) -> None:
        for function in itertools.islice(functions, count):
            optimizer.zero_grad()
            torch.compiler.cudagraph_mark_step_begin()
            function().backward()
            optimizer.step()

    return run_steps


def _initialize_worker(build: Callable[..., Steps], *arguments: Any) -> None:
    _state["run_steps"] = build(*arguments)


def _time_steps(count: int) -> float:
    """Return the milliseconds for each of `count` steps of this process's variant."""
    torch.cuda.synchronize()
    started = time.perf_counter()
    _state["run_steps"](count)
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - started) / count


def benchmark_gpu_training(bench: Bench) -> None:
    if not torch.cuda.is_available():
        return bench.record_value("training on a GPU", "not run: torch finds no GPU")
    manifest = _write_manifest(bench)
    variants: dict[tuple[str, str], tuple] = {}
    for config in CONFIGS.values():
        variants[config, "compiled"] = (_build_trainer, config, manifest, True)
        variants[config, "eager"] = (_build_trainer, config, manifest, False)
        variants[config, "plain"] = (_build_plain_loop, config)
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        pools = {key: stack.enter_context(ProcessPoolExecutor(1, context)) for key in variants}
        for future in [pools[key].submit(_initialize_worker, *variants[key]) for key in pools]:
            future.result()
        for pool in pools.values():
            pool.submit(_time_steps, 1).result()
        futures = {key: pool.submit(_time_steps, WARM_UP_STEPS) for key, pool in pools.items()}
        warm_up = {key: future.result() * WARM_UP_STEPS / 1000 for key, future in futures.items()}
        rounds = [
            {key: pool.submit(_time_steps, TIMED_STEPS).result() for key, pool in pools.items()}
            for _ in range(ROUND_COUNT)
        ]
    times = {key: statistics.median(values[key] for values in rounds) for key in variants}

    files = [str(manifest.with_name(f"{index}.jpg")) for index in range(IMAGE_COUNT)]
    items = [(file, index // 8, 0) for index, file in enumerate(files)]
    worker_counts = {min(count, os.cpu_count() or 1) for count in (8, 14)}
    peer_time, worker_count = min(
        (1000 * bench.run_in_peer(peer.time_gpu_training, items, EMBEDDING_DIM, count), count)
        for count in worker_counts
    )
    for work, config in CONFIGS.items():
        compiled, eager = times[config, "compiled"], times[config, "eager"]
        if config == "gmbff_veri.yml":
            note = f"peer's best workers: {worker_count}"
            bench.record_comparison(f"{work} against fast-reid", peer_time, compiled, note, "ms")
        note = f"{compiled / times[config, 'plain'] - 1:+.0%} time"
        bench.record_comparison(
            f"{work} against a plain loop", times[config, "plain"], compiled, note, "ms"
        )
        note = f"compiling took {warm_up[config, 'compiled']:.0f} s"
        bench.record_comparison(f"{work} against ours uncompiled", eager, compiled, note, "ms")
