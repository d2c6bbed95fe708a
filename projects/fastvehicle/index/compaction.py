"""Merge an index's recent changes into a new faiss file, and retrain its IVF lists when necessary.

Only the last step takes the write lock, so searches and writes continue during a compaction.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain

from filelock import FileLock, Timeout

from fastvehicle.index import vector_store
from fastvehicle.index.database import Database
from fastvehicle.index.migration import read_metadata
from fastvehicle.index.schema import IndexMetadata, read_recent_vectors, select_keys
from fastvehicle.index.vector_store import IvfParameters, VectorBatch, VectorStore, sample_vectors
from fastvehicle.utils.io import remove_partial_files
from fastvehicle.utils.memory import Array

MAX_EXACT_IMAGES = 100_000
# The faiss file is rewritten after this many changes, or after 5% of the gallery if that is more.
MIN_CHANGE_COUNT = 2000


def needs_compaction(metadata: IndexMetadata) -> bool:
    """Return whether the faiss file should be rewritten."""
    change_limit = max(MIN_CHANGE_COUNT, metadata.image_count // 20)
    return metadata.change_count >= change_limit or _needs_ivf_training(metadata)


def _needs_ivf_training(metadata: IndexMetadata) -> bool:
    if metadata.is_exact:
        return metadata.image_count > MAX_EXACT_IMAGES
    ivf = metadata.ivf_parameters
    if not ivf:
        return True
    # Counting additions, not net growth, also covers a gallery in which new images replace old ones.
    added_count = metadata.next_key - ivf.next_key
    return added_count >= ivf.image_count or metadata.image_count < ivf.image_count // 2


def compact_index(database: Database) -> None:
    """Rewrite the faiss file while `needs_compaction` holds, unless another process is doing so."""
    directory = database.path.parent
    with suppress(Timeout), FileLock(directory / "upkeep.lock", timeout=0):
        while True:
            metadata = database.read(partial(read_metadata, directory=directory))
            remove_partial_files(directory)
            # Delete the previous file, and any from a compaction that was killed.
            for file in directory.glob(vector_store.FILE_PATTERN):
                if file.name != metadata.vector_file:
                    with suppress(OSError):  # Windows cannot delete a file that is open.
                        file.unlink()
            if not needs_compaction(metadata):
                return
            _rewrite_vector_file(database)


def _rewrite_vector_file(database: Database) -> None:
    directory = database.path.parent
    snapshot, keys = database.read(lambda db: (read_metadata(db, directory), select_keys(db)))
    store, ivf_parameters = _build_compacted_store(database, snapshot, keys)
    file_name = store.save(directory)
    with database.begin_write() as db:
        current = read_metadata(db, directory)
        if current.vector_file != snapshot.vector_file:  # The index was deleted and rebuilt.
            return
        db.execute("DELETE FROM recent WHERE first_key < ?", [snapshot.next_key])
        updated = replace(
            current,
            vector_file=file_name,
            first_recent_key=snapshot.next_key,
            change_count=current.change_count - snapshot.change_count,
            is_exact=store.is_exact,
            ivf_parameters=ivf_parameters,
        )
        updated.write(db)


def _build_compacted_store(
    database: Database, metadata: IndexMetadata, keys: Array
) -> tuple[VectorStore, IvfParameters | None]:
    """Return a store of only the vectors with `keys`, and its search parameters unless it is exact."""
    store = VectorStore.load(database.path.parent, metadata.vector_file)
    ivf_parameters = metadata.ivf_parameters
    batches = _iter_recent_batches(database, metadata)
    should_be_exact = metadata.image_count <= MAX_EXACT_IMAGES
    if _needs_ivf_training(metadata) or should_be_exact != store.is_exact:
        batches = chain(store.iter_batches(), batches)
        if should_be_exact:
            store = VectorStore.create_exact(metadata.dimension)
            ivf_parameters = None
        else:
            list_count = vector_store.choose_list_count(len(keys))
            training_vectors = sample_vectors(
                chain(store.iter_batches(), _iter_recent_batches(database, metadata)),
                keys,
                vector_store.TRAINING_VECTORS_PER_LIST * list_count,
            )
            store = VectorStore(vector_store.train_ivf_index(training_vectors, list_count))
            ivf_parameters = IvfParameters(metadata.image_count, metadata.next_key, [], [])
            del training_vectors
    else:
        store.retain(keys)
    for batch in batches:
        store.add(batch.select(keys))
    if ivf_parameters:
        queries = sample_vectors(store.iter_batches(), keys, vector_store.TUNING_QUERY_COUNT)
        contents = (
            (batch.vectors, batch.list_ids)
            for batch in store.iter_batches()
            if batch.list_ids is not None
        )
        distance_bounds, nprobes = vector_store.tune_nprobe(store.index, queries, contents)
        ivf_parameters = replace(ivf_parameters, distance_bounds=distance_bounds, nprobes=nprobes)
    return store, ivf_parameters


def _iter_recent_batches(database: Database, metadata: IndexMetadata) -> Iterator[VectorBatch]:
    """Yield the vectors of the `recent` table, with one read transaction for each batch."""
    key = metadata.first_recent_key
    while key < metadata.next_key:
        batch = database.read(partial(read_recent_vectors, metadata=metadata, first_key=key))
        yield batch
        key += len(batch.keys)
