"""Compute the rank of each true match without sorting the gallery. Every score derives from this.

The rank of a match is one plus the number of images before it, so it suffices to sort the matches
and count the negatives between consecutive ones. A negative within the float32 rounding error of a
match (a near tie) is compared in float64. Equal distances rank in gallery order.
"""

from collections.abc import Callable

import numpy as np

from fastvehicle.ranking.distances import VALUE_TOLERANCE, DistanceBlock
from fastvehicle.ranking.protocol import SameIdentityPairs
from fastvehicle.utils.memory import Array
from fastvehicle.utils.numba_jit import jit_kernel

# Maps (rows, columns) to their float64 distances.
ExactDistanceFunction = Callable[[Array, Array], Array]
# The offset of each query's matches, then each match's distance, gallery row and count of
# preceding images.
MatchArrays = tuple[Array, Array, Array, Array]

# Near ties are resolved in batches of this size. With collapsed features, every image is one.
MAX_NEAR_TIES = 1 << 17
_CHUNK_SIZE = 256
# Flags a histogram bin that overlaps a match. It is the top bit of the count: one load reads both.
_MATCH_BIN_FLAG = 1 << 31


def rank_matches(
    block: DistanceBlock, pairs: SameIdentityPairs, compute_exact: ExactDistanceFunction | None
) -> tuple[Array, Array]:
    """Return the true matches' gallery rows and 1-based ranks, ordered by query and then by rank.

    `compute_exact` resolves near ties. If it is None, the float32 values are final. The entries of
    `block` at `pairs` are overwritten with infinity.
    """
    values = block.values
    row_count, gallery_size = values.shape
    match_rows = pairs.rows[pairs.is_match]
    matches = pairs.columns[pairs.is_match]
    distances = values[match_rows, matches].astype(np.float64)
    values[pairs.rows, pairs.columns] = np.inf
    starts = np.searchsorted(match_rows, np.arange(row_count + 1))
    margins = np.zeros(len(matches))
    if compute_exact is not None:
        margins = block.tolerance[match_rows] + VALUE_TOLERANCE * np.abs(distances)

    counts = np.zeros(len(matches), np.int64)
    has_near_tie = np.zeros(len(matches), np.bool_)
    near_ties = np.empty(MAX_NEAR_TIES + gallery_size, np.int64)
    match_arrays = (starts, distances, matches, counts)
    first_row = 0
    while first_row < row_count:
        remaining_arrays = (starts[first_row:], distances, matches, counts)
        tie_count, completed_count = _count_preceding_images(
            values[first_row:], remaining_arrays, margins, has_near_tie, near_ties
        )
        tie_pairs = np.divmod(near_ties[:tie_count], gallery_size)
        rows = slice(first_row, first_row + completed_count)
        resolve_ties(match_arrays, match_rows, has_near_tie, tie_pairs, rows, compute_exact)
        first_row += completed_count
    return matches, counts


def resolve_ties(
    match_arrays: MatchArrays,
    match_rows: Array,
    has_near_tie: Array,
    tie_pairs: tuple[Array, Array],
    rows: slice,
    compute_exact: ExactDistanceFunction | None,
) -> None:
    """Convert the counts in `match_arrays` to ranks for the queries `rows`, in place.

    The counts omit `tie_pairs`: the (row - rows.start, column) of images within the margin of a
    match. Those images and the matches flagged in `has_near_tie` are compared by `compute_exact`.
    """
    starts, distances, matches, counts = match_arrays
    tie_rows, tie_columns = tie_pairs
    tie_distances: Array = np.empty(0)
    first_match = starts[rows.start]
    tied_matches = first_match + np.flatnonzero(has_near_tie[first_match : starts[rows.stop]])
    if compute_exact is not None and len(tied_matches):
        queries = np.concatenate([match_rows[tied_matches], rows.start + tie_rows])
        columns = np.concatenate([matches[tied_matches], tie_columns])
        # In gallery order, an image that several queries need is fetched only once.
        order = np.argsort(columns)
        exact_distances = np.empty(len(columns))
        exact_distances[order] = compute_exact(queries[order], columns[order])
        distances[tied_matches], tie_distances = np.split(exact_distances, [len(tied_matches)])
    tie_starts = np.searchsorted(tie_rows, np.arange(rows.stop - rows.start + 1))
    remaining_arrays = (starts[rows.start :], distances, matches, counts)
    _convert_counts_to_ranks(remaining_arrays, tie_starts, tie_distances, tie_columns)


@jit_kernel
def _find_insertion_index(distances: Array, columns: Array, distance: float, column: int) -> int:
    """Return the number of sorted (`distances`, `columns`) that precede (`distance`, `column`)."""
    low = 0
    high = len(distances)
    while low < high:
        middle = (low + high) >> 1
        if (distances[middle], columns[middle]) < (distance, column):
            low = middle + 1
        else:
            high = middle
    return low


@jit_kernel
def _sort_matches(distances: Array, columns: Array, margins: Array) -> None:
    """Sort the three arrays in place by distance, then column.

    This is a Shell sort, which compiles in a fraction of the time of argsort.
    """
    gap = len(distances)
    while gap > 1:
        gap = max(gap * 3 // 10, 1)
        for start in range(gap, len(distances)):
            distance = distances[start]
            column = columns[start]
            margin = margins[start]
            i = start
            while i >= gap and (distances[i - gap], columns[i - gap]) > (distance, column):
                distances[i] = distances[i - gap]
                columns[i] = columns[i - gap]
                margins[i] = margins[i - gap]
                i -= gap
            distances[i] = distance
            columns[i] = column
            margins[i] = margin


@jit_kernel
def _count_preceding_images(
    values: Array,
    match_arrays: MatchArrays,
    all_margins: Array,
    has_near_tie: Array,
    near_ties: Array,
) -> tuple[int, int]:
    """Sort each row's matches, and count the images that precede each by more than the margin.

    The distance range of the matches is divided into histogram bins. An image in a bin that
    overlaps no match only increments that bin; the others are located by binary search. Images
    within the margin of a match go into `near_ties` as flat indices, and set its `has_near_tie`.

    Returns the number of near ties and the number of completed rows. It stops early when
    `near_ties` lacks the capacity for another row.
    """
    starts, all_distances, all_matches, all_counts = match_arrays
    width = values.shape[1]
    max_bin_count = min(max(width // 2, 8), 8192)
    histogram = np.zeros(max_bin_count + 3, np.uint32)
    bin_indices = np.empty(_CHUNK_SIZE, np.uint32)
    flagged_columns = np.empty(width + 1, np.uint32)
    tie_count = 0
    for row in range(len(values)):
        first = starts[row]
        last = starts[row + 1]
        if tie_count + width > len(near_ties):
            return tie_count, row
        if first == last:
            continue
        distances = all_distances[first:last]
        matches = all_matches[first:last]
        margins = all_margins[first:last]
        counts = all_counts[first:last]
        _sort_matches(distances, matches, margins)
        margin = max(margins[0], margins[-1])
        bin_count = min(max_bin_count, 128 * len(matches))
        padding = 2 * margin + 1e-6 * max(abs(distances[0]), abs(distances[-1])) + 1e-30
        low = np.float32(distances[0] - padding)
        high = np.float32(distances[-1] + padding)
        scale = np.float32(bin_count / (np.float64(high) - low))
        overflow_bin = np.float32(bin_count + 1)
        histogram[: bin_count + 3] = 0
        for distance in distances:
            # The extra 0.05 of a bin covers the float32 rounding of an image's bin index.
            lowest_bin = max(int((distance - margin - low) * scale + 0.95), 0)
            highest_bin = min(int((distance + margin - low) * scale + 1.05), bin_count + 1)
            for bin_index in range(lowest_bin, highest_bin + 1):
                histogram[bin_index] = _MATCH_BIN_FLAG

        flagged_count = np.uint32(0)
        for start in range(0, width, _CHUNK_SIZE):
            chunk = values[row, start : start + _CHUNK_SIZE]
            in_range_count = 0
            for k in range(len(chunk)):
                in_range_count += chunk[k] <= high
            if in_range_count == 0:  # With a good model, most images rank after every match.
                continue
            for k in range(len(chunk)):
                position = (chunk[k] - low) * scale + np.float32(1)
                position = position if position > np.float32(0) else np.float32(0)
                bin_indices[k] = np.int32(position if position < overflow_bin else overflow_bin)
            for k in range(len(chunk)):
                count = histogram[bin_indices[k]]
                histogram[bin_indices[k]] = count + np.uint32(1)
                flagged_columns[flagged_count] = start + k
                flagged_count = np.uint32(flagged_count + (count >> np.uint32(31)))

        bin_index = 0
        for match in range(len(matches)):
            match_bin = min(int((distances[match] - low) * scale + 1.0), bin_count + 1)
            total = 0
            preceding_bins = histogram[bin_index:match_bin]
            for k in range(len(preceding_bins)):
                total += preceding_bins[k] if preceding_bins[k] < _MATCH_BIN_FLAG else 0
            counts[match] = total
            bin_index = max(bin_index, match_bin)
        for entry in range(flagged_count):
            column = np.int64(flagged_columns[entry])
            value = np.float64(values[row, column])
            index = _find_insertion_index(distances, matches, value, column)
            tie_start = index
            tie_stop = index
            while tie_start > 0 and value - distances[tie_start - 1] < margin:
                tie_start -= 1
                has_near_tie[first + tie_start] = True
            while tie_stop < len(matches) and distances[tie_stop] - value < margin:
                has_near_tie[first + tie_stop] = True
                tie_stop += 1
            if tie_start < tie_stop:
                near_ties[tie_count] = row * width + column
                tie_count += 1
            elif index < len(matches):
                counts[index] += 1
        for match in range(1, len(matches)):
            counts[match] += counts[match - 1]
    return tie_count, len(values)


@jit_kernel
def _convert_counts_to_ranks(
    match_arrays: MatchArrays, tie_starts: Array, tie_distances: Array, tie_columns: Array
) -> None:
    """Add the near ties, by their exact distances, and the matches themselves to the counts."""
    starts, all_distances, all_matches, all_counts = match_arrays
    for row in range(len(tie_starts) - 1):
        first = starts[row]
        last = starts[row + 1]
        distances = all_distances[first:last]
        matches = all_matches[first:last]
        counts = all_counts[first:last]
        tie_counts = np.zeros(len(matches) + 1, np.int64)
        # Matches that this sort swaps had no counted image between them, so `counts` stays valid.
        _sort_matches(distances, matches, np.zeros(len(matches)))
        for entry in range(tie_starts[row], tie_starts[row + 1]):
            index = _find_insertion_index(
                distances, matches, tie_distances[entry], tie_columns[entry]
            )
            tie_counts[index] += 1
        offset = 0
        for match in range(len(matches)):
            offset += tie_counts[match] + 1
            counts[match] += offset
