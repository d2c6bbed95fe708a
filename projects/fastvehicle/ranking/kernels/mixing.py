"""Rank the true matches under many fusion weights, by comparing each match with every image.

This takes more comparisons than `counting`, but they vectorize and need no sorting or setup, so it
is several times faster when queries have few matches.
"""

import numpy as np

from fastvehicle.ranking.protocol import SameIdentityPairs
from fastvehicle.utils.memory import Array
from fastvehicle.utils.numba_jit import jit_kernel

MAX_MEAN_MATCHES = 150  # Per query. Above this, `counting` is faster.


def rank_mixtures(
    values: Array, first_row: int, weights: Array, pairs: SameIdentityPairs, exclusion_mask: Array
) -> list[tuple[Array, Array]]:
    """Rank the queries of `pairs` under each candidate's weights, in float32.

    Args:
        values: (members, queries, gallery) distances.
        first_row: The query of `values` that is row 0 of `pairs`.
        weights: (candidates, members) weights.
        pairs: The same-identity pairs of the queries to rank.
        exclusion_mask: (gallery,) float32: infinity for excluded images, otherwise zero.

    Returns:
        For each candidate, the (matches, ranks) that `rank_matches` would return.
    """
    match_rows = pairs.rows[pairs.is_match]
    matches = pairs.columns[pairs.is_match]
    row_bounds = np.arange(pairs.rows.max(initial=-1) + 2)
    match_lists = (np.searchsorted(match_rows, row_bounds), matches)
    is_ignored = ~pairs.is_match
    ignored_lists = (np.searchsorted(pairs.rows[is_ignored], row_bounds), pairs.columns[is_ignored])
    base_weights = weights.min(axis=0)
    split_weights = (base_weights.astype(np.float32), (weights - base_weights).astype(np.float32))
    ranks = np.empty((len(weights), len(matches)), np.int64)
    _rank_candidates(
        values, first_row, split_weights, match_lists, ignored_lists, exclusion_mask, ranks
    )
    # Pack (query, rank, match) into one integer, so that a single sort orders the matches.
    bit_count = len(exclusion_mask).bit_length()
    field_mask = (1 << bit_count) - 1
    sorted_keys = np.sort((match_rows << bit_count | ranks) << bit_count | matches, axis=1)
    return [(keys & field_mask, keys >> bit_count & field_mask) for keys in sorted_keys]


@jit_kernel
def _rank_candidates(
    values: Array,
    first_row: int,
    split_weights: tuple[Array, Array],
    match_lists: tuple[Array, Array],
    ignored_lists: tuple[Array, Array],
    exclusion_mask: Array,
    ranks: Array,
) -> None:
    """Write the (candidates, matches) `ranks`.

    `split_weights` holds the (members,) weights common to all candidates and the (candidates,
    members) remainders. `match_lists` and `ignored_lists` are (row offsets, columns), as in CSR.
    """
    base_weights, extra_weights = split_weights
    starts, matches = match_lists
    ignored_starts, ignored_columns = ignored_lists
    base = np.empty_like(exclusion_mask)
    mixed = np.empty_like(exclusion_mask)
    buffer = np.empty_like(exclusion_mask)
    for row in range(len(starts) - 1):
        row_matches = matches[starts[row] : starts[row + 1]]
        if len(row_matches) == 0:
            continue
        _add_weighted_sum(exclusion_mask, values, first_row + row, base_weights, base)
        for column in ignored_columns[ignored_starts[row] : ignored_starts[row + 1]]:
            base[column] = np.inf
        for candidate in range(len(extra_weights)):
            _add_weighted_sum(base, values, first_row + row, extra_weights[candidate], mixed)
            _rank_row(mixed, row_matches, buffer, ranks[candidate, starts[row] : starts[row + 1]])


@jit_kernel
def _add_weighted_sum(base: Array, values: Array, row: int, weights: Array, out: Array) -> None:
    """Write `base + weights @ values[:, row]` to `out`."""
    is_initialized = False
    for member in range(len(weights)):
        weight = weights[member]
        distances = values[member, row]
        if weight and is_initialized:
            for k in range(len(out)):
                out[k] += weight * distances[k]
        elif weight or (member == len(weights) - 1 and not is_initialized):
            is_initialized = True
            for k in range(len(out)):
                out[k] = base[k] + weight * distances[k]


@jit_kernel
def _rank_row(distances: Array, matches: Array, buffer: Array, out: Array) -> None:
    """Write the rank of each of `matches` among the (gallery,) `distances` to `out`.

    Most matches are nearer than most of the gallery. Those below a limit are therefore compared
    only with the distances below it, which are compacted into `buffer`.
    """
    total = 0.0
    square_total = 0.0
    for column in matches:
        total = total + distances[column]
        square_total = square_total + np.float64(distances[column]) ** 2
    mean = total / len(matches)
    limit = np.float32(mean + max(square_total / len(matches) - mean**2, 0.0) ** 0.5)
    # Row 0 is for the matches below the limit, and row 1 for those above it.
    columns = np.empty((2, len(matches)), np.int64)
    slots = np.empty((2, len(matches)), np.int64)
    buffer_size = np.uint32(0)
    start = 0
    below_count = 0
    above_count = 0
    for index in range(len(matches) + 1):
        stop = matches[index] if index < len(matches) else len(distances)
        for value in distances[start:stop]:
            buffer[buffer_size] = value
            buffer_size = np.uint32(buffer_size + (value <= limit))
        start = stop
        if index < len(matches) and distances[stop] <= limit:
            columns[0, below_count] = buffer_size
            slots[0, below_count] = index
            below_count += 1
        elif index < len(matches):
            columns[1, above_count] = stop
            slots[1, above_count] = index
            above_count += 1
    _count_ranks(buffer[:buffer_size], columns[0, :below_count], slots[0], out)
    _count_ranks(distances, columns[1, :above_count], slots[1], out)


@jit_kernel
def _count_ranks(distances: Array, matches: Array, slots: Array, out: Array) -> None:
    """Write the rank of `matches[i]` to `out[slots[i]]`, four matches per pass over `distances`.

    `matches` must be in gallery order, which is also the order of ties.
    """
    limits = np.empty(4, np.float32)
    counts = np.empty(4, np.int64)
    last = len(matches) - 1
    for first in range(0, len(matches), 4):
        for lane in range(4):
            distance = distances[matches[min(first + lane, last)]]
            limits[lane] = np.nextafter(distance, np.float32(np.inf))
            counts[lane] = 1
        start = 0
        for lane in range(min(4, last + 1 - first)):
            column = matches[first + lane]
            _count_below_limits(distances[start:column], limits, counts)
            start = column
            limits[lane] = distances[column]  # From this column on, a tie ranks after the match.
        _count_below_limits(distances[start:], limits, counts)
        for lane in range(min(4, last + 1 - first)):
            out[slots[first + lane]] = counts[lane]


@jit_kernel
def _count_below_limits(distances: Array, limits: Array, counts: Array) -> None:
    """Add the number of `distances` below each of the four `limits` to `counts`."""
    limit_a = limits[0]
    limit_b = limits[1]
    limit_c = limits[2]
    limit_d = limits[3]
    count_a = count_b = count_c = count_d = np.int32(0)
    for k in range(len(distances)):
        value = distances[k]
        count_a = np.int32(count_a + (value < limit_a))
        count_b = np.int32(count_b + (value < limit_b))
        count_c = np.int32(count_c + (value < limit_c))
        count_d = np.int32(count_d + (value < limit_d))
    for lane, count in enumerate((count_a, count_b, count_c, count_d)):
        counts[lane] += count
