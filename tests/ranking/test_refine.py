"""Refinement: method selection, accuracy gains, and equivalence with reference implementations."""

from dataclasses import replace

import numpy as np
import pytest

import fastvehicle
from fastvehicle.ranking import knn
from fastvehicle.ranking.distances import VALUE_TOLERANCE, EmbeddingDistance
from fastvehicle.ranking.features import FeatureSet, Split, select_columns
from fastvehicle.ranking.kernels import cpu
from fastvehicle.ranking.postprocess.knn_graph import KnnGraph
from fastvehicle.ranking.postprocess.refine import (
    HUBNESS,
    NO_REFINEMENT,
    SMOOTHING,
    WHITENING,
    RefinementConfig,
    Refiner,
    apply_refinement,
)
from fastvehicle.ranking.postprocess.travel_time import TravelTimeDistance, TravelTimePrior
from fastvehicle.ranking.postprocess.whitening import whiten_features
from fastvehicle.ranking.self_matches import find_self_matches
from fastvehicle.ranking.vectors import ConcatenatedFeatures
from fastvehicle.utils.errors import UserError
from tests.ranking.vehicles import generate_vehicle_split

# The number of images of each identity.
PAIR_SIZES = [2] * 150
LARGE_CLUSTER_SIZES = [20] * 20


def make_all_pairs_features(images, **fields):
    return FeatureSet(images, images, **fields)


def build_cosine_distance(query, gallery):
    return EmbeddingDistance(
        ConcatenatedFeatures.from_array(query.features),
        ConcatenatedFeatures.from_array(gallery.features),
        "cosine",
    )


def build_refiner(query, gallery, **columns):
    images = replace(select_columns([query, gallery], ["cameras"]), **columns)
    self_rows = find_self_matches(FeatureSet(query, gallery)).query_codes
    return Refiner(build_cosine_distance(query, gallery), images, self_rows)


def compute_matrix(distance):
    return distance.compute_block(slice(0, distance.shape[0])).values


def compute_refined_matrix(query, gallery):
    distance, selection = apply_refinement(build_refiner(query, gallery))
    return compute_matrix(distance), selection


def compute_errors(features):
    """Return 100 - mAP without refinement, and with it."""
    return [100 - fastvehicle.evaluate(features, refine=refine)["mAP"] for refine in (False, True)]


@pytest.mark.parametrize(
    "sizes, cameras, last_stage",
    [
        (PAIR_SIZES, 2, "smoothing"),
        (PAIR_SIZES, 1, "smoothing"),
        ([4] * 80, 20, "smoothing"),
        (LARGE_CLUSTER_SIZES, 2, "k-reciprocal"),
        ([2] * 30 + [1] * 300, 2, "whitening"),
    ],
)
def test_apply_refinement_selects_method_by_cluster_size(sizes, cameras, last_stage):
    images = generate_vehicle_split(sizes, cameras, noise=0.6)
    assert compute_refined_matrix(images, images)[1].method.last_stage == last_stage


@pytest.mark.parametrize("size", [10, 20, 30])
def test_apply_refinement_sets_k1_near_cluster_size(size):
    images = generate_vehicle_split([size] * 24, 4, noise=0.8)
    assert compute_refined_matrix(images, images)[1].method.size == pytest.approx(size, rel=0.35)


@pytest.mark.parametrize("sizes", [PAIR_SIZES, LARGE_CLUSTER_SIZES])
def test_evaluate_refine_reduces_error_by_a_third(sizes):
    base_error, refined_error = compute_errors(
        make_all_pairs_features(generate_vehicle_split(sizes, noise=0.9))
    )
    assert base_error > 5
    assert refined_error < 2 / 3 * base_error


@pytest.mark.parametrize("nuisance", [0, 1])
@pytest.mark.parametrize(
    "sizes, cameras",
    [
        ([2] * 100 + [1] * 200, 2),
        ([2] * 60 + [1] * 500, 20),
        ([5] * 30 + [1] * 400, 4),
        (PAIR_SIZES, 1),
        ([6] * 60, 20),
        ([1, 2, 2, 3, 5, 9, 20, 90] * 3, 6),
    ],
    ids=[
        "half unmatched",
        "distractors",
        "clusters and distractors",
        "one camera",
        "twenty cameras",
        "unequal sizes",
    ],
)
def test_evaluate_refine_loses_at_most_half_a_point(sizes, cameras, nuisance):
    base_error, refined_error = compute_errors(
        make_all_pairs_features(generate_vehicle_split(sizes, cameras, nuisance=nuisance))
    )
    assert base_error > 1
    assert refined_error <= base_error + 0.5


@pytest.mark.parametrize("with_validation", [False, True])
def test_rank_refine_ignores_test_labels(with_validation):
    images = replace(
        generate_vehicle_split(LARGE_CLUSTER_SIZES),
        paths=np.arange(sum(LARGE_CLUSTER_SIZES)).astype(str),
    )
    shuffled = replace(images, labels=np.random.default_rng(0).permutation(images.labels))
    val = None
    if with_validation:
        val = generate_vehicle_split([20] * 8, seed=1)
        val = replace(val, labels=val.labels + 100)
    expected = fastvehicle.rank(make_all_pairs_features(images, val=val), refine=True)
    actual = fastvehicle.rank(make_all_pairs_features(shuffled, val=val), refine=True)
    assert actual.choice == expected.choice
    assert actual.rows() == expected.rows()


def test_rank_refine_prefers_selection_on_validation_identities():
    val = generate_vehicle_split(PAIR_SIZES, seed=1)
    features = make_all_pairs_features(
        generate_vehicle_split(LARGE_CLUSTER_SIZES), val=replace(val, labels=val.labels + 100)
    )
    selection = fastvehicle.rank(features, refine=True).choice
    assert selection.selection_source == "validation identities"
    assert selection.method in (HUBNESS, SMOOTHING)


@pytest.mark.parametrize("image_count", [1, 2, 12])
def test_apply_refinement_skips_tiny_split(image_count):
    images = generate_vehicle_split([1] * image_count)
    refiner = build_refiner(images, images)
    distance, selection = apply_refinement(refiner)
    assert distance is refiner.base_distance
    assert selection.method == NO_REFINEMENT
    assert selection.uses == ()


@pytest.mark.parametrize(
    "features", [np.zeros((60, 32)), np.ones((60, 32)), np.eye(30).repeat(2, 0)]
)
def test_refiner_gives_finite_distances_for_degenerate_features(features):
    images = Split(features, np.arange(60) // 2, np.arange(60) % 2)
    refiner = build_refiner(images, images)
    for method in (WHITENING, HUBNESS, SMOOTHING, RefinementConfig("k-reciprocal", 10)):
        assert np.isfinite(compute_matrix(refiner.build_distance(method))).all()


def test_apply_refinement_deduplicates_rounded_self_matches():
    gallery = generate_vehicle_split(PAIR_SIZES)
    subset = gallery.take(np.arange(0, 300, 7))
    rounded = subset.with_features(subset.features.astype(np.float16))
    assert np.allclose(
        compute_refined_matrix(rounded, gallery)[0],
        compute_refined_matrix(gallery, gallery)[0][::7],
        atol=1e-5,
    )


def test_apply_refinement_is_invariant_to_image_order_and_role():
    images = generate_vehicle_split(PAIR_SIZES)
    order = np.random.default_rng(0).permutation(300)
    query, gallery = np.split(order, [100])
    expected = compute_refined_matrix(images, images)[0][query][:, gallery]
    assert np.allclose(
        compute_refined_matrix(images.take(query), images.take(gallery))[0], expected, atol=1e-3
    )


def test_refiner_pools_tracks_within_each_camera():
    gallery = Split(np.eye(4, dtype=np.float32), np.zeros(4), np.array([0, 0, 1, 1]))
    query = gallery.take(np.array([1]))
    pool = build_refiner(query, gallery, tracks=["", "7", "7", "7", ""]).pool
    assert pool.query.tolist() == [0]
    assert pool.gallery.tolist() == [0, 0, 1, 2]
    assert pool.has_tracks
    assert np.allclose(pool.vectors[0] - pool.vectors[1], [0.5, 0.5, -1, 0])


def test_apply_refinement_lists_its_inputs():
    images = generate_vehicle_split([4] * 60, 1)
    tracks = np.tile(np.arange(240) // 2, 2)
    assert compute_refined_matrix(images, images)[1].uses == ("other test images",)
    selection = apply_refinement(build_refiner(images, images, tracks=tracks.astype(str).tolist()))[
        1
    ]
    assert selection.uses == ("other test images", "tracks")


def test_evaluate_refine_preserves_camera_means_of_disjoint_identities():
    images = generate_vehicle_split([30] * 12, noise=0.7, nuisance=0)
    cameras = images.labels // 2 * 2 + images.cameras  # Each pair of cameras sees two vehicles.
    base_error, refined_error = compute_errors(
        make_all_pairs_features(replace(images, cameras=cameras))
    )
    assert refined_error <= base_error


def test_whiten_features_reports_low_strength_for_isotropic_noise():
    images = generate_vehicle_split(PAIR_SIZES, nuisance=0)
    assert whiten_features(images.features.copy(), images.cameras) < 0.5
    assert whiten_features(generate_vehicle_split(PAIR_SIZES).features, images.cameras) > 0.5


def test_find_cross_group_neighbors_matches_argsort(monkeypatch, threads):
    monkeypatch.setattr(cpu, "TILE_SIZE", 32)
    images = generate_vehicle_split([3] * 50, 3)
    metric = build_cosine_distance(images, images)
    distances = compute_matrix(metric)
    distances[images.cameras[:, None] == images.cameras] = np.inf
    neighbors = knn.find_cross_group_neighbors(metric, 5, images.cameras)
    assert np.array_equal(neighbors.columns, np.argsort(distances)[:, :5])


def test_smooth_matches_dense_sinkhorn_scaling():
    vectors = generate_vehicle_split([4] * 10, noise=2).features
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    graph = KnnGraph.from_vectors(vectors)
    weights = np.exp((vectors @ vectors.T).astype(float) / graph.temperature) * (1 - np.eye(40))
    for _ in range(2000):
        weights = (weights / weights.sum(axis=0)).T
    expected = vectors + weights @ vectors
    graph.smooth(vectors)
    assert np.allclose(vectors, expected / np.linalg.norm(expected, axis=1)[:, None], atol=0.01)


def simulate_times(images, seed, is_regular=True):
    """Return times on a road with cameras a minute apart. A tenth of the vehicles stop between."""
    random = np.random.default_rng(seed)
    if not is_regular:
        return random.uniform(0, 3600, len(images))
    vehicle_count = images.labels.max() + 1
    delays = random.normal(60, 8, vehicle_count)
    has_stopped = random.random(vehicle_count) < 0.1
    delays += np.where(has_stopped, random.exponential(600, vehicle_count), 0)
    start_times = random.uniform(0, 3600, vehicle_count)
    return start_times[images.labels] + delays[images.labels] * images.cameras


def build_travel_time_distance(images, is_regular=True, time_scale=1.0, missing_rows=slice(0)):
    train = generate_vehicle_split(PAIR_SIZES, seed=1)
    train_times = time_scale * simulate_times(train, 1, is_regular)
    prior = TravelTimePrior.fit(train.labels, train.cameras, train_times)
    times = time_scale * simulate_times(images, 2, is_regular)
    times[missing_rows] = np.nan
    base = build_cosine_distance(images, images)
    return TravelTimeDistance(base, prior, np.tile(images.cameras, 2), np.tile(times, 2))


def count_rank1_errors(distances, images):
    np.fill_diagonal(distances, np.inf)
    return (images.labels[distances.argmin(axis=1)] != images.labels).sum()


def test_travel_time_distance_reduces_rank1_errors_by_a_third():
    images = generate_vehicle_split(PAIR_SIZES)
    base_error_count = count_rank1_errors(
        compute_matrix(build_cosine_distance(images, images)), images
    )
    error_count = count_rank1_errors(compute_matrix(build_travel_time_distance(images)), images)
    assert error_count < 2 / 3 * base_error_count


def test_travel_time_distance_equals_base_for_random_times():
    images = generate_vehicle_split(PAIR_SIZES)
    assert np.array_equal(
        compute_matrix(build_travel_time_distance(images, is_regular=False)),
        compute_matrix(build_cosine_distance(images, images)),
    )


def test_travel_time_distance_is_invariant_to_time_unit():
    images = generate_vehicle_split(PAIR_SIZES)
    assert np.allclose(
        compute_matrix(build_travel_time_distance(images, time_scale=32.0)),
        compute_matrix(build_travel_time_distance(images)),
        atol=1e-5,
    )


def test_travel_time_distance_preserves_order_for_query_without_time():
    images = generate_vehicle_split(PAIR_SIZES)
    costs = compute_matrix(
        build_travel_time_distance(images, missing_rows=slice(1))
    ) - compute_matrix(build_cosine_distance(images, images))
    assert np.ptp(costs[0]) < 1e-5 < np.ptp(costs[1])


@pytest.mark.parametrize(
    "method", [WHITENING, HUBNESS, SMOOTHING, RefinementConfig("k-reciprocal", 12), "travel time"]
)
def test_compute_block_matches_compute_exact(method):
    images = generate_vehicle_split([6] * 20)
    query = images.take(np.arange(30))
    gallery = images.take(np.arange(20, 120))
    refiner = build_refiner(query, gallery)
    distance = (
        build_travel_time_distance(images)
        if method == "travel time"
        else refiner.build_distance(method)
    )
    block = distance.compute_block(slice(5, 30))
    rows, columns = np.indices(block.values.shape).reshape(2, -1)
    exact = distance.compute_exact(rows + 5, columns).reshape(block.values.shape)
    assert (
        np.abs(block.values - exact) <= block.tolerance[:, None] + VALUE_TOLERANCE * exact
    ).all()
    assert exact.max() < distance.upper_bound


def test_travel_time_prior_rejects_too_few_vehicles():
    images = generate_vehicle_split([2] * 9 + [1] * 20)
    with pytest.raises(UserError, match="there are 9"):
        TravelTimePrior.fit(images.labels, images.cameras, simulate_times(images, 0))


def test_evaluate_refine_reduces_error_with_ten_draws():
    images = generate_vehicle_split([6] * 60, 1, noise=1.0)
    gallery_mask = np.arange(360) % 6 == 0
    query = images.take(np.flatnonzero(~gallery_mask))
    gallery = images.take(np.flatnonzero(gallery_mask))
    base_error, refined_error = compute_errors(FeatureSet(query, gallery, protocol="ten-draws"))
    assert base_error > 5
    assert refined_error < 2 / 3 * base_error


def test_evaluate_refine_scores_fusion_as_concatenated_features():
    images = generate_vehicle_split(PAIR_SIZES)
    halves = [
        make_all_pairs_features(images.with_features(half))
        for half in np.hsplit(images.features, 2)
    ]
    fused = fastvehicle.evaluate(halves, fusion="sfm", refine=True)["mAP"]
    concatenated = fastvehicle.evaluate(
        make_all_pairs_features(images), metric="euclidean", refine=True
    )["mAP"]
    assert fused == pytest.approx(concatenated, abs=0.01)
