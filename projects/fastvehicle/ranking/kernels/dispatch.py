"""Choose the backend for a job, and repeat the job on the CPU if the GPU cannot complete it."""

import ctypes
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from fastvehicle.ranking.distances import Distance
from fastvehicle.ranking.kernels.cpu import CPU
from fastvehicle.ranking.kernels.interface import Backend, PrecisionError
from fastvehicle.utils.errors import UserError
from fastvehicle.utils.logging import logger
from fastvehicle.utils.parallel import get_core_count

MULTIPLY_ADDS_PER_CORE_SECOND = 4e10
# Ranking one distance takes a core about as long as this many multiply-adds.
RANKING_COST = 200
# The estimated CPU time from which a job repays the GPU's launch overhead, the initialization of
# CUDA, and the import of torch.
MIN_SECONDS_INITIALIZED = 0.02
MIN_SECONDS_IMPORTED = 1.5
MIN_SECONDS_NOT_IMPORTED = 5.0
_OPTION_NAME = "`device` (--device)"

_requested_device: ContextVar[str | None] = ContextVar("ranking_device", default=None)


def validate_device(device: str | None) -> str | None:
    """Return `device` as text, or raise UserError if this machine lacks it. None is the default."""
    if device is None:
        return None
    name = str(device)
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name):
        raise UserError(f"{_OPTION_NAME} must be cpu, cuda or cuda:N, got {name!r}.")
    if name != "cpu":
        from fastvehicle.backends.device import check_device

        check_device(name, _OPTION_NAME)
    return name


@contextmanager
def use_device(device: str | None) -> Iterator[None]:
    """Rank large jobs of the calling thread on `device`. None keeps the current choice."""
    token = _requested_device.set(_requested_device.get() if device is None else str(device))
    try:
        yield
    finally:
        _requested_device.reset(token)


def select_device(cpu_seconds: float) -> str:
    """Return the device for a job that would take `cpu_seconds` on the CPU."""
    requested = _requested_device.get()
    torch = sys.modules.get("torch")
    if requested is not None or (torch is not None and torch.cuda.is_initialized()):
        min_seconds = MIN_SECONDS_INITIALIZED
    elif torch is not None:
        min_seconds = MIN_SECONDS_IMPORTED
    else:
        min_seconds = MIN_SECONDS_NOT_IMPORTED
    if cpu_seconds < min_seconds:
        return "cpu"
    return requested or _find_default_device()


@cache
def _find_default_device() -> str:
    """Query the driver first, so that a machine without a GPU never imports torch."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return "cpu"
    if driver.cuInit(0) != 0:
        return "cpu"
    from fastvehicle.backends.device import get_default_device

    return get_default_device()


def create_backend(cpu_seconds: float) -> Backend:
    """Return the backend for a job that would take `cpu_seconds` on the CPU."""
    device = select_device(cpu_seconds)
    if not device.startswith("cuda"):
        return CPU
    from fastvehicle.ranking.kernels.torch_backend import TorchBackend

    return TorchBackend(device)


class Dispatcher:
    """Runs jobs on `distances`, each of which is expected to be ranked `pass_count` times."""

    def __init__(self, distances: Sequence[Distance], pass_count: int = 1) -> None:
        self.backend: Backend = CPU
        multiply_adds = 0
        for distance in distances:
            metric = distance.get_base_metric()
            if metric is None:
                return
            pair_cost = metric.query.dimension + pass_count * RANKING_COST
            multiply_adds += metric.shape[0] * metric.shape[1] * pair_cost
        cpu_seconds = multiply_adds / (get_core_count() * MULTIPLY_ADDS_PER_CORE_SECOND)
        self.backend = create_backend(cpu_seconds)

    def run_job[R](self, job: Callable[[Backend], R]) -> R:
        """Return `job(backend)`. After a memory or precision error, this and later jobs use the CPU."""
        try:
            with self.backend.activate():
                return job(self.backend)
        except PrecisionError as error:
            cause = str(error)
        except RuntimeError as error:
            # torch's allocator, the CUDA runtime and cuBLAS each have their own message.
            if self.backend is CPU or not re.search("out of memory|ALLOC_FAILED", str(error)):
                raise
            cause = "The GPU is out of memory"
        logger.warning(f"{cause}, so ranking continues on the CPU.")
        self.backend = CPU
        return job(CPU)
