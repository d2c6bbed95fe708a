"""The torch backend. It runs on any device, and copies only ranks and indices to the host.

Blocks are float64 on GPUs with fast float64 arithmetic, which leaves the host almost no near ties
to resolve, and float32 otherwise.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastvehicle.backends.device import resolve_device_name
from fastvehicle.backends.precision import disable_tf32
from fastvehicle.backends.transfers import get_available_bytes, has_fast_float64
from fastvehicle.ranking.distances import Distance, DistanceBlock, EmbeddingDistance
from fastvehicle.ranking.kernels.counting import ExactDistanceFunction, resolve_ties
from fastvehicle.ranking.kernels.interface import (
    Backend,
    Mixtures,
    NeighborSearch,
    PositionMoments,
    RankedBlock,
)
from fastvehicle.ranking.kernels.top_k import TopK
from fastvehicle.ranking.kernels.torch_distances import TorchDistances
from fastvehicle.ranking.protocol import GroundTruth, SameIdentityPairs
from fastvehicle.utils.memory import Array
from fastvehicle.utils.numba_jit import make_even_slices, map_parallel, partition_rows, shift_slice

MAX_BLOCK_VALUES = 1 << 26
# Ranking takes up to 80 bytes for each distance of a block. The remainder is for the features.
AVAILABLE_BYTES_PER_VALUE = 256
# The near ties that one host thread resolves at a time, on average.
TASK_TIES = 1 << 10


class _DevicePairs:
    """Same-identity pairs on the device, with each query's matches in a row of a padded matrix.

    Every row ends in padding. `slots` holds the flat index of each match in that matrix.
    """

    def __init__(
        self, pairs: SameIdentityPairs, row_count: int, upload: Callable[[Array], Tensor]
    ) -> None:
        self.match_rows = pairs.rows[pairs.is_match]
        self.starts = np.searchsorted(self.match_rows, np.arange(row_count + 1))
        match_counts = np.diff(self.starts)
        width = int(match_counts.max()) + 1
        self.rows = upload(pairs.rows)
        self.columns = upload(pairs.columns)
        self.counts = upload(match_counts[:, None])
        self.padding = torch.arange(width, device=self.rows.device) >= self.counts
        self.slots = (~self.padding).view(-1).nonzero()[:, 0]
        self.matches = self.rows.new_zeros(row_count, width)
        self.matches.view(-1)[self.slots] = upload(pairs.columns[pairs.is_match])

    def download_matches(self, padded: Tensor) -> Array:
        """Return the entries of a padded matrix that belong to matches, query by query."""
        return padded.reshape(-1)[self.slots].cpu().numpy()


class TorchBackend(Backend):
    """Blocks are tensors on `device`. `dtype` overrides the choice between float32 and float64."""

    def __init__(self, device: str, dtype: torch.dtype | None = None) -> None:
        self.device = torch.device(resolve_device_name(device))
        self.dtype = dtype or (torch.float64 if has_fast_float64(self.device) else torch.float32)
        self._distances = TorchDistances(self.device, self.dtype)
        self._upload = self._distances.upload
        self._block_values = 0

    @contextmanager
    def activate(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(disable_tf32())
            stack.enter_context(torch.autocast(self.device.type, enabled=False))
            block_values = MAX_BLOCK_VALUES
            if self.device.type == "cuda":
                # Worker threads use the default stream, so the calling thread must too.
                stack.enter_context(torch.cuda.device(self.device))
                stack.enter_context(torch.cuda.stream(torch.cuda.default_stream(self.device)))
                block_values = get_available_bytes(self.device) // AVAILABLE_BYTES_PER_VALUE
            # Cached blocks are keyed by their rows, so the block size is set only once.
            self._block_values = self._block_values or min(block_values, MAX_BLOCK_VALUES)
            yield

    def split_queries(self, query_count: int, gallery_size: int, copies: int = 1) -> list[slice]:
        return make_even_slices(query_count, self._block_values // (gallery_size * copies))

    def map_rows[R](
        self, function: Callable[[slice], R], rows: slice, row_size: int, thread_rows: int
    ) -> list[R]:
        tasks = self.split_queries(rows.stop - rows.start, row_size)
        return [function(shift_slice(task, rows.start)) for task in tasks]

    def compute_block(self, distance: Distance, rows: slice) -> DistanceBlock:
        return DistanceBlock(*self._distances.compute_block(distance, rows))

    def stack_blocks(self, distances: Sequence[Distance], rows: slice) -> DistanceBlock:
        shape = (len(distances), rows.stop - rows.start, distances[0].shape[1])
        values = torch.empty(shape, dtype=self.dtype, device=self.device)
        tolerances = np.empty(shape[:2])
        for index, distance in enumerate(distances):
            values[index], tolerances[index] = self._distances.compute_block(distance, rows)
        return DistanceBlock(values, tolerances)

    def rank_block(
        self,
        block: DistanceBlock,
        pairs: SameIdentityPairs,
        compute_exact: ExactDistanceFunction | None,
        preview_count: int = 0,
    ) -> RankedBlock:
        device_pairs = _DevicePairs(pairs, len(block.values), self._upload)
        matches, ranks = self._rank_matches(
            block.values, block.tolerance, device_pairs, compute_exact
        )
        return RankedBlock(matches, ranks, _find_smallest(block.values, preview_count).columns)

    def rank_mixtures(
        self,
        blocks: DistanceBlock,
        first_row: int,
        rows: slice,
        ground_truth: GroundTruth,
        mixtures: Mixtures,
    ) -> list[RankedBlock]:
        block_rows = shift_slice(rows, -first_row)
        values: Tensor = blocks.values[:, block_rows]
        row_count = values.shape[1]
        pairs = _DevicePairs(ground_truth.get_pairs(rows), row_count, self._upload)
        tolerances = mixtures.weights @ blocks.tolerance[:, block_rows]
        excluded = self._upload(mixtures.excluded, self.dtype)
        rankings = []
        for index, weights in enumerate(self._upload(mixtures.weights, self.dtype)):
            mixed = (weights @ values.flatten(1)).view(row_count, -1)
            mixed += excluded
            compute_exact = mixtures.build_exact(index, rows.start)
            matches, ranks = self._rank_matches(mixed, tolerances[index], pairs, compute_exact)
            rankings.append(RankedBlock(matches, ranks, np.empty((row_count, 0), np.int64)))
        return rankings

    def _rank_matches(
        self,
        values: Tensor,
        tolerances: Array,
        pairs: _DevicePairs,
        compute_exact: ExactDistanceFunction | None,
    ) -> tuple[Array, Array]:
        """Compute what `counting.rank_matches` does, by binary search among each row's matches."""
        gallery_size = values.shape[1]
        width = pairs.matches.shape[1]
        unsorted = values.gather(1, pairs.matches).masked_fill_(pairs.padding, torch.inf)
        distances, order = unsorted.sort(dim=1, stable=True)
        matches = pairs.matches.gather(1, order)
        values[pairs.rows, pairs.columns] = torch.inf
        margins = values.new_zeros(len(values), 1)
        if compute_exact is not None:
            largest = distances.masked_fill(pairs.padding, 0).abs().amax(1, keepdim=True)
            row_tolerances = self._upload(tolerances[:, None], self.dtype)
            margins = row_tolerances + self._distances.value_tolerance * largest
        limits = distances.gather(1, (pairs.counts - 1).clamp(min=0)) + margins
        limits.masked_fill_(pairs.counts == 0, -torch.inf)

        # An image beyond a row's limit changes no rank. Each other one gets the slot of the first
        # match that is not nearer. The slot before a row's first is the previous row's padding.
        images = (values <= limits).view(-1).nonzero()[:, 0]
        rows = images // gallery_size
        slots = torch.searchsorted(distances, values, out_int32=True).view(-1)[images].long()
        slots.add_(rows, alpha=width)
        image_values = values.view(-1)[images]
        gaps_after = distances.view(-1)[slots].sub_(image_values)
        is_tied = gaps_after == 0
        has_near_tie = torch.zeros_like(pairs.padding)
        near_tie_images = images[:0]
        if compute_exact is not None:
            image_margins = margins.view(-1)[rows]
            gaps_before = distances.view(-1)[slots - 1].sub_(image_values).abs_()
            is_near_tie = torch.minimum(gaps_before, gaps_after) < image_margins
            near_ties = is_near_tie.nonzero()[:, 0]
            near_tie_images = images[near_ties]
            for step, gaps in enumerate((gaps_after, gaps_before)):
                within_margin = near_ties[gaps[near_ties] < image_margins[near_ties]]
                has_near_tie.view(-1)[slots[within_margin] - step] = True
            # A match further from such an image is within the margin of an adjacent match.
            is_adjacent = distances.diff(dim=1) < margins
            has_near_tie[:, 1:] |= is_adjacent
            has_near_tie[:, :-1] |= is_adjacent
            is_tied &= ~is_near_tie
            slots[near_ties] = width - 1  # Padding, whose count is discarded.

        tied = is_tied.nonzero()[:, 0]
        if len(tied):  # Equal values that are final rank in gallery order.
            run_starts = torch.searchsorted(distances, distances)
            run_starts += width * torch.arange(len(values), device=self.device)[:, None]
            keys = run_starts * gallery_size + matches
            tied_keys = slots[tied] * gallery_size + images[tied] % gallery_size
            slots[tied] = torch.searchsorted(keys.view(-1), tied_keys)
        counts = torch.bincount(slots, minlength=distances.numel()).view(-1, width).cumsum(1)

        host_matches = pairs.download_matches(matches)
        ranks = pairs.download_matches(counts)
        host_distances = pairs.download_matches(distances.double())
        match_arrays = (pairs.starts, host_distances, host_matches, ranks)
        host_has_near_tie = pairs.download_matches(has_near_tie)
        host_near_ties = near_tie_images.cpu().numpy()

        def resolve_rows(task: slice) -> None:
            bounds = np.array([task.start, task.stop]) * gallery_size
            start, stop = np.searchsorted(host_near_ties, bounds)
            tie_pairs = np.divmod(host_near_ties[start:stop] - bounds[0], gallery_size)
            resolve_ties(
                match_arrays, pairs.match_rows, host_has_near_tie, tie_pairs, task, compute_exact
            )

        tie_count = len(host_near_ties) + int(host_has_near_tie.sum())
        rows_per_task = TASK_TIES * len(values) // max(tie_count, 1)
        map_parallel(resolve_rows, partition_rows(len(values), rows_per_task))
        return host_matches, ranks

    def select_candidates(
        self, block: DistanceBlock, top: int, skipped_columns: Array
    ) -> tuple[Array, Array]:
        values: Tensor = block.values
        skipping_rows = np.flatnonzero(skipped_columns >= 0)
        values[self._upload(skipping_rows), self._upload(skipped_columns[skipping_rows])] = (
            torch.inf
        )
        kth_distances = values.topk(top, dim=1, largest=False, sorted=False).values.amax(1)
        row_tolerances = self._upload(block.tolerance, self.dtype)
        margins = row_tolerances + self._distances.value_tolerance * kth_distances.abs()
        limits = (kth_distances + 2 * margins).clamp(max=torch.finfo(self.dtype).max)
        rows, columns = (values <= limits[:, None]).nonzero().cpu().numpy().T
        return np.ascontiguousarray(rows), np.ascontiguousarray(columns)

    def search_neighbors(
        self, metric: EmbeddingDistance, k: int, groups: Array | None
    ) -> NeighborSearch:
        vector_count = metric.shape[0]
        search = NeighborSearch.allocate(vector_count, k)
        device_groups = None if groups is None else self._upload(groups)
        for rows in self.split_queries(vector_count, vector_count):
            values, search.tolerance[rows] = self._distances.compute_block(metric, rows)
            search.farthest[rows] = values.argmax(1).cpu().numpy()
            if device_groups is not None:
                values.masked_fill_(device_groups[rows, None] == device_groups, torch.inf)
            smallest = _find_smallest(values, k)
            search.nearest.distances[rows] = smallest.distances
            search.nearest.columns[rows] = smallest.columns
        return search

    def sum_positions(self, values: Any, pairs: SameIdentityPairs) -> PositionMoments:
        gallery_size = values.shape[2]
        ignored_rows = self._upload(pairs.rows[~pairs.is_match])
        ignored_columns = self._upload(pairs.columns[~pairs.is_match])
        keys = values.transpose(0, 1).float().clamp(min=0).contiguous()
        keys[ignored_rows, :, ignored_columns] = torch.inf
        order = keys.argsort(dim=2, stable=True)
        sequence = torch.arange(gallery_size, dtype=torch.float64, device=self.device)
        positions = sequence.new_empty(order.shape).scatter_(2, order, sequence.expand_as(order))
        positions[ignored_rows, :, ignored_columns] = 0
        device_pairs = _DevicePairs(pairs, len(keys), self._upload)
        matches = device_pairs.matches[:, None].expand(-1, keys.shape[1], -1)
        match_positions = positions.gather(2, matches)
        match_positions.masked_fill_(device_pairs.padding[:, None], 0)
        sums = (
            positions @ positions.mT,
            match_positions @ match_positions.mT,
            match_positions.sum(2),
        )
        return PositionMoments(*(tensor.cpu().numpy() for tensor in sums))


def _find_smallest(values: Tensor, k: int) -> TopK:
    """Return each row's `k` smallest finite values in float32, with ties in column order."""
    result = TopK(len(values), k)
    if k == 0:
        return result
    values = values.float()
    distances, columns = values.topk(min(k + 1, values.shape[1]), dim=1, largest=False)
    # topk orders ties arbitrarily, so rows that have any are sorted.
    tied_rows = (distances.diff(dim=1) == 0).any(1).nonzero()[:, 0]
    columns[tied_rows] = values[tied_rows].argsort(dim=1, stable=True)[:, : columns.shape[1]]
    columns.masked_fill_(distances.isinf(), -1)
    width = min(k, values.shape[1])
    result.distances[:, :width] = distances[:, :width].cpu().numpy()
    result.columns[:, :width] = columns[:, :width].cpu().numpy()
    return result
