"""Turn Ctrl-C and SIGTERM into a request to stop after the current step."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class StopRequest:
    """A flag shared by the processes of one job. It reads as set once the parent process exits."""

    def __init__(self) -> None:
        # The value has no lock, since a signal could interrupt the code that holds it.
        self._flag = multiprocessing.get_context("spawn").RawValue("b")

    def set(self) -> None:
        """Ask every process to stop."""
        self._flag.value = 1

    def is_set(self) -> bool:
        """Return whether this process should stop."""
        parent = multiprocessing.parent_process()
        return bool(self._flag.value or (parent and not parent.is_alive()))


@contextmanager
def handle_stop_signals(
    shared_flag: StopRequest | None = None,
) -> Iterator[StopRequest | threading.Event]:
    """Yield a flag that SIGINT and SIGTERM set. A subsequent SIGINT raises KeyboardInterrupt."""
    stop_flag = shared_flag or threading.Event()
    has_received_signal = False

    def handle_signal(number: int, _frame: object) -> None:
        nonlocal has_received_signal
        if has_received_signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        has_received_signal = True
        stop_flag.set()

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[number] = signal.signal(number, handle_signal)
    try:
        yield stop_flag
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def ignore_signals_in_worker(_worker: int) -> None:
    """Make a loader worker ignore SIGINT, and any SIGTERM that the trainer did not send.

    Terminals and job schedulers signal every process of a job, but the trainer still needs the
    worker's batch to finish the step and save a checkpoint.
    """
    gc.freeze()  # Collecting a CUDA tensor that was inherited through fork would abort the worker.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    trainer = multiprocessing.parent_process()
    # Only sigwaitinfo reports the sender of a signal.
    if trainer is None or not hasattr(signal, "sigwaitinfo"):
        return

    def wait_for_trainer_sigterm() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != trainer.pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=wait_for_trainer_sigterm, daemon=True).start()
