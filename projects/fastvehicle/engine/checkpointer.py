"""Checkpoints in fast-reid's format, extended with the hashes of the training images."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from fastvehicle.config.loading import load_config
from fastvehicle.data.catalog import open_dataset
from fastvehicle.data.leakage import NO_TRAINING_HASHES, TrainingImageHashes
from fastvehicle.engine.datamodule import DataModule
from fastvehicle.modeling.weights import load_weights, read_checkpoint, write_checkpoint
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.utils.errors import ConfigError, DatasetError, FileError, UnknownNameError
from fastvehicle.utils.io import FORMAT_VERSION, PathLike

from fastreid.utils.checkpoint import Checkpointer


def read_training_hashes(
    path: PathLike, content: dict[str, Any] | None = None
) -> TrainingImageHashes:
    """Return the hashes of the images that the weights file `path` was trained on.

    `content` is the file's checkpoint, if the caller has already read it.
    """
    content = content or read_checkpoint(path)
    if "seen" in content:
        return TrainingImageHashes.from_dict(content["seen"])
    run = RunDirectory(Path(path).parent)
    training = run.training
    if not training:
        return TrainingImageHashes.from_dict({})
    # Release 0.1.0 stored no hashes, so they are computed from its images, if those still exist.
    run_hashes = _recompute_training_hashes(run, training.data_digest)
    if not run_hashes.trained:
        run_hashes = TrainingImageHashes(lost=True)
    initial_weights = Path(training.initial_weights)
    inherited_hashes = NO_TRAINING_HASHES
    if initial_weights.is_file() and not initial_weights.parent.samefile(run.path):
        inherited_hashes = read_training_hashes(initial_weights)
    return TrainingImageHashes.union([run_hashes, inherited_hashes])


def _recompute_training_hashes(run: RunDirectory, data_digest: str) -> TrainingImageHashes:
    """Hash the training images of `run`. The result is empty if its dataset is missing or changed."""
    with suppress(ConfigError, DatasetError, FileError, UnknownNameError):
        if run.split.exists():
            dataset = open_dataset(run.split)
            train_files = dataset.get_files(dataset.train)
            return TrainingImageHashes.from_files(train_files, dataset.get_files(dataset.val))
        cfg = load_config(run.config, for_inference=True)
        data = DataModule(cfg)
        if data.digest == data_digest:
            return data.compute_training_hashes(cfg)
    return NO_TRAINING_HASHES


def load_weights_and_hashes(
    network: nn.Module, path: PathLike, fine_tune: bool = False
) -> TrainingImageHashes:
    """Load a weights file into `network`, and return the hashes of its training images."""
    return read_training_hashes(path, load_weights(network, path, fine_tune))


class RunCheckpointer(Checkpointer):
    """Writes checkpoints atomically, and deletes the older ones.

    `get_training_hashes` returns the hashes of the training images, which every file includes.
    """

    def __init__(
        self,
        model: nn.Module,
        save_dir: str,
        get_training_hashes: Callable[[], TrainingImageHashes],
        **kwargs: Any,
    ) -> None:
        super().__init__(model, save_dir, **kwargs)
        self._get_training_hashes = get_training_hashes

    def save(self, name: str, **kwargs: Any) -> None:
        """Write `name`.pth to the run directory, with `kwargs` as additional entries."""
        if not self.save_to_disk:
            return
        run = RunDirectory(self.save_dir)
        training_hashes = self._get_training_hashes().to_dict()
        content = {
            "format": FORMAT_VERSION,
            "model": self.model.state_dict(),
            "seen": training_hashes,
            **kwargs,
        }
        # The final and best weights omit the optimizer state, which is twice their size.
        if name not in (run.weights.stem, run.best_weights.stem):
            for key, checkpointable in self.checkpointables.items():
                content[key] = checkpointable.state_dict()
        write_checkpoint(run.path / f"{name}.pth", content)
        run.prune_checkpoints()
