"""Process groups, a bounded thread map and a read-write lock."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

from joblib import cpu_count

_count_usable_cores = cache(cpu_count)


@dataclass(frozen=True)
class ProcessGroup:
    """The processes of a distributed job, and their collective operations.

    `gather` returns the list of every rank's value on rank 0, and `all_gather` on every rank.
    """

    rank: int = 0
    size: int = 1
    gather: Callable[[object], list] = lambda value: [value]
    all_gather: Callable[[object], list] = lambda value: [value]


SINGLE_PROCESS = ProcessGroup()


def get_core_count(apply_thread_limit: bool = True) -> int:
    """Return the number of usable cores, within the container's CPU quota.

    With `apply_thread_limit`, the count is capped at OMP_NUM_THREADS, or at 64 if that is unset.
    """
    if not apply_thread_limit:
        return _count_usable_cores()
    limit = os.environ.get("OMP_NUM_THREADS", "")
    local_process_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    # torchrun sets OMP_NUM_THREADS=1 by default, regardless of the core count.
    if limit == "1" and local_process_count > 1:
        limit = str(_count_usable_cores() // local_process_count)
    return max(1, min(_count_usable_cores(), int(limit) if limit.isdigit() else 64))


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], worker_count: int = 0
) -> Iterator[R]:
    """Yield `function(item)` in order, prefetching at most 2 * `worker_count` to bound memory."""
    worker_count = worker_count or get_core_count()
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(worker_count) as pool:
        try:
            for item in items:
                pending.append(pool.submit(function, item))
                if len(pending) > 2 * worker_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def make_slices(total: int, size: int) -> list[slice]:
    """Split `range(total)` into consecutive slices of at most `size`."""
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]


class ReadWriteLock:
    """A non-reentrant lock that prefers writers. `acquire`, `release` and `with` are exclusive."""

    def __init__(self) -> None:
        self._write_lock = threading.Lock()
        self._reader_released = threading.Condition()
        self._reader_count = 0

    @contextmanager
    def read_lock(self) -> Iterator[None]:
        """Hold the lock in shared mode, concurrently with other readers."""
        with self._write_lock, self._reader_released:
            self._reader_count += 1
        try:
            yield
        finally:
            with self._reader_released:
                self._reader_count -= 1
                self._reader_released.notify()

    def acquire(self) -> None:
        """Block new readers, and wait until the active readers have released the lock."""
        self._write_lock.acquire()
        try:
            with self._reader_released:
                self._reader_released.wait_for(lambda: not self._reader_count)
        except BaseException:
            self.release()
            raise

    def release(self, *_: object) -> None:
        """Release the exclusive lock."""
        self._write_lock.release()

    def register_fork_handlers(self, prepare: Callable[[], None] = lambda: None) -> "ReadWriteLock":
        """Hold the lock exclusively during every fork, and call `prepare` under it. Returns self."""

        def before_fork() -> None:
            self.acquire()
            prepare()

        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=before_fork, after_in_parent=self.release, after_in_child=self.release
            )
        return self

    __enter__ = acquire
    __exit__ = release
