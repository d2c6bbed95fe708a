"""Record a model's training images by content hash, and keep their vehicles out of its tests."""

import base64
import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from fastvehicle.data.benchmark_sizes import is_official_split
from fastvehicle.data.dataset import Dataset, ImageTable
from fastvehicle.data.splitting import merge_duplicate_test_images
from fastvehicle.utils import cache
from fastvehicle.utils.errors import ScoringError, UserError, format_truncated_list
from fastvehicle.utils.image import read_image
from fastvehicle.utils.io import compute_digest
from fastvehicle.utils.logging import logger, track_progress
from fastvehicle.utils.parallel import SINGLE_PROCESS, ProcessGroup, map_in_threads

MISSING_HASHES_WARNING = (
    "This model is from release 0.1.0, and its training images cannot be found. Verify manually "
    "that it was not trained on these vehicles."
)


def _compute_fingerprint(file: str) -> bytes:
    try:
        contents = read_image(file).tobytes(), Path(file).read_bytes()
    except UserError:
        return bytes(16)
    return b"".join(hashlib.sha256(content).digest()[:8] for content in contents)


def compute_fingerprints(
    files: Sequence[str], process_group: ProcessGroup = SINGLE_PROCESS
) -> np.ndarray:
    """Return (N, 2) uint64 hashes of each image's pixels and bytes, or zeros if it is unreadable.

    The pixel hash is invariant to metadata and lossless conversion, and the byte hash to the decoder.
    """
    local_files = files[process_group.rank :: process_group.size]
    (cache_path,) = cache.get_entry_paths(local_files, ["fingerprints"])
    cache_entry = cache.read_entry(cache_path)
    if cache_entry:
        local_hashes = cache_entry[0]["hashes"]
    else:
        local_hashes = np.empty((len(local_files), 2), "<u8")
        show = bool(local_files) and process_group.rank == 0
        with track_progress("reading images", len(local_files), show=show) as advance:
            for row, fingerprint in enumerate(map_in_threads(_compute_fingerprint, local_files)):
                local_hashes[row] = np.frombuffer(fingerprint, "<u8")
                advance()
        cache.write_entry(cache_path, {"hashes": local_hashes})
    hashes = np.empty((len(files), 2), "<u8")
    for rank, rank_hashes in enumerate(process_group.all_gather(local_hashes)):
        hashes[rank :: process_group.size] = rank_hashes
    return hashes


def _encode_hashes(hashes: Iterable[np.ndarray]) -> str:
    """Return the sorted, distinct, nonzero values of the arrays `hashes` as base64."""
    unique_hashes = np.unique(np.concatenate([np.zeros(1, "<u8"), *hashes], axis=None))
    return base64.b64encode(unique_hashes[1:].tobytes()).decode()


def _decode_hashes(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<u8")


@dataclass(frozen=True)
class TrainingImageHashes:
    """The fingerprints of a model's training and validation images.

    Attributes:
        trained: The hashes of the training images, as base64.
        validated: The hashes of the validation images, as base64.
        source_digests: Digests of manifest paths, which are all that an export of 0.1.0 records.
        tuned: The model's weights or fusion weights were selected on the validation images.
        lost: The model is from release 0.1.0, and its training images could not be found.
    """

    trained: str = ""
    validated: str = ""
    source_digests: Sequence[str] = ()
    tuned: bool = False
    lost: bool = False

    def to_dict(self) -> dict[str, Any]:
        """Return the `seen` entry of checkpoints, feature files and export.json."""
        return {
            "trained": self.trained,
            "validated": self.validated,
            "places": self.source_digests,
            "tuned": self.tuned,
            "lost": self.lost,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Invert `to_dict`. Keys that earlier formats lack get their defaults."""
        return cls(
            trained=stored.get("trained", ""),
            validated=stored.get("validated", ""),
            source_digests=stored.get("places", ()),
            tuned=stored.get("tuned", False),
            lost=stored.get("lost", False),
        )

    @classmethod
    def from_files(
        cls,
        train_files: Sequence[str],
        val_files: Sequence[str],
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> "TrainingImageHashes":
        """Hash the images in `train_files` and `val_files`."""
        return cls(
            trained=_encode_hashes([compute_fingerprints(train_files, process_group)]),
            validated=_encode_hashes([compute_fingerprints(val_files, process_group)]),
        )

    @classmethod
    def union(cls, records: Iterable["TrainingImageHashes"]) -> "TrainingImageHashes":
        """Merge the hashes of several models."""
        records = list(records)
        return cls(
            trained=_encode_hashes(map(_decode_hashes, {record.trained for record in records})),
            validated=_encode_hashes(map(_decode_hashes, {record.validated for record in records})),
            source_digests=sorted(
                {digest for record in records for digest in record.source_digests}
            ),
            tuned=any(record.tuned for record in records),
            lost=any(record.lost for record in records),
        )

    def find_trained_vehicles(
        self, dataset: Dataset, images: ImageTable, process_group: ProcessGroup = SINGLE_PROCESS
    ) -> set[str]:
        """Return the vehicles that have a training image in `images`, a subset of `dataset`."""
        training_hashes = _decode_hashes(self.trained)
        vehicles = set()
        if compute_digest(os.path.realpath(dataset.source)) in self.source_digests:
            vehicles = set(dataset.train.vehicles) & set(images.vehicles)
        if len(training_hashes) and len(images):
            fingerprints = compute_fingerprints(dataset.get_files(images), process_group)
            is_trained = np.isin(fingerprints, training_hashes).any(axis=1)
            vehicles.update(images.take(np.flatnonzero(is_trained)).vehicles)
        return vehicles

    def find_tuned_vehicles(
        self, dataset: Dataset, images: ImageTable, process_group: ProcessGroup = SINGLE_PROCESS
    ) -> set[str]:
        """Return the vehicles that have a validation image in `images`, or none unless `tuned`."""
        tuning_hashes = TrainingImageHashes(trained=self.validated if self.tuned else "")
        return tuning_hashes.find_trained_vehicles(dataset, images, process_group)

    def find_leaked_vehicles(
        self, dataset: Dataset, process_group: ProcessGroup = SINGLE_PROCESS
    ) -> list[str]:
        """Return the vehicles that `dataset` holds out but the model was trained or tuned on."""
        if not (self.trained or self.source_digests):
            return []
        test = dataset.test
        held_out = dataset.val + test
        # In other datasets, each split may number its vehicles independently.
        if dataset.name == "Manifest":
            identities = held_out.identities
            held_out += dataset.train.filter(label in identities for label in dataset.train.labels)
        leaked = self.find_trained_vehicles(dataset, held_out, process_group)
        sizes = len(dataset.query), len(dataset.gallery), len(dataset.gallery.identities)
        if leaked and is_official_split(dataset.name, *sizes):
            # An image that is in both official splits of a benchmark is part of its protocol.
            official_hashes = compute_fingerprints(dataset.get_files(dataset.train), process_group)
            external_hashes = np.setdiff1d(_decode_hashes(self.trained), official_hashes.ravel())
            external = TrainingImageHashes(trained=_encode_hashes([external_hashes]))
            leaked = external.find_trained_vehicles(dataset, held_out, process_group)
        return sorted(leaked | self.find_tuned_vehicles(dataset, test, process_group))

    def exclude_trained_vehicles(
        self, dataset: Dataset, process_group: ProcessGroup = SINGLE_PROCESS
    ) -> Dataset:
        """Remove trained vehicles from the automatically generated validation and test splits.

        User-defined splits are unchanged. If a generated test split has leaked, the new one consists
        of every vehicle that the model was neither trained nor validated on.
        """
        is_main_process = process_group.rank == 0
        if self.lost and is_main_process:
            logger.warning(MISSING_HASHES_WARNING)
        if not (dataset.is_auto_split or dataset.is_auto_val):
            return dataset
        leaked = set(self.find_leaked_vehicles(dataset, process_group))
        if not leaked:
            return dataset
        if not dataset.is_auto_split:
            return replace(dataset, val=dataset.val.exclude_vehicles(leaked))
        images = dataset.images
        trained_vehicles = self.find_trained_vehicles(dataset, images, process_group)
        untrained = images.exclude_vehicles(trained_vehicles)
        val_hashes = TrainingImageHashes(trained=self.validated)
        val_vehicles = val_hashes.find_trained_vehicles(dataset, untrained, process_group)
        test = untrained.exclude_vehicles(val_vehicles)
        if not len(test):
            raise ScoringError(f"Every vehicle in {dataset.source} was trained on. Add new ones.")
        if is_main_process:
            vehicle_count = len(set(test.vehicles))
            logger.warning(
                f"{dataset.source} contains trained vehicles, so only its {vehicle_count} others "
                "are scored."
            )
        train = images.exclude_images(untrained)
        val = untrained.exclude_images(test)
        return merge_duplicate_test_images(dataset.with_test(train, test, val))


NO_TRAINING_HASHES = TrainingImageHashes()


def check_no_leakage(model_name: str, source: object, leaked_vehicles: Sequence[str]) -> None:
    """Raise ScoringError, naming `model_name` and `source`, if `leaked_vehicles` is not empty."""
    if leaked_vehicles:
        raise ScoringError(
            f"{model_name} is trained on images of {len(leaked_vehicles)} of the vehicles that "
            f"{source} holds out as new: {format_truncated_list(leaked_vehicles, 10)}. "
            "Move them to the train split, or remove them."
        )


def bind_training_hashes(
    module: object, hashes: TrainingImageHashes | None = None
) -> TrainingImageHashes:
    """Return the training hashes that are stored on `module`, after storing `hashes` if not None.

    This serves the two public functions that receive a bare module and must still reject its
    training identities: `VehicleTrainer.test` and `load_model`. Other code takes the hashes as an
    argument.
    """
    if hashes is not None:
        vars(module)["seen_images"] = hashes
    return vars(module).get("seen_images", NO_TRAINING_HASHES)
