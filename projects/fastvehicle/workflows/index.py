"""An index together with its model: add images, calibrate and search."""

import os
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastvehicle.data.catalog import open_dataset
from fastvehicle.data.dataset import NO_IMAGES, Dataset, ImageTable
from fastvehicle.data.labels import TimeLike
from fastvehicle.data.leakage import MISSING_HASHES_WARNING, check_no_leakage
from fastvehicle.engine.model_factory import TIMM_PREFIX, load_model
from fastvehicle.index import calibration
from fastvehicle.index.calibration import subsample_images
from fastvehicle.index.records import (
    IndexRecord,
    Labels,
    Removal,
    Sources,
    attach_file_signature,
    convert_to_path_list,
    list_records,
    require_nonempty_path,
)
from fastvehicle.index.search import Filters, Match
from fastvehicle.index.store import IndexStorage
from fastvehicle.inference.model import (
    Model,
    Outputs,
    convert_to_image_list,
    run_models,
    run_models_with_cache,
)
from fastvehicle.ranking.kernels.dispatch import validate_device
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.utils.errors import UserError, format_truncated_list
from fastvehicle.utils.image import ImageLike, read_image
from fastvehicle.utils.io import OptionalPath, PathLike
from fastvehicle.utils.logging import logger

LabelFilter = str | int | Sequence[str | int] | None
# For fewer images, a progress bar would take longer than the extraction.
_MIN_IMAGES_FOR_PROGRESS = 32


def _convert_to_strings(values: LabelFilter) -> list[str]:
    if isinstance(values, Iterable) and not isinstance(values, str):
        return list(map(str, values))
    return [] if values is None else [str(values)]


def _load_recorded_model(source: str, remedy: str, device: str | None) -> Model:
    """Load a model from a path in the index's metadata. `remedy` is shown if that fails."""
    try:
        return load_model(source, device=device)
    except UserError as error:
        raise UserError(
            f"{error} The index was built with it. If it has moved, {remedy}."
        ) from None


def _attach_predictions(
    records: list[IndexRecord], model: Model, outputs: Outputs
) -> list[IndexRecord]:
    """Return `records` with the most probable class of each attribute that `model` predicts."""
    predictions = {
        attribute: [classes[index] for index in outputs[f"{attribute}_prob"].argmax(axis=1)]
        for attribute, classes in model.card.classes.items()
    }
    if not predictions:
        return records
    updated_records = []
    for row, record in enumerate(records):
        labels = {attribute: values[row] for attribute, values in predictions.items()}
        updated_records.append(replace(record, predicted=Labels.from_dict(labels)))
    return updated_records


def _select_validation_images(model: Model, dataset: Dataset) -> ImageTable:
    """Return the labeled images of the identities that `model` was not trained on."""
    training_hashes = model.card.seen
    images = dataset.images
    if training_hashes.lost:
        logger.warning(MISSING_HASHES_WARNING)
    if dataset.is_auto_split:
        trained_vehicles = training_hashes.find_trained_vehicles(dataset, images)
        tuned_vehicles = training_hashes.find_tuned_vehicles(dataset, images)
        images = images.exclude_vehicles(trained_vehicles | tuned_vehicles)
    else:
        images = dataset.val
        validation_dataset = replace(dataset, query=NO_IMAGES, gallery=NO_IMAGES)
        leaked_vehicles = training_hashes.find_leaked_vehicles(validation_dataset)
        check_no_leakage(model.source, dataset.source, leaked_vehicles)
    images = images.filter(map(bool, images.labels))
    if not len(images):
        raise UserError(
            f"{dataset.source} has no validation identities. Add a val split, or pass a "
            "manifest or directory of vehicles that the model was not trained on."
        )
    return images


class Index:
    """A searchable gallery on disk, together with its model. `open_index` returns one.

    Any number of threads and processes may search and modify it concurrently.

    Args:
        directory: The index's directory.
        model: Its model, to create a new index or if the model has moved.
        attributes: A model that predicts the colors and types of added images.
        device: Where models that are not loaded yet run: "cpu", "cuda" or "cuda:N". The default is
            a GPU if there is one. The index itself is searched on the CPU.

    Example:
        >>> len(fastvehicle.open_index("gallery"))
        93
    """

    def __init__(
        self,
        directory: PathLike,
        model: PathLike | Model | None = None,
        attributes: OptionalPath = None,
        device: str | None = None,
    ) -> None:
        self._device = validate_device(device)
        self.store = IndexStorage(Path(require_nonempty_path(directory)))
        self._model_argument = model
        self._attribute_model_path = attributes
        self._model: Model | None = None
        self._attribute_models: dict[PathLike, Model] = {}
        self._model_lock = threading.Lock()
        if model is None:
            len(self)  # Raises if the directory holds no index.

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (
            self.store.directory,
            self._model_argument,
            self._attribute_model_path,
            self._device,
        )

    def __len__(self) -> int:
        return self.store.metadata.image_count

    @property
    def model(self) -> Model:
        """The model passed to the constructor, or else the model that built the index."""
        if self._model is None:
            with self._model_lock:
                self._model = self._model or self._load_model()
        return self._model

    def _load_model(self) -> Model:
        if isinstance(self._model_argument, Model):
            return self._model_argument
        if self._model_argument:
            model = load_model(self._model_argument, device=self._device)
        else:
            metadata = self.store.metadata
            archived_path = RunDirectory(metadata.model_path).find_archived_model(metadata.digest)
            source = str(archived_path or metadata.model_path)
            remedy = "name it with --model, or in open_index"
            model = _load_recorded_model(source, remedy, self._device)
        # Before 0.2.0 every timm model resized bicubically. An index built then keeps doing so.
        is_timm_model = model.source.startswith(TIMM_PREFIX)
        if is_timm_model and model.card.preprocess.interpolation != "bicubic":
            metadata, _ = self.store.read_signatures([])
            if metadata.digest not in ("", model.card.digest):
                bicubic_model = load_model(f"{model.source}@bicubic", device=self._device)
                return bicubic_model if bicubic_model.card.digest == metadata.digest else model
        return model

    def _get_verified_model(self) -> Model:
        """Return `model`, after checking that it is the model that built the index."""
        model = self.model
        self.store.metadata.require_model(model.card.digest, model.source, self.store.directory)
        return model

    def _get_attribute_model(self, source: PathLike) -> Model:
        if source not in self._attribute_models:
            if source == self._attribute_model_path:
                model = load_model(source, device=self._device)
            else:
                model = _load_recorded_model(str(source), "name it with --attributes", self._device)
            if not model.card.classes:
                raise UserError(f"{model.source} is not an attribute model.")
            self._attribute_models[source] = model
        return self._attribute_models[source]

    def add(self, sources: Sources) -> dict[str, int]:
        """Add images, or none if any is unreadable. Returns the added, updated and unchanged counts.

        Args:
            sources: Image files, directories or manifests. A manifest's labels replace those in
                the index. A directory's only fill in missing labels.

        Example:
            >>> fastvehicle.open_index("more", "logs/a").add("photos/v0001")
            {'added': 3, 'updated': 0, 'unchanged': 0}
        """
        records = [attach_file_signature(record) for record in list_records(sources)]
        counts = self._add_records(records)
        self._restore_missing_vectors()
        return counts

    def _add_records(self, records: list[IndexRecord]) -> dict[str, int]:
        """Extract features and store them. The write lock is acquired only after the extraction."""
        model = self.model
        metadata, signatures = self.store.read_signatures([record.path for record in records])
        metadata.require_model(model.card.digest, model.source, self.store.directory)
        stale_records = []
        current_records = []
        for record, signature in zip(records, signatures):
            if self._attribute_model_path or record.signature != signature:
                stale_records.append(record)
            else:
                current_records.append(record)
        if stale_records:
            models = [model]
            attribute_model_path = self._attribute_model_path or metadata.attribute_model_path
            if attribute_model_path:
                models.append(self._get_attribute_model(attribute_model_path))
            paths = [record.path for record in stale_records]
            show_progress = len(paths) >= _MIN_IMAGES_FOR_PROGRESS
            results = run_models(models, paths, show_progress=show_progress)
            stale_records = _attach_predictions(stale_records, models[-1], results[-1].outputs)
        with self.store.begin_write() as writer:
            writer.use_model(model.card.digest, model.source, model.card.metric)
            writer.relabel(current_records)
            if stale_records:
                writer.add(stale_records, results[0].outputs["features"])
                if self._attribute_model_path:
                    writer.update_metadata(attribute_model_path=models[-1].source)
        return dict(writer.counts)

    def _restore_missing_vectors(self) -> None:
        """Extract the vectors that release 0.1.0 failed to store, and remove unreadable images."""
        records = []
        unreadable_paths = []
        for path in self.store.list_images_without_vectors():
            try:
                read_image(path)
                records.append(attach_file_signature(IndexRecord(path)))
            except UserError:
                unreadable_paths.append(path)
        if unreadable_paths:
            with self.store.begin_write() as writer:
                writer.remove(unreadable_paths)
            logger.warning(
                f"Removed {format_truncated_list(unreadable_paths)}: the index has no vectors for "
                "these images, and their files cannot be read."
            )
        if records:
            directory = self.store.directory
            try:
                self._add_records(records)
                logger.info(
                    f"Restored the missing vectors of {len(records)} images in {directory}."
                )
            except UserError as error:  # The requested change is already committed.
                logger.warning(
                    f"Cannot restore the missing vectors of {len(records)} images in {directory}. "
                    f"{error}"
                )

    def remove(self, sources: Sources) -> int:
        """Remove images, and return their number. Their files need not exist.

        Args:
            sources: Image files, manifests, or directories, as passed to `add`. For a directory
                without a manifest, every image below it is removed, also through symbolic links.

        Example:
            >>> index = fastvehicle.open_index("fewer", "logs/a")
            >>> index.add("photos")["added"], index.remove("photos/v0001")
            (93, 3)
        """
        removals = [Removal.from_source(source) for source in convert_to_path_list(sources)]
        len(self)  # Raises if there is no index, which a write transaction would create.
        with self.store.begin_write() as writer:
            paths_by_source = {
                removal.source: writer.resolve_removal(removal) for removal in removals
            }
            unmatched = [source for source, paths in paths_by_source.items() if not paths]
            message = f"{self.store.directory} holds none of {format_truncated_list(unmatched)}."
            missing = [source for source in unmatched if not os.path.lexists(source)]
            if missing:
                message += (
                    f" {missing[0]} does not exist: if it was a manifest, name its images instead."
                )
            if unmatched and len(unmatched) == len(paths_by_source):
                raise UserError(message)
            removed_count = writer.delete_rows(set().union(*paths_by_source.values()))
        if unmatched:
            logger.warning(message)
        self._restore_missing_vectors()
        return removed_count

    def search(
        self,
        images: Iterable[ImageLike] | ImageLike,
        top: int = 10,
        *,
        same_vehicle: bool = False,
        camera: LabelFilter = (),
        color: LabelFilter = (),
        type: LabelFilter = (),
        since: TimeLike | None = None,
        until: TimeLike | None = None,
        per_track: bool = False,
    ) -> list[list[Match]]:
        """Return a list of the nearest indexed images for each query, nearest first.

        Args:
            images: One query or several: paths, PIL images or uint8 RGB arrays.
            top: How many images to return for each query.
            same_vehicle: The images show one vehicle, and form one query.
            camera: Search only among images from this camera, or these.
            color: Search only among images of this color, or these.
            type: Search only among images of this type, or these.
            since: Search only among images of this time or later: seconds, ISO 8601 text or a
                datetime. It names a time zone if the images' times do, and only then.
            until: Search only among images of this time or earlier.
            per_track: Return only the nearest image of each track.

        Example:
            >>> (matches,) = fastvehicle.open_index("gallery").search("car.jpg", top=3)
            >>> len(matches), matches[0].distance <= matches[1].distance
            (3, True)
        """
        filters = Filters(
            camera=_convert_to_strings(camera),
            color=_convert_to_strings(color),
            type=_convert_to_strings(type),
            since=since,
            until=until,
        )
        features = self._get_verified_model().embed(convert_to_image_list(images))
        return self.store.search(features, top, filters, same_vehicle, per_track)

    def calibrate(
        self, data: PathLike, false_match_rate: float = 0.05, gallery_size: int | None = None
    ) -> calibration.Threshold:
        """Set the distance below which a search counts as a match, and return it with its rates.

        Args:
            data: A manifest with a `val` split, which must hold no vehicle that the model was
                trained on. Or a manifest or directory without splits, from which those are excluded.
            false_match_rate: The fraction of searches for an absent vehicle that may find a match.
            gallery_size: Allow for growth to this many images, with the current number of frames
                per pass. If the gallery exceeds either count, `Match.accepted` is None.

        Example:
            >>> index = fastvehicle.open_index("small", "logs/a")
            >>> _ = index.add("photos/v0001")
            >>> index.calibrate("validation.csv", false_match_rate=0.2).identities
            40
        """
        if gallery_size is not None and gallery_size < 0:
            raise UserError(f"`gallery_size` must be non-negative, got {gallery_size}.")
        model = self._get_verified_model()
        dataset = open_dataset(require_nonempty_path(data))
        images = subsample_images(_select_validation_images(model, dataset), calibration.MAX_IMAGES)
        (result,) = run_models_with_cache([model], dataset.get_files(images))

        def get_gallery_stats(radius: float) -> calibration.NearDuplicateStats:
            return self.store.read_snapshot(
                lambda snapshot: snapshot.sample_near_duplicates(radius)
            )

        threshold = calibration.calibrate_threshold(
            result.outputs["features"],
            images,
            model.card.metric,
            false_match_rate,
            max(gallery_size or 0, len(self)),
            get_gallery_stats,
        )
        threshold = self.store.set_threshold(threshold)
        self._restore_missing_vectors()
        return threshold


def open_index(
    folder: PathLike, model: PathLike | Model | None = None, *, device: str | None = None
) -> Index:
    """Open a searchable gallery, or create one.

    Args:
        folder: The index's directory.
        model: A loaded model, or whatever `load_model` takes. Pass it to create a new index, or if
            the index's model has moved.
        device: Where models that are not loaded yet run: "cpu", "cuda" or "cuda:N". The default is
            a GPU if there is one. The index itself is searched on the CPU.

    Example:
        >>> index = fastvehicle.open_index("new_gallery", "logs/a")
        >>> _ = index.add("photos")
        >>> index.search("photos/v0002/cam1.jpg", top=1)[0][0].identity
        'v0002'
    """
    return Index(folder, model, device=device)
