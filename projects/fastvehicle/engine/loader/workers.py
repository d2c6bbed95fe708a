"""Loader workers and uploads, and a replacement for fast-reid's DataLoaderX that needs no CUDA."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from fastvehicle.backends.device import get_default_device
from fastvehicle.utils.parallel import get_core_count


def upload_tensor(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """Return `tensor` on `device`. A copy to a GPU is queued from pinned memory, without a wait."""
    if tensor.is_cpu and torch.device(device).type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def upload_batch(batch: dict[str, Any], device: torch.device | str) -> dict[str, Any]:
    """Return `batch` with its tensors on `device`."""
    tensors = {key: value for key, value in batch.items() if isinstance(value, torch.Tensor)}
    return batch | {key: upload_tensor(value, device) for key, value in tensors.items()}


def get_worker_count(requested_count: int, on_gpu: bool) -> int:
    """Return how many workers to start. On a CPU they take cores from the model, so few start."""
    return min(requested_count, get_core_count() if on_gpu else get_core_count() // 6)


def get_worker_options(count: int) -> dict[str, Any]:
    """Return the arguments with which a DataLoader starts `count` worker processes.

    Python's default on Linux, forkserver, runs an unguarded script again in each worker, cannot
    import a notebook's classes, takes seconds to start, and hides the trainer's death from them.
    """
    start_method = "fork" if count and sys.platform == "linux" else None
    return {"num_workers": count, "multiprocessing_context": start_method}


class DeviceLoader(DataLoader):
    """A DataLoader whose batches arrive on the GPU of `local_rank`, or on the CPU without one."""

    def __init__(self, local_rank: int, **kwargs: Any) -> None:
        on_gpu = get_default_device() == "cuda"
        workers = get_worker_count(kwargs.get("num_workers", 0), on_gpu)
        super().__init__(**{**kwargs, "pin_memory": on_gpu, **get_worker_options(workers)})
        self.device = f"cuda:{local_rank}" if on_gpu else "cpu"

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (upload_batch(batch, self.device) for batch in super().__iter__())

    def shutdown(self) -> None:
        """Do nothing. Callers of DataLoaderX stop its thread with this."""
