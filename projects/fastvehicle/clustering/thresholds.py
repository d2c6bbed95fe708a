"""The hard-negative baseline and the link threshold, both estimated without labels.

A white hatchback has many hard negatives and a crane has none, so no global cosine threshold
separates matches from non-matches. A link is scored by its margin instead: its cosine, minus the
mean of its two tracklets' baselines. The threshold follows from the distribution of the margins.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastvehicle.clustering.agglomerative import (
    Linkage,
    MergePenalties,
    NegativeBaseline,
    Tracklets,
    cluster_tracklets,
)
from fastvehicle.ranking.postprocess.knn_graph import (
    CHANCE_MUTUAL_FRACTION,
    PAIRED_MUTUAL_FRACTION,
    KnnGraph,
    compute_mutual_fraction,
    estimate_cluster_size,
)
from fastvehicle.utils.memory import Array

HARD_NEGATIVE_COUNT = 4
# A cluster of MIN_CLUSTER_SIZE is assumed to be one vehicle. A smaller one may be hard negatives,
# unless the cosine drop at its boundary is MIN_SLOPE_RATIO times as steep as later drops.
MIN_CLUSTER_SIZE = 7
MIN_SLOPE_RATIO = 1.7
# Cluster sizes are unequal if the median match count exceeds the typical size by this factor.
UNEQUAL_SIZE_RATIO = 1.25
# If each tracklet has many matches, at most this fraction of the nearest neighbors is mutual.
MAX_MUTUAL_FRACTION_WITH_REPEATS = 0.59
MIN_MARGIN_UNIT = 1e-3

# The margins below are multiples of `NegativeBaseline.margin_unit`. The threshold is
# BASE_MARGIN + LOG_ODDS_WEIGHT * log(unlinked / linked), clipped to [MIN_MARGIN, MAX_MARGIN].
BASE_MARGIN = 1.5
LOG_ODDS_WEIGHT = 0.6
MIN_MARGIN = 0.6
MAX_MARGIN = 3.0
# No link needs more than this, however large the other margins are.
CERTAIN_MARGIN = 5.0
# For a merge that repeats a camera, or adds a third tracklet when most identities have two.
MERGE_PENALTY = 2.5
ROUNDING_TOLERANCE = 1e-5


@dataclass(frozen=True, eq=False)
class HardNegativeEstimator:
    """Classifies each tracklet's neighbors as possible matches or hard negatives.

    `cameras` has the (N,) camera codes. `repeats`, unless None, overrides `has_camera_repeats`.
    """

    graph: KnnGraph
    cameras: Array
    repeats: bool | None = None

    @cached_property
    def mutual_fraction(self) -> float:
        """The fraction of tracklets whose nearest neighbor in another camera is mutual."""
        return compute_mutual_fraction(self.graph, self.cameras)

    @property
    def is_mostly_paired(self) -> bool:
        """Whether most vehicles have at most two tracklets."""
        return self.mutual_fraction > (CHANCE_MUTUAL_FRACTION + PAIRED_MUTUAL_FRACTION) / 2

    @cached_property
    def has_camera_repeats(self) -> bool:
        """Whether vehicles have several tracklets in one camera, as with untracked images."""
        if self.repeats is not None:
            return self.repeats
        if self.mutual_fraction > MAX_MUTUAL_FRACTION_WITH_REPEATS:
            return False
        size = int(max(self._cluster_size, np.median(self._match_counts) + 1))
        is_small = size < MIN_CLUSTER_SIZE
        if is_small and estimate_cluster_size(self.graph, self.cameras, MIN_SLOPE_RATIO) <= 2:
            return False
        # With one tracklet per camera, the nearest neighbors are rarely in the same camera.
        is_same_camera = self.cameras[self.graph.rows[:, : size // 2]] == self.cameras[:, None]
        _, camera_counts = np.unique(self.cameras, return_counts=True)
        camera_fractions = camera_counts / len(self.cameras)
        return bool(is_same_camera.mean() >= (camera_fractions**2).sum() / 2)

    def estimate_baseline(self, labels: Array | None = None) -> NegativeBaseline:
        """Estimate each tracklet's cosine to its hard negatives.

        `labels` are the (N,) clusters of a previous iteration. Without camera repeats, neighbors in
        another cluster then count as negatives too.
        """
        neighbors = self.graph.rows
        neighbor_count = neighbors.shape[1]
        ranks = np.arange(neighbor_count)
        if self.has_camera_repeats:
            # Per-tracklet counts are noisy, so use them only if cluster sizes vary widely.
            typical_count = self._cluster_size - 1
            match_counts = np.maximum(self._match_counts, typical_count)
            has_unequal_sizes = np.median(match_counts) > UNEQUAL_SIZE_RATIO * self._cluster_size
            is_negative = ranks >= np.where(has_unequal_sizes, match_counts, typical_count)[:, None]
        else:
            is_negative = self._repeated_camera_mask
            if labels is not None:
                is_other_cluster = labels[neighbors] != labels[:, None]
                is_negative = is_negative | (is_other_cluster & (ranks > 0))
        is_negative = is_negative | (ranks >= max(neighbor_count - HARD_NEGATIVE_COUNT - 1, 1))

        negative_count = min(HARD_NEGATIVE_COUNT + 1, neighbor_count - 1)
        negative_ranks = np.argsort(~is_negative, axis=1, kind="stable")[:, :negative_count]
        cosines = np.take_along_axis(self.graph.cosines, negative_ranks, 1).astype(np.float64)
        margin_unit = float((cosines[:, 0] - np.median(cosines[:, 1:], axis=1)).mean())
        baseline_cosines = np.median(cosines[:, :HARD_NEGATIVE_COUNT], axis=1)
        return NegativeBaseline(baseline_cosines, max(margin_unit, MIN_MARGIN_UNIT))

    @cached_property
    def _cluster_size(self) -> int:
        return estimate_cluster_size(self.graph, self.cameras)

    @cached_property
    def _match_counts(self) -> Array:
        """The (N,) number of neighbors before each tracklet's steepest cosine drop."""
        cosines = self.graph.cosines[:, : max(len(self.cameras) // 3, 3)]
        # Drops are large at the first ranks of any list, so weight later ones slightly more.
        rank_weights = np.arange(1, cosines.shape[1] - 1) ** 0.25
        drops = (cosines[:, :-2] - cosines[:, 2:]) * rank_weights
        return drops.argmax(axis=1) + 2

    @cached_property
    def _repeated_camera_mask(self) -> Array:
        """(N, K): whether a neighbor has the camera of the tracklet or of a closer neighbor."""
        tracklet_cameras = np.where(self.cameras < 0, -2, self.cameras)
        cameras = np.c_[tracklet_cameras, self.cameras[self.graph.rows]]
        order = np.argsort(cameras, axis=1, kind="stable")
        is_repeated = np.diff(np.take_along_axis(cameras, order, 1), prepend=-3) == 0
        np.put_along_axis(is_repeated, order, is_repeated.copy(), 1)
        return is_repeated[:, 1:]


def merge_fragmented_tracks(tracklets: Tracklets, graph: KnnGraph, has_tracks: bool) -> Linkage:
    """Link the fragments that a tracker outputs when it loses a vehicle and detects it again.

    Fragments have the same camera. Their cosine distance is at most half the median distance to the
    nearest neighbor in another camera (a quarter without `has_tracks`, as single images are
    noisier), and below 90% of those distances. Unmerged, they would be each other's hard negatives.
    """
    cameras = tracklets.cameras
    is_same_camera = (cameras[graph.rows] == cameras[:, None]) & (cameras >= 0)[:, None]
    best_cross_camera = np.where(is_same_camera, -1, graph.cosines).max(axis=1)
    best_cross_camera = best_cross_camera[~is_same_camera.all(axis=1)]
    if len(best_cross_camera):
        median, upper_decile = np.quantile(best_cross_camera, [0.5, 0.9])
    else:
        median = upper_decile = 2  # Above every cosine, so nothing is merged.
    distance_ratio = 2 if has_tracks else 4
    min_cosine = max(1 - (1 - median) / distance_ratio, upper_decile)
    baseline = NegativeBaseline(np.full(len(cameras), float(min_cosine)), 1.0)
    same_camera_graph = KnnGraph(graph.rows, np.where(is_same_camera, graph.cosines, -1))
    return cluster_tracklets(
        tracklets, same_camera_graph, baseline, MergePenalties(), ROUNDING_TOLERANCE
    )


def select_links(
    tracklets: Tracklets, estimator: HardNegativeEstimator, leniency: float
) -> tuple[Linkage, Array]:
    """Cluster `tracklets` with an estimated margin threshold, lowered by `leniency`.

    Returns:
        The links, with margins relative to the threshold, and the (N,) amounts by which each
        tracklet's nearest neighbor is below the threshold, or 0.
    """
    baseline = estimator.estimate_baseline()
    linkage, threshold = _fit_threshold(tracklets, estimator, baseline, leniency)
    if not estimator.has_camera_repeats:
        baseline = estimator.estimate_baseline(linkage.compute_labels(len(estimator.cameras)))
        linkage, threshold = _fit_threshold(tracklets, estimator, baseline, leniency)
    graph = estimator.graph
    pair_baselines = (baseline.cosines + baseline.cosines[graph.rows[:, 0]]) / 2
    best_margins = (graph.cosines[:, 0] - pair_baselines) / baseline.margin_unit
    deficits = (threshold - best_margins).clip(min=0)
    return Linkage(linkage.pairs, linkage.margins - threshold), deficits


def _fit_threshold(
    tracklets: Tracklets,
    estimator: HardNegativeEstimator,
    baseline: NegativeBaseline,
    leniency: float,
) -> tuple[Linkage, float]:
    """Return the accepted links and the threshold, which increases with the unlinked fraction."""
    tracklet_count = len(estimator.cameras)
    camera_count = estimator.cameras.max() + 1
    camera_penalty = 0.0
    size_penalty = 0.0
    # A cluster of `complete_size` tracklets has no missing match.
    if estimator.has_camera_repeats:
        complete_size = tracklet_count
    else:
        complete_size = camera_count
        if camera_count:
            camera_penalty = MERGE_PENALTY
        if estimator.is_mostly_paired or not camera_count:
            size_penalty = MERGE_PENALTY
            complete_size = 2
    penalties = MergePenalties(camera_penalty, size_penalty)
    linkage = cluster_tracklets(
        tracklets, estimator.graph, baseline, penalties, MIN_MARGIN - leniency
    )

    threshold = BASE_MARGIN
    for _ in range(10):
        accepted = linkage.apply_threshold(threshold)
        cluster_sizes = np.bincount(accepted.compute_labels(tracklet_count))
        incomplete_count = int((cluster_sizes < complete_size).sum())
        odds = (incomplete_count + 0.5) / (2 * len(accepted.margins) + 0.5)
        if estimator.is_mostly_paired:
            # Mutual neighbors show that most tracklets are paired, regardless of their margins.
            odds = min(odds, 1 / estimator.mutual_fraction - 0.99)
        odds_margin = np.clip(BASE_MARGIN + LOG_ODDS_WEIGHT * np.log(odds), MIN_MARGIN, MAX_MARGIN)
        outlier_margin = min(_compute_outlier_margin(accepted.margins), CERTAIN_MARGIN)
        threshold = float(max(odds_margin, outlier_margin))
    threshold -= leniency
    return linkage.apply_threshold(threshold), threshold


def _compute_outlier_margin(margins: Array) -> float:
    """Return the median minus three standard deviations, clipped to [median / 5, median / 2]."""
    if not len(margins):
        return 0.0
    median = np.median(margins)
    # For a normal distribution, the standard deviation is 1.48 median absolute deviations.
    deviation = 1.48 * np.median(np.abs(margins - median))
    return float(min(max(median - 3 * deviation, median / 5), median / 2))
