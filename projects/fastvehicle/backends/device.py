"""Select, check and describe devices, seed their generators, and classify their errors."""

import os
import random
import re
import shutil
import textwrap

import numpy as np
import torch

from fastvehicle.utils.errors import UserError
from fastvehicle.utils.logging import logger

# Only torch's own allocator raises OutOfMemoryError. CUDA, cuBLAS and cuDNN report a status.
_ALLOCATION_FAILURE = re.compile(r"out of memory|ALLOC(ATION)?_FAILED|unable to find an engine")


def get_default_device() -> str:
    """Return "cuda" if torch can use a GPU, else "cpu"."""
    return (
        "cuda"
        if torch.cuda.is_available() and not _describe_missing_kernels(torch.device("cuda"))
        else "cpu"
    )


def check_device(name: str, option: str = "MODEL.DEVICE") -> None:
    """Raise UserError if this machine lacks the device `name`. `option` is the setting that named it."""
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UserError(f"{option} must be cpu, cuda or cuda:N, got {name!r}.") from None
    if device.type != "cuda":
        return
    if not torch.cuda.is_available():
        cause: str | None = _describe_unusable_gpu() or "torch finds no GPU."
        raise UserError(f"{option} is {name}, but {cause} Set it to cpu to run without one.")
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise UserError(f"{option} is {name}, but the last GPU here is cuda:{count - 1}.")
    if cause := _describe_missing_kernels(device):
        raise UserError(f"{option} is {name}, but {cause}")


def list_usable_gpus() -> list[str]:
    """Return the name of every GPU that torch can run on."""
    names = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    return [name for name in names if not _describe_missing_kernels(torch.device(name))]


def _describe_missing_kernels(device: torch.device) -> str | None:
    """Return why this torch build has no kernels for `device`, or None. Newer cards use its PTX."""
    architectures = re.findall(r"(?:sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    oldest = min(((int(major), int(minor)) for major, minor in architectures), default=(0, 0))
    if tuple(torch.cuda.get_device_capability(device)) >= oldest:
        return None
    return (
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}. "
        "Install a build of torch for an older CUDA."
    )


def describe_training_device(device: torch.device, dtype: torch.dtype, worker_count: int) -> str:
    """Return a line on the training device, with the reason if a GPU is unusable."""
    if device.type == "cuda":
        description = f"{device} ({torch.cuda.get_device_name(device)})"
        cause = None
    else:
        description = f"{device} (threads: {torch.get_num_threads()})"
        cause = _describe_unusable_gpu()
    line = f"Training on {description} in {str(dtype).removeprefix('torch.')}, loader workers: {worker_count}."
    return f"{line} Note that {cause}" if cause else line


def _describe_unusable_gpu() -> str | None:
    """Return why torch cannot use the NVIDIA card, or None if there is none or it is hidden."""
    if torch.cuda.is_available():
        return _describe_missing_kernels(torch.device("cuda"))
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or not shutil.which("nvidia-smi"):
        return None
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # The first means a build without CUDA.
        cause = " ".join(str(error).split()).rstrip(".")
        return f"torch {torch.__version__} cannot use this machine's NVIDIA driver: {cause}."
    return None


def resolve_device_name(name: str) -> str:
    """Return `name` with a GPU index, since each thread has a separate current GPU."""
    return f"cuda:{torch.cuda.current_device()}" if name == "cuda" else name


def derive_seed(*components: int) -> int:
    """Return a seed for `components` that is independent of the seed for any other values."""
    return int(np.random.SeedSequence(list(components)).generate_state(1)[0])


def seed_everything(seed: int, devices: bool = True) -> None:
    """Seed Python's, NumPy's and torch's global generators, and with `devices` every GPU's too."""
    random.seed(seed)
    np.random.seed(seed)
    # Before CUDA has started, torch.manual_seed records a stack trace, which takes milliseconds.
    (torch if devices else torch.default_generator).manual_seed(seed)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation of GPU memory."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_ALLOCATION_FAILURE.search(str(error)))


def log_fallback(action: str, error: BaseException) -> None:
    """Log one line: the fallback `action`, and the first line of the `error` that caused it."""
    cause = ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])
    logger.warning(f"{action} ({textwrap.shorten(cause, 200)}).")
