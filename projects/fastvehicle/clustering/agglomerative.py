"""Average-linkage clustering of tracklets on a k-NN graph.

Two tracklets that overlap in time in one camera are never merged. A tracklet is a track, or an
image without one.
"""

import heapq
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from fastvehicle.ranking.postprocess.knn_graph import KnnGraph
from fastvehicle.ranking.postprocess.whitening import normalize_rows
from fastvehicle.utils.memory import Array
from fastvehicle.utils.numba_jit import jit_kernel

CANDIDATE_NEIGHBOR_COUNT = 24  # Only the edges to this many nearest neighbors can start a merge.
# Each tracklet's camera (-1 if unknown), start time, end time, and successor in the linked list of
# its cluster (-1 for the last).
ClusterMembers = tuple[Array, Array, Array, Array]


@dataclass(frozen=True)
class Tracklets:
    """(N, D) unit vectors, their camera codes, and the times of their first and last images."""

    vectors: Array
    cameras: Array
    start_times: Array
    end_times: Array

    def pool_clusters(self, codes: Array) -> "Tracklets":
        """Return one tracklet for each value in the (N,) `codes`, spanning its members' times.

        Tracklets with the same code must have the same camera.
        """
        ones = np.ones(len(codes), np.float32)
        membership = sparse.csr_array((ones, (codes, np.arange(len(codes)))))
        vectors = membership @ self.vectors
        normalize_rows(vectors)
        _, first_rows = np.unique(codes, return_index=True)
        start_times, end_times = compute_time_ranges(codes, self.start_times, self.end_times)
        return Tracklets(vectors, self.cameras[first_rows], start_times, end_times)


@dataclass(frozen=True)
class NegativeBaseline:
    """The similarity that a match must exceed.

    Attributes:
        cosines: Each tracklet's (N,) typical cosine to its hard negatives.
        margin_unit: The mean lead of the hardest negative over the next ones. Margins are
            multiples of it.
    """

    cosines: Array
    margin_unit: float


@dataclass(frozen=True)
class MergePenalties:
    """Margin penalties for a merge that repeats a camera, or yields more than two tracklets."""

    same_camera: float = 0.0
    third_tracklet: float = 0.0


@dataclass(frozen=True)
class Linkage:
    """Merges in execution order: (M, 2) tracklet indices, and (M,) non-increasing margins.

    Each merge joins the entire clusters that contain its two tracklets at that step.
    """

    pairs: Array
    margins: Array

    def compute_labels(self, tracklet_count: int) -> Array:
        """Return each tracklet's cluster label after all merges."""
        shape = (tracklet_count, tracklet_count)
        graph = sparse.coo_array((np.ones(len(self.pairs)), self.pairs.T), shape=shape)
        _, labels = csgraph.connected_components(graph, directed=False)
        return labels

    def apply_threshold(self, threshold: float) -> "Linkage":
        """Return the merges whose margin is at least `threshold`."""
        keep_mask = self.margins >= threshold
        return Linkage(self.pairs[keep_mask], self.margins[keep_mask])


def compute_time_ranges(codes: Array, start_times: Array, end_times: Array) -> tuple[Array, Array]:
    """Return each code's earliest start and latest end, or NaN if it has no times."""
    min_times, max_times = np.full((2, codes.max() + 1), np.nan)
    np.fmin.at(min_times, codes, start_times)
    np.fmax.at(max_times, codes, end_times)
    return min_times, max_times


def cluster_tracklets(
    tracklets: Tracklets,
    graph: KnnGraph,
    baseline: NegativeBaseline,
    penalties: MergePenalties,
    min_margin: float,
) -> Linkage:
    """Repeatedly merge the two clusters with the largest mean margin, down to `min_margin`.

    Margins, `penalties` and `min_margin` are multiples of `baseline.margin_unit`.
    """
    neighbors = graph.rows[:, :CANDIDATE_NEIGHBOR_COUNT]
    cosines = graph.cosines[:, :CANDIDATE_NEIGHBOR_COUNT]
    count = len(neighbors)
    pair_baselines = (baseline.cosines[:, None] + baseline.cosines[neighbors]) / 2
    margins = (cosines - pair_baselines) / baseline.margin_unit

    rows, ranks = np.nonzero(margins >= min_margin)
    edges = np.sort(np.c_[rows, neighbors[rows, ranks]], axis=1)
    _, unique_indices = np.unique(edges[:, 0] * count + edges[:, 1], return_index=True)
    edges = edges[unique_indices]
    upper_bounds = margins[rows, ranks][unique_indices]

    sums = (tracklets.vectors.copy(), baseline.cosines.copy())
    members = (tracklets.cameras, tracklets.start_times, tracklets.end_times, np.full(count, -1))
    parameters = np.array(
        [baseline.margin_unit, min_margin, penalties.same_camera, penalties.third_tracklet]
    )
    merged_edges, merge_margins = _merge_clusters(edges, upper_bounds, sums, members, parameters)
    return Linkage(edges[merged_edges], np.minimum.accumulate(merge_margins))


def find_weakest_margins(tracklet_count: int, linkage: Linkage) -> Array:
    """Return the lowest margin at which each tracklet's cluster joined one at least as large.

    The result is infinite for a tracklet that is never merged.
    """
    return _replay_merges(tracklet_count, linkage.pairs, linkage.margins)


@jit_kernel
def _merge_clusters(
    edges: Array,
    upper_bounds: Array,
    sums: tuple[Array, Array],
    members: ClusterMembers,
    parameters: Array,
) -> tuple[Array, Array]:
    """Return the indices into `edges` of the merges, and their margins. Modifies `sums`."""
    # A merged cluster is never closer to a third than the closer of its two components was. So an
    # edge's previous margin is an upper bound, and is recomputed only when the edge is popped.
    vector_sums, baseline_sums = sums
    margin_unit, min_margin, camera_penalty, size_penalty = parameters
    successors = members[3]
    count = len(baseline_sums)
    roots = np.arange(count)
    sizes = np.ones(count)
    merged_edges = np.empty(count, np.int64)
    margins = np.empty(count)
    merge_count = 0
    heap = [(-upper_bounds[edge], edge) for edge in range(len(upper_bounds))]
    heapq.heapify(heap)
    while heap:
        edge = heapq.heappop(heap)[1]
        a = roots[edges[edge, 0]]
        b = roots[edges[edge, 1]]
        if a == b:
            continue
        dot_product = 0.0
        for k in range(vector_sums.shape[1]):
            dot_product += np.float64(vector_sums[a, k]) * vector_sums[b, k]
        baseline = (baseline_sums[a] / sizes[a] + baseline_sums[b] / sizes[b]) / 2
        margin = (dot_product / (sizes[a] * sizes[b]) - baseline) / margin_unit
        if margin < min_margin:
            continue
        has_common_camera, overlaps = _find_conflicts(a, b, members, camera_penalty > 0)
        margin -= max(camera_penalty * has_common_camera, size_penalty * (sizes[a] + sizes[b] > 2))
        if overlaps or margin < min_margin:
            continue
        if heap and margin < -heap[0][0]:
            heapq.heappush(heap, (-margin, edge))
            continue
        if sizes[a] < sizes[b]:
            a, b = b, a
        _splice_members(a, b, roots, successors)
        for k in range(vector_sums.shape[1]):
            vector_sums[a, k] += vector_sums[b, k]
        baseline_sums[a] += baseline_sums[b]
        sizes[a] += sizes[b]
        merged_edges[merge_count] = edge
        margins[merge_count] = margin
        merge_count += 1
    return merged_edges[:merge_count], margins[:merge_count]


@jit_kernel
def _find_conflicts(
    first_root: int, second_root: int, members: ClusterMembers, include_untimed: bool
) -> tuple[bool, bool]:
    """Return whether two clusters have a camera in common, and whether they overlap in time in it.

    Without `include_untimed`, the first cluster's tracklets that have no time are skipped.
    """
    cameras, start_times, end_times, successors = members
    has_common_camera = False
    a = first_root
    while a >= 0:
        if cameras[a] >= 0 and (include_untimed or not np.isnan(start_times[a])):
            b = second_root
            while b >= 0:
                if cameras[b] == cameras[a]:
                    if start_times[a] <= end_times[b] and start_times[b] <= end_times[a]:
                        return True, True
                    has_common_camera = True
                b = successors[b]
        a = successors[a]
    return has_common_camera, False


@jit_kernel
def _splice_members(target: int, source: int, roots: Array, successors: Array) -> None:
    """Insert the linked list of the cluster `source` after the root `target`, and update `roots`."""
    tail = source
    roots[tail] = target
    while successors[tail] >= 0:
        tail = successors[tail]
        roots[tail] = target
    successors[tail] = successors[target]
    successors[target] = source


@jit_kernel
def _replay_merges(count: int, pairs: Array, margins: Array) -> Array:
    """Implement `find_weakest_margins`."""
    roots = np.arange(count)
    successors = np.full(count, -1)
    sizes = np.ones(count)
    weakest_margins = np.full(count, np.inf)
    for step in range(len(pairs)):
        a = roots[pairs[step, 0]]
        b = roots[pairs[step, 1]]
        if sizes[a] < sizes[b]:
            a, b = b, a
        # Update the smaller cluster's members, and both clusters' if their sizes are equal.
        for member in (b, a if sizes[a] == sizes[b] else -1):
            while member >= 0:
                weakest_margins[member] = margins[step]
                member = successors[member]
        _splice_members(a, b, roots, successors)
        sizes[a] += sizes[b]
    return weakest_margins
