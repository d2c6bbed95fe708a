"""Rank the queries of an evaluation split in blocks, so that memory use stays bounded."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fastvehicle.evaluation.metrics import PerQueryResults, RocAccumulator
from fastvehicle.ranking.distances import Distance, DistanceBlock
from fastvehicle.ranking.kernels.cpu import CPU
from fastvehicle.ranking.kernels.dispatch import Dispatcher
from fastvehicle.ranking.kernels.interface import Backend, RankedBlock
from fastvehicle.ranking.protocol import EvaluationSplit, GroundTruth
from fastvehicle.utils.numba_jit import TASK_VALUES, partition_rows, shift_slice

# The maximum number of same-identity pairs in one thread's task.
TASK_PAIRS = 1 << 17


def split_query_blocks(backend: Backend, ground_truth: GroundTruth, copies: int = 1) -> list[slice]:
    """Return blocks of queries for which `copies` distance matrices fit the memory budget.

    With many matches, ranking dominates the run time, so smaller blocks cost little.
    """
    size_divisor = 4 if ground_truth.has_many_pairs else 1
    return backend.split_queries(
        len(ground_truth.sizes), ground_truth.image_count, copies * size_divisor
    )


def map_queries[R](
    backend: Backend, function: Callable[[slice], R], ground_truth: GroundTruth, rows: slice
) -> list[R]:
    """Call `function` on consecutive slices of a block's queries, and return the results."""
    return backend.map_rows(
        function, rows, len(ground_truth.order), _get_thread_rows(ground_truth, rows)
    )


def _get_thread_rows(ground_truth: GroundTruth, rows: slice) -> int:
    """Return the maximum number of queries in one thread's task."""
    max_pair_count = max(ground_truth.sizes[rows].max(), 1)
    return int(min(TASK_VALUES // len(ground_truth.order), TASK_PAIRS // max_pair_count))


def summarize_ranks(
    evaluation_split: EvaluationSplit, rows: slice, ranked: RankedBlock
) -> PerQueryResults:
    """Convert the ranking of the queries `rows` to per-query results, indexed by image."""
    match_counts = evaluation_split.ground_truth.match_counts[rows]
    has_matches = match_counts > 0
    queries = evaluation_split.query_images[rows][has_matches]
    gallery_images = evaluation_split.gallery_images
    negative_rows = ranked.nearest_negatives
    negatives = np.where(negative_rows >= 0, gallery_images[negative_rows], -1)[has_matches]
    results = PerQueryResults.from_ranks(
        queries=queries,
        draws=np.full(len(queries), evaluation_split.draw),
        match_counts=match_counts[has_matches],
        matches=gallery_images[ranked.matches],
        ranks=ranked.ranks,
        nearest_negatives=negatives,
    )
    if evaluation_split.ground_truth.has_many_pairs:
        return results.truncate_matches(max(negatives.shape[1], 1))
    return results


def compute_query_results(
    distance: Distance, evaluation_split: EvaluationSplit, preview_count: int = 0, roc: bool = False
) -> PerQueryResults:
    """Rank every query of `evaluation_split` by `distance`.

    The results hold each query's top `preview_count` images for display, and with `roc` the
    number of matches accepted at each false-positive rate.
    """
    ground_truth = evaluation_split.ground_truth

    def rank_queries(
        backend: Backend, roc_accumulator: RocAccumulator | None = None
    ) -> PerQueryResults:
        block_results = [
            _rank_rows(backend, distance, evaluation_split, rows, preview_count, roc_accumulator)
            for rows in split_query_blocks(backend, ground_truth)
        ]
        return PerQueryResults.concatenate(block_results)

    if not roc:
        return Dispatcher([distance]).run_job(rank_queries)
    # The accumulator reads entire blocks, so they are computed on the host.
    roc_accumulator = RocAccumulator(ground_truth)
    results = rank_queries(CPU, roc_accumulator)
    if ground_truth.has_many_pairs:
        for rows in split_query_blocks(CPU, ground_truth):
            _consume_in_chunks(
                roc_accumulator.count_accepted, distance.compute_block(rows), ground_truth, rows
            )
    return replace(results, accepted=roc_accumulator.finalize_counts())


def _rank_rows(
    backend: Backend,
    distance: Distance,
    evaluation_split: EvaluationSplit,
    rows: slice,
    preview_count: int,
    roc_accumulator: RocAccumulator | None,
) -> PerQueryResults:
    block = backend.compute_block(distance, rows)
    if roc_accumulator:
        _consume_in_chunks(
            roc_accumulator.add_distances, block, evaluation_split.ground_truth, rows
        )

    def rank_task(task: slice) -> PerQueryResults:
        block_rows = shift_slice(task, -rows.start)
        ranked = backend.rank_block(
            DistanceBlock(block.values[block_rows], block.tolerance[block_rows]),
            evaluation_split.ground_truth.get_pairs(task),
            lambda queries, columns: distance.compute_exact(queries + task.start, columns),
            preview_count,
        )
        return summarize_ranks(evaluation_split, task, ranked)

    # Concatenate now: small arrays that outlived the block would fragment the heap.
    return PerQueryResults.concatenate(
        map_queries(backend, rank_task, evaluation_split.ground_truth, rows)
    )


def _consume_in_chunks(
    consume: Callable[[np.ndarray, slice], None],
    block: DistanceBlock,
    ground_truth: GroundTruth,
    rows: slice,
) -> None:
    """Call `consume(distances, queries)` on task-sized slices of the block of queries `rows`."""
    for task in partition_rows(rows.stop - rows.start, _get_thread_rows(ground_truth, rows)):
        consume(block.values[task], shift_slice(task, rows.start))
