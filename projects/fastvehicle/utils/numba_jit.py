"""Lazily compiled Numba kernels, and the partitioning of ranking work over threads.

Each thread packs, multiplies and counts separate tiles with a single-threaded BLAS. That keeps the
data in the core's cache, and avoids idle BLAS threads that spin while the kernels run.
"""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

from fastvehicle.utils.parallel import get_core_count, make_slices, map_in_threads

# The maximum size of a block of distances. MIN_BLOCK_ROWS takes precedence, because matrix products
# with few rows are slow.
BLOCK_BYTES = 256 << 20
MIN_BLOCK_ROWS = 192
# The maximum number of distances in one task of a thread.
TASK_VALUES = 1 << 22
_compile_lock = threading.Lock()


class jit_kernel:
    """A decorator that compiles a function to run without the GIL. It may reorder sums to vectorize.

    Numba is imported at the first call, so commands that rank nothing do not wait for it.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *arguments: Any) -> Any:
        with _compile_lock:
            module_globals = self.function.__globals__
            # Kernels call each other by name, so a module's are all replaced together.
            for name, value in list(module_globals.items()):
                if isinstance(value, jit_kernel):
                    module_globals[name] = _compile_kernel(value.function)
        return module_globals[self.function.__name__](*arguments)


def _compile_kernel(function: Callable[..., Any]) -> Any:
    import numba

    compiled = numba.njit(
        function, nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy"
    )
    with suppress(RuntimeError):  # Neither the package nor the home directory is writable.
        compiled.enable_caching()
    return compiled


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()


def map_parallel[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Apply `function` to `items` in a thread pool with single-threaded BLAS, preserving order."""
    items = list(items)
    if len(items) == 1 or get_core_count() == 1:
        return [function(item) for item in items]
    with _get_threadpool_controller().limit(limits=1, user_api="blas"):
        return list(map_in_threads(function, items))


def make_even_slices(total: int, max_size: int, count_multiple: int = 1) -> list[slice]:
    """Split `range(total)` into slices of nearly equal size, of at most `max_size`.

    The target number of slices is rounded up to a multiple of `count_multiple`.
    """
    slice_count = -(-total // max(max_size, 1))
    slice_count += -slice_count % count_multiple
    slice_size = -(-total // max(slice_count, 1))
    return make_slices(total, max(slice_size, 1))


def partition_rows(row_count: int, max_size: int) -> list[slice]:
    """Split rows into slices that balance the load over all threads, unless one slice suffices."""
    return make_even_slices(row_count, max_size, get_core_count() if row_count > max_size else 1)


def make_query_blocks(query_count: int, gallery_size: int, matrix_count: int = 1) -> list[slice]:
    """Return query slices for which `matrix_count` float32 distance matrices fit in BLOCK_BYTES."""
    row_bytes = 4 * gallery_size * matrix_count
    max_rows = max(BLOCK_BYTES // row_bytes, MIN_BLOCK_ROWS // matrix_count)
    return make_even_slices(query_count, max_rows)


def shift_slice(rows: slice, offset: int) -> slice:
    """Return `rows` with `offset` added to its start and stop."""
    return slice(rows.start + offset, rows.stop + offset)
