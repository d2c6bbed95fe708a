"""Select and apply the stages of `--refine`, and apply the travel-time prior.

Both read the images' metadata as well as their features. Each refinement stage builds on the
previous one: whitening, hubness correction, smoothing, k-reciprocal re-ranking.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fastvehicle.data.dataset import ImageTable
from fastvehicle.data.labels import parse_times
from fastvehicle.ranking.distances import Distance, EmbeddingDistance
from fastvehicle.ranking.features import FeatureSet, Tracks, concatenate_columns, select_columns
from fastvehicle.ranking.options import Rerank, ScoringOptions
from fastvehicle.ranking.postprocess.k_reciprocal import NeighborPool, rerank_k_reciprocal
from fastvehicle.ranking.postprocess.knn_graph import KnnGraph, estimate_cluster_size
from fastvehicle.ranking.postprocess.whitening import TrackEmbeddings, whiten_features
from fastvehicle.ranking.self_matches import find_self_matches
from fastvehicle.ranking.vectors import ConcatenatedFeatures
from fastvehicle.utils.errors import ScoringError
from fastvehicle.utils.memory import Array, take_rows

# Fewer tracklets are too few to estimate anything from.
MIN_TRACKLET_COUNT = 30
# In fewer dimensions a feature's length is informative, and the stages keep only its direction.
MIN_DIMENSION = 16
# k-reciprocal sets need identities with this many tracklets, and gain nothing above the maximum.
MIN_SET_SIZE = 8
MAX_SET_SIZE = 40


@dataclass(frozen=True)
class RefinementConfig:
    """The stages up to `last_stage`. `size` is that of the k-reciprocal sets, if they are used."""

    last_stage: str
    size: int = 0

    @property
    def rerank(self) -> Rerank:
        """The settings of the k-reciprocal stage."""
        return Rerank(self.size, self.size // 3)

    def __str__(self) -> str:
        if self.last_stage == "k-reciprocal":
            return f"whitening, hubness correction, smoothing and {self.rerank}"
        return {
            "nothing": "no change",
            "whitening": "whitening",
            "hubness": "whitening and hubness correction",
            "smoothing": "whitening, hubness correction and smoothing",
        }[self.last_stage]


NO_REFINEMENT = RefinementConfig("nothing")
WHITENING = RefinementConfig("whitening")
HUBNESS = RefinementConfig("hubness")
SMOOTHING = RefinementConfig("smoothing")
# In the order in which a `Refiner` can compute them.
CANDIDATE_METHODS = (
    NO_REFINEMENT,
    WHITENING,
    HUBNESS,
    SMOOTHING,
    *(RefinementConfig("k-reciprocal", size) for size in (10, 20, MAX_SET_SIZE)),
)
# Maps the default method to the one selected on validation identities, or to None without any.
type MethodSelector = Callable[[RefinementConfig], RefinementConfig | None]


@dataclass(frozen=True)
class RefinementSelection:
    """A selected `method` and the data that it was selected on, both of which `str` describes.

    `uses` lists the method's inputs: any of "other test images", "cameras" and "tracks".
    """

    method: RefinementConfig
    selection_source: str
    uses: tuple[str, ...]

    def __str__(self) -> str:
        prefix = "camera-aware " if "cameras" in self.uses else ""
        return f"{prefix}{self.method}, chosen on {self.selection_source}"


class Refiner:
    """Builds the refined distances of an evaluation split.

    Each stage is computed once and in place. A distance is therefore valid only until a later
    method is requested, and methods must be requested in the order of CANDIDATE_METHODS.
    """

    def __init__(
        self, base_distance: EmbeddingDistance, images: ImageTable, self_rows: Array
    ) -> None:
        """`images` has the queries, then the gallery. Only its cameras and tracks are read."""
        self.base_distance = base_distance
        self.pool = TrackEmbeddings.from_distance(base_distance, images, self_rows)
        tracklet_count, dimension = self.pool.vectors.shape
        self.is_possible = tracklet_count >= MIN_TRACKLET_COUNT and dimension >= MIN_DIMENSION
        self.nuisance_strength = 0.0

    @cached_property
    def graph(self) -> KnnGraph:
        """The k-NN graph after whitening. The first access also sets `nuisance_strength`."""
        self.nuisance_strength = whiten_features(self.pool.vectors, self.pool.cameras)
        return KnnGraph.from_vectors(self.pool.vectors)

    @cached_property
    def _smoothed_distance(self) -> EmbeddingDistance:
        self.graph.smooth(self.pool.vectors)
        return self._build_cosine_distance()

    def build_distance(self, method: RefinementConfig) -> Distance:
        """Return the query-to-gallery distance under `method`."""
        if method == NO_REFINEMENT or not self.is_possible:
            return self.base_distance
        graph = self.graph  # Whitens the vectors.
        assert method not in (WHITENING, HUBNESS) or "_smoothed_distance" not in vars(self)
        if method == WHITENING:
            return self._build_cosine_distance()
        if method == HUBNESS:
            # An extra coordinate, which is zero for queries, adds its square to each distance.
            penalties = graph.compute_hubness_penalties()[self.pool.gallery]
            query = self._take_vectors(self.pool.query)
            gallery = self._take_vectors(self.pool.gallery)
            query = _append_coordinate(query, np.zeros(len(query)))
            gallery = _append_coordinate(gallery, np.sqrt(penalties))
            return EmbeddingDistance(query, gallery, "euclidean")
        smoothed_distance = self._smoothed_distance
        if method == SMOOTHING:
            return smoothed_distance
        vectors = ConcatenatedFeatures.from_array(self.pool.vectors)
        metric = EmbeddingDistance(vectors, vectors, "cosine")
        neighbor_pool = NeighborPool(metric, self.pool.query, self.pool.gallery)
        return rerank_k_reciprocal(smoothed_distance, method.rerank, neighbor_pool)

    def _build_cosine_distance(self) -> EmbeddingDistance:
        query = self._take_vectors(self.pool.query)
        gallery = self._take_vectors(self.pool.gallery)
        return EmbeddingDistance(query, gallery, "cosine")

    def _take_vectors(self, rows: Array) -> ConcatenatedFeatures:
        if (np.diff(rows) == 1).all():
            return ConcatenatedFeatures.from_array(self.pool.vectors[rows[0] : rows[-1] + 1])
        return ConcatenatedFeatures.from_array(take_rows(self.pool.vectors, rows))


def build_refiner(
    base_distance: EmbeddingDistance, features: FeatureSet, scoring: ScoringOptions
) -> Refiner:
    """Build the `Refiner` of `base_distance`, which is between the images of `features`."""
    self_rows = find_self_matches(features).query_codes
    if scoring.tracks == "mean":
        tracks = Tracks.from_features(features)
        features = tracks.aggregate_gallery(features)
        # The mean of a track is the query's own image only if the track has no other image.
        self_tracks = tracks.codes[self_rows]
        self_rows = np.where((self_rows >= 0) & (tracks.sizes[self_tracks] == 1), self_tracks, -1)
    images = select_columns([features.query, features.gallery], ("cameras", "tracks"))
    return Refiner(base_distance, images, self_rows)


def apply_refinement(
    refiner: Refiner,
    selection: RefinementSelection | None = None,
    select_method: MethodSelector | None = None,
) -> tuple[Distance, RefinementSelection]:
    """Return the refined distance and its selection. A provided `selection` is used as is."""
    if selection is None:
        selection = _select_refinement(refiner, select_method)
    return refiner.build_distance(selection.method), selection


def apply_travel_time_prior(
    distance: Distance, features: FeatureSet, training_images: ImageTable
) -> Distance:
    """Add a travel-time prior, fitted on `training_images` without the identities of `features`."""
    from fastvehicle.ranking.postprocess.travel_time import TravelTimeDistance, TravelTimePrior

    if features.query.times is None or features.gallery.times is None:
        raise ScoringError(
            f"Travel times need each image's time, and {features.source} has none. Give the "
            "manifest a time column and name it with --data, or add query_time and gallery_time."
        )
    test_labels = concatenate_columns(features.query.labels, features.gallery.labels).astype(str)
    images = training_images.exclude_vehicles(set(test_labels.tolist()))
    prior = TravelTimePrior.fit(
        np.array(images.labels), np.array(images.cameras), parse_times(images.times)
    )
    cameras = concatenate_columns(features.query.cameras, features.gallery.cameras)
    times = np.concatenate([features.query.times, features.gallery.times])
    return TravelTimeDistance(distance, prior, cameras, times)


def _select_refinement(
    refiner: Refiner, select_method: MethodSelector | None
) -> RefinementSelection:
    """Select a method on validation identities if possible, and otherwise without labels."""
    method = _select_method_unsupervised(refiner)
    selection_source = "unlabelled features"
    if select_method and refiner.is_possible:
        validated_method = select_method(method)
        if validated_method:
            method = validated_method
            selection_source = "validation identities"
    uses = []
    if method != NO_REFINEMENT:
        uses.append("other test images")
        if refiner.pool.cameras.max() >= 0:
            uses.append("cameras")
        if refiner.pool.has_tracks:
            uses.append("tracks")
    return RefinementSelection(method, selection_source, tuple(uses))


def _select_method_unsupervised(refiner: Refiner) -> RefinementConfig:
    if not refiner.is_possible:
        return NO_REFINEMENT
    cluster_size = estimate_cluster_size(refiner.graph, refiner.pool.cameras)
    if cluster_size >= MIN_SET_SIZE:
        return RefinementConfig("k-reciprocal", min(cluster_size, MAX_SET_SIZE))
    # Balancing and smoothing assign every image a match, which is wrong if most have none.
    if cluster_size > 1:
        return SMOOTHING
    return WHITENING if refiner.nuisance_strength > 0.5 else NO_REFINEMENT


def _append_coordinate(vectors: ConcatenatedFeatures, values: Array) -> ConcatenatedFeatures:
    coordinate = ConcatenatedFeatures.from_array(values[:, None])
    return replace(vectors, segments=[*vectors.segments, *coordinate.segments])
