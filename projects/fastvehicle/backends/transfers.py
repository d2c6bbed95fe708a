"""Asynchronous transfers between the host and a GPU, and the properties that size them."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from fastvehicle.backends.precision import disable_tf32
from fastvehicle.utils.parallel import get_core_count, map_in_threads

# A few threads saturate PCIe. Each one holds up to two page-locked buffers.
MAX_STAGING_THREADS = 8

Tensors = dict[str, torch.Tensor]


def upload_chunks(chunks: Sequence[np.ndarray], device: torch.device) -> Iterator[torch.Tensor]:
    """Yield a copy of each chunk on `device`, in order.

    CUDA copies pageable memory on one thread. Here several threads copy the next chunks into
    page-locked buffers while the current one is transferred.
    """

    def stage_chunk(chunk: np.ndarray) -> torch.Tensor:
        dtype = getattr(torch, chunk.dtype.name)
        if device.type == "cuda":
            with torch.cuda.device(device):  # A new thread would otherwise initialize cuda:0.
                buffer = torch.empty(chunk.shape, dtype=dtype, device="cpu", pin_memory=True)
        else:
            buffer = torch.empty(chunk.shape, dtype=dtype, device="cpu")
        np.copyto(buffer.numpy(), chunk)
        return buffer

    for buffer in map_in_threads(stage_chunk, chunks, min(get_core_count(), MAX_STAGING_THREADS)):
        yield buffer.to(device)


def has_fast_float64(device: torch.device) -> bool:
    """Return whether `device` multiplies float64 matrices at least half as fast as float32 ones."""
    if device.type != "cuda" or torch.version.hip:
        return False
    # P100, V100, A100 and A30, H100 and H200, B200. Other cards are 32 to 64 times slower.
    return torch.cuda.get_device_capability(device) in {(6, 0), (7, 0), (8, 0), (9, 0), (10, 0)}


def get_available_bytes(device: torch.device) -> int:
    """Return a GPU's free memory, including torch's unused cache, and 0 for other devices."""
    if device.type != "cuda":
        return 0
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


def enqueue_model(
    model: Callable[[torch.Tensor], Tensors], inputs: torch.Tensor, device: torch.device
) -> Callable[[], tuple[Tensors, float]]:
    """Queue `model(inputs)` on `device`, and the copy of its outputs to the host.

    Returns a function that waits for them, and gives the outputs and the model's seconds.
    """
    began, computed, copied = (torch.cuda.Event(enable_timing=True) for _ in range(3))
    with torch.cuda.device(device), disable_tf32():
        began.record()
        outputs = model(inputs)
        computed.record()
        outputs = {name: values.to("cpu", non_blocking=True) for name, values in outputs.items()}
        copied.record()

    def wait_for_outputs() -> tuple[Tensors, float]:
        copied.synchronize()
        return outputs, began.elapsed_time(computed) / 1000

    return wait_for_outputs
