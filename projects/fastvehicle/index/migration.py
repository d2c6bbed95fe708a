"""Create an index's tables, and convert earlier index formats to the current one.

A read changes no file: `read_metadata` and `get_images_table` present an earlier format as the current
one. The first write transaction calls `upgrade_tables`.

Format 1 (release 0.1.0) keeps every vector in the faiss file. Format 2 adds the `recent` and `links`
tables and predicted labels. Format 3 adds tracks and times.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from sqlite3 import Connection
from typing import Any

import numpy as np

from fastvehicle.index.schema import FORMAT, IndexMetadata, select_keys
from fastvehicle.index.vector_store import VectorStore
from fastvehicle.utils.errors import UserError

_FORMAT_1 = (
    "CREATE TABLE IF NOT EXISTS state (content TEXT)",
    "CREATE TABLE IF NOT EXISTS images (key INTEGER PRIMARY KEY, path TEXT UNIQUE, stamp TEXT, "
    "identity TEXT, camera TEXT COLLATE NOCASE, color TEXT COLLATE NOCASE, type TEXT COLLATE NOCASE)",
)
_FORMAT_2 = (
    "ALTER TABLE images ADD COLUMN predicted TEXT DEFAULT ''",
    "CREATE TABLE recent (first_key INTEGER PRIMARY KEY, vectors BLOB)",
    "CREATE TABLE links (link TEXT, path TEXT, PRIMARY KEY (path, link)) WITHOUT ROWID",
    "CREATE INDEX links_by_name ON links (link)",
    "DELETE FROM state",
)
_FORMAT_3 = (
    "ALTER TABLE images ADD COLUMN track TEXT DEFAULT ''",
    "ALTER TABLE images ADD COLUMN time TEXT DEFAULT ''",
    "ALTER TABLE images ADD COLUMN seconds REAL",
    "CREATE INDEX images_by_time ON images (seconds) WHERE seconds IS NOT NULL",
    "CREATE INDEX named_tracks ON images (track, camera, identity) WHERE track != '' AND identity != ''",
)


def read_metadata(db: Connection, directory: Path) -> IndexMetadata:
    """Read the metadata of the index in `directory`, in any format. Returns defaults if it has none."""
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'state'").fetchall():
        return IndexMetadata()
    rows = db.execute("SELECT content FROM state").fetchall()
    if not rows:
        return IndexMetadata()
    try:
        stored = json.loads(rows[0][0])
        version = stored["format"]
        if version in range(1, FORMAT + 1):
            return IndexMetadata.from_dict(_upgrade_metadata(stored))
    except (ValueError, TypeError, KeyError):
        raise UserError(f"The metadata of {directory} is damaged. Build the index again.") from None
    raise UserError(f"{directory} has format {version}, not {FORMAT}. Upgrade fastvehicle.")


def _upgrade_metadata(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Add the keys that earlier formats lack. `format` stays the version of the tables."""
    defaults = IndexMetadata(digest=stored["identity"]).to_dict()
    upgraded = {**defaults, **stored}
    if upgraded["threshold"]:
        upgraded["threshold"] = {"radius": 0.0, "passes": 0.0, **upgraded["threshold"]}
    return upgraded


def get_images_table(metadata: IndexMetadata) -> str:
    """Return an SQL table expression for `images` that has the current track and time columns."""
    if metadata.format >= 3:
        return "images"
    return "(SELECT *, '' AS track, '' AS time, NULL AS seconds FROM images)"


def upgrade_tables(db: Connection, metadata: IndexMetadata, directory: Path) -> IndexMetadata:
    """Create or migrate the tables within the open write transaction. Returns the new metadata."""
    if metadata.format == FORMAT:
        return metadata
    migrations = (_FORMAT_1, _FORMAT_2, _FORMAT_3)
    for statement in chain.from_iterable(migrations[metadata.format :]):
        db.execute(statement)
    if metadata.format == 1 and metadata.vector_file:
        metadata = _reconcile_format_1_vectors(db, metadata, directory)
    return replace(metadata, format=FORMAT)


def _reconcile_format_1_vectors(
    db: Connection, metadata: IndexMetadata, directory: Path
) -> IndexMetadata:
    """Negate the key of each row without exactly one vector, and return `metadata` with its counts.

    A race between threads in release 0.1.0 could leave a row with no vector, or with two.
    """
    store = VectorStore.load(directory, metadata.vector_file)
    row_keys = select_keys(db)
    key_batches = [batch.keys for batch in store.iter_batches()]
    vector_keys = np.concatenate([np.empty(0, np.int64), *key_batches])
    unique_keys, counts = np.unique(vector_keys, return_counts=True)
    invalid_keys = np.setdiff1d(row_keys, unique_keys[counts == 1])
    update = "UPDATE images SET key = -1 - key, stamp = '' WHERE key = ?"
    db.executemany(update, zip(invalid_keys.tolist()))
    next_key = int(max(vector_keys.max(initial=-1), row_keys.max(initial=-1))) + 1
    return replace(
        metadata,
        image_count=len(row_keys),
        is_exact=store.is_exact,
        dimension=store.index.d,
        next_key=next_key,
        first_recent_key=next_key,
        change_count=len(vector_keys) - len(row_keys) + len(invalid_keys),
    )
