"""Calibration of the false-match rate, including galleries with near-duplicate video frames."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from fastvehicle.data.dataset import ImageTable
from fastvehicle.index import calibration
from fastvehicle.index.calibration import subsample_images
from fastvehicle.index.store import IndexStorage
from fastvehicle.index.vector_store import convert_to_l2_vectors
from tests.index.support import add_vectors, write_image


def make_video_features(rng, identity_count, frames_per_group, groups_per_identity=2, dimension=16):
    """Return unit vectors, ordered by identity, then by near-duplicate group, then by frame."""
    identities = rng.normal(size=(identity_count, dimension)).repeat(groups_per_identity, axis=0)
    groups = identities + 0.6 * rng.normal(size=identities.shape)
    frames = groups.repeat(frames_per_group, axis=0)
    return convert_to_l2_vectors(frames + 0.08 * rng.normal(size=frames.shape), "cosine")


def calibrate_with_features(store, features, identity_count, rate, gallery_size=0):
    rows = np.arange(len(features))
    identities = rows * identity_count // len(rows)
    cameras = rows * 2 * identity_count // len(rows) % 2
    images = ImageTable.from_paths(
        rows.tolist(), labels=[*map(str, identities)], cameras=[*map(str, cameras)]
    )
    images = subsample_images(images, 600)
    gallery_size = gallery_size or store.metadata.image_count

    def get_gallery_stats(radius):
        return store.read_snapshot(lambda snapshot: snapshot.sample_near_duplicates(radius))

    return calibration.calibrate_threshold(
        features[images.paths], images, "cosine", rate, gallery_size, get_gallery_stats
    )


def simulate_splits(directory, split_count, validation_shape, gallery_shape, rate=0.2):
    """Yield each split's threshold and true rate. The shapes are `make_video_features` arguments."""
    for seed in range(split_count):
        rng = np.random.default_rng(seed)
        store = IndexStorage(directory / str(seed))
        gallery = make_video_features(rng, *gallery_shape)
        add_vectors(store, range(len(gallery)), gallery)
        validation = make_video_features(rng, *validation_shape)
        threshold = calibrate_with_features(store, validation, validation_shape[0], rate)
        impostors = make_video_features(rng, 1000, 1, 1)
        nearest_distances = 1 - (impostors @ gallery.T).max(axis=1)
        yield threshold, np.mean(nearest_distances < threshold.distance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("val_frames", "gallery_frames"), [(1, 1), (5, 5), (50, 50), (5, 1), (50, 1), (1, 50)]
)
def test_calibrate_threshold_interval_covers_true_rate_in_50_splits(
    val_frames, gallery_frames, tmp_path
):
    splits = list(simulate_splits(tmp_path, 50, (60, val_frames), (40, gallery_frames)))
    assert sum(threshold.low <= rate <= threshold.high for threshold, rate in splits) >= 48
    assert 0.1 < np.mean([rate for _, rate in splits]) < 0.24


@pytest.mark.slow
@pytest.mark.parametrize("gallery_shape", [(25, 1), (500, 1), (200, 1, 1), (10, 1, 30)])
def test_calibrate_threshold_interval_covers_true_rate_for_other_gallery_shapes(
    gallery_shape, tmp_path
):
    splits = list(simulate_splits(tmp_path, 10, (300, 1), gallery_shape, rate=0.05))
    assert sum(threshold.low <= rate <= threshold.high for threshold, rate in splits) >= 9


def test_subsample_images_keeps_every_identity_and_camera():
    rows = range(30_000)
    cameras = ["rare" if row % 100 == 99 else "busy" for row in rows]
    images = ImageTable.from_paths(
        [*map(str, rows)], labels=[str(row // 100) for row in rows], cameras=cameras
    )
    selected = subsample_images(images, calibration.MAX_IMAGES)
    assert len(selected) == 10_000 and set(Counter(selected.labels).values()) == {33, 34}
    assert selected.cameras.count("rare") == 300


@pytest.fixture
def video_index(index):
    """An index of 220 frames of one vehicle, with a threshold."""
    index.add([write_image(f"video/{frame}.png", 0, frame) for frame in range(220)])
    rows = [f"{write_image(f'val/{n}.png', n)},{n}" for n in range(100, 160)]
    Path("val.csv").write_text("\n".join(["path,id", *rows]))
    index.calibrate("val.csv", 0.1)
    return index


@pytest.mark.parametrize(
    ("seeds", "is_accepted"), [((0, 0), True), ((0, 0, 1), True), ((0, 1), False)]
)
def test_search_same_vehicle_accepts_by_majority_of_queries(seeds, is_accepted, video_index):
    queries = [write_image(f"{n}.png", seed, 1000 + n) for n, seed in enumerate(seeds)]
    (matches,) = video_index.search(queries, top=220, same_vehicle=True)
    assert [match.accepted for match in matches] == [is_accepted] * 220
