"""Tracks and times in an index, and the threshold's limit on near-duplicate groups."""

import json
from datetime import datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pytest

from fastvehicle import UserError
from fastvehicle.index import calibration, compaction
from fastvehicle.index.records import IndexRecord, Labels
from fastvehicle.index.search import Filters
from fastvehicle.index.vector_store import VectorBatch, VectorStore, convert_to_l2_vectors
from fastvehicle.workflows import index as workflow
from tests.index.support import PixelModel, add_vectors, make_vector, write_image
from tests.index.test_threshold import calibrate_with_features, make_video_features


@pytest.mark.parametrize("seed", range(8))
def test_search_per_track_with_time_range_equals_brute_force(seed, store):
    rng = np.random.default_rng(seed)
    count = 900
    top = int(rng.integers(1, 15))
    since, until = sorted(rng.integers(0, 50, 2))
    tracks = rng.choice(12, count, p=[0.89] + [0.01] * 11)
    cameras = rng.integers(1, 3, count)
    times = rng.integers(-5, 50, count)
    vectors = rng.normal(size=(12, 8))[tracks] + 0.2 * rng.normal(size=(count, 8))
    untracked = 5
    records = []
    for row, (camera, track, time) in enumerate(zip(cameras, tracks, times)):
        labels = Labels(
            camera=f"cam0{camera}" if row % 2 else f"cam{camera}",
            track="" if track == untracked else str(track),
            time=str(time) if time >= 0 else "",
        )
        records.append(IndexRecord(str(row), explicit=labels))
    with store.begin_write() as writer:
        writer.use_model("pixels", "pixels", "cosine")
        writer.add(records, vectors)
        writer.delete_rows([str(row) for row in range(100)])
    queries = np.vstack([vectors[tracks == 0][:1], make_vector(seed)])
    filters = Filters(since=int(since), until=int(until))
    results = store.search(queries, top, filters, per_track=True)
    for query, matches in zip(queries, results):
        nearest_row_by_track = {}
        for row in np.argsort(-convert_to_l2_vectors(vectors, "cosine") @ query):
            if row >= 100 and since <= times[row] <= until:
                track_key = row if tracks[row] == untracked else (cameras[row], tracks[row])
                nearest_row_by_track.setdefault(track_key, row)
        assert [int(match.path) for match in matches] == list(nearest_row_by_track.values())[:top]


@pytest.fixture
def timestamped_index(index):
    rows = [
        f"{write_image(f'{track}_{frame}.png', track, frame)},north,{track},2024-05-01T08:0{track}:0{frame}"
        for track in range(3)
        for frame in range(4)
    ]
    Path("crops.csv").write_text("\n".join(["path,camera,track,time", *rows]))
    index.add("crops.csv")
    return index


def test_search_command_prints_each_track_once_within_time_range(
    timestamped_index, cli, monkeypatch
):
    monkeypatch.setattr(workflow, "load_model", lambda source, **options: PixelModel())
    times = "--since", "2024-05-01 08:01", "--until", "2024-05-01T08:02:00"
    stdout = cli("search", "index", "1_2.png", "--per-track", *times, "--json")
    (result,) = json.loads(stdout)["results"]
    actual = [(match["track"], match["time"]) for match in result["matches"]]
    assert actual == [("1", "2024-05-01T08:01:02"), ("2", "2024-05-01T08:02:00")]


def test_search_accepts_datetime(timestamped_index):
    since = datetime(2024, 5, 1, 8, 2, 3)
    assert [
        Path(match.path).name for match in timestamped_index.search("0_0.png", since=since)[0]
    ] == ["2_3.png"]


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ({"since": "noon"}, "not a time"),
        ({"since": 2, "until": 1}, "later"),
        ({"since": 12.5}, "same format"),
        ({"until": "2024-05-01T10:02+02:00"}, "same format"),
    ],
)
def test_search_rejects_invalid_time_range(timestamped_index, times, message):
    with pytest.raises(UserError, match=message):
        timestamped_index.search("0_0.png", **times)


@pytest.mark.parametrize("time", ["12.5", "2024-05-01T06:00Z"])
def test_search_rejects_naive_date_for_other_time_formats(time, index):
    Path("crops.csv").write_text(f"path,time\n{write_image('a.png', 0, 0)},{time}")
    index.add("crops.csv")
    with pytest.raises(UserError, match=f"times such as {time}"):
        index.search("a.png", until="2024-05-01T08:00")


def test_search_compares_times_across_time_zones(index):
    rows = (f"{write_image(f'{hour}.png', hour, 0)},2024-05-01T0{hour}:00Z" for hour in (5, 7))
    Path("crops.csv").write_text("\n".join(["path,time", *rows]))
    index.add("crops.csv")
    since = datetime(2024, 5, 1, 8, tzinfo=timezone(timedelta(hours=2)))
    assert [Path(match.path).name for match in index.search("5.png", since=since)[0]] == ["7.png"]


def test_add_rejects_second_identity_for_track(timestamped_index):
    Path("one.csv").write_text("path,id\n1_0.png,red")
    Path("two.csv").write_text("path,id\n1_1.png,blue")
    timestamped_index.add("one.csv")
    with pytest.raises(UserError, match="track 1 of camera north has blue and red"):
        timestamped_index.add("two.csv")
    assert timestamped_index.search("1_1.png")[0][0].identity == ""


@pytest.mark.parametrize("max_exact_count", [500, 60], ids=["exact", "estimated"])
def test_count_groups_handles_unequal_group_sizes(max_exact_count, monkeypatch):
    monkeypatch.setattr(calibration, "_MAX_EXACT_GROUP_COUNT", max_exact_count)
    rng = np.random.default_rng(0)
    vectors = np.vstack([make_video_features(rng, 5, 200, 1), make_video_features(rng, 150, 2, 1)])
    store = VectorStore.create_exact(16)
    store.add(VectorBatch(vectors, np.arange(len(vectors))))
    assert calibration.count_groups(store, np.arange(200, len(vectors)), 0.08) == pytest.approx(
        154, abs=2
    )


@pytest.fixture
def calibrated_store(store):
    """One near-duplicate group of 200 frames, with a threshold for ten times as many images."""
    rng = np.random.default_rng(0)
    add_vectors(store, [f"first{n}" for n in range(200)], make_video_features(rng, 1, 200, 1))
    store.set_threshold(
        calibrate_with_features(
            store, make_video_features(rng, 150, 2), 150, 0.1, gallery_size=2000
        )
    )
    return store, rng


@pytest.mark.parametrize("batch_size", [1, 100])
def test_threshold_for_video_invalid_after_adding_single_photos(calibrated_store, batch_size):
    store, rng = calibrated_store
    while store.metadata.valid_threshold:
        start = store.metadata.image_count
        add_vectors(
            store, range(start, start + batch_size), make_video_features(rng, batch_size, 1, 1)
        )
    assert store.metadata.image_count - 200 == max(12, batch_size)


def test_threshold_valid_after_incremental_add_and_remove(calibrated_store, monkeypatch):
    monkeypatch.setattr(compaction, "MIN_CHANGE_COUNT", 1500)
    store, rng = calibrated_store
    for number in range(20):
        for chunk_index, frames in enumerate(np.split(make_video_features(rng, 1, 200, 1), 4)):
            add_vectors(store, [f"/{number}/{chunk_index}_{n}" for n in range(50)], frames)
            assert store.metadata.valid_threshold
        with store.begin_write() as writer:
            writer.remove([f"/{number - 8}"])
