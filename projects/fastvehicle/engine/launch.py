"""Start training processes, on GPUs or on CPUs.

`launch_job` runs one job in a distributed process group, with fast-reid's flags or under torchrun.
`distribute_jobs` runs independent jobs, one for each device at a time.
"""

import gc
import os
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import distributed, multiprocessing

from fastvehicle.compat.patches import DISTRIBUTED_TIMEOUT
from fastvehicle.engine.signals import StopRequest, handle_stop_signals
from fastvehicle.utils import plugins
from fastvehicle.utils.errors import UserError
from fastvehicle.utils.parallel import get_core_count

from fastreid.utils import comm


@dataclass(frozen=True)
class WorkerContext:
    """A process's device and shared stop flag. Only the first process draws progress bars."""

    device: str
    is_first: bool = True
    stop: StopRequest | None = None


Job = Callable[[], Any]
DeviceJob = Callable[[WorkerContext], None]


@dataclass(frozen=True)
class DistributedConfig:
    """The number of `processes` on each of `machines`. A single machine needs no `url`."""

    processes: int = 1
    machines: int = 1
    machine_rank: int = 0
    url: str = "auto"


def is_torchrun_process() -> bool:
    """Return whether this is one of several processes that torchrun has started."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "LOCAL_RANK" in os.environ


def launch_job(job: Job, config: DistributedConfig, on_gpu: bool) -> None:
    """Run `job`, which must be picklable, in every process."""
    if is_torchrun_process():
        local_world_size = int(os.environ["LOCAL_WORLD_SIZE"])
        machine_count = int(os.environ["WORLD_SIZE"]) // local_world_size
        machine_rank, local_rank = divmod(int(os.environ["RANK"]), local_world_size)
        config = DistributedConfig(local_world_size, machine_count, machine_rank, "env://")
        _run_in_group(job, config, on_gpu, local_rank)
    elif config.processes * config.machines <= 1:
        job()
    else:
        _launch_group(job, config, on_gpu)


def distribute_jobs(jobs: Sequence[DeviceJob], devices: Sequence[str]) -> None:
    """Run independent `jobs` with one process for each device, which takes the next when it is free.

    An exception in one process, or a signal, makes all of them save and stop.
    """
    stop = StopRequest()
    workers = [WorkerContext(device, index == 0, stop) for index, device in enumerate(devices)]
    next_index = multiprocessing.get_context("spawn").Value("i")
    target = partial(_run_queued_jobs, workers, jobs, next_index, plugins.get_imported_plugins())
    with handle_stop_signals(stop):
        _run_processes(target, len(devices), partial(_join_independent, devices, stop))


def _launch_group(job: Job, config: DistributedConfig, on_gpu: bool) -> None:
    if on_gpu and config.processes > torch.cuda.device_count():
        raise UserError(
            f"--num-gpus must be at most this machine's GPU count, {torch.cuda.device_count()}, "
            f"got {config.processes}."
        )
    if config.url == "auto" and config.machines > 1:
        raise UserError(
            f"--num-machines {config.machines} requires --dist-url tcp://HOST:PORT, "
            "the address of machine 0."
        )
    with tempfile.TemporaryDirectory() as directory:
        if config.url == "auto":
            rendezvous_url = Path(directory, "rendezvous").as_uri()
            config = DistributedConfig(config.processes, url=rendezvous_url)
        _run_processes(partial(_run_in_group, job, config, on_gpu), config.processes, _join_group)


def _run_processes(
    target: Callable[[int], None], process_count: int, join: Callable[[Any], None]
) -> None:
    """Call `target(index)` in `process_count` new processes, and wait for them with `join`.

    The processes report a UserError or a KeyboardInterrupt through a file, and it is raised again
    here. The earliest UserError replaces any exception from `join`, since it is the cause.
    """
    with tempfile.TemporaryDirectory() as directory:
        arguments = (target, process_count, Path(directory))
        try:
            join(multiprocessing.spawn(_run_process, arguments, process_count, join=False))
        finally:
            error_files = sorted(Path(directory).glob("error-*"))
            if error_files:
                raise UserError(error_files[0].read_text()) from None
        stop_files = sorted(Path(directory).glob("stop-*"))
        if stop_files:
            raise KeyboardInterrupt(stop_files[0].read_text())


def _run_process(
    index: int, target: Callable[[int], None], process_count: int, error_directory: Path
) -> None:
    thread_count = max(1, get_core_count() // process_count)
    os.environ["OMP_NUM_THREADS"] = str(thread_count)
    torch.set_num_threads(thread_count)
    try:
        target(index)
    except UserError as error:
        (error_directory / f"error-{time.time_ns()}-{index}").write_text(str(error))
        sys.exit(1)
    except KeyboardInterrupt as interrupt:
        (error_directory / f"stop-{index}").write_text(str(interrupt))


def _join_group(process_context: Any) -> None:
    """Wait for the processes, which save before they stop. If one fails, the others are terminated."""

    def forward_signal(number: int, _frame: object) -> None:
        if number == signal.SIGTERM:  # The terminal sends SIGINT to every process by itself.
            for process in process_context.processes:
                process.terminate()

    numbers = (signal.SIGINT, signal.SIGTERM)
    previous_handlers = {number: signal.signal(number, forward_signal) for number in numbers}
    try:
        while not process_context.join():
            pass
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _join_independent(devices: Sequence[str], stop: StopRequest, process_context: Any) -> None:
    """Wait for every process, even after one has failed, and then check their exit codes."""
    for process in process_context.processes:
        process.join()
    for device, process in zip(devices, process_context.processes):
        status = process.exitcode
        if status == 1 or (status and not stop.is_set()):
            raise UserError(f"The process on {device} ended with status {status}. Add --resume.")
    if stop.is_set():
        raise KeyboardInterrupt("Stopped. Each network has saved. Continue with --resume.")


def _run_queued_jobs(
    workers: Sequence[WorkerContext],
    jobs: Sequence[DeviceJob],
    next_index: Any,
    plugin_modules: Sequence[str],
    worker_index: int,
) -> None:
    worker = workers[worker_index]
    with handle_stop_signals(worker.stop) as stop:
        try:
            plugins.load_plugins(plugin_modules)
            if worker.device.startswith("cuda"):
                torch.cuda.set_device(worker.device)
            while not stop.is_set():
                with next_index.get_lock():
                    job_index = next_index.value
                    next_index.value += 1
                if job_index >= len(jobs):
                    return
                jobs[job_index](worker)
        except (UserError, KeyboardInterrupt):
            stop.set()
            raise
        except Exception:
            stop.set()
            traceback.print_exc()
            sys.exit(1)


def _run_in_group(job: Job, config: DistributedConfig, on_gpu: bool, local_rank: int) -> None:
    if on_gpu:
        torch.cuda.set_device(local_rank)
    # fast-reid uses these deprecated APIs correctly, and users cannot act on the warnings.
    warnings.filterwarnings("ignore", "(TypedStorage|`broadcast_buffers`) is deprecated")
    # If imported after initialization, its default arguments would keep the process group alive.
    import_module("torch.distributed.nn")
    world_size = config.machines * config.processes
    rank = config.machine_rank * config.processes + local_rank
    backend = "nccl" if on_gpu else "gloo"
    distributed.init_process_group(backend, config.url, DISTRIBUTED_TIMEOUT, world_size, rank)
    comm._LOCAL_PROCESS_GROUP = distributed.new_subgroups(config.processes)[0]
    job()
    _destroy_process_groups()


def _destroy_process_groups() -> None:
    """Drop every reference to the groups, since only that stops their threads.

    A Gloo thread that frees a tensor while the interpreter exits aborts the process.
    """
    comm.synchronize()
    comm._LOCAL_PROCESS_GROUP = None
    comm._get_global_gloo_group.cache_clear()
    gc.collect()
    distributed.destroy_process_group()
