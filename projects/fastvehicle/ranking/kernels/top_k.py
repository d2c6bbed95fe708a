"""Maintain the k smallest values of each row of a distance matrix that arrives in tiles."""

import numpy as np

from fastvehicle.utils.memory import Array
from fastvehicle.utils.numba_jit import jit_kernel

_CHUNK_SIZE = 64


class TopK:
    """The (rows, k) smallest `distances` so far, ascending, and their `columns`, padded with -1."""

    def __init__(self, row_count: int, k: int) -> None:
        self.distances = np.full((row_count, k), np.inf, np.float32)
        self.columns = np.full((row_count, k), -1, np.int64)

    def update_rows(self, values: Array, first_row: int = 0, first_column: int = 0) -> "TopK":
        """Merge the tile `values`, whose origin is (`first_row`, `first_column`). Returns self."""
        _merge_rows(values, self.distances[first_row:], self.columns[first_row:], first_column)
        return self

    def update_transposed(self, values: Array, first_row: int, first_column: int) -> None:
        """Merge `values.T` as `update_rows` would, without the cost of transposing."""
        rows = slice(first_row, first_row + values.shape[1])
        limits = self.distances[rows, -1].copy()
        _merge_columns(values, self.distances[rows], self.columns[rows], limits, first_column)


@jit_kernel
def _insert_sorted(distances: Array, columns: Array, value: float, column: int) -> None:
    """Insert (`value`, `column`) into the sorted fixed-size arrays, and drop the largest entry."""
    i = len(distances)
    while i > 0 and (
        distances[i - 1] > value or (distances[i - 1] == value and columns[i - 1] > column)
    ):
        if i < len(distances):
            distances[i] = distances[i - 1]
            columns[i] = columns[i - 1]
        i -= 1
    if i < len(distances):
        distances[i] = value
        columns[i] = column


@jit_kernel
def _merge_rows(values: Array, distances: Array, columns: Array, first_column: int) -> None:
    for row in range(len(values)):
        for start in range(0, values.shape[1], _CHUNK_SIZE):
            chunk = values[row, start : start + _CHUNK_SIZE]
            limit = distances[row, -1]
            candidate_count = 0
            for k in range(len(chunk)):
                candidate_count += chunk[k] <= limit
            if candidate_count:
                for k in range(len(chunk)):
                    if chunk[k] <= distances[row, -1]:
                        column = first_column + start + k
                        _insert_sorted(distances[row], columns[row], chunk[k], column)


@jit_kernel
def _merge_columns(
    values: Array, distances: Array, columns: Array, limits: Array, first_column: int
) -> None:
    """Merge `values.T`. `limits` is a contiguous copy of `distances[:, -1]`, and is updated."""
    for row in range(len(values)):
        for start in range(0, values.shape[1], _CHUNK_SIZE):
            chunk = values[row, start : start + _CHUNK_SIZE]
            chunk_limits = limits[start:]
            candidate_count = 0
            for k in range(len(chunk)):
                candidate_count += chunk[k] <= chunk_limits[k]
            if candidate_count:
                for k in range(len(chunk)):
                    if chunk[k] <= chunk_limits[k]:
                        column = first_column + row
                        _insert_sorted(distances[start + k], columns[start + k], chunk[k], column)
                        chunk_limits[k] = distances[start + k, -1]
