"""Caches of decoded and resized training images: on disk, and in GPU memory."""

import math
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import PIL
import torch

from fastvehicle.backends.transfers import get_available_bytes
from fastvehicle.utils.cache import evict_entries, try_read_file_signature
from fastvehicle.utils.constants import VERSION
from fastvehicle.utils.errors import UserError
from fastvehicle.utils.io import compute_digest, get_cache_directory
from fastvehicle.utils.logging import track_progress
from fastvehicle.utils.parallel import make_slices, map_in_threads

LIMIT_VARIABLE = "FASTVEHICLE_DECODED_GB"
DEFAULT_GIGABYTES = 48
# Checkpoints need the disk more than the cache does.
MIN_FREE_DISK_BYTES = 8 << 30
# The rest of the free memory is left to the network.
MAX_MEMORY_FRACTION = 0.5
UPLOAD_CHUNK_IMAGES = 128


def _get_max_bytes() -> int:
    gigabytes = os.environ.get(LIMIT_VARIABLE) or DEFAULT_GIGABYTES
    try:
        return max(0, int(float(gigabytes) * 2**30))
    except (ValueError, OverflowError):
        raise UserError(
            f"{LIMIT_VARIABLE} must be a number of gigabytes, not {gigabytes!r}."
        ) from None


class DecodedImageCache:
    """The pixels that `decode` gives for each of `files`, all of one `shape` (H, W, 3).

    One file holds a record for each image: its pixels, then a checksum. That is the sum of
    the pixels' words and of a key, which is made from the image file's size, times and inode. So a
    record that is missing, half written or of an older file fails its check and is decoded again,
    and processes need no lock. Whatever cannot be stored is decoded at every access.
    """

    def __init__(
        self, files: Sequence[str], shape: tuple[int, ...], decode: Callable[[str], np.ndarray]
    ) -> None:
        self.files = files
        self.shape = shape
        self.decode = decode
        self._record_words = -(-int(np.prod(shape)) // 8) + 1
        self._capacity = min(len(files), _get_max_bytes() // (8 * self._record_words))
        self._keys = np.zeros(len(files), np.uint64)
        name = compute_digest(VERSION, PIL.__version__, shape, files)
        self.path = get_cache_directory() / "decoded" / f"fv-{name}.bin"
        with suppress(OSError):
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path.touch()
            evict_entries(self.path, _get_max_bytes() - 8 * self._record_words * self._capacity)

    def __getitem__(self, rows: Sequence[int]) -> np.ndarray:
        """Return the (N, H, W, 3) uint8 pixels of the files at `rows`."""
        # Separate arrays keep the pixels contiguous, for any shape whose size is a multiple of 8.
        words = np.zeros((len(rows), self._record_words - 1), np.uint64)
        checksums = np.zeros((len(rows), 1), np.uint64)
        for row in rows:
            if not self._keys[row]:
                # Taken before the file is decoded, so a change in between invalidates the record.
                self._keys[row] = hash(try_read_file_signature(self.files[row])) % 2**63 | 1
        keys = self._keys[list(rows)]
        with suppress(OSError), open(self.path, "rb", 0) as cache_file:
            for index, row in enumerate(rows):
                cache_file.seek(8 * self._record_words * row)
                cache_file.readinto(words[index].data)
                cache_file.readinto(checksums[index].data)
        pixels = words.view(np.uint8)[:, : np.prod(self.shape)].reshape(-1, *self.shape)
        records = {}
        for index in np.flatnonzero(words.sum(1) + keys != checksums[:, 0]).tolist():
            pixels[index] = self.decode(self.files[rows[index]])
            if rows[index] < self._capacity:
                checksum = words[index].sum(keepdims=True) + keys[index]
                records[rows[index]] = np.concatenate([words[index], checksum])
        if records:
            self._write_records(records)
        return pixels

    def _write_records(self, records: dict[int, np.ndarray]) -> None:
        with suppress(OSError), open(self.path, "r+b", 0) as cache_file:
            if shutil.disk_usage(self.path).free <= MIN_FREE_DISK_BYTES:
                return
            for row, record in records.items():
                cache_file.seek(8 * self._record_words * row)
                cache_file.write(record.data)


class ResidentImages:
    """Holds the pixels of one list of images on one device."""

    def __init__(self) -> None:
        self.pixels: torch.Tensor | None = None
        self.is_enabled = True
        self._key: tuple[Path, torch.device] | None = None

    def can_hold(self, cache: DecodedImageCache, device: torch.device) -> bool:
        """Return whether the images of `cache` are on `device`, or would fit beside a network."""
        byte_count = len(cache.files) * math.prod(cache.shape)
        return self.is_enabled and (
            self._key == (cache.path, device)
            or byte_count <= MAX_MEMORY_FRACTION * get_available_bytes(device)
        )

    def load(self, cache: DecodedImageCache, device: torch.device) -> torch.Tensor:
        """Return the (N, H, W, 3) uint8 images of `cache`, which are uploaded at the first call."""
        if self.pixels is not None and self._key == (cache.path, device):
            return self.pixels
        self.release()
        rows = range(len(cache.files))
        pixels = torch.empty((len(rows), *cache.shape), dtype=torch.uint8, device=device)
        chunks = make_slices(len(rows), UPLOAD_CHUNK_IMAGES)
        with track_progress("loading the training images", len(rows)) as advance:
            for chunk, decoded in zip(chunks, map_in_threads(lambda c: cache[rows[c]], chunks)):
                pixels[chunk] = torch.from_numpy(decoded)
                advance(len(decoded))
        self.pixels = pixels
        self._key = (cache.path, device)
        return pixels

    def release(self) -> None:
        """Free the device memory. A later `load` uploads the images again."""
        self.pixels = None
        self._key = None
