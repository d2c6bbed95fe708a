"""Crash-safe storage for an index, which threads and processes read and write concurrently.

A change is one SQLite transaction, which includes its vectors. Each process keeps the faiss file in
memory, and adds any new vectors to that copy before a search.
"""

import os
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from sqlite3 import Connection
from typing import Any

import numpy as np

from fastvehicle.data.dataset import ImageTable, describe_mixed_tracks
from fastvehicle.data.labels import (
    find_junk_labels,
    normalize_camera,
    normalize_identity,
    parse_time,
)
from fastvehicle.index import compaction
from fastvehicle.index.calibration import Threshold, count_groups
from fastvehicle.index.database import Database, StaleSnapshotError
from fastvehicle.index.migration import read_metadata, upgrade_tables
from fastvehicle.index.records import NO_LABELS, IndexRecord, Labels, Removal
from fastvehicle.index.schema import (
    IndexMetadata,
    append_recent_vectors,
    make_placeholders,
    read_recent_vectors,
    select_keys,
)
from fastvehicle.index.search import Filters, Match, ReadTransaction
from fastvehicle.index.vector_store import (
    VectorBatch,
    VectorStore,
    convert_to_index_vectors,
    convert_to_l2_vectors,
)
from fastvehicle.utils.errors import UserError
from fastvehicle.utils.logging import logger
from fastvehicle.utils.memory import Array
from fastvehicle.utils.parallel import make_slices

DATABASE_FILE = "index.sqlite"
MAX_IMAGES = 50_000_000
# A recount above this multiple of the planned group count cannot lower the running count. This
# prevents repeated recounts of a gallery that is close to its limit.
_MAX_RECOUNT_RATIO = 1.1
_RECORD_COLUMNS = "key, stamp, predicted, identity, camera, color, type, track, time"


class WriteTransaction:
    """An open transaction on the index in `directory`. `metadata` is what it will commit."""

    def __init__(self, db: Connection, directory: Path) -> None:
        self.db = db
        self.directory = directory
        self.metadata = upgrade_tables(db, read_metadata(db, directory), directory)
        self.change_count = 0
        self.counts = Counter(added=0, updated=0, unchanged=0)
        self._added_features: list[Array] = []
        self._labeled_tracks: set[str] = set()

    def update_metadata(self, **fields: Any) -> None:
        """Replace `fields` of `metadata`."""
        self.metadata = replace(self.metadata, **fields)

    def use_model(self, digest: str, source: str, metric: str) -> None:
        """Record the model of the features. Raises UserError if the index has a different model."""
        self.metadata.require_model(digest, source, self.directory)
        self.update_metadata(model_path=source, digest=digest, metric=metric)

    def add(self, records: Sequence[IndexRecord], features: Array) -> None:
        """Add `records` with their (N, D) `features`, replacing the vectors of existing images."""
        if not self.metadata.vector_file:
            file_name = VectorStore.create_exact(features.shape[1]).save(self.directory)
            self.update_metadata(vector_file=file_name, dimension=features.shape[1])
        first_key = self.metadata.next_key
        for rows in make_slices(len(records), 8192):
            vectors = convert_to_index_vectors(
                features[rows], self.metadata.dimension, self.metadata.metric
            )
            append_recent_vectors(self.db, first_key + rows.start, vectors)
        new_count = 0
        for key, record in enumerate(records, first_key):
            if self._upsert_record(record, key):
                new_count += 1
        self.update_metadata(next_key=first_key + len(records))
        self._added_features.append(features[: len(records)])
        # Replacing a vector is two changes: a removal and an addition.
        self._update_counts(image_delta=new_count, change_count=2 * len(records) - new_count)
        if self.metadata.image_count > MAX_IMAGES:
            raise UserError(
                f"An index holds at most {MAX_IMAGES:,} images, but {self.directory} would have "
                f"{self.metadata.image_count:,}."
            )

    def relabel(self, records: Iterable[IndexRecord]) -> None:
        """Update the labels of existing images, without changing their vectors."""
        for record in records:
            self._upsert_record(record, None)

    def find_images_under(self, roots: Iterable[str], links_only: bool = False) -> set[str]:
        """Return the paths of the images at or below `roots`, or added through a link that is."""
        path_columns = [("links", "link")]
        if not links_only:
            path_columns.insert(0, ("images", "path"))
        paths: set[str] = set()
        for root in roots:
            prefix = root.rstrip(os.sep)
            parameters = (root, prefix + os.sep, prefix + chr(ord(os.sep) + 1))
            for table, column in path_columns:
                condition = f"{column} = ? OR ({column} >= ? AND {column} < ?)"
                rows = self.db.execute(f"SELECT path FROM {table} WHERE {condition}", parameters)
                paths.update(path for (path,) in rows)
        return paths

    def resolve_removal(self, removal: Removal) -> set[str]:
        """Return the paths of the indexed images that `removal` selects.

        A symbolic link may have been retargeted, so stored links take precedence over current ones.
        """
        if self.find_images_under(removal.literal_paths, links_only=True):
            return self.find_images_under(removal.literal_paths)
        return self.find_images_under(removal.literal_paths + removal.resolved_paths)

    def remove(self, roots: Iterable[str]) -> int:
        """Remove the images at or below `roots`, and return their number."""
        return self.delete_rows(self.find_images_under(roots))

    def delete_rows(self, paths: Collection[str]) -> int:
        """Remove exactly the images at `paths`, which must be indexed, and return their number."""
        for table in ("images", "links"):
            self.db.executemany(f"DELETE FROM {table} WHERE path = ?", zip(paths))
        self._update_counts(image_delta=-len(paths), change_count=len(paths))
        return len(paths)

    def check_track_identities(self) -> None:
        """Raise UserError if a track that this transaction changed has more than one identity."""
        condition = "track != '' AND identity != '' AND track = ?"
        query = f"SELECT DISTINCT camera, identity FROM images WHERE {condition}"
        for track in sorted(self._labeled_tracks):
            rows = self.db.execute(query, [track]).fetchall()
            cameras = [normalize_camera(camera) for camera, _ in rows]
            identities = [
                "" if find_junk_labels([identity]) else normalize_identity(identity)
                for _, identity in rows
            ]
            images = ImageTable.from_paths(
                identities, labels=identities, cameras=cameras, tracks=[track] * len(rows)
            )
            conflicts = describe_mixed_tracks(images)
            if conflicts:
                raise UserError(
                    f"Nothing was added to {self.directory}, because a track would have more than "
                    f"one identity: {conflicts[0]}. Track names must be unique within a camera."
                )

    def update_group_count(self, load_previous_vectors: Callable[[], VectorStore]) -> None:
        """Add the near-duplicate groups of this transaction's images to `metadata.group_count`.

        The running count is an upper bound: it ignores removals, and counts a group once for each
        transaction that adds to it. Before it invalidates the threshold, the vectors from before
        this transaction, which `load_previous_vectors` returns, are therefore counted again.
        """
        metadata = self.metadata
        threshold = metadata.threshold
        if not (threshold and threshold.has_group_limit and self._added_features):
            return
        vectors = convert_to_l2_vectors(np.concatenate(self._added_features), metadata.metric)
        batch = VectorBatch(vectors, np.arange(len(vectors), dtype=np.int64))
        store = VectorStore.create_exact(metadata.dimension)
        store.add(batch)
        added_count = count_groups(store, batch.keys, threshold.radius)
        previous_count = metadata.group_count
        if previous_count <= threshold.max_group_count < previous_count + added_count:
            first_new_key = metadata.next_key - len(vectors)
            previous_keys = select_keys(self.db, "key >= 0 AND key < ?", [first_new_key])
            recount = count_groups(load_previous_vectors(), previous_keys, threshold.radius)
            is_within_plan = recount <= _MAX_RECOUNT_RATIO * threshold.passes
            previous_count = recount if is_within_plan else max(previous_count, recount)
        self.update_metadata(group_count=previous_count + added_count)

    def _update_counts(self, image_delta: int, change_count: int) -> None:
        self.change_count += change_count
        self.update_metadata(
            image_count=self.metadata.image_count + image_delta,
            change_count=self.metadata.change_count + change_count,
        )

    def _upsert_record(self, record: IndexRecord, new_key: int | None) -> bool:
        """Write the row of `record`, and return whether it is new.

        `new_key` is the key of its new vector, or None to keep the stored vector and signature.
        """
        query = f"SELECT {_RECORD_COLUMNS} FROM images WHERE path = ?"
        stored_row = self.db.execute(query, [record.path]).fetchone()
        if stored_row is None and new_key is None:  # Another writer removed it after the lookup.
            self.counts["unchanged"] += 1
            return False
        key, signature, predicted_keys, *label_values = stored_row or (None, "", "", *NO_LABELS)
        if new_key is not None:
            key = new_key
            signature = record.signature
        labels, predicted_keys = record.merge_labels(Labels(*label_values), predicted_keys)
        row = (key, signature, predicted_keys, *labels)
        if row == stored_row:
            self.counts["unchanged"] += 1
        else:
            seconds = parse_time(labels.time) if labels.time else None
            values = (record.path, seconds, *row)
            columns = f"path, seconds, {_RECORD_COLUMNS}"
            self.db.execute(
                f"REPLACE INTO images ({columns}) VALUES ({make_placeholders(values)})", values
            )
            if labels.track and labels.identity:
                self._labeled_tracks.add(labels.track)
            self.counts["updated" if stored_row else "added"] += 1
        for link in record.links:
            self.db.execute("INSERT OR IGNORE INTO links VALUES (?, ?)", (link, record.path))
        return stored_row is None


@dataclass
class _VectorCache:
    """A faiss file in memory, with the recent vectors below `next_key` added."""

    file_name: str
    store: VectorStore
    next_key: int


class IndexStorage:
    """An index's directory, without its model. Thread-safe and fork-safe."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._database = Database.from_path(directory.absolute() / DATABASE_FILE)
        # The process may change its working directory.
        self._absolute_directory = self._database.path.parent
        self._cache: _VectorCache | None = None
        self._cache_lock = threading.Lock()
        self._compaction_thread: threading.Thread | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return IndexStorage, (self._absolute_directory,)

    @property
    def metadata(self) -> IndexMetadata:
        """The current metadata. Raises UserError if the directory holds no index."""
        return self._read_with_metadata(lambda db, metadata: metadata)

    def read_signatures(self, paths: Sequence[str]) -> tuple[IndexMetadata, list[str | None]]:
        """Return the metadata, and the stored file signature of each path or None if it is new.

        The metadata has its default values if the index does not exist yet.
        """

        def read_rows(db: Connection) -> tuple[IndexMetadata, list[str | None]]:
            metadata = read_metadata(db, self.directory)
            if not metadata.format:
                return metadata, [None] * len(paths)
            query = "SELECT stamp FROM images WHERE path = ?"
            rows = (db.execute(query, [path]).fetchone() for path in paths)
            return metadata, [row[0] if row else None for row in rows]

        if not os.path.exists(self._database.path):
            return IndexMetadata(), [None] * len(paths)
        return self._database.read(read_rows)

    def list_images_without_vectors(self) -> list[str]:
        """Return the paths that the migration from format 1 marked as having no vector."""
        query = "SELECT path FROM images WHERE key < 0"
        return self._database.read(lambda db: [path for (path,) in db.execute(query)])

    @contextmanager
    def begin_write(self) -> Iterator[WriteTransaction]:
        """Acquire the write lock, and commit the block's changes atomically.

        Any compaction that they trigger is synchronous for a large change, and otherwise runs in a
        background thread.
        """
        with self._database.begin_write() as db:
            writer = WriteTransaction(db, self._absolute_directory)
            initial_metadata = writer.metadata
            yield writer
            writer.check_track_identities()
            writer.update_group_count(
                lambda: self._load_vectors(db, initial_metadata, can_retry=False)
            )
            writer.metadata.write(db)
        if not compaction.needs_compaction(writer.metadata):
            return
        if writer.change_count >= compaction.MIN_CHANGE_COUNT:
            self.wait_for_compaction()
            self._run_compaction()
        elif not (self._compaction_thread and self._compaction_thread.is_alive()):
            thread = threading.Thread(
                target=self._run_compaction, name="index compaction", daemon=False
            )
            thread.start()
            self._compaction_thread = thread

    def set_threshold(self, threshold: Threshold) -> Threshold:
        """Store `threshold`, and return it with `passes` set to the planned number of groups."""

        def count_groups_and_images(snapshot: ReadTransaction) -> tuple[float, int]:
            group_count = count_groups(snapshot.store, select_keys(snapshot.db), threshold.radius)
            return group_count, snapshot.metadata.image_count

        group_count, image_count = self.read_snapshot(count_groups_and_images)
        groups_per_image = group_count / image_count if group_count else 1
        threshold = replace(threshold, passes=threshold.gallery_size * groups_per_image)
        with self.begin_write() as writer:
            added_count = max(0, writer.metadata.image_count - image_count)
            writer.update_metadata(threshold=threshold, group_count=group_count + added_count)
        return threshold

    def wait_for_compaction(self) -> None:
        """Block until the background compaction that this object started has finished."""
        if self._compaction_thread:
            self._compaction_thread.join()

    def search(
        self,
        features: Array,
        top: int = 10,
        filters: Filters | None = None,
        same_vehicle: bool = False,
        per_track: bool = False,
    ) -> list[list[Match]]:
        """Return the `top` nearest images that `filters` allow, for each row of (N, D) `features`."""
        if top < 1:
            raise UserError(f"`top` must be at least 1, got {top}.")
        active_filters = filters or Filters()
        return self.read_snapshot(
            lambda snapshot: snapshot.search(features, top, active_filters, same_vehicle, per_track)
        )

    def read_snapshot[T](self, reader: Callable[[ReadTransaction], T]) -> T:
        """Call `reader` with a snapshot of the index, and return its result."""
        attempted_files: set[str] = set()

        def call_reader(db: Connection, metadata: IndexMetadata) -> T:
            is_first_attempt = metadata.vector_file not in attempted_files
            attempted_files.add(metadata.vector_file)
            store = self._load_vectors(db, metadata, can_retry=is_first_attempt)
            return reader(ReadTransaction(self.directory, db, metadata, store))

        return self._read_with_metadata(call_reader)

    def _read_with_metadata[T](self, reader: Callable[[Connection, IndexMetadata], T]) -> T:
        def call_reader(db: Connection) -> T:
            metadata = read_metadata(db, self.directory)
            if not metadata.vector_file:
                raise UserError(f"{self.directory} is empty. Add images with `fastvehicle index`.")
            return reader(db, metadata)

        if not os.path.exists(self._database.path):
            raise UserError(
                f"{self.directory} is not an index. Build one with `fastvehicle index`."
            )
        return self._database.read(call_reader)

    def _load_vectors(
        self, db: Connection, metadata: IndexMetadata, can_retry: bool
    ) -> VectorStore:
        """Return the cached vector store, after adding any vectors of `metadata` that it lacks."""
        with self._cache_lock:
            if not self._cache or self._cache.file_name != metadata.vector_file:
                try:
                    if (self._absolute_directory / metadata.vector_file).exists():
                        self._cache = None  # Free the old store before loading the new one.
                    store = VectorStore.load(self._absolute_directory, metadata.vector_file)
                except UserError:
                    if can_retry:  # A compaction may have replaced the file after this snapshot.
                        raise StaleSnapshotError from None
                    raise
                self._cache = _VectorCache(metadata.vector_file, store, metadata.first_recent_key)
            cache = self._cache
            # A migration raises `first_recent_key` without replacing the file.
            cache.next_key = max(cache.next_key, metadata.first_recent_key)
            while cache.next_key < metadata.next_key:
                batch = read_recent_vectors(db, metadata, cache.next_key)
                self._cache = None  # If the addition is interrupted, the file is loaded again.
                cache.store.add(batch, allow_buffering=True)
                cache.next_key += len(batch.keys)
                self._cache = cache
            return cache.store

    def _run_compaction(self) -> None:
        try:
            compaction.compact_index(self._database)
        except (UserError, OSError, MemoryError) as error:
            logger.warning(
                f"The change to {self.directory} is saved, but compaction is postponed: {error}"
            )
