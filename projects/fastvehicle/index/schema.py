"""An index's metadata, and queries on the tables that migration.py creates.

An image is in the index if `images` has its row. Its vector is in the faiss file or, if it was added
after the last compaction, in `recent`. Searches skip vectors without a row. A row with a negative key
has no vector. `links` holds the paths through symbolic links by which images were added. An image's
`time` is the user's text, and `seconds` is its parsed value or NULL. `state` holds the metadata.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from sqlite3 import Connection, DatabaseError
from typing import Any, Self

import numpy as np

from fastvehicle.index.calibration import Threshold
from fastvehicle.index.vector_store import IvfParameters, VectorBatch
from fastvehicle.utils.errors import UserError
from fastvehicle.utils.memory import Array
from fastvehicle.utils.parallel import make_slices

FORMAT = 3
_MAX_FLOATS_PER_BLOB = 1 << 18


@dataclass(frozen=True)
class IndexMetadata:
    """The contents of an index's `state` table.

    Attributes:
        format: The version of the tables, or 0 if there are none yet.
        model_path: The model that extracted the features. `digest` and `metric` are that model's.
        attribute_model_path: The model that predicts colors and types, or "".
        vector_file: The name of the current faiss file.
        is_exact: Whether that file is searched exhaustively.
        threshold: The latest calibration, even if the gallery now exceeds its limits.
        next_key: The key of the next vector. Keys are never reused.
        first_recent_key: Smaller keys are in the faiss file, and all others in the `recent` table.
        change_count: The number of vectors added or removed since the faiss file was written.
        ivf_parameters: The faiss file's training size and search parameters, if it is an IVF index.
        group_count: An upper bound on the gallery's near-duplicate groups, if the threshold
            limits them.
    """

    format: int = 0
    model_path: str = ""
    digest: str = ""
    metric: str = ""
    attribute_model_path: str = ""
    vector_file: str = ""
    image_count: int = 0
    is_exact: bool = True
    threshold: Threshold | None = None
    dimension: int = 0
    next_key: int = 0
    first_recent_key: int = 0
    change_count: int = 0
    ivf_parameters: IvfParameters | None = None
    group_count: float = 0.0

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object in the `state` table."""
        return {
            "format": self.format,
            "model": self.model_path,
            "identity": self.digest,
            "metric": self.metric,
            "attributes": self.attribute_model_path,
            "vectors": self.vector_file,
            "images": self.image_count,
            "exact": self.is_exact,
            "threshold": self.threshold.to_dict() if self.threshold else None,
            "dimension": self.dimension,
            "next_key": self.next_key,
            "filed": self.first_recent_key,
            "changes": self.change_count,
            "grouping": self.ivf_parameters.to_dict() if self.ivf_parameters else None,
            "passes": self.group_count,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Invert `to_dict`."""
        threshold = stored["threshold"]
        ivf_parameters = stored["grouping"]
        return cls(
            format=stored["format"],
            model_path=stored["model"],
            digest=stored["identity"],
            metric=stored["metric"],
            attribute_model_path=stored["attributes"],
            vector_file=stored["vectors"],
            image_count=stored["images"],
            is_exact=stored["exact"],
            threshold=Threshold.from_dict(threshold) if threshold else None,
            dimension=stored["dimension"],
            next_key=stored["next_key"],
            first_recent_key=stored["filed"],
            change_count=stored["changes"],
            ivf_parameters=IvfParameters.from_dict(ivf_parameters) if ivf_parameters else None,
            group_count=stored["passes"],
        )

    def write(self, db: Connection) -> None:
        """Replace the metadata in `db`."""
        content = json.dumps(self.to_dict())
        db.execute("REPLACE INTO state (rowid, content) VALUES (1, ?)", [content])

    @property
    def valid_threshold(self) -> Threshold | None:
        """`threshold`, or None if the gallery exceeds its image count or its group count."""
        threshold = self.threshold
        if not threshold or self.image_count > threshold.gallery_size:
            return None
        if threshold.has_group_limit and self.group_count > threshold.max_group_count:
            return None
        return threshold

    def require_model(self, digest: str, source: str, directory: Path) -> None:
        """Raise UserError if the index in `directory` was built by a model with another `digest`."""
        if self.digest not in ("", digest):
            raise UserError(
                f"{directory} was built with another model than {source} is now (then at "
                f"{self.model_path}). Their features cannot be compared: use that model, or a new index."
            )


def select_keys(
    db: Connection, condition: str = "key >= 0", parameters: Sequence[object] = ()
) -> Array:
    """Return the sorted keys of the images that satisfy the SQL `condition`."""
    rows = db.execute(f"SELECT key FROM images WHERE {condition} ORDER BY key", parameters)
    return np.fromiter((key for (key,) in rows), np.int64)


def make_placeholders(values: Sequence[object]) -> str:
    """Return comma-separated SQL placeholders, one for each of `values`."""
    return ",".join("?" * len(values))


def append_recent_vectors(db: Connection, first_key: int, vectors: Array) -> None:
    """Insert (N, D) `vectors` into the `recent` table, under consecutive keys from `first_key`."""
    vectors_per_blob = max(1, _MAX_FLOATS_PER_BLOB // vectors.shape[1])
    for rows in make_slices(len(vectors), vectors_per_blob):
        blob = vectors[rows].astype("<f4").tobytes()
        db.execute("INSERT INTO recent VALUES (?, ?)", (first_key + rows.start, blob))


def read_recent_vectors(db: Connection, metadata: IndexMetadata, first_key: int) -> VectorBatch:
    """Read the next batch of the `recent` table, from `first_key` to at most `metadata.next_key`."""
    query = "SELECT vectors FROM recent WHERE first_key >= ? AND first_key < ? ORDER BY first_key"
    rows = db.execute(query, [first_key, min(first_key + 8192, metadata.next_key)])
    buffer = b"".join(blob for (blob,) in rows)
    vectors = np.frombuffer(buffer, "<f4").reshape(-1, metadata.dimension)
    if not len(vectors):
        raise DatabaseError("some of its vectors are missing")
    return VectorBatch(vectors, first_key + np.arange(len(vectors), dtype=np.int64))
