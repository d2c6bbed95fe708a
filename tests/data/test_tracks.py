"""Tracks and times, from a manifest's cells to numbers."""

import math
from datetime import datetime, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastvehicle.data.checks import find_metadata_issues
from fastvehicle.data.dataset import encode_tracks
from fastvehicle.data.labels import parse_time, parse_times
from fastvehicle.data.manifest import list_source_images, load_manifest, save_manifest
from fastvehicle.utils.errors import UserError
from fastvehicle.workflows.data import check


def write_manifest(directory, *rows, header="path,id,camera,track,time,split"):
    (directory / "m.csv").write_text("\n".join([header, *rows]))
    return directory / "m.csv"


@given(st.lists(st.tuples(st.sampled_from(["", "a", "b"]), st.sampled_from(["", "1", "2"]))))
def test_encode_tracks_groups_by_camera_and_track(rows):
    codes = encode_tracks([camera for camera, _ in rows], [track for _, track in rows])
    for i, first in enumerate(rows):
        for j, second in enumerate(rows):
            assert (codes[i] == codes[j]) == (i == j or (first == second and first[1] != ""))
    assert set(codes) == set(range(len(set(codes))))


@given(st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1)), st.integers(-720, 840))
def test_parse_time_matches_datetime_for_iso_8601(naive_time, minutes):
    aware_time = naive_time.replace(tzinfo=timezone(timedelta(minutes=minutes)))
    assert parse_time(aware_time.isoformat()) == pytest.approx(
        aware_time.timestamp(), abs=1e-5, rel=0
    )
    assert parse_time(str(naive_time)) == parse_time(f"{naive_time.isoformat()}Z")


def test_parse_times_accepts_alternative_formats():
    texts = ["90", "9e1", "90,0", "19700101T000130Z", "1970-01-01 0:01:30", ""]
    assert parse_times(texts).tolist() == pytest.approx([90] * 5 + [math.nan], nan_ok=True)


@pytest.mark.parametrize("text", ["01/05/2024 08:30", "8:30", "2024-13-01", "1e999", "1_0"])
def test_read_manifest_names_line_of_invalid_time(tmp_path, text):
    with pytest.raises(UserError, match=r"m.csv, line 3: .* is not a time"):
        list_source_images(
            write_manifest(tmp_path, "a.jpg,1,a,1,5,test", f"b.jpg,1,b,1,{text},test")
        )


def test_read_manifest_rejects_times_with_and_without_zone(tmp_path):
    rows = "a.jpg,1,a,1,2024-05-01T08:30Z,test", "b.jpg,1,b,1,2024-05-01T08:31,test"
    with pytest.raises(UserError, match=r"line 3: .* names no time zone"):
        list_source_images(write_manifest(tmp_path, *rows))


def test_read_manifest_treats_text_times_and_negative_tracks_as_unknown(tmp_path):
    images = list_source_images(
        write_manifest(tmp_path, "a.jpg,1,a,-1,day,", "b.jpg,1,b,4,night,")
    )[1]
    assert (images.tracks, images.times) == (["", "4"], ["", ""])


def test_save_manifest_preserves_tracks_and_times(tmp_path):
    rows = "a.jpg,1,a,7,2024-05-01T08:30,train", "b.jpg,2,a,8,1.5,test", "c.jpg,2,b,,,test"
    save_manifest(load_manifest(write_manifest(tmp_path, *rows)), tmp_path / "saved.csv")
    images = load_manifest(tmp_path / "saved.csv").images
    assert (images.tracks, images.times) == (["7", "8", ""], ["2024-05-01T08:30", "1.5", ""])


def test_find_metadata_issues_reports_mixed_track_as_fatal(tmp_path):
    rows = "a.jpg,1,a,7,,test", "b.jpg,2,a,7,,test", "c.jpg,3,b,7,,test"
    issues = find_metadata_issues(load_manifest(write_manifest(tmp_path, *rows)))
    (issue,) = (issue for issue in issues if issue.code == "mixed-track")
    assert (issue.items, issue.fatal) == (["track 7 of camera a has 1 and 2"], True)


def test_load_manifest_auto_split_keeps_unlabeled_tracks_together(tmp_path):
    rows = [f"{n}.jpg,a,{n % 10},red" for n in range(40)]
    dataset = load_manifest(write_manifest(tmp_path, *rows, header="path,camera,track,color"))
    assert sorted([*{*dataset.train.tracks}, *{*dataset.gallery.tracks}]) == [*"0123456789"]


def test_check_accepts_unlabeled_tracks_without_holding_any_out(tmp_path):
    for number in range(4):
        (tmp_path / f"{number}.jpg").touch()
    rows = [f"{n}.jpg,a,{n % 2}" for n in range(4)]
    report = check(write_manifest(tmp_path, *rows, header="path,camera,track"), quick=True)
    assert report["train"] == {"images": 4, "ids": 0, "cameras": 0, "tracks": 2}
    assert [(issue["kind"], issue["fatal"]) for issue in report["problems"]] == [("no-test", False)]
