"""Load batches of images onto a device, once for all the models that run there."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache
from itertools import islice

import numpy as np
import torch
from PIL import Image

from fastvehicle.backends.device import is_out_of_memory, log_fallback
from fastvehicle.utils import decoder_pool
from fastvehicle.utils.decoder_pool import Chunk, DecoderPool, PackedImages
from fastvehicle.utils.image import ImageLike, Preprocess
from fastvehicle.utils.parallel import get_core_count, make_slices

Batch = dict[Preprocess, torch.Tensor]
HostDecoder = Callable[[Sequence[slice]], Iterator[dict[Preprocess, np.ndarray]]]

MAX_BATCH_PIXELS = 256 * 224 * 224
MAX_BATCH_SIZE = 1024
# A float32 ResNet-50 needs about 250 bytes for each input pixel, so it takes an eighth of the memory.
MEMORY_BYTES_PER_PIXEL = 2048
# Worker processes start once this many files have been requested, and then serve smaller calls too.
MIN_FILES_TO_START_POOL = 2048
MIN_FILES_TO_USE_POOL = 64
MIN_WORKER_COUNT = 2
MAX_WORKER_COUNT = 24


def choose_batch_size(memory_bytes: int, pixel_count: int) -> int:
    """Return a power of two, for images of `pixel_count` pixels and a device of `memory_bytes`."""
    limit = min(MAX_BATCH_PIXELS, memory_bytes // MEMORY_BYTES_PER_PIXEL) // pixel_count
    return 1 << (int(np.clip(limit, 1, MAX_BATCH_SIZE)).bit_length() - 1)


class ImageLoader:
    """Yields (N, H, W, 3) uint8 batches on `device`, with the pixels that `Preprocess` gives.

    Many files are decoded by worker processes and resized on the device. Other images, and all
    images after a failure, are decoded and resized by the caller's threads.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._pool: DecoderPool | None = None
        self._pool_lock = threading.Lock()
        self._pool_failed = False
        self._file_count = 0
        self._resizable: dict[Preprocess, bool] = {}

    def get_batch_size(self, pixel_count: int) -> int:
        """Total memory decides, not free memory, so that batches and their rounding are repeatable."""
        memory_bytes = torch.cuda.get_device_properties(self.device).total_memory
        return choose_batch_size(memory_bytes, pixel_count)

    @contextmanager
    def open_batches(
        self,
        images: Sequence[ImageLike],
        slices: Sequence[slice],
        preprocesses: Sequence[Preprocess],
        decode_on_host: HostDecoder,
    ) -> Iterator[Iterator[Batch]]:
        """Start any workers, and yield an iterator with one batch for each of `slices`.

        A batch stays on the host if the device has no memory for it.
        """

        def load_batches(pool: DecoderPool | None) -> Iterator[Batch]:
            loaded_count = 0
            try:
                if pool:
                    files = [[os.fspath(file) for file in images[rows]] for rows in slices]  # type: ignore[arg-type]
                    for batch in self._load_from_pool(pool, files, preprocesses):
                        yield batch
                        loaded_count += 1
            except (EOFError, OSError) as error:
                self._disable_pool(error)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                log_fallback(f"Resizing images on the CPU: {self.device} is out of memory", error)
            for arrays in decode_on_host(slices[loaded_count:]):
                yield {key: self._upload_array(pixels) for key, pixels in arrays.items()}

        is_file_list = all(isinstance(image, str | os.PathLike) for image in images)
        fits_pool = is_file_list and decoder_pool.get_chunk_size(preprocesses) > 0
        file_count = sum(rows.stop - rows.start for rows in slices) if fits_pool else 0
        with self._acquire_pool(file_count) as pool, closing(load_batches(pool)) as batches:  # type: ignore[type-var]
            yield batches

    @contextmanager
    def _acquire_pool(self, file_count: int) -> Iterator[DecoderPool | None]:
        """Yield the running pool, or None if it is not worthwhile, has failed or is in use."""
        self._file_count += file_count
        worker_count = min(get_core_count() - 1, MAX_WORKER_COUNT)
        is_worthwhile = (
            file_count >= MIN_FILES_TO_USE_POOL
            and self._file_count >= MIN_FILES_TO_START_POOL
            and worker_count >= MIN_WORKER_COUNT
        )
        # A frozen application's `sys.executable` is the application, not an interpreter.
        is_supported = sys.platform == "linux" and not hasattr(sys, "frozen")
        is_usable = is_worthwhile and is_supported and not self._pool_failed
        if not (is_usable and self._pool_lock.acquire(blocking=False)):
            yield None
            return
        try:
            yield self._start_pool(worker_count)
        finally:
            self._pool_lock.release()

    def _start_pool(self, worker_count: int) -> DecoderPool | None:
        if self._pool is None:
            try:
                self._pool = DecoderPool(worker_count)
                self._pool.start_workers()
                self._pin_memory(self._pool.slots)
            except (OSError, RuntimeError) as error:
                self._disable_pool(error)
                return None
        return self._pool

    def _pin_memory(self, array: np.ndarray) -> None:
        """Page-lock `array` for the life of the process, so that the device reads it directly."""
        if self._stream:
            with torch.cuda.device(self.device):
                status = torch.cuda.cudart().cudaHostRegister(array.ctypes.data, array.nbytes, 0)
                if int(status):
                    # Pageable memory works too. The next kernel launch raises and clears the error.
                    with suppress(RuntimeError):
                        torch.ones(1, device=self.device)

    def _disable_pool(self, error: BaseException) -> None:
        self._pool_failed = True
        if self._pool:
            self._pool.stop_workers()
        log_fallback("Decoding images in threads: the worker processes failed", error)

    def _load_from_pool(
        self, pool: DecoderPool, batches: list[list[str]], preprocesses: Sequence[Preprocess]
    ) -> Iterator[Batch]:
        deferred = frozenset(filter(self._can_resize, preprocesses))
        chunk_size = decoder_pool.get_chunk_size(preprocesses)
        chunks = [
            [
                Chunk(files[rows], preprocesses, deferred)
                for rows in make_slices(len(files), chunk_size)
            ]
            for files in batches
        ]
        decoded = pool.decode_chunks(chunk for batch_chunks in chunks for chunk in batch_chunks)
        with closing(decoded):
            for count in map(len, chunks):
                pixels, layout = self._upload_chunks(islice(decoded, count), count)
                yield {
                    preprocess: self._unpack_images(pixels, layout[:, index], preprocess)
                    for index, preprocess in enumerate(preprocesses)
                }

    @contextmanager
    def _use_upload_stream(self) -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
        """Copy beside the models' work, on a separate stream. Copies must be blocking.

        Yields a function that marks a tensor as used by the models' stream, and returns it.
        """
        if not self._stream:
            yield lambda tensor: tensor
            return
        compute_stream = torch.cuda.current_stream(self.device)

        def record_stream(tensor: torch.Tensor) -> torch.Tensor:
            tensor.record_stream(compute_stream)
            return tensor

        with torch.cuda.stream(self._stream):
            yield record_stream

    def _upload_array(self, array: np.ndarray) -> torch.Tensor:
        try:
            with self._use_upload_stream() as record_stream:
                return record_stream(torch.from_numpy(array).to(self.device))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return torch.from_numpy(array)

    def _upload_chunks(
        self, chunks: Iterable[PackedImages], chunk_count: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Concatenate `chunks` on the device, and return their pixels and layout."""
        layouts = []
        offset = 0
        with self._use_upload_stream() as record_stream:
            capacity = chunk_count * decoder_pool.SLOT_PIXELS
            pixels = torch.empty(capacity, dtype=torch.int32, device=self.device)
            for chunk in chunks:
                pixels[offset : offset + len(chunk.pixels)].copy_(torch.from_numpy(chunk.pixels))
                layouts.append(chunk.layout + np.array([offset, 0, 0], np.int32))
                offset += len(chunk.pixels)
            layout = torch.from_numpy(np.concatenate(layouts)).to(self.device)
            return record_stream(pixels), record_stream(layout)

    def _unpack_images(
        self, pixels: torch.Tensor, layout: torch.Tensor, preprocess: Preprocess
    ) -> torch.Tensor:
        height, width = preprocess.shape
        if self._can_resize(preprocess):
            return _resize_images(pixels, layout, preprocess.shape)
        images = pixels.unfold(0, height * width, 1)[layout[:, 0]].contiguous()
        return images.view(torch.uint8).view(-1, height, width, 4)[..., :3].contiguous()

    def _can_resize(self, preprocess: Preprocess) -> bool:
        """Return whether the resize kernel implements `preprocess`, and runs correctly here."""
        if preprocess != Preprocess(preprocess.shape):
            return False
        if preprocess not in self._resizable:
            try:
                self._check_resize_kernel(preprocess)
                self._resizable[preprocess] = True
            except Exception as error:  # Triton may be missing, or lack a C compiler.
                if is_out_of_memory(error):
                    raise
                log_fallback("Resizing images on the CPU: the GPU kernel is unusable", error)
                self._resizable[preprocess] = False
        return self._resizable[preprocess]

    def _check_resize_kernel(self, preprocess: Preprocess) -> None:
        """Raise unless the kernel gives Pillow's pixels for noise that is shrunk and enlarged."""
        random = np.random.default_rng(0)
        scales = np.array([(0.4, 0.7), (1, 1), (0.8, 2.9), (1.6, 2.1), (1.3, 0.9)])
        shapes = np.ceil(scales * preprocess.shape).astype(int)
        images = [
            Image.fromarray(random.integers(0, 256, (*shape, 3), np.uint8)) for shape in shapes
        ]
        chunk = Chunk([""] * len(images), [preprocess], frozenset([preprocess]))
        slot = np.zeros(2 * shapes.prod(axis=1).sum(), np.int32)
        layout = decoder_pool.pack_images(images, chunk, slot)[:, 0]
        packed = (torch.from_numpy(array).to(self.device) for array in (slot, layout))
        actual = _resize_images(*packed, preprocess.shape).cpu().numpy()  # type: ignore[call-arg]
        if not np.array_equal(actual, [preprocess(image) for image in images]):
            raise ValueError("its pixels differ from Pillow's")


def _resize_images(
    pixels: torch.Tensor, layout: torch.Tensor, shape: tuple[int, int]
) -> torch.Tensor:
    from fastvehicle.backends.triton_kernels import resize_images

    with torch.cuda.device_of(pixels):  # Triton launches on the current device.
        return resize_images(pixels, layout, shape)


@cache
def get_image_loader(device: torch.device) -> ImageLoader:
    """Return the loader that all models on `device` share."""
    return ImageLoader(device)
