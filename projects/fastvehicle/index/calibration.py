"""Calibrate the distance threshold that gives a requested false-match rate.

A false match is a search for a vehicle that is not in the gallery, which still returns an image
within the threshold. Validation images serve as both the queries and the gallery.

Video yields a group of near-duplicate frames each time a vehicle crosses a camera's view. The manual
and the stored keys call such a group a "pass". Its frames are not independent trials, so both sides
are counted in groups, and each validation group is truncated to the gallery's mean group size.

False matches grow with the number of groups, not of images. A threshold for 6000 images that was
calibrated on groups of 600 frames holds for ten groups, and so for just ten single photos. An index
therefore counts its groups as it changes, to detect when its threshold becomes invalid.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import special

from fastvehicle.data.dataset import ImageTable
from fastvehicle.evaluation.statistics import CONFIDENCE_LEVEL
from fastvehicle.index.vector_store import (
    VectorStore,
    convert_to_l2_vectors,
    convert_to_metric_distances,
    sample_vectors,
)
from fastvehicle.utils.errors import UserError
from fastvehicle.utils.memory import Array
from fastvehicle.utils.parallel import make_slices

MAX_IMAGES = 10_000
# The interval's upper bound may be at most this multiple of the requested rate.
MAX_UPPER_BOUND_RATIO = 3
# A group's radius is this fraction of the median squared distance to the nearest other identity.
_RADIUS_FRACTION = 0.5
# A gallery may hold this multiple of the planned group count, because the count is an estimate.
_GROUP_COUNT_TOLERANCE = 1.25
# This many groups are counted exactly. The remainder is estimated from as many sampled frames.
_MAX_EXACT_GROUP_COUNT = 500


@dataclass(frozen=True)
class Threshold:
    """A calibrated match threshold.

    `low` and `high` bound the false-match rate at `gallery_size`, with 95% confidence.
    `true_match_rate` is the fraction of same-identity pairs from different cameras that are accepted.
    A gallery of that size is expected to hold `passes` near-duplicate groups, whose frames lie within
    the squared distance `radius`. Both are 0 if they are unknown.
    """

    distance: float
    rate: float
    low: float
    high: float
    gallery_size: int
    identities: int
    true_match_rate: float | None
    radius: float = 0.0
    passes: float = 0.0

    def to_dict(self) -> dict[str, Any]:
        """Return the threshold as an index's metadata stores it and `--json` prints it."""
        return {
            "distance": self.distance,
            "rate": self.rate,
            "low": self.low,
            "high": self.high,
            "gallery_size": self.gallery_size,
            "identities": self.identities,
            "true_match_rate": self.true_match_rate,
            "radius": self.radius,
            "passes": self.passes,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Invert `to_dict`."""
        return cls(
            distance=stored["distance"],
            rate=stored["rate"],
            low=stored["low"],
            high=stored["high"],
            gallery_size=stored["gallery_size"],
            identities=stored["identities"],
            true_match_rate=stored["true_match_rate"],
            radius=stored["radius"],
            passes=stored["passes"],
        )

    @property
    def max_group_count(self) -> float:
        """The number of near-duplicate groups above which the threshold is invalid."""
        return _GROUP_COUNT_TOLERANCE * self.passes

    @property
    def has_group_limit(self) -> bool:
        """Whether a gallery of `gallery_size` images could exceed `max_group_count`."""
        return 0 < self.max_group_count < self.gallery_size


@dataclass(frozen=True)
class NearDuplicateStats:
    """The mean size of near-duplicate groups, and the (frames, D) vectors of some sampled groups."""

    mean_group_size: float = 1.0
    sampled_groups: Sequence[Array] = ()

    def estimate_distance_offset(self, differences: Array) -> float:
        """Estimate how much smaller the squared distance to a group's nearest frame is than its mean.

        `differences` are (N, D) queries minus their nearest vectors of another identity.
        """
        offsets = []
        for group in self.sampled_groups:
            centered = group - group.mean(axis=0)
            offsets.append((2 * differences @ centered.T).max(axis=1).mean())
        if not offsets:
            return 0.0
        return float(np.sqrt(np.mean(np.square(offsets))))


@dataclass(frozen=True)
class _FalseMatchModel:
    """The false-match rate of a gallery of `group_count` groups, drawn from each query's impostors.

    `impostor_distances` is (queries, groups), squared, and infinite for the query's identity. The
    gallery's groups are nearer than those by `distance_offset`. `query_weights` sum to 1.
    """

    impostor_distances: Array
    query_weights: Array
    group_count: int
    distance_offset: float = 0.0

    @cached_property
    def _impostor_counts(self) -> Array:
        return np.isfinite(self.impostor_distances).sum(axis=1)

    def measure_rate(self, squared_threshold: float) -> float:
        """Return the false-match rate among `group_count` impostors, or all if there are fewer."""
        totals = self._impostor_counts
        is_accepted = self.impostor_distances < squared_threshold + self.distance_offset
        rejected_counts = totals - np.count_nonzero(is_accepted, axis=1)
        sample_sizes = np.minimum(self.group_count, totals)
        # The hypergeometric probability that every sampled group is rejected.
        log_probabilities = (
            special.gammaln(rejected_counts + 1)
            - special.gammaln(rejected_counts - sample_sizes + 1)
            - special.gammaln(totals + 1)
            + special.gammaln(totals - sample_sizes + 1)
        )
        return float(np.clip(self.query_weights @ -np.expm1(log_probabilities), 0, 1))

    def extrapolate_rate(self, rate: float) -> float:
        """Scale `rate` to the gallery's size, modeled as several independent validation sets."""
        size_ratio = max(1.0, self.group_count / self._impostor_counts.mean())
        return float(1 - (1 - rate) ** size_ratio)

    def find_threshold(self, rate: float, max_squared_distance: float) -> float:
        """Bisect for the largest squared distance with a false-match rate of at most `rate`."""
        low = 0.0
        high = max_squared_distance + 1e-6
        for _ in range(30):
            middle = (low + high) / 2
            if self.extrapolate_rate(self.measure_rate(middle)) <= rate:
                low = middle
            else:
                high = middle
        return low


def calibrate_threshold(
    features: Array,
    images: ImageTable,
    metric: str,
    rate: float,
    gallery_size: int,
    get_gallery_stats: Callable[[float], NearDuplicateStats],
) -> Threshold:
    """Compute the threshold from the (N, D) `features` of validation `images`, all with identities.

    `get_gallery_stats` takes the squared radius of a near-duplicate group.
    """
    if not 0 < rate < 1:
        raise UserError(f"`false_match_rate` must be between 0 and 1 (5% is 0.05), got {rate}.")
    if gallery_size < 1:
        raise UserError(
            "The gallery is empty. Add images, or set `gallery_size` (--gallery-size) to its "
            "planned size."
        )
    identity_codes = np.unique(images.labels, return_inverse=True)[1]
    identity_count = int(identity_codes.max()) + 1
    if identity_count < 2:
        raise UserError("One validation identity is too few for a false-match rate. Add more.")
    vectors = convert_to_l2_vectors(features, metric)
    is_same_identity = identity_codes[:, None] == identity_codes
    squared_distances = _compute_squared_distances(vectors)
    group_ids, radius = find_near_duplicate_groups(squared_distances, is_same_identity)
    gallery_stats = get_gallery_stats(radius)
    lower_model, *upper_models = _build_false_match_models(
        vectors, squared_distances, identity_codes, group_ids, gallery_stats, gallery_size
    )
    candidates = [
        model.find_threshold(rate, float(squared_distances.max())) for model in upper_models
    ]
    squared_threshold = max(candidates)
    upper_model = upper_models[np.argmax(candidates)]

    low, high = _compute_rate_interval(lower_model, upper_model, squared_threshold, identity_count)
    if high > MAX_UPPER_BOUND_RATIO * rate:
        raise UserError(
            f"{identity_count} validation identities are too few for a false-match rate of "
            f"{rate:.2%} in a gallery of {gallery_size}: it could be as high as {high:.1%}. "
            "Add identities, or accept a higher rate."
        )
    cameras = np.array(images.cameras)
    is_cross_camera = np.where(
        cameras == "", squared_distances > radius / 10, cameras[:, None] != cameras
    )
    is_off_diagonal = ~np.eye(len(identity_codes), dtype=bool)
    genuine_distances = squared_distances[is_same_identity & is_cross_camera & is_off_diagonal]
    true_match_rate = None
    if len(genuine_distances):
        true_match_rate = float((genuine_distances < squared_threshold).mean())
    distance = float(convert_to_metric_distances(np.array(squared_threshold), metric))
    return Threshold(
        distance, rate, low, high, gallery_size, identity_count, true_match_rate, radius
    )


def _compute_rate_interval(
    lower_model: _FalseMatchModel,
    upper_model: _FalseMatchModel,
    squared_threshold: float,
    identity_count: int,
) -> tuple[float, float]:
    """Return the Clopper-Pearson interval of the false-match rate at `squared_threshold`."""
    # Two confused identities match each other, so only half as many trials are independent.
    sample_size = identity_count / 2
    tail = (1 - CONFIDENCE_LEVEL) / 2
    min_matches = sample_size * lower_model.measure_rate(squared_threshold)
    max_matches = sample_size * upper_model.measure_rate(squared_threshold)
    low = 0.0
    if min_matches > 1e-9:
        low = float(special.betaincinv(min_matches, sample_size - min_matches + 1, tail))
    high = float(special.betaincinv(max_matches + 1, sample_size - max_matches, 1 - tail))
    return low, upper_model.extrapolate_rate(high)


def _build_false_match_models(
    vectors: Array,
    squared_distances: Array,
    identity_codes: Array,
    group_ids: Array,
    gallery_stats: NearDuplicateStats,
    gallery_size: int,
) -> list[_FalseMatchModel]:
    """Return false-match models: a lower-bound model first, then one or two upper-bound models.

    They differ if the gallery's groups have more frames than the validation set's. The first ignores
    the extra frames, the second treats them as independent, and the third as a distance offset.
    """
    image_count = len(identity_codes)
    max_group_size = round(gallery_stats.mean_group_size)
    selected_rows = np.flatnonzero(draw_ranks_within_groups(group_ids) < max_group_size)
    selected_rows = selected_rows[np.argsort(group_ids[selected_rows], kind="stable")]
    group_starts = np.flatnonzero(np.diff(group_ids[selected_rows], prepend=-1))
    group_count = len(group_starts)
    representative_rows = selected_rows[group_starts]

    impostor_distances = np.empty((image_count, group_count), np.float32)
    for rows in make_slices(image_count, 512):
        block = squared_distances[rows][:, selected_rows]
        impostor_distances[rows] = np.minimum.reduceat(block, group_starts, axis=1)
    impostor_distances[identity_codes[:, None] == identity_codes[representative_rows]] = np.inf

    # Identities have equal weight, and so do the groups within an identity.
    weights = 1 / np.bincount(group_ids)[group_ids]
    weights /= (identity_codes.max() + 1) * np.bincount(identity_codes, weights)[identity_codes]

    groups = np.split(vectors[selected_rows], group_starts[1:])
    validation_stats = NearDuplicateStats(
        mean_group_size=len(selected_rows) / group_count,
        sampled_groups=groups[:: 1 + group_count // 200],
    )
    min_group_count = max(1, round(gallery_size / gallery_stats.mean_group_size))
    lower_model = _FalseMatchModel(impostor_distances, weights, min_group_count)
    if validation_stats.mean_group_size >= gallery_stats.mean_group_size:
        return [lower_model, lower_model]

    query_rows = slice(None, None, 1 + image_count // 200)
    nearest_rows = representative_rows[impostor_distances[query_rows].argmin(axis=1)]
    differences = vectors[query_rows] - vectors[nearest_rows]
    gallery_offset = gallery_stats.estimate_distance_offset(differences)
    validation_offset = validation_stats.estimate_distance_offset(differences)
    max_group_count = max(1, round(gallery_size / validation_stats.mean_group_size))
    return [
        lower_model,
        replace(lower_model, group_count=max_group_count),
        replace(lower_model, distance_offset=max(0.0, gallery_offset - validation_offset)),
    ]


def _compute_squared_distances(vectors: Array) -> Array:
    centered = vectors - vectors.mean(axis=0)
    squared_norms = (centered**2).sum(axis=1)
    squared_distances = centered @ (-2 * centered.T)
    squared_distances += squared_norms
    squared_distances += squared_norms[:, None]
    return squared_distances


def subsample_images(images: ImageTable, max_count: int) -> ImageTable:
    """Select at most `max_count` images, covering every identity first and then its cameras."""
    identity_codes = np.unique(images.labels, return_inverse=True)[1]
    camera_codes = np.unique(images.cameras, return_inverse=True)[1]
    rank_in_camera = draw_ranks_within_groups(identity_codes * len(images) + camera_codes)
    order = np.lexsort((rank_in_camera, identity_codes))
    sorted_codes = identity_codes[order]
    rank_in_identity = np.arange(len(images)) - np.searchsorted(sorted_codes, sorted_codes)
    selected = np.sort(np.argsort(rank_in_identity, kind="stable")[:max_count])
    return images.take(order[selected].tolist())


def draw_ranks_within_groups(group_ids: Array) -> Array:
    """Return each row's 0-based rank within its group, in a random order with a fixed seed."""
    row_count = len(group_ids)
    order = np.lexsort((np.random.default_rng(0).random(row_count), group_ids))
    sorted_ids = group_ids[order]
    ranks = np.empty(row_count, int)
    ranks[order] = np.arange(row_count) - np.searchsorted(sorted_ids, sorted_ids)
    return ranks


def find_near_duplicate_groups(
    squared_distances: Array, is_same_identity: Array
) -> tuple[Array, float]:
    """Return each image's 0-based group ID, and a group's squared radius. Both inputs are (N, N)."""
    nearest_impostors = squared_distances.min(axis=1, where=~is_same_identity, initial=np.inf)
    radius = _RADIUS_FRACTION * float(np.median(nearest_impostors))
    representative_rows = np.full(len(is_same_identity), -1)
    for row in range(len(is_same_identity)):
        if representative_rows[row] < 0:
            is_duplicate = is_same_identity[row] & (squared_distances[row] < radius)
            representative_rows[(representative_rows < 0) & is_duplicate] = row
            representative_rows[row] = row
    return np.unique(representative_rows, return_inverse=True)[1], radius


def count_groups(store: VectorStore, keys: Array, radius: float) -> float:
    """Count the groups of squared `radius` among the vectors with these sorted `keys`.

    The result is an estimate if it exceeds `_MAX_EXACT_GROUP_COUNT`.
    """
    if not len(keys):
        return 0.0
    store.flush()
    # Larger keys are clipped to the last element, which stays False.
    is_ungrouped = np.zeros(keys[-1] + 2, bool)
    is_ungrouped[keys] = True

    def find_ungrouped_neighbors(vector: Array) -> Array:
        neighbors = store.search_range(vector, radius)
        return neighbors[is_ungrouped.take(neighbors, mode="clip")]

    group_count = 0
    for batch in store.iter_batches():
        for row in np.flatnonzero(is_ungrouped.take(batch.keys, mode="clip")):
            key = batch.keys[row]
            if not is_ungrouped[key]:
                continue
            if group_count == _MAX_EXACT_GROUP_COUNT:
                remaining_keys = np.flatnonzero(is_ungrouped)
                sample = sample_vectors(
                    store.iter_batches(), remaining_keys, _MAX_EXACT_GROUP_COUNT
                )
                fractions = [1 / max(1, len(find_ungrouped_neighbors(vector))) for vector in sample]
                return group_count + len(remaining_keys) * float(np.mean(fractions))
            is_ungrouped[find_ungrouped_neighbors(batch.vectors[row])] = False
            is_ungrouped[key] = False
            group_count += 1
    return float(group_count)
