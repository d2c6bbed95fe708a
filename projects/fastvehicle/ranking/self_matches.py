"""Find each query's own image in the gallery, by path or by equal features."""

from dataclasses import dataclass

import numpy as np

from fastvehicle.ranking.features import (
    ROW_COLUMN,
    FeatureSet,
    concatenate_columns,
    convert_to_slice,
    encode_column,
    get_matrix_pairs,
    get_matrix_rows,
    get_query_sample,
)
from fastvehicle.utils.memory import Array
from fastvehicle.utils.numba_jit import jit_kernel
from fastvehicle.utils.parallel import make_slices

# The error from saving as text or reordering arithmetic, as a fraction of the values' spread.
FEATURE_TOLERANCE = 1e-4
# Two features with one path are the same image if they differ by at most this fraction of the norm.
SAME_PATH_TOLERANCE = 0.05
# A self-distance in a matrix is zero up to this fraction of the median distance.
ZERO_DISTANCE_TOLERANCE = 1e-3
_SAMPLE_ROWS = 32
_SORT_COLUMN_COUNT = 4
_CHUNK_ROWS = 256
_BINARY_CHECK_COLUMNS = 256


@dataclass(frozen=True, eq=False)
class SelfMatches:
    """Gallery row g is query q's own image if `query_codes[q] == gallery_codes[g]`.

    A code is the gallery row of one copy of the image. A query that is not in the gallery has -1.
    """

    query_codes: np.ndarray
    gallery_codes: np.ndarray


def find_self_matches(features: FeatureSet, search_labeled_cameras: bool = True) -> SelfMatches:
    """Find each query's own image in the gallery, without reading identities.

    This is the rule for scoring, ranked lists and refining. The own image is

    1. the gallery image with the query's path, under any camera. The features must agree, because
       some toolboxes number the files of each split from 1;
    2. otherwise, any gallery image with the query's camera and an equal feature. Different images
       can have one binary code, so that is no evidence where the paths differ.

    Copies of a file already have one path, which `merge_duplicate_test_images` assigned by hash.
    With `search_labeled_cameras` False, step 2 is skipped for queries that have a camera label.
    """
    query_count = len(features.query)
    cameras = get_camera_codes(features)
    rows, gallery_codes = match_paths(features)
    query_rows = np.flatnonzero(rows >= 0)
    is_same = _verify_path_matches(features, query_rows, rows[query_rows], cameras)
    rows[query_rows[~is_same]] = -1

    is_searched = rows < 0
    if not search_labeled_cameras:
        is_searched &= cameras[:query_count] < 0
    has_paths = features.query.paths is not None and features.gallery.paths is not None
    if has_paths and features.dimension > 2 and is_searched.any():
        is_searched &= ~_find_binary_codes(features.query.features)
    query_rows = np.flatnonzero(is_searched)
    if len(query_rows) and features.distances is not None:
        rows[query_rows] = match_zero_distances(features, query_rows, cameras, gallery_codes)
    elif len(query_rows) and features.dimension:
        rows[query_rows] = match_equal_features(
            features.query.features, features.gallery.features, query_rows, cameras, gallery_codes
        )
    return SelfMatches(np.where(rows < 0, -1, gallery_codes[rows]), gallery_codes)


def _find_binary_codes(features: Array) -> np.ndarray:
    """Return whether each row has at most two distinct values, judged by its first columns."""
    values = features[:, :_BINARY_CHECK_COLUMNS]
    is_minimum = values == values.min(axis=1, keepdims=True)
    is_maximum = values == values.max(axis=1, keepdims=True)
    return (is_minimum | is_maximum).all(axis=1)


def get_camera_codes(features: FeatureSet) -> np.ndarray:
    """Number the cameras of queries, then gallery. An unknown camera or a sole camera is -1."""
    codes = encode_column(concatenate_columns(features.query.cameras, features.gallery.cameras))
    return codes if codes.max() > 0 else np.full(len(codes), -1)


def match_paths(features: FeatureSet) -> tuple[np.ndarray, np.ndarray]:
    """Return the gallery row with the path of each query (or -1), and of each gallery image."""
    query_rows = np.full(len(features.query), -1)
    gallery_rows = np.arange(len(features.gallery))
    if features.query.paths is None or features.gallery.paths is None:
        return query_rows, gallery_rows
    query_paths = features.query.paths.astype(str, copy=False).tolist()
    gallery_paths = features.gallery.paths.astype(str, copy=False).tolist()
    row_by_path = dict(zip(gallery_paths, range(len(gallery_paths))))
    row_by_path.pop("", None)
    query_rows[:] = [row_by_path.get(path, -1) for path in query_paths]
    if len(row_by_path) < len(gallery_paths):
        gallery_rows[:] = [row_by_path.get(path, row) for row, path in enumerate(gallery_paths)]
    return query_rows, gallery_rows


def _verify_path_matches(
    features: FeatureSet, query_rows: np.ndarray, gallery_rows: np.ndarray, cameras: np.ndarray
) -> np.ndarray:
    """Return whether each pair of rows with an equal path also has matching features."""
    if features.distances is not None:
        # A re-ranked self-distance need not be zero, so only pairs across cameras are checked.
        is_same = cameras[query_rows] == cameras[len(features.query) + gallery_rows]
        tolerance = None if is_same.all() else get_zero_tolerance(features)
        if tolerance is not None:
            is_same |= get_matrix_pairs(features, query_rows, gallery_rows) <= tolerance
        return is_same
    is_same = np.ones(len(query_rows), bool)
    if features.query.features is features.gallery.features:
        return is_same
    for chunk in make_slices(len(query_rows), _CHUNK_ROWS):
        differences = features.query.features[query_rows[chunk]]
        differences = differences - features.gallery.features[gallery_rows[chunk]]
        limits = SAME_PATH_TOLERANCE * features.query.lengths[query_rows[chunk]]
        is_same[chunk] = np.linalg.norm(differences, axis=1) <= limits
    return is_same


def match_equal_features(
    query: Array, gallery: Array, query_rows: Array, cameras: Array, gallery_codes: Array
) -> Array:
    """Return, for each of `query_rows`, a gallery row with its camera and feature, or -1.

    Two features are equal if no value differs by more than the rounding error of their dtypes.
    `cameras` has the queries' codes, then the gallery's. Gallery rows that equal the same query
    get the same entry in `gallery_codes`, which is modified in place.
    """
    query_sample = query[:: -(-len(query) // _SAMPLE_ROWS)]
    gallery_sample = gallery[:: -(-len(gallery) // _SAMPLE_ROWS)]
    errors = {_estimate_rounding_error(query_sample), _estimate_rounding_error(gallery_sample)}
    relative, absolute = np.sum(list(errors), axis=0)
    spread = np.median(np.abs(gallery_sample - np.median(gallery_sample, axis=0)))
    absolute += FEATURE_TOLERANCE * spread

    # Equal features are adjacent when sorted by any column. Each query scans its shortest range
    # among a few columns, which avoids comparing all pairs.
    candidates = []
    starts = np.zeros(len(query_rows), np.int64)
    stops = np.full(len(query_rows), len(gallery) + 1)
    sort_columns = np.argsort(-gallery_sample.var(axis=0))[:_SORT_COLUMN_COUNT]
    for index, column in enumerate(sort_columns):
        gallery_values = gallery[:, column].astype(np.float64)
        candidates.append(np.argsort(gallery_values, kind="stable"))
        sorted_values = gallery_values[candidates[-1]]
        values = query[query_rows, column].astype(np.float64)
        tolerance = relative * np.abs(values) + absolute
        lower = np.searchsorted(sorted_values, values - tolerance)
        upper = np.searchsorted(sorted_values, values + tolerance, "right")
        is_shorter = upper - lower < stops - starts
        starts[is_shorter] = index * len(gallery) + lower[is_shorter]
        stops[is_shorter] = index * len(gallery) + upper[is_shorter]
    ranges = (query_rows, starts, stops, np.concatenate(candidates))
    return _scan_candidates(query, gallery, ranges, cameras, relative, absolute, gallery_codes)


def _estimate_rounding_error(values: Array) -> tuple[float, float]:
    """Return the maximum relative and absolute error of the narrowest dtype that fits `values`."""
    with np.errstate(over="ignore"):
        float32_values = values.astype(np.float32)
        float16_values = values.astype(np.float16)
    if not np.array_equal(float32_values, values):
        return 0.0, 0.0
    is_bfloat16 = not (float32_values.view(np.uint32) & 0xFFFF).any()
    if is_bfloat16:
        return 2.0**-8, 0.0
    if np.array_equal(float16_values, values):
        return 2.0**-11, 2.0**-25
    return 2.0**-24, 0.0


@jit_kernel
def _scan_candidates(
    query: Array,
    gallery: Array,
    ranges: tuple[Array, Array, Array, Array],
    cameras: Array,
    relative: float,
    absolute: float,
    gallery_codes: Array,
) -> Array:
    query_rows, starts, stops, candidates = ranges
    matches = np.full(len(query_rows), -1)
    is_matched = np.zeros(len(gallery), np.bool_)
    for index, query_row in enumerate(query_rows):
        for row in candidates[starts[index] : stops[index]]:
            if cameras[query_row] != cameras[len(query) + row]:
                continue
            for column in range(query.shape[1]):
                a = np.float64(query[query_row, column])
                b = np.float64(gallery[row, column])
                if abs(a - b) > relative * min(abs(a), abs(b)) + absolute:
                    break
            else:
                if matches[index] < 0:
                    matches[index] = row
                    if is_matched[row]:  # An earlier query has grouped this row's duplicates.
                        break
                is_matched[row] = True
                gallery_codes[row] = gallery_codes[matches[index]]
    return matches


def get_zero_tolerance(member: FeatureSet) -> float | None:
    """Return the largest distance that counts as zero, or None if any value is negative."""
    sample = get_matrix_rows(member, get_query_sample(member)).astype(np.float64)
    tolerance = ZERO_DISTANCE_TOLERANCE * float(np.median(np.abs(sample)))
    return None if sample.min() < -tolerance else tolerance


def match_zero_distances(
    member: FeatureSet, query_rows: Array, cameras: Array, gallery_codes: Array
) -> Array:
    """Like `match_equal_features`, with each query's nearest gallery rows if they are at zero."""
    matches = np.full(len(query_rows), -1)
    tolerance = get_zero_tolerance(member)
    if tolerance is None:
        return matches
    assert member.distances is not None
    gallery_cameras = cameras[len(member.query) :]
    columns = convert_to_slice(member.gallery.extras[ROW_COLUMN])
    for index, query_row in enumerate(query_rows):
        distances = member.distances[member.query.extras[ROW_COLUMN][query_row]][columns]
        rows = np.flatnonzero(distances <= tolerance)
        rows = rows[gallery_cameras[rows] == cameras[query_row]]
        if len(rows):
            rows = rows[distances[rows] == distances[rows].min()]
            matches[index] = rows[0]
            gallery_codes[rows] = gallery_codes[rows[0]]
    return matches
