"""Image-to-track scores and ranked lists, against a reference sort."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastvehicle import UserError, evaluate, load_features, rank
from fastvehicle.ranking.feature_io import save_features
from fastvehicle.ranking.features import Split
from fastvehicle.utils import numba_jit
from tests.ranking.test_arrays import make_matrix_dict
from tests.support import (
    compute_member_distances,
    compute_reference_distances,
    compute_reference_map,
    make_feature_set,
    map_member_features,
)

hypothesis_settings = settings(max_examples=25, deadline=None, derandomize=True)


def make_tracked_member(seed=0, **options):
    """Return a member whose track names repeat across cameras. Some images have no track."""
    member = make_feature_set(seed, noise=2, **options)
    numbers = np.random.default_rng(0).integers(3, size=len(member.gallery))
    names = [
        f"{label}.{number}" if number else ""
        for label, number in zip(member.gallery.labels, numbers)
    ]
    return replace(member, gallery=replace(member.gallery, extras={"track": np.array(names)}))


def compute_reference_tracks(member, pooling, metric):
    """Return the (queries, tracks) distances, each track's rows, and a member of first images."""
    gallery = member.gallery
    rows_by_track = {}
    for row, (camera, track) in enumerate(zip(gallery.cameras, gallery.tracks)):
        rows_by_track.setdefault((camera, track) if track else row, []).append(row)
    groups = list(rows_by_track.values())
    if pooling == "nearest":
        distances = compute_member_distances(member, metric)
        matrix = np.stack([distances[:, rows].min(axis=1) for rows in groups], axis=1)
    else:
        values = gallery.features.astype(float)
        if metric == "cosine":
            values /= np.linalg.norm(values, axis=1, keepdims=True)
        means = np.array([values[rows].mean(0) for rows in groups])
        matrix = compute_reference_distances(member.query.features, means, metric)
    first_rows = np.array([rows[0] for rows in groups])
    return matrix, groups, replace(member, gallery=gallery.take(first_rows))


TRACK_STRATEGIES = {
    "pooling": st.sampled_from(["nearest", "mean"]),
    "metric": st.sampled_from(["cosine", "euclidean"]),
}


@hypothesis_settings
@given(seed=st.integers(0, 999), **TRACK_STRATEGIES)
def test_evaluate_tracks_equals_reference_sort(seed, pooling, metric):
    member = make_tracked_member(seed, labels_seed=seed)
    matrix, _, tracks = compute_reference_tracks(member, pooling, metric)
    assert evaluate(member, tracks=pooling, metric=metric)["mAP"] == pytest.approx(
        compute_reference_map(matrix, tracks)
    )


@hypothesis_settings
@given(seed=st.integers(0, 999), top=st.integers(1, 140), **TRACK_STRATEGIES)
def test_rank_tracks_equals_reference_sort(seed, top, pooling, metric):
    member = make_tracked_member(seed, labels_seed=seed)
    matrix, groups, _ = compute_reference_tracks(member, pooling, metric)
    track_by_image = {image: track for track, images in enumerate(groups) for image in images}
    actual = rank(member, tracks=pooling, metric=metric, top=top).images
    assert np.array_equal(
        np.vectorize(track_by_image.get)(actual), np.argsort(matrix, kind="stable")[:, :top]
    )


@hypothesis_settings
@given(
    seed=st.integers(0, 999),
    top=st.integers(1, 320),
    has_ties=st.booleans(),
    offset=st.sampled_from([0, 1000]),
)
def test_rank_equals_reference_sort(seed, top, has_ties, offset):
    member = make_feature_set(seed, gallery=300, dimension=4)
    if has_ties:
        member = map_member_features(member, np.round)
    member = map_member_features(member, lambda features: features + np.float32(offset))
    # With its camera absent from the gallery, a query has no self-match among rounded features.
    member = replace(member, query=replace(member.query, cameras=member.query.cameras + 100))
    matrix = compute_member_distances(member, "euclidean")
    actual = rank(member, metric="euclidean", top=top)
    assert np.array_equal(actual.images, np.argsort(matrix, kind="stable")[:, :top])
    assert actual.distances == pytest.approx(np.sqrt(np.sort(matrix))[:, :top])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rerank": True},
        {"refine": True},
        {"expansion": True},
        {"fusion": "learned"},
        {"refine": True, "tracks": "mean"},
        {"rerank": True, "tracks": "nearest"},
    ],
    ids=str,
)
def test_rank_order_agrees_with_evaluate(options):
    members = [make_tracked_member(seed, val=60) for seed in range(2)]
    query = members[0].query
    gallery = members[0].gallery
    ranks = []
    for row, images in enumerate(rank(members, top=120, **options).images):
        is_match = gallery.labels[images] == query.labels[row]
        is_scored = ~is_match | (gallery.cameras[images] != query.cameras[row])
        ranks += (np.flatnonzero(is_match[is_scored]) + 1).tolist()
    assert ranks == evaluate(members, **options).outcomes.ranks.tolist()


def make_member_without_cameras():
    values = np.array([[1, 0], [1, 0.1], [1, 1], [1, 0.5]])
    paths = np.array(list("abcd"))
    extras = {"track": np.array(list("1123"))}
    images = Split(values, np.array([1, 1, 1, 2]), np.full(4, ""), paths, extras)
    return replace(
        make_feature_set(), query=replace(images.take(np.arange(1)), extras={}), gallery=images
    )


def test_evaluate_without_cameras_ignores_query_track():
    assert evaluate(make_member_without_cameras(), tracks="nearest").outcomes.ranks.tolist() == [2]


@pytest.mark.parametrize(("tracks", "paths"), [(None, "bdc"), ("nearest", "dc")])
def test_rank_excludes_query_image_or_track(tracks, paths):
    assert [
        row["path"] for row in rank(make_member_without_cameras(), tracks=tracks).rows()
    ] == list(paths)


def test_evaluate_rejects_track_with_two_identities():
    member = make_member_without_cameras()
    member.gallery.tracks[3] = "2"
    with pytest.raises(UserError, match="track 2 has 1 and 2"):
        evaluate(member, tracks="mean")


def test_evaluate_tracks_rejects_features_without_tracks():
    with pytest.raises(UserError, match="names no tracks"):
        evaluate(make_feature_set(), tracks="nearest")


def test_evaluate_fusion_takes_tracks_from_any_member():
    untracked = make_feature_set(0, noise=2)
    assert evaluate([untracked, make_tracked_member(1)], tracks="mean") == evaluate(
        [make_tracked_member(0), make_tracked_member(1)], tracks="mean"
    )


def save_query_and_gallery(path, columns):
    """Save a feature file in which the query and the gallery both have `columns`."""
    arrays = {}
    for role in ("query", "gallery"):
        arrays |= {f"{role}_{name}": values for name, values in columns.items()}
    np.savez(path, **arrays)


def test_save_features_stores_tracks_as_text_and_times_as_seconds(tmp_path):
    columns = {
        "f": np.eye(2),
        "label": [1, 2],
        "track": [7, -1],
        "time": ["1970-01-01T00:01:00", ""],
    }
    save_query_and_gallery(tmp_path / "a.npz", columns)
    save_features(load_features(tmp_path / "a.npz"), tmp_path / "b.npz")
    gallery = load_features(tmp_path / "b.npz").gallery
    assert gallery.tracks.tolist() == ["7", ""]
    assert np.array_equal(gallery.times, [60, np.nan], equal_nan=True)


@pytest.mark.parametrize("option", ["--rerank", "--refine"])
def test_evaluate_command_reports_scores_before_reranking(option, cli, tmp_path):
    member = make_tracked_member(val=60)
    file = tmp_path / "a.npz"
    save_features(member, file)
    (row,) = json.loads(cli("evaluate", file, option, "--tracks", "nearest", "--json"))["rows"]
    assert row["plain"] == dict(evaluate(member, tracks="nearest"))
    output = cli("evaluate", file, option, "--tracks", "nearest")
    assert "plain mAP" in output and f"in {row['gallery_tracks']} tracks" in output
    assert (row.get("refine") or row["rerank"]) in output


def test_rank_refine_ignores_test_labels():
    member = make_feature_set(noise=2, val=60)
    splits = dict(member.splits)
    for role in ("query", "gallery"):
        splits[role] = replace(splits[role], labels=np.full(len(splits[role]), ""))
    expected = rank(member, refine=True).images
    assert np.array_equal(rank(member.with_splits(splits), refine=True).images, expected)


def test_evaluate_recipe_digest_with_default_options_equals_release(cli, tmp_path):
    save_features(replace(make_feature_set(), recipe="r"), tmp_path / "a.npz")
    (row,) = json.loads(cli("evaluate", tmp_path / "a.npz", "--json"))["rows"]
    assert row["recipe"] == "e211329451d1b9623070"


@pytest.fixture
def unlabeled_file(tmp_path):
    arrays = {"query_f": [[0, 2], [2, 0]], "query_path": ["q/000002.jpg", "q/000001.jpg"]}
    arrays |= {"gallery_f": [[1, 1], [1, 0], [0, 1]], "gallery_track": ["a", "b", "a"]}
    np.savez(
        tmp_path / "a.npz", **arrays, gallery_path=["=/000001.jpg", "g/000002.jpg", "g/000003.jpg"]
    )
    return tmp_path / "a.npz"


def test_rank_command_writes_csv_line_per_rank(unlabeled_file, cli, tmp_path):
    cli("rank", unlabeled_file, "--top", 2, "-o", tmp_path / "out.csv")
    assert list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))[:3] == [
        ["query", "rank", "path", "distance"],
        ["q/000002.jpg", "1", "g/000003.jpg", "0"],
        ["q/000002.jpg", "2", "./=/000001.jpg", "0.292893219"],
    ]


@pytest.mark.parametrize(
    ("options", "text"), [([], "2 1 3\n3 1 2\n"), (["--tracks", "mean"], "2 1 3\n1 3 2\n")]
)
def test_rank_command_writes_submission_in_query_number_order(
    options, text, unlabeled_file, cli, tmp_path
):
    cli("rank", unlabeled_file, "--format", "aicity", *options, "-o", tmp_path / "out.txt")
    assert (tmp_path / "out.txt").read_text() == text


def test_rank_command_rejects_input_as_output(unlabeled_file, cli):
    assert "one of the inputs" in cli("rank", unlabeled_file, "-o", unlabeled_file, fails=True)


def test_rank_without_paths_returns_rows_before_junk_removal():
    arrays = {"query_f": [[1, 0]], "query_label": [1], "gallery_label": [-1, 2, 1]}
    assert rank(arrays | {"gallery_f": [[1, 0], [0, 1], [1, 1]]}).paths.tolist() == [[2, 1]]


@pytest.mark.parametrize("tracks", [None, "nearest"])
def test_rank_and_evaluate_are_independent_of_block_size_and_threads(tracks, threads, monkeypatch):
    other = make_feature_set(1, noise=2, queries=300)
    members = [
        make_tracked_member(0, queries=300),
        {**make_matrix_dict(other), "distances": compute_member_distances(other) - 1},
    ]

    def compute_lists_and_ranks():
        lists = rank(members, tracks=tracks).images
        return lists.tolist(), evaluate(members, tracks=tracks).outcomes.ranks.tolist()

    expected = compute_lists_and_ranks()
    monkeypatch.setattr(numba_jit, "BLOCK_BYTES", 1)
    monkeypatch.setattr(numba_jit, "MIN_BLOCK_ROWS", 80)
    assert compute_lists_and_ranks() == expected


@pytest.fixture
def travel_directory(tmp_path):
    """Vehicles reach the second camera a minute after the first. The last 40 are the test."""
    random = np.random.default_rng(0)
    ids = np.arange(400) // 2
    cameras = np.arange(400) % 2
    times = random.uniform(0, 9000, 200)[ids] + cameras * random.normal(60, 5, 400)
    lines = [f"{row}.jpg,{ids[row]},{cameras[row]},{times[row]},train" for row in range(400)]
    features = random.normal(size=(200, 8))[ids] + random.normal(size=(400, 8))
    columns = {"f": features, "label": ids, "cam": cameras, "time": times}
    save_query_and_gallery(
        tmp_path / "a.npz", {name: values[320:] for name, values in columns.items()}
    )
    for name, count in (("train", 320), ("all", 400)):
        text = "\n".join(["path,id,camera,time,split", *lines[:count]])
        (tmp_path / f"{name}.csv").write_text(text)
    return tmp_path


def test_evaluate_travel_times_raise_map_and_are_recorded(travel_directory, cli):
    output = cli(
        "evaluate",
        travel_directory / "a.npz",
        "--travel-times",
        travel_directory / "train.csv",
        "--json",
    )
    (row,) = json.loads(output)["rows"]
    assert row["mAP"] > row["plain"]["mAP"] + 20
    assert row["uses"] == ["test cameras", "times"]


def test_rank_travel_times_exclude_ranked_identities(travel_directory):
    expected = rank(travel_directory / "a.npz", travel_times=travel_directory / "train.csv")
    actual = rank(travel_directory / "a.npz", travel_times=travel_directory / "all.csv")
    assert np.array_equal(actual.distances, expected.distances)
