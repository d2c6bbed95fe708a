"""Clustering tracklets into vehicles."""

import itertools

import numpy as np
import pytest

from fastvehicle.clustering import linking
from fastvehicle.clustering.agglomerative import (
    MergePenalties,
    NegativeBaseline,
    Tracklets,
    cluster_tracklets,
)
from fastvehicle.clustering.linking import cluster_images, compute_pairwise_scores
from fastvehicle.ranking.postprocess.knn_graph import KnnGraph
from fastvehicle.utils.errors import UserError
from tests.ranking.vehicles import generate_vehicle_split


def compute_linking_f1(images, **options):
    assignment = cluster_images(images.features, images.cameras, **options)
    return compute_pairwise_scores(assignment.vehicles, images.labels)["F1"]


@pytest.mark.parametrize(
    "sizes, cameras",
    [
        ([2] * 140 + [1] * 60, 2),
        ([2] * 140 + [1] * 60, 1),
        ([2] * 40 + [1] * 300, 2),
        ([1, 2, 3, 5, 8] * 30, 20),
        ([24] * 20 + [1] * 10, 2),
        ([1, 2, 3, 6, 12, 40] * 6, 3),
        ([2] * 5 + [1] * 3, 2),
    ],
    ids=["30% once", "one camera", "mostly once", "twenty", "untracked", "unequal", "tiny"],
)
def test_cluster_images_recovers_identities_for_any_size_distribution(sizes, cameras):
    assert compute_linking_f1(generate_vehicle_split(sizes, cameras, noise=0.4, nuisance=0.5)) > 96


def test_cluster_images_leaves_singletons_unlinked():
    images = generate_vehicle_split([1] * 300)
    assert len(set(cluster_images(images.features, images.cameras).vehicles)) >= 298


def test_cluster_images_pools_each_track():
    images = generate_vehicle_split([2] * 40, noise=0.4)
    generator = np.random.default_rng(0)
    tracks = generator.permutation(np.arange(80).repeat(12))
    frames = images.features[tracks] + 2 * generator.normal(size=(960, 64))
    predicted = cluster_images(frames, images.cameras[tracks], tracks).vehicles
    assert len(set(zip(tracks, predicted))) == 80
    assert compute_pairwise_scores(predicted, images.labels[tracks])["F1"] > 96


def test_cluster_images_merges_fragmented_tracks():
    images = generate_vehicle_split([2] * 70 + [1] * 30, noise=0.6)
    generator = np.random.default_rng(0)
    rows = np.r_[np.arange(170), generator.permutation(170)[:30]].repeat(2)
    frames = images.features[rows] + 0.3 * generator.normal(size=(400, 64))
    predicted = cluster_images(frames, images.cameras[rows], np.arange(400) // 2).vehicles
    assert len(set(zip(rows, predicted))) == 170
    assert compute_pairwise_scores(predicted, images.labels[rows])["F1"] > 96


@pytest.mark.parametrize("start, is_merged", [(11, True), (10, False), (5, False)])
def test_cluster_images_merges_same_camera_duplicates_only_without_time_overlap(start, is_merged):
    images = generate_vehicle_split([2] * 40, noise=0.3)
    features = np.r_[images.features, images.features[:1]]
    cameras = np.r_[images.cameras, 0]
    start_times = np.r_[np.arange(80) * 100.0, start]
    predicted = cluster_images(features, cameras, None, start_times, start_times + 10).vehicles
    assert (predicted[0] == predicted[-1]) == is_merged and predicted[1] in (
        predicted[0],
        predicted[-1],
    )


@pytest.mark.parametrize("seed", range(5))
def test_cluster_images_never_merges_overlapping_tracklets(seed):
    images = generate_vehicle_split([12] * 15, 1 + seed % 3, noise=0.5, seed=seed)
    start_times = np.random.default_rng(seed).uniform(0, 60, 180)
    predicted = cluster_images(
        images.features, images.cameras, None, start_times, start_times + 10, leniency=2
    ).vehicles
    is_same_vehicle_and_camera = np.triu(
        (predicted[:, None] == predicted) & (images.cameras[:, None] == images.cameras), 1
    )
    assert (
        is_same_vehicle_and_camera.any()
        and (np.abs(start_times[:, None] - start_times)[is_same_vehicle_and_camera] > 10).all()
    )


@pytest.mark.parametrize("seed", range(5))
def test_cluster_tracklets_equals_naive_average_linkage(seed):
    images = generate_vehicle_split([1, 2, 3, 6] * 2, 4, seed=seed)
    generator = np.random.default_rng(seed)
    vectors = images.features / np.linalg.norm(images.features, axis=1, keepdims=True)
    baselines = generator.uniform(0, 0.2, 24)
    start_times = generator.uniform(0, 30, 24)
    margins = (vectors @ vectors.T - (baselines[:, None] + baselines) / 2) / 0.1
    is_same_camera = images.cameras[:, None] == images.cameras
    overlap = is_same_camera & (np.abs(start_times[:, None] - start_times) <= 5)

    def compute_margin(cluster_pair):
        block = np.ix_(*cluster_pair)
        return -9 if overlap[block].any() else margins[block].mean() - is_same_camera[block].any()

    clusters = [[row] for row in range(24)]
    expected = []
    while True:
        best_pair = max(itertools.combinations(clusters, 2), key=compute_margin)
        if compute_margin(best_pair) < 0:
            break
        clusters = [cluster for cluster in clusters if cluster not in best_pair]
        clusters.append(best_pair[0] + best_pair[1])
        expected.append(compute_margin(best_pair))
    tracklets = Tracklets(vectors, images.cameras, start_times, start_times + 5)
    linkage = cluster_tracklets(
        tracklets,
        KnnGraph.from_vectors(vectors),
        NegativeBaseline(baselines, 0.1),
        MergePenalties(same_camera=1),
        0.0,
    )
    assert len(expected) > 5 and np.allclose(linkage.margins, expected, atol=1e-4)


def test_cluster_images_sorts_false_links_first():
    images = generate_vehicle_split([2] * 140 + [1] * 60, noise=0.9)
    assignment = cluster_images(images.features, images.cameras, leniency=0.5)
    false_links = np.flatnonzero(np.ptp(images.labels[assignment.links], axis=1))
    assert (np.diff(assignment.link_confidences) >= 0).all()
    assert len(false_links) and np.median(false_links) < len(assignment.links) / 10


def test_cluster_images_assigns_link_confidence_to_paired_images():
    images = generate_vehicle_split([2] * 40 + [1] * 10, noise=0.6)
    assignment = cluster_images(images.features, images.cameras)
    assert np.allclose(
        assignment.confidences[assignment.links], assignment.link_confidences[:, None]
    )


def test_cluster_images_adds_links_with_leniency():
    images = generate_vehicle_split([2] * 140 + [1] * 60)
    counts = [
        len(cluster_images(images.features, images.cameras, leniency=leniency).links)
        for leniency in (-1, 0, 1)
    ]
    assert counts[0] < counts[1] < counts[2]


def test_cluster_images_recovers_identities_after_dimension_reduction(monkeypatch):
    monkeypatch.setattr(linking, "PCA_SAMPLE_SIZE", 100)
    monkeypatch.setattr(linking, "PCA_DIMENSION", 64)
    assert compute_linking_f1(generate_vehicle_split([3] * 80, 3, noise=0.6, dimension=200)) > 96


@pytest.mark.parametrize("value", [0, 1])
def test_cluster_images_links_nothing_for_constant_features(value):
    assert not len(cluster_images(np.full((50, 16), value, np.float32), np.arange(50) % 2).links)


def test_cluster_images_rejects_too_few_tracklets():
    with pytest.raises(UserError, match="has 5 tracks"):
        cluster_images(np.eye(10), np.zeros(10), np.arange(10) // 2)


def test_compute_pairwise_scores_equals_pair_count():
    predicted, ground_truth = np.random.default_rng(0).integers(0, 6, (2, 40))
    predicted_pairs, true_pairs = (
        np.triu(labels[:, None] == labels, 1) for labels in (predicted, ground_truth)
    )
    precision, recall = (
        100 * (predicted_pairs & true_pairs).sum() / pairs.sum()
        for pairs in (predicted_pairs, true_pairs)
    )
    expected = [precision, recall, 2 / (1 / precision + 1 / recall)]
    assert list(compute_pairwise_scores(predicted, ground_truth).values()) == pytest.approx(
        expected
    )
