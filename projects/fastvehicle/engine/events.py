"""Training scalars without a GPU synchronization per step, and output to log.txt and TensorBoard."""

import math
import platform
import shlex
import sys
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from statistics import fmean
from typing import Any

import numpy as np
import torch

from fastvehicle.data.dataset import Dataset
from fastvehicle.evaluation.correlation import CORRELATION_SUBSETS
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.runs.results import Results
from fastvehicle.utils.constants import VERSION
from fastvehicle.utils.logging import training_logger

import fastreid
from fastreid.utils import comm
from fastreid.utils.events import EventStorage


class AsyncEventStorage(EventStorage):
    """An EventStorage that leaves CUDA scalars on the GPU until `flush` or the next read.

    Attributes:
        loss: The last total loss that was copied to the host.
        diverged_iteration: The first iteration whose loss was not finite, or None.
    """

    iter: int
    _current_prefix: str

    def __init__(self, start_iter: int = 0) -> None:
        super().__init__(start_iter)
        self._pending: list[tuple[int, str, torch.Tensor, bool]] = []
        self.loss = 0.0
        self.diverged_iteration: int | None = None

    def put_scalar(self, name: str, value: Any, smoothing_hint: bool = True) -> None:
        if isinstance(value, torch.Tensor) and value.is_cuda:
            scalar = value.detach().reshape(()).to(torch.float32, copy=True)
            self._pending.append((self.iter, self._current_prefix + name, scalar, smoothing_hint))
            return
        super().put_scalar(name, value, smoothing_hint)
        if name == "total_loss":
            self.loss = float(value)
            if self.diverged_iteration is None and not math.isfinite(self.loss):
                self.diverged_iteration = self.iter

    def put_losses(self, losses: Mapping[str, torch.Tensor]) -> None:
        """Store a step's losses and their sum, averaged over processes. Every process calls this."""
        values = torch.stack([loss.detach().reshape(()).float() for loss in losses.values()])
        if comm.get_world_size() > 1:
            torch.distributed.all_reduce(values)
            values /= comm.get_world_size()
        self.put_scalar("total_loss", values.sum())
        if len(losses) > 1:
            self.put_scalars(**dict(zip(losses, values)))

    def flush(self) -> None:
        """Copy the pending scalars to the host in one transfer, and store each at its iteration."""
        pending = self._pending
        if not pending:
            return
        self._pending = []
        values = torch.stack([tensor for _, _, tensor, _ in pending]).tolist()
        current_iteration = self.iter
        current_prefix = self._current_prefix
        self._current_prefix = ""
        for (iteration, name, _, smoothing_hint), value in zip(pending, values):
            self.iter = iteration
            self.put_scalar(name, value, smoothing_hint)
        self.iter = current_iteration
        self._current_prefix = current_prefix

    def history(self, name: str) -> Any:
        self.flush()
        return super().history(name)

    def histories(self) -> Any:
        self.flush()
        return super().histories()

    def latest(self) -> Any:
        self.flush()
        return super().latest()

    def latest_with_smoothing_hint(self, window_size: int = 20) -> Any:
        self.flush()
        return super().latest_with_smoothing_hint(window_size)


def format_scores(scores: Mapping[str, Any]) -> str:
    """Format the numeric `scores` as one line, omitting the dataset name that fast-reid may add."""
    return "  ".join(
        f"{name} {value:.2f}" for name, value in scores.items() if not isinstance(value, str | None)
    )


def log_environment(datasets: Iterable[Dataset]) -> None:
    """Log the command line, the library versions and the size of each split of `datasets`."""
    training_logger.debug(f"Command: {shlex.join(sys.argv)}")
    training_logger.debug(
        f"Versions: fastvehicle {VERSION}, fast-reid from {fastreid.__path__[0]}, torch "
        f"{torch.__version__}, timm {version('timm')}, NumPy {np.__version__}, Python "
        f"{platform.python_version()} on {platform.platform()}"
    )
    for dataset in datasets:
        for split_name, images in dataset.splits.items():
            if len(images):
                training_logger.debug(
                    f"{dataset.name} {split_name}: {len(images)} images, {len(images.identities)} "
                    f"identities, {len(set(images.cameras) - {''})} cameras"
                )


def format_epoch_summary(storage: Any, epoch: int, epoch_count: int, steps_per_epoch: int) -> str:
    """Format the mean losses and last learning rate of the zero-based `epoch` that just ended."""
    histories = storage.histories()
    first_step = epoch * steps_per_epoch
    fields = [f"Epoch {epoch + 1}/{epoch_count}:"]
    for name, history in histories.items():
        recent_entries = history.values()[-steps_per_epoch:]
        values = [value for value, step in recent_entries if step >= first_step]
        if values and ("loss" in name or name == "cls_accuracy"):
            fields.append(f"{name} {fmean(values):.4g}")
    if "lr" in histories:
        fields.append(f"lr {histories['lr'].latest():.3g}")
    return "  ".join(fields)


def record_results(results: Results, run: RunDirectory) -> None:
    """Write the rows and rank correlations of `results` to the log and to TensorBoard."""
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(run.path)) as writer:
        for row in results.rows:
            training_logger.debug(
                f"Final, {row.dataset} {row.on}, {row.model}: {format_scores(row.scores)}"
            )
            for name, value in row.scores.items():
                if value is not None:
                    writer.add_scalar(f"final/{row.dataset}/{row.on}/{row.model}/{name}", value)
        for table_name, correlation in results.correlation.items():
            for subset in CORRELATION_SUBSETS:
                mean = correlation.mean(subset)
                if not math.isnan(mean):
                    training_logger.debug(f"Rank correlation, {table_name}, {subset}: {mean:.3f}")
                    writer.add_scalar(f"final/{table_name}/rank_correlation/{subset}", mean)
