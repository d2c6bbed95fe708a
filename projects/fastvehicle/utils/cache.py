"""An on-disk LRU cache of arrays computed from files, keyed by the signatures of those files."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fastvehicle.utils.constants import VERSION
from fastvehicle.utils.errors import FileError
from fastvehicle.utils.io import compute_digest, get_cache_directory
from fastvehicle.utils.npz import read_arrays, write_arrays

MAX_BYTES = 10 << 30


def read_file_signature(file: str) -> tuple[int, int, int, int]:
    """Return the size, modification time, change time and inode of `file`. Raises OSError.

    They change with the file, even if it is replaced and its modification time is restored.
    """
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def try_read_file_signature(file: str) -> tuple[int, ...]:
    """Return `read_file_signature(file)`, or () if `file` cannot be accessed."""
    with suppress(OSError):
        return read_file_signature(file)
    return ()


def get_entry_paths(files: Sequence[str], producer_keys: Sequence[object]) -> list[Path]:
    """Return one cache path for each of `producer_keys`, for the current state of `files`.

    A producer key identifies the computation, such as a model's digest.
    """
    files_digest = compute_digest(VERSION, files, list(map(try_read_file_signature, files)))
    directory = get_cache_directory() / "features"
    return [directory / f"fv-{compute_digest(files_digest, key)}.npz" for key in producer_keys]


def read_entry(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]] | None:
    """Return the arrays and metadata at `path` and mark it as used, or None on a cache miss."""
    with suppress(FileError, OSError):
        os.utime(path)
        return read_arrays(path)
    return None


def write_entry(path: Path, arrays: Mapping[str, np.ndarray], **metadata: object) -> None:
    """Write an entry and evict the least recently used. Write errors are ignored."""
    with suppress(FileError, OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_arrays(path, arrays, metadata)
        evict_entries(path, MAX_BYTES - path.stat().st_size)


def evict_entries(protected_path: Path, max_bytes: int) -> None:
    """Delete the least recently used siblings of `protected_path` until the rest fit `max_bytes`."""
    remaining_bytes = max_bytes
    for path in sorted(protected_path.parent.glob("*fv-*"), key=os.path.getmtime, reverse=True):
        if path != protected_path:
            remaining_bytes -= path.stat().st_size
            if remaining_bytes < 0:
                path.unlink()
