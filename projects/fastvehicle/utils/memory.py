"""Allocate feature arrays in memory up to a limit, and in memory-mapped files beyond it."""

import math
import os
import re
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from fastvehicle.utils.errors import UserError
from fastvehicle.utils.io import get_cache_directory

Array = np.ndarray
# The rest is for distances, models and the pages of mapped files.
FEATURE_MEMORY_FRACTION = 1 / 3
_tracked_arrays: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()


def _find_matches_in_file(path: Path | str, pattern: str) -> list[str]:
    """Return the matches of the multiline `pattern` in a file, or [] if it cannot be read."""
    with suppress(OSError):
        return re.findall(pattern, Path(path).read_text(), re.MULTILINE)
    return []


@cache
def get_memory_limit() -> float:
    """Return the minimum of the physical memory, the cgroup limits and the ulimit, in bytes.

    Returns infinity except on Linux. Other systems grow their swap file instead of killing a process.
    """
    total_kibibytes = _find_matches_in_file("/proc/meminfo", r"^MemTotal: +(\d+)")
    limits = [1024 * int(size) for size in total_kibibytes]
    limits += map(int, _find_matches_in_file("/proc/self/limits", r"^Max data size +(\d+)"))
    cgroups = _find_matches_in_file("/proc/self/cgroup", r"^\d+:(?:memory)?:/(.*)")
    for cgroup in map(Path, cgroups):
        for directory in (cgroup, *cgroup.parents):
            for file in (f"{directory}/memory.max", f"memory/{directory}/memory.limit_in_bytes"):
                limits += map(int, _find_matches_in_file(Path("/sys/fs/cgroup", file), r"^\d+$"))
    return min(limits, default=math.inf)


def can_fit_in_memory(byte_count: int) -> bool:
    """Return whether `byte_count` more bytes of features stay within FEATURE_MEMORY_FRACTION."""
    tracked_bytes = sum(array.nbytes for array in list(_tracked_arrays.values()))
    return byte_count + tracked_bytes <= FEATURE_MEMORY_FRACTION * get_memory_limit()


def track_allocation(array: np.ndarray) -> np.ndarray:
    """Add `array.nbytes` to the in-memory total until `array` is garbage-collected, and return it."""
    _tracked_arrays[id(array)] = array
    return array


def allocate_array(shape: Sequence[int], dtype: DTypeLike = np.float32) -> np.ndarray:
    """Return an uninitialized array, backed by a temporary file if it does not fit in memory.

    The file is anonymous, so its space is freed even if the process is killed.
    """
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    if not byte_count or can_fit_in_memory(byte_count):
        return track_allocation(np.empty(shape, dtype))
    directory = get_cache_directory()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory) as file:
            # Reserve the space now: a write to the mapping on a full disk would raise SIGBUS.
            os.posix_fallocate(file.fileno(), 0, byte_count)
            return np.asarray(np.memmap(file, dtype, "r+", shape=tuple(shape)))
    except OSError as error:
        raise UserError(
            f"The features exceed memory, and {byte_count / 1e9:.1f} GB cannot be allocated in "
            f"{directory}: {error.strerror}. Set FASTVEHICLE_CACHE to a directory with free space."
        ) from None


def take_rows(array: np.ndarray, rows: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return `array[rows]` in an array from `allocate_array`. `rows` must be in range."""
    out = allocate_array((len(rows), *array.shape[1:]), array.dtype)
    return np.take(array, rows, axis=0, out=out, mode="wrap")  # The default mode makes a copy.


def stack_rows(arrays: Sequence[np.ndarray], dtype: DTypeLike | None = None) -> np.ndarray:
    """Return `np.concatenate(arrays)` in an array from `allocate_array`, optionally as `dtype`."""
    shape = (sum(map(len, arrays)), *arrays[0].shape[1:])
    return np.concatenate(arrays, out=allocate_array(shape, dtype or np.result_type(*arrays)))
