"""Worker processes that decode image files into shared memory, independently of the GIL.

A worker is a new interpreter that runs this module. It imports neither torch nor the caller's
`__main__`, so scripts need no main guard, and it exits when its connection to the caller closes.
"""

import ctypes
import mmap
import os
import subprocess
import sys
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe

import numpy as np
from PIL import Image

from fastvehicle.utils.errors import UserError
from fastvehicle.utils.image import Preprocess, read_image

SLOT_PIXELS = 1_500_000
SLOTS_PER_WORKER = 2
MAX_CHUNK_IMAGES = 16
# A resize is deferred only if no side shrinks or grows by more than these factors.
MAX_DOWNSCALE = 3
MAX_UPSCALE = 8


@dataclass(frozen=True)
class Chunk:
    """Consecutive image files, and the `preprocesses` that each is needed in.

    For those in `deferred`, an image may stay at its original size for the caller to resize.
    """

    files: Sequence[str]
    preprocesses: Sequence[Preprocess]
    deferred: frozenset[Preprocess]


@dataclass(frozen=True)
class PackedImages:
    """Images in one flat int32 array of RGBX `pixels`.

    `layout[i, p]` is the (offset, height, width) of image `i` for preprocess `p`.
    """

    pixels: np.ndarray
    layout: np.ndarray


def get_chunk_size(preprocesses: Iterable[Preprocess]) -> int:
    """Return the number of images for a slot, which is 0 if one image is too large for it."""
    pixel_count = sum(preprocess.shape[0] * preprocess.shape[1] for preprocess in preprocesses)
    return min(MAX_CHUNK_IMAGES, int(SLOT_PIXELS / (1.5 * pixel_count)))


def _can_defer_resize(image: Image.Image, preprocess: Preprocess) -> bool:
    height, width = preprocess.shape
    # For these sizes Pillow 13 runs the vertical pass first, which rounds differently.
    if image.height - height > max(0, 2 * (image.width - width)):
        return False
    sides = ((image.height, height), (image.width, width))
    return all(target / MAX_UPSCALE <= side <= target * MAX_DOWNSCALE for side, target in sides)


def pack_images(images: Iterable[Image.Image], chunk: Chunk, slot: np.ndarray) -> np.ndarray:
    """Write the RGB `images` of `chunk` into the int32 array `slot`, and return their layout."""
    areas = [preprocess.shape[0] * preprocess.shape[1] for preprocess in chunk.preprocesses]
    spare_pixels = len(slot) - len(chunk.files) * sum(areas)
    offset = 0
    layout = []
    for image in images:
        for preprocess, area in zip(chunk.preprocesses, areas):
            extra_pixels = image.width * image.height - area
            can_defer = preprocess in chunk.deferred and _can_defer_resize(image, preprocess)
            if can_defer and extra_pixels <= spare_pixels:
                spare_pixels -= extra_pixels
                packed = image
            else:
                packed = Image.fromarray(preprocess(image))
            pixels = np.frombuffer(packed.tobytes("raw", "RGBX"), np.int32)
            slot[offset : offset + len(pixels)] = pixels
            layout.append((offset, packed.height, packed.width))
            offset += len(pixels)
    return np.array(layout, np.int32).reshape(len(chunk.files), len(areas), 3)


def _create_memory_file() -> int:
    """Return an anonymous file's descriptor. /dev/shm has only 64 MB in a default container."""
    # Portable builds of Python lack `os.memfd_create`.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"fastvehicle-decoding", 0)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    os.set_inheritable(descriptor, False)
    return descriptor


def _map_slots(descriptor: int) -> np.ndarray:
    return np.frombuffer(mmap.mmap(descriptor, 0), np.int32).reshape(-1, SLOT_PIXELS)


class DecoderPool:
    """`worker_count` processes and their shared memory, `slots`. Linux only, and not thread-safe."""

    def __init__(self, worker_count: int) -> None:
        self.worker_count = worker_count
        self._descriptor = _create_memory_file()
        os.ftruncate(self._descriptor, worker_count * SLOTS_PER_WORKER * SLOT_PIXELS * 4)
        self.slots = _map_slots(self._descriptor)
        self._workers: list[tuple[subprocess.Popen, Connection]] = []

    def start_workers(self) -> None:
        """Start the workers that are not running, without waiting for them."""
        search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        variables = {"PYTHONPATH": search_path, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        while len(self._workers) < self.worker_count:
            connection, worker_connection = Pipe()
            with worker_connection:
                descriptors = (worker_connection.fileno(), self._descriptor)
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, *map(str, descriptors)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    env=os.environ | variables,
                    pass_fds=descriptors,
                    process_group=0,  # Only the caller receives SIGINT from the terminal.
                )
            self._workers.append((process, connection))

    def stop_workers(self) -> None:
        """Terminate the workers. The next `decode_chunks` starts new ones."""
        while self._workers:
            process, connection = self._workers.pop()
            process.kill()
            process.wait()
            connection.close()

    def decode_chunks(self, chunks: Iterable[Chunk]) -> Generator[PackedImages, None, None]:
        """Yield each chunk's images in order. An item's `pixels` are valid until the next is read.

        Raises:
            UserError: As `read_image` does.
            EOFError, OSError: If a worker cannot start, or exits.
        """
        pending: deque[tuple[int, Chunk]] = deque()
        directory = os.getcwd()
        try:
            self.start_workers()
            for index, chunk in enumerate(chunks):
                if len(pending) == len(self.slots):
                    yield self._receive_chunk(*pending.popleft())
                slot_index = index % len(self.slots)
                self._get_connection(slot_index).send((slot_index, chunk, directory))
                pending.append((slot_index, chunk))
            while pending:
                yield self._receive_chunk(*pending.popleft())
        except GeneratorExit:
            if pending:
                self.stop_workers()
            raise
        except BaseException:  # A later call must not receive this call's replies.
            self.stop_workers()
            raise

    def _get_connection(self, slot_index: int) -> Connection:
        return self._workers[slot_index % self.worker_count][1]

    def _receive_chunk(self, slot_index: int, chunk: Chunk) -> PackedImages:
        slot = self.slots[slot_index]
        layout = self._get_connection(slot_index).recv()
        if layout is None:  # Retrying here raises the error, under the caller's Pillow settings.
            layout = pack_images(map(read_image, chunk.files), chunk, slot)
        offset, height, width = layout[-1, -1]
        return PackedImages(slot[: offset + height * width], layout)


def _serve_requests(connection: Connection, slots: np.ndarray) -> None:
    with suppress(EOFError, ConnectionError):
        while True:
            slot_index, chunk, directory = connection.recv()
            paths = (os.path.join(directory, file) for file in chunk.files)
            try:
                layout = pack_images(map(read_image, paths), chunk, slots[slot_index])
            except UserError:
                layout = None
            connection.send(layout)


if __name__ == "__main__":
    _serve_requests(Connection(int(sys.argv[1])), _map_slots(int(sys.argv[2])))
