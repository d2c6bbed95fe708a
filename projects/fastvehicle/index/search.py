"""k-NN queries on one snapshot of an index, filtered by label and time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from sqlite3 import Connection
from typing import Any

import numpy as np

from fastvehicle.data.labels import (
    TimeLike,
    convert_to_seconds,
    find_junk_labels,
    has_time_zone,
    normalize_camera,
)
from fastvehicle.index.calibration import NearDuplicateStats
from fastvehicle.index.migration import get_images_table
from fastvehicle.index.schema import IndexMetadata, make_placeholders, select_keys
from fastvehicle.index.vector_store import (
    VectorBatch,
    VectorStore,
    convert_to_index_vectors,
    convert_to_metric_distances,
    sample_vectors,
)
from fastvehicle.utils.errors import UserError, format_suggestion, format_truncated_list
from fastvehicle.utils.memory import Array
from fastvehicle.utils.parallel import make_slices

_EXPECTED_TRACK_LENGTH = 16  # Sets the initial search depth for one match per track.
_MAX_RESULTS_PER_SEARCH = 1 << 22
_SAMPLED_IMAGE_COUNT = 1000
_SAMPLED_GROUP_COUNT = 50
_MAX_SAMPLED_GROUP_SIZE = 500
_normalize_camera_cached = lru_cache(4096)(normalize_camera)


@dataclass(frozen=True)
class Match:
    """An indexed image that a search returned.

    Attributes:
        path: The image's path when it was added.
        identity: Its vehicle's name, or "" if it has none or is junk.
        camera: Its camera, or "".
        color: Its labeled or predicted color, or "".
        type: Its labeled or predicted type, or "".
        distance: 1 - cosine, or the Euclidean distance for models that use it.
        accepted: Whether it is within the index's threshold. None if there is no threshold.
        track: Its track within its camera, or "".
        time: Its time as written in the manifest, or "".

    Example:
        >>> best = fastvehicle.open_index("gallery").search("photos/v0003/cam1.jpg")[0][0]
        >>> best.identity, best.accepted
        ('v0003', None)
    """

    path: str
    identity: str
    camera: str
    color: str
    type: str
    distance: float
    accepted: bool | None
    track: str = ""
    time: str = ""

    def to_dict(self) -> dict[str, Any]:
        """Return the match as `search --json` prints it."""
        return {
            "path": self.path,
            "identity": self.identity,
            "camera": self.camera,
            "color": self.color,
            "type": self.type,
            "distance": self.distance,
            "accepted": self.accepted,
            "track": self.track,
            "time": self.time,
        }


@dataclass(frozen=True)
class Filters:
    """The allowed labels and the inclusive time range. The defaults allow every image."""

    camera: Sequence[str] = ()
    color: Sequence[str] = ()
    type: Sequence[str] = ()
    since: TimeLike | None = None
    until: TimeLike | None = None

    def select_allowed_keys(
        self, db: Connection, metadata: IndexMetadata, directory: Path
    ) -> Array | None:
        """Return the sorted keys of the allowed images, or None if no filter is set."""
        conditions = []
        parameters: list[str | float] = []
        for column in ("camera", "color", "type"):
            requested = getattr(self, column)
            if requested:
                labels = _find_equivalent_labels(db, column, requested, directory)
                conditions.append(f"{column} IN ({make_placeholders(labels)})")
                parameters += labels
        if self.since is not None or self.until is not None:
            conditions.append("seconds BETWEEN ? AND ?")
            parameters += self._resolve_time_range(db, metadata, directory)
        if not conditions:
            return None
        return select_keys(db, " AND ".join(conditions), parameters)

    def _resolve_time_range(
        self, db: Connection, metadata: IndexMetadata, directory: Path
    ) -> tuple[float, float]:
        """Return the bounds in seconds, after checking that they are comparable to stored times."""
        start = -math.inf if self.since is None else convert_to_seconds(self.since)
        end = math.inf if self.until is None else convert_to_seconds(self.until)
        if start > end:
            raise UserError(
                f"`since` ({self.since}) must not be later than `until` ({self.until})."
            )
        query = f"SELECT time FROM {get_images_table(metadata)} WHERE seconds IS NOT NULL"
        example = db.execute(f"{query} LIMIT 1").fetchone()
        if not example:
            raise UserError(
                f"No image in {directory} has a time. Index a manifest that has a 'time' column."
            )
        bounds = [str(bound) for bound in (self.since, self.until) if bound is not None]
        for bound in bounds:
            with closing(db.execute(query)) as rows:
                if not any(has_time_zone(time) == has_time_zone(bound) for (time,) in rows):
                    raise UserError(
                        f"{directory} has times such as {example[0]}, which cannot be compared with "
                        f"{bound}. Use the same format: seconds, or a date with or without a time zone."
                    )
        return start, end


def _find_equivalent_labels(
    db: Connection, column: str, values: Sequence[str], directory: Path
) -> Sequence[str]:
    """Return the stored spellings of `values` in `column`. Raises UserError if a value has none."""
    query = f"SELECT 1 FROM images WHERE {column} = ? LIMIT 1"
    if column != "camera" and all(db.execute(query, [value]).fetchall() for value in values):
        return values
    normalize = normalize_camera if column == "camera" else str.lower
    stored_labels = [label for (label,) in db.execute(f"SELECT DISTINCT {column} FROM images")]
    for value in values:
        if normalize(value) not in map(normalize, stored_labels):
            valid_labels = [label for label in stored_labels if label]
            raise UserError(
                f"No image in {directory} has the {column} {value!r}. "
                f"It has {format_truncated_list(valid_labels, 12) or 'none'}."
                f"{format_suggestion(value, valid_labels)}"
            )
    normalized_values = set(map(normalize, values))
    return [label for label in stored_labels if normalize(label) in normalized_values]


@dataclass(frozen=True)
class ReadTransaction:
    """A snapshot of an index. `store` may also hold deleted vectors, and vectors added later."""

    directory: Path
    db: Connection
    metadata: IndexMetadata
    store: VectorStore

    def search(
        self, features: Array, top: int, filters: Filters, same_vehicle: bool, per_track: bool
    ) -> list[list[Match]]:
        """Return the nearest images of each (N, D) query, or with `same_vehicle` of their mean."""
        queries = self._prepare_queries(features)
        allowed_keys = filters.select_allowed_keys(self.db, self.metadata, self.directory)
        if not same_vehicle or len(queries) < 2:
            results = self._find_nearest(queries, top, allowed_keys, per_track)
            return [list(matches.values()) for matches in results]
        mean_query = self._prepare_queries(queries.mean(axis=0, keepdims=True))
        (matches,) = self._find_nearest(mean_query, top, allowed_keys, per_track)
        if self.metadata.valid_threshold and matches:
            # A mean is nearer to every vector than its inputs are, so the threshold does not apply
            # to it. A match is accepted if a majority of the individual queries accept it.
            match_keys = np.array(sorted(matches), np.int64)
            results = self._find_nearest(queries, len(matches), match_keys)
            for key, match in matches.items():
                vote_count = sum(bool(key in result and result[key].accepted) for result in results)
                matches[key] = replace(match, accepted=2 * vote_count > len(queries))
        return [list(matches.values())]

    def sample_near_duplicates(self, radius: float) -> NearDuplicateStats:
        """Estimate the gallery's groups of images within the squared distance `radius`."""
        keys = select_keys(self.db)
        if not len(keys):
            return NearDuplicateStats()
        self.store.flush()
        rng = np.random.default_rng(0)
        # Larger keys are clipped to the last element, which stays False.
        is_live = np.zeros(keys[-1] + 2, bool)
        is_live[keys] = True
        groups = []
        group_sizes = []
        for vector in sample_vectors(self.store.iter_batches(), keys, _SAMPLED_IMAGE_COUNT):
            neighbors = self.store.search_range(vector, radius)
            neighbors = neighbors[is_live.take(neighbors, mode="clip")]
            group_sizes.append(max(1, len(neighbors)))
            groups.append(np.sort(rng.permutation(neighbors)[:_MAX_SAMPLED_GROUP_SIZE]))
        weights = 1 / np.array(group_sizes)  # Sampling images draws a group once for each frame.
        indices = rng.choice(len(groups), _SAMPLED_GROUP_COUNT, p=weights / weights.sum())
        sampled_groups = [groups[index] for index in indices]
        sampled_keys = np.unique(np.concatenate(sampled_groups))
        frames = VectorBatch.concatenate(
            batch.select(sampled_keys) for batch in self.store.iter_batches()
        )
        group_vectors = [frames.select(group).vectors for group in sampled_groups if len(group)]
        return NearDuplicateStats(float(1 / weights.mean()), group_vectors)

    def _prepare_queries(self, features: Array) -> Array:
        return convert_to_index_vectors(features, self.store.index.d, self.metadata.metric)

    def _find_nearest(
        self, queries: Array, top: int, allowed_keys: Array | None, per_track: bool = False
    ) -> list[dict[int, Match]]:
        """Return each query's matches by key, retrying with a larger k while it has too few."""
        results: list[dict[int, Match]] = [{} for _ in queries]
        pending_rows = list(range(len(queries)))
        depth = top * _EXPECTED_TRACK_LENGTH if per_track else top
        while pending_rows and len(self.store):
            vector_count = len(self.store)
            k = min(depth, vector_count)
            incomplete_rows = []
            for chunk in make_slices(len(pending_rows), max(1, _MAX_RESULTS_PER_SEARCH // k)):
                rows = pending_rows[chunk]
                squared_distances, keys = self.store.search(
                    queries[rows], k, allowed_keys, self.metadata.ivf_parameters
                )
                distances = convert_to_metric_distances(squared_distances, self.metadata.metric)
                for row, row_keys, row_distances in zip(rows, keys, distances):
                    results[row] = self._build_matches(row_keys, row_distances, top, per_track)
                    if len(results[row]) < top and row_keys[-1] >= 0 and k < vector_count:
                        incomplete_rows.append(row)
            pending_rows = incomplete_rows
            depth *= 8 if per_track else 2
        return results

    def _build_matches(
        self, keys: Array, distances: Array, top: int, per_track: bool
    ) -> dict[int, Match]:
        """Return matches for the first `top` live `keys`, with `per_track` one for each track."""
        threshold = self.metadata.valid_threshold
        matches = {}
        matched_tracks = set()
        for key, distance, row in self._iter_live_rows(keys, distances):
            path, identity, camera, color, vehicle_type, track, time = row
            if per_track and track:
                track_key = (_normalize_camera_cached(camera), track)
                if track_key in matched_tracks:
                    continue
                matched_tracks.add(track_key)
            accepted = distance < threshold.distance if threshold else None
            if find_junk_labels([identity]):
                identity = ""
            matches[key] = Match(
                path, identity, camera, color, vehicle_type, distance, accepted, track, time
            )
            if len(matches) == top:
                break
        return matches

    def _iter_live_rows(self, keys: Array, distances: Array) -> Iterator[tuple[int, float, Any]]:
        """Yield the key, distance and remaining columns for each of `keys` that has a row."""
        table = get_images_table(self.metadata)
        query = f"SELECT key, path, identity, camera, color, type, track, time FROM {table}"
        for chunk in make_slices(len(keys), 500):  # In chunks, since the caller stops at `top`.
            chunk_keys = keys[chunk].tolist()
            condition = f"key >= 0 AND key IN ({make_placeholders(chunk_keys)})"
            rows = self.db.execute(f"{query} WHERE {condition}", chunk_keys)
            rows_by_key = {row[0]: row[1:] for row in rows}
            for key, distance in zip(chunk_keys, distances[chunk].tolist()):
                if key in rows_by_key:
                    yield key, distance, rows_by_key[key]
