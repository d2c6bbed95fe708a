"""A run directory's layout, locks and state, and the model and training metadata that it stores."""

import itertools
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from fastvehicle.ranking.fusion import Fusion
from fastvehicle.ranking.projection import LinearProjection
from fastvehicle.runs.migration import (
    LEGACY_SPEC_FILE,
    is_legacy_run_finished,
    read_legacy_spec,
    upgrade_training,
)
from fastvehicle.utils.errors import UserError
from fastvehicle.utils.io import (
    PathLike,
    compute_file_digest,
    read_json,
    remove_partial_files,
    write_json,
    write_text,
)

MAX_STEP_CHECKPOINTS = 2


@dataclass(frozen=True)
class ModelSpec:
    """The definition of a model: its networks, fusion weights, projection and preprocessing.

    Attributes:
        networks: The networks' directories, relative to the run's.
        fusion: The fusion weights. A single network needs none.
        projection: The projection that is applied to the fused features, if any.
        settings: The config keys that affect the features. They override the run's config file.
        digest: Identifies the model. Feature files, result rows and indexes store it.
    """

    networks: Sequence[str] = (".",)
    fusion: Fusion | None = None
    projection: LinearProjection | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    digest: str = ""

    def to_dict(self) -> dict[str, Any]:
        """Return the entries of model.json. The projection is stored in a separate file."""
        return {
            "networks": self.networks,
            "fusion": self.fusion.to_dict() if self.fusion else None,
            "settings": self.settings,
            "digest": self.digest,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any], projection: LinearProjection | None) -> Self:
        """Invert `to_dict`."""
        return cls(
            networks=stored["networks"],
            fusion=Fusion.from_dict(stored["fusion"]) if stored["fusion"] else None,
            projection=projection,
            settings=stored["settings"],
            digest=stored["digest"],
        )


@dataclass(frozen=True)
class TrainingMetadata:
    """The initial state of one network's training, which a resumed run must match.

    Attributes:
        data_digest: A digest of the listed images and labels.
        initial_weights: The weights that training started from.
        settings: The config keys and their values.
        retained_identities: For each dataset, the identities that were not held out because the
            initial weights had been trained on them.
        code_digest: A digest of any custom components.
    """

    data_digest: str
    initial_weights: str
    settings: Mapping[str, Any]
    retained_identities: Mapping[str, Sequence[str]] = field(default_factory=dict)
    code_digest: str = ""

    def to_dict(self) -> dict[str, Any]:
        """Return the entries of training.json."""
        return {
            "data": self.data_digest,
            "started_from": self.initial_weights,
            "settings": self.settings,
            "kept": self.retained_identities,
            "seals": True,  # The run is not finished until it has a model.json.
            "code": self.code_digest,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Invert `to_dict`."""
        return cls(
            data_digest=stored["data"],
            initial_weights=stored["started_from"],
            settings=stored["settings"],
            retained_identities=stored["kept"],
            code_digest=stored["code"],
        )


class RunDirectory:
    """A directory that training or scoring writes to. No other class defines its file names.

    A run is finished once `finalize` has written model.json, and its model is then immutable.
    Directories of fast-reid and of release 0.1.0 lack that file, and migration.py derives their spec.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.split = self.path / "split.csv"
        self.log = self.path / "log.txt"
        self.metrics = self.path / "metrics.json"
        self.results = self.path / "results.json"
        self.per_query_file = self.path / "outcomes.npz"
        self.weights = self.path / "model_final.pth"
        self.report = self.path / "report.html"
        self.best_weights = self.path / "best_so_far.pth"
        self.probe = self.path / "probe.json"
        self._spec_file = self.path / "model.json"
        self._projection_file = self.path / "compression.npz"
        self._training_file = self.path / "training.json"
        self._legacy_spec_file = self.path / LEGACY_SPEC_FILE

    def __truediv__(self, network: str) -> "RunDirectory":
        return RunDirectory(self.path / network)

    @property
    def name(self) -> str:
        """The name in rows and messages. A numbered subdirectory's includes that of its run."""
        path = self.path.resolve()
        component_count = 3 if path.parent.name in ("earlier", "evaluations") else 1
        return "/".join(path.parts[-component_count:])

    @property
    def training(self) -> TrainingMetadata | None:
        """The training metadata of this directory's network. None if fastvehicle did not train it."""
        if not self._training_file.exists():
            return None
        return TrainingMetadata.from_dict(upgrade_training(read_json(self._training_file)))

    @property
    def networks(self) -> list["RunDirectory"]:
        """The subdirectories of this run's networks that have started training."""
        if not self.config.exists():
            return []
        training_files = sorted(self.path.glob(f"*/{self._training_file.name}"))
        return [RunDirectory(file.parent) for file in training_files]

    @property
    def is_native_run(self) -> bool:
        """Whether fastvehicle's trainer wrote this directory, and not fast-reid's."""
        files = (self._spec_file, self._legacy_spec_file, self._training_file)
        return any(file.exists() for file in files)

    @property
    def has_network(self) -> bool:
        """Whether either trainer has saved weights directly in this directory."""
        return any(self.path.glob("model_*.pth"))

    @property
    def has_weights(self) -> bool:
        """Whether this directory contains a model, finished or not, and not only results."""
        return self._spec_file.exists() or any(run.has_network for run in (self, *self.networks))

    @property
    def is_finished(self) -> bool:
        """Whether this directory contains a complete model."""
        if self._spec_file.exists() or (self.weights.exists() and not self.training):
            return self.config.exists()
        return is_legacy_run_finished(self.path)

    @property
    def settings(self) -> dict[str, Any]:
        """The finished model's `ModelSpec.settings`, without reading its projection."""
        return self._read_spec_dict()["settings"]

    @property
    def checkpoints(self) -> list[Path]:
        """The step checkpoints of an unfinished network, oldest first."""
        return sorted(self.path.glob(f"model_step_{'[0-9]' * 9}.pth"))

    def get_step_checkpoint_path(self, step: int) -> Path:
        """Return the path of the temporary checkpoint after `step` steps."""
        return self.path / f"model_step_{step:09d}.pth"

    def get_epoch_checkpoint_path(self, epoch: int) -> Path:
        """Return the path of a permanent checkpoint, with fast-reid's name and 0-based `epoch`."""
        return self.path / f"model_{epoch:04d}.pth"

    def prune_checkpoints(self) -> None:
        """Point fast-reid's `last_checkpoint` at the newest weights, and delete obsolete ones."""
        checkpoints = self.checkpoints
        if self.weights.exists():
            newest = self.weights
            obsolete = [*checkpoints, self.best_weights]
        else:
            newest = checkpoints[-1]
            obsolete = checkpoints[:-MAX_STEP_CHECKPOINTS]
        write_text(self.path / "last_checkpoint", newest.name)
        for file in obsolete:
            file.unlink(missing_ok=True)

    def write_training_metadata(self, training: TrainingMetadata) -> None:
        """Write training.json, and delete any previous probe.json."""
        self.probe.unlink(missing_ok=True)
        write_json(self._training_file, training.to_dict())

    @contextmanager
    def lock_for_writing(self) -> Iterator[None]:
        """Exclude other trainers, without waiting. The OS releases the lock if this process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path.resolve() / ".lock", is_singleton=True).acquire(timeout=0)
        except Timeout:
            raise UserError(f"Another process is writing to {self.path}. Wait for it.") from None
        with lock:
            remove_partial_files(self.path)
            yield

    def check_not_locked(self, networks: bool = False) -> None:
        """Raise if another process is training here, or with `networks` in a subdirectory."""
        lock_files = list(self.path.glob(".lock"))
        if networks and self.config.exists():
            lock_files.extend(self.path.glob("*/.lock"))
        for lock_file in lock_files:
            with RunDirectory(lock_file.parent).lock_for_writing():
                pass

    def make_results_lock(self) -> FileLock:
        """Return the blocking lock for finalizing and scoring.

        Networks that train in separate processes may finish simultaneously.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        return FileLock(self.path.resolve() / ".results.lock", is_singleton=True)

    def read_spec(self, verify: bool = False) -> ModelSpec:
        """Read the finished model's spec. With `verify`, check its files against their digests."""
        stored = self._read_spec_dict()
        if verify:
            for name, expected_digest in stored.get("files", {}).items():
                file = self.path / name
                if not file.exists() or compute_file_digest(file) != expected_digest:
                    raise UserError(
                        f"{file} is not the file that this run finished with. Restore it."
                    )
        projection = None
        if self._projection_file.exists():
            projection = LinearProjection.load(self._projection_file)
        return ModelSpec.from_dict(stored, projection)

    def _read_spec_dict(self) -> dict[str, Any]:
        """Return the entries of model.json. Raise if the run is not finished."""
        if not self.is_finished:
            if self.has_weights and self.config.exists():
                raise UserError(f"{self.path} is not finished yet: finish it with --resume.")
            missing = self.weights if self.config.exists() else self.config
            raise UserError(f"{self.path} is not a run or an export: it has no {missing.name}.")
        if self._spec_file.exists():
            return read_json(self._spec_file)
        return read_legacy_spec(self.path)

    def finalize(self, spec: ModelSpec, config_text: str) -> None:
        """Write the config file and `spec`. The last write, of model.json, finishes the run.

        A previously finished model moves to `earlier/`, where it still loads.
        """
        previous_spec = self.read_spec() if self.is_finished else None
        archive = RunDirectory(self.get_next_numbered_path("earlier"))
        if previous_spec is not None:
            networks = [f"../../{name}" for name in previous_spec.networks]
            archived_spec = replace(previous_spec, networks=networks)
            archive.finalize(archived_spec, self.config.read_text("utf-8"))
        for file in (self._spec_file, self._legacy_spec_file, self._projection_file):
            file.unlink(missing_ok=True)
        self.archive_results(self.list_feature_files().values(), archive.path)
        write_text(self.config, config_text)

        model_files = [(self / name).weights for name in spec.networks]
        if spec.projection:
            spec.projection.save(self._projection_file)
            model_files.append(self._projection_file)
        digests = {}
        for file in model_files:
            relative_path = Path(os.path.relpath(file, self.path)).as_posix()
            digests[relative_path] = compute_file_digest(file)
        write_json(self._spec_file, {**spec.to_dict(), "files": digests})

    def find_archived_model(self, digest: str) -> Path | None:
        """Return the directory in `earlier/` of the model with `digest`, or None."""
        for spec_file in self.path.glob(f"earlier/*/{self._spec_file.name}"):
            if read_json(spec_file)["digest"] == digest:
                return spec_file.parent
        return None

    def get_features_path(self, dataset: str) -> Path:
        """Return the path of the model's feature file for `dataset`."""
        return self.path / f"features_{dataset}.npz"

    def list_feature_files(self) -> dict[str, Path]:
        """Return the existing feature files, by dataset name."""
        files = sorted(self.path.glob(self.get_features_path("*").name))
        return {file.stem.partition("_")[2]: file for file in files}

    def get_next_numbered_path(self, name: str) -> Path:
        """Return the first subdirectory `name/N` that does not exist yet."""
        candidates = (self.path / name / str(number) for number in itertools.count(1))
        return next(candidate for candidate in candidates if not candidate.exists())

    def archive_results(
        self, feature_files: Iterable[Path], destination: Path | None = None
    ) -> None:
        """Move the results and `feature_files` to `destination`, by default a new `earlier/N`."""
        destination = destination or self.get_next_numbered_path("earlier")
        for file in (*feature_files, self.per_query_file, self.report, self.results):
            if file.exists():
                destination.mkdir(parents=True, exist_ok=True)
                shutil.move(file, destination)
