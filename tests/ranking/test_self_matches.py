"""Which gallery images a query ignores."""

from dataclasses import replace

import numpy as np
import pytest

from fastvehicle import FeatureSet, UserError, evaluate, rank
from fastvehicle.ranking.build import build_base_metric
from fastvehicle.ranking.features import Split
from fastvehicle.ranking.options import ScoringOptions
from fastvehicle.ranking.postprocess.refine import build_refiner
from fastvehicle.ranking.protocol import build_ground_truth
from fastvehicle.ranking.self_matches import find_self_matches
from tests.support import make_feature_set, map_member_features

CONVERSIONS = {
    "float64": np.copy,
    "float32": np.float32,
    "float16": np.float16,
    "bfloat16": lambda values: ((np.float32(values).view(np.uint32) + 0x8000) >> 16 << 16).view(
        np.float32
    ),
    "six decimals": lambda values: values.round(6),
}
VALUES = np.random.default_rng(0).normal(size=(60, 300))
LABELS = np.arange(60) % 12


def build_split_without_cameras(values, labels=LABELS):
    return Split(values, labels, np.full(len(labels), ""))


def sample_random_split(random, row_count):
    """Return random labels, cameras and paths, with the one-hot encoded path as the feature."""
    all_paths = np.array(list("pqrs"))
    labels = random.choice(["", "a", "b", "c"], row_count)
    cameras = random.choice(["", "1", "2"], row_count)
    paths = random.choice(all_paths, row_count)
    return Split(paths[:, None] == all_paths, labels, cameras, paths)


@pytest.mark.slow
@pytest.mark.parametrize("gallery", CONVERSIONS)
@pytest.mark.parametrize("query", ["float64", "float32", "float16"])
def test_build_ground_truth_ignores_self_match_after_dtype_conversion(query, gallery):
    splits = (build_split_without_cameras(CONVERSIONS[name](VALUES)) for name in (query, gallery))
    pairs = build_ground_truth(FeatureSet(*splits)).get_pairs(slice(0, 60))
    assert (pairs.is_match == (pairs.rows != pairs.columns)).all()


def test_evaluate_float64_gallery_scores_as_exact_copies():
    float32_split = build_split_without_cameras(np.float32(VALUES))
    order = np.random.default_rng(1).permutation(60)
    expected = evaluate(FeatureSet(float32_split, float32_split))
    assert dict(
        evaluate(FeatureSet(float32_split, build_split_without_cameras(VALUES).take(order)))
    ) == dict(expected)
    assert expected["Rank-1"] < 30


def test_build_ground_truth_ignores_self_match_if_only_queries_have_paths():
    without_paths = build_split_without_cameras(VALUES)
    with_paths = replace(without_paths, paths=np.arange(60).astype(str))
    assert (build_ground_truth(FeatureSet(with_paths, without_paths)).match_counts == 4).all()


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_build_ground_truth_counts_near_identical_frames_as_matches(dtype):
    frames = VALUES + 2e-3 * np.random.default_rng(1).normal(size=VALUES.shape)
    features = FeatureSet(
        build_split_without_cameras(dtype(VALUES)), build_split_without_cameras(dtype(frames))
    )
    assert (build_ground_truth(features).match_counts == 5).all()


@pytest.mark.parametrize("dtype", CONVERSIONS)
def test_evaluate_rejects_split_with_only_self_matches(dtype):
    splits = (
        build_split_without_cameras(values, np.arange(60))
        for values in (VALUES, CONVERSIONS[dtype](VALUES))
    )
    with pytest.raises(UserError, match="only match is itself"):
        evaluate(FeatureSet(*splits))


@pytest.mark.parametrize("seed", range(10))
def test_build_ground_truth_matches_loop_over_all_pairs(seed):
    random = np.random.default_rng(seed)
    query = sample_random_split(random, 20)
    gallery = sample_random_split(random, 30)
    expected = []
    for row, (label, camera, path) in enumerate(zip(query.labels, query.cameras, query.paths)):
        for column in range(30):
            is_same_identity = label and label == gallery.labels[column]
            is_same_camera = camera and camera == gallery.cameras[column]
            if is_same_identity and not is_same_camera and path != gallery.paths[column]:
                expected.append((row, column))
    ground_truth = build_ground_truth(FeatureSet(query, gallery))
    pairs = ground_truth.get_pairs(slice(0, 20))
    assert list(zip(pairs.rows[pairs.is_match], pairs.columns[pairs.is_match])) == expected
    expected_rows = [row for row, _ in expected]
    assert ground_truth.match_counts.tolist() == [expected_rows.count(row) for row in range(20)]


def build_split(values, prefix=None, camera=""):
    paths = None if prefix is None else np.char.add(prefix, np.arange(len(values)).astype(str))
    return Split(values, np.arange(len(values)) % 12, np.full(len(values), camera), paths)


# In each layout, query i is gallery image i.
LAYOUTS = {
    "same paths": FeatureSet(build_split(VALUES, "a/"), build_split(VALUES.copy(), "a/")),
    "no paths": FeatureSet(build_split(np.float16(VALUES)), build_split(VALUES)),
    "other paths": FeatureSet(build_split(VALUES, "query/"), build_split(VALUES, "gallery/")),
    "other cameras": FeatureSet(
        build_split(VALUES, "a/", "2"), build_split(VALUES * 1.01, "a/", "3")
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_evaluate_ignores_self_match(layout):
    expected = evaluate(
        FeatureSet(build_split_without_cameras(VALUES), build_split_without_cameras(VALUES))
    )
    assert dict(evaluate(LAYOUTS[layout])) == pytest.approx(dict(expected), abs=0.01)


@pytest.mark.parametrize("refine", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_rank_lists_matches_at_the_ranks_that_evaluate_scores(layout, refine):
    images = rank(LAYOUTS[layout], top=59, refine=refine).images
    ranks = np.nonzero(LABELS[images] == LABELS[:, None])[1] + 1
    assert ranks.tolist() == evaluate(LAYOUTS[layout], refine=refine).outcomes.ranks.tolist()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_refiner_counts_self_match_once(layout):
    features = LAYOUTS[layout]
    pool = build_refiner(
        build_base_metric([features], ScoringOptions()), features, ScoringOptions()
    ).pool
    assert pool.query.tolist() == pool.gallery.tolist()


def test_rank_and_evaluate_skip_every_duplicate_of_the_query():
    features = FeatureSet(build_split(VALUES), build_split(np.tile(VALUES, (2, 1))))
    images = rank(features, top=118).images
    ranks = np.nonzero(images % 12 == LABELS[:, None])[1] + 1
    assert ranks.tolist() == evaluate(features).outcomes.ranks.tolist()


def test_build_ground_truth_matches_equal_path_with_other_feature_and_camera():
    features = FeatureSet(build_split(VALUES, "", "2"), build_split(VALUES[::-1], "", "3"))
    assert (build_ground_truth(features).match_counts == 5).all()


def test_build_ground_truth_matches_equal_feature_with_other_path_and_camera():
    features = FeatureSet(build_split(VALUES, "query/", "2"), build_split(VALUES, "gallery/", "3"))
    assert (build_ground_truth(features).match_counts == 5).all()


def test_find_self_matches_ignores_equal_binary_codes_under_other_paths():
    member = map_member_features(make_feature_set(dimension=4), np.sign)
    assert (find_self_matches(member).query_codes == -1).all()
