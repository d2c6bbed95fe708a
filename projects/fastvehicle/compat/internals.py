"""Access to fast-reid's private names and global state."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fastvehicle.utils.parallel import ProcessGroup

from fastreid.utils import comm, events


def get_registry_entries(registry: Any) -> Mapping[str, Any]:
    """Return the entries of one of fast-reid's registries, by name."""
    return registry._obj_map


def get_registered_datasets() -> Mapping[str, Any]:
    """Return the dataset classes in fast-reid's registry, by name."""
    from fastreid.data.datasets import DATASET_REGISTRY  # Patches import this module before it.

    return get_registry_entries(DATASET_REGISTRY)


def get_process_group() -> ProcessGroup:
    """Return the processes of this distributed job, or this process alone."""
    return ProcessGroup(comm.get_rank(), comm.get_world_size(), comm.gather, comm.all_gather)


def get_event_storage() -> Any:
    """Return the event storage of the running training, or None."""
    return next(reversed(events._CURRENT_STORAGE_STACK), None)


def get_next_batch(trainer: Any) -> dict[str, Any]:
    """Return the next batch of a DefaultTrainer's loader."""
    return next(trainer._trainer._data_loader_iter)


def restart_batches(trainer: Any) -> None:
    """Replace a DefaultTrainer's loader iterator, which discards its prefetched batches."""
    trainer._trainer._data_loader_iter = iter(trainer.data_loader)


def force_write(writer: Any, iteration: int) -> None:
    """Make `writer` write, even if it has written at `iteration` before."""
    writer._last_write = min(getattr(writer, "_last_write", -1), iteration - 1)
    writer.write()


@contextmanager
def redirect_log(file: Path) -> Iterator[None]:
    """Send fast-reid's log to a file, which leaves the terminal to progress and results."""
    logger = logging.getLogger("fastreid")
    handler: logging.Handler = logging.NullHandler()
    if comm.is_main_process():
        handler = logging.FileHandler(file, encoding="utf-8", delay=True)
    handler.setFormatter(logging.Formatter("[%(asctime)s] %(message)s", "%Y-%m-%d %H:%M:%S"))
    previous_level = logger.level
    previous_handlers = logger.handlers
    logger.handlers = [h for h in previous_handlers if type(h) is not logging.StreamHandler]
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers = previous_handlers
        logger.setLevel(previous_level)
        handler.close()


def replay_schedule(trainer: Any, step_count: int) -> None:
    """Advance fast-reid's learning-rate hook through `step_count` completed steps.

    Replaying, instead of loading the scheduler's state, lets a resumed run change its rate.
    """
    from fastreid.engine.hooks import LRScheduler  # Slow, and only training needs it.

    hook = LRScheduler(trainer.optimizer, trainer.scheduler)
    hook.trainer = trainer
    with events.EventStorage() as trainer.storage, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        for trainer.iter in range(step_count):
            trainer.epoch, epoch_step = divmod(trainer.iter, trainer.iters_per_epoch)
            if trainer.iter < trainer.warmup_iters or "step_sched" in trainer.scheduler:
                hook.before_step()
                hook.after_step()
            if epoch_step + 1 == trainer.iters_per_epoch:
                trainer.iter += 1  # fast-reid has counted the last step by the end of an epoch.
                hook.after_epoch()
