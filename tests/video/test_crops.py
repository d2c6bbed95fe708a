"""Crop extraction, from videos in which each frame's brightness encodes its number."""

import csv
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from fastvehicle import UserError, crops
from fastvehicle.data.footage import synthetic_footage
from fastvehicle.data.manifest import list_source_images
from fastvehicle.video.reader import Frame
from fastvehicle.video.tracks import Boxes, compute_occlusion, read_mot, select_boxes

WIDTH = 160
HEIGHT = 96
FRAME_COUNT = 30
TRACK_LINES = [
    f"{frame},7,{4 * frame},20,30,24,0.9,-1,-1,-1" for frame in range(1, FRAME_COUNT + 1)
]
VARIABLE_TIMESTAMPS = np.cumsum(
    [0, *np.random.default_rng(0).choice([10, 40, 300], FRAME_COUNT - 1)]
).tolist()
CONSTANT_TIMESTAMPS = list(range(0, 40 * FRAME_COUNT, 40))


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_video(name="a.mp4", milliseconds=CONSTANT_TIMESTAMPS, rotation=0, scene=None, seed=0):
    options = {"movflags": "faststart"} if name.endswith("mp4") else {}
    with av.open(name, "w", options=options) as container:
        stream = container.add_stream("h264", 25, {"crf": "10"})
        stream.codec_context.width = WIDTH
        stream.codec_context.height = HEIGHT
        if not name.endswith("avi"):
            stream.codec_context.time_base = Fraction(1, 1000)
        stream.set_display_rotation(rotation)
        for number, time in enumerate(milliseconds, 1):
            noise = np.random.default_rng([seed, number]).integers(-4, 5, (HEIGHT, WIDTH, 1))
            pixels = (8 * number + noise).repeat(3, axis=2) if scene is None else scene
            frame = av.VideoFrame.from_ndarray(pixels.astype(np.uint8), "rgb24")
            frame.pts = time
            frame.time_base = Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return name


def write_tracks(lines=TRACK_LINES, name="a.txt"):
    Path(name).write_text("\n".join(lines))
    return name


def read_manifest_rows():
    return list(csv.DictReader(Path("out/manifest.csv").read_text().splitlines()))


def read_pixels(row):
    return np.asarray(Image.open(Path("out", row["path"])), float)


@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("a.mp4", VARIABLE_TIMESTAMPS),
        ("a.mkv", VARIABLE_TIMESTAMPS),
        ("a.ts", VARIABLE_TIMESTAMPS),
        ("a.avi", CONSTANT_TIMESTAMPS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_crops_match_tracker_frame_numbers_and_timestamps(name, times, capsys):
    crops(write_video(name, times), write_tracks(), "north", "out", per_track=FRAME_COUNT)
    assert [round(read_pixels(row).mean() / 8) for row in read_manifest_rows()] == [
        *range(1, FRAME_COUNT + 1)
    ]
    assert [round(1000 * float(row["time"])) for row in read_manifest_rows()] == times
    assert not capsys.readouterr().err


@pytest.mark.parametrize("unrotated", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_crops_of_rotated_video_are_upright(rotation, unrotated):
    scene = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    scene[11:41, 21:71] = 120
    scene[11:21, 21:31] = 240
    tracker_view = scene if unrotated else np.rot90(scene, rotation // 90)
    left, top, right, bottom = Image.fromarray(tracker_view).getbbox()
    tracks_path = write_tracks([f"1,1,{left},{top},{right - left},{bottom - top}"])
    crops(
        write_video("a.mp4", [0], rotation, scene), tracks_path, "north", "out", unrotated=unrotated
    )
    expected = np.rot90(scene[11:41, 21:71], rotation // 90)
    assert np.abs(read_pixels(read_manifest_rows()[0]) - expected).max() < 25


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuvj420p", "yuv422p"])
@pytest.mark.parametrize("colorspace", [1, 5], ids=["BT.709", "BT.601"])
def test_crop_box_equals_crop_of_converted_frame(pixel_format, colorspace):
    generator = np.random.default_rng(0)
    scene = generator.integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)
    av_frame = av.VideoFrame.from_ndarray(scene, "rgb24").reformat(format=pixel_format)
    av_frame.colorspace = colorspace
    full_frame = av_frame.to_ndarray(format="rgb24").astype(int)
    for _ in range(30):
        left, right = sorted(generator.choice(WIDTH + 1, 2, replace=False).tolist())
        top, bottom = sorted(generator.choice(HEIGHT + 1, 2, replace=False).tolist())
        cropped = Frame(1, 0, av_frame).crop_box([left, top, right, bottom], 0)
        assert np.abs(cropped - full_frame[top:bottom, left:right]).max() <= 3


def make_boxes(rows):
    table = np.array(sorted(rows))
    return Boxes(table[:, 0], table[:, 1], table[:, 2:], np.ones(len(table)))


def test_compute_occlusion_equals_pixel_count():
    generator = np.random.default_rng(0)
    rows = []
    for frame, top_left in zip(generator.integers(1, 9, 50), generator.integers(0, 20, (50, 2))):
        bottom_right = top_left + generator.integers(1, 15, 2)
        rows.append((frame, 1, *top_left, *bottom_right))
    boxes = make_boxes(rows)
    masks = np.zeros((50, 40 * 40))
    for mask, (left, top, right, bottom) in zip(masks, boxes.corners):
        mask.reshape(40, 40)[top:bottom, left:right] = 1
    intersections = masks @ masks.T * (boxes.frames[:, None] == boxes.frames) * (1 - np.eye(50))
    assert compute_occlusion(boxes) == pytest.approx(intersections.max(axis=1) / masks.sum(axis=1))


def test_select_boxes_spans_path_and_avoids_borders_occlusion_and_stops():
    lefts = [*range(0, 300, 10), *[300] * 500, *range(300, 960, 10)]
    rows = [(frame, 1, left, 50, left + 50, 100) for frame, left in enumerate(lefts)]
    rows += [(frame, 2, 600, 40, 700, 110) for frame in range(len(lefts))]
    selected = select_boxes(make_boxes(rows), 1000, 200, 6)
    selected_lefts = selected.corners[selected.ids == 1, 0]
    assert len(selected_lefts) == 6 and (selected_lefts.min(), selected_lefts.max()) == (10, 940)
    assert (
        np.count_nonzero(selected_lefts == 300) <= 1
        and not ((selected_lefts > 570) & (selected_lefts < 680)).any()
    )


def test_crops_clips_boxes_and_reports_empty_ones(capsys):
    lines = ["1,1,-10.4,80,30,40", "2,2,50,50,0,20", "3,3,nan,1,9,9", "30,4,20,20,9,9"]
    assert crops(write_video(), write_tracks(lines), "north", "out")["tracks"] == 2
    assert read_pixels(read_manifest_rows()[0]).shape == (16, 20, 3)
    assert "on a side: 2. Tracks that have no other box: 2." in capsys.readouterr().err


@pytest.mark.parametrize(
    "reformat_lines",
    [
        lambda lines: [line.replace(",", " ") for line in lines],
        lambda lines: [line.replace(",", ";").replace(".", ",") for line in lines],
        lambda lines: [line.replace(",", ", ") + "\r" for line in reversed(lines)],
        lambda lines: ["\ufeffNorth gate", "", "frame,id,x,y,w,h,conf", *lines, ",,,", ""],
        lambda lines: [*lines, "3,-1,5,5,20,20,0.4", *lines],
    ],
)
def test_read_mot_ignores_formatting_and_duplicates(reformat_lines):
    expected = read_mot(Path(write_tracks(TRACK_LINES)))
    actual = read_mot(Path(write_tracks(reformat_lines(TRACK_LINES))))
    np.testing.assert_equal(vars(actual), vars(expected))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([], "contains no boxes"),
        ([*TRACK_LINES[:2], "3,7,12,oops", *TRACK_LINES[3:]], "line 3: cannot read"),
        (["0,1,5,5,20,20"], "--first-frame 0"),
        (["1,-1,5,5,20,20"], "detections, not tracks"),
        (["1,1,5,5,20,20", "1,1,9,5,20,20"], "track 1 two boxes in frame 1"),
        (["1,0.5,0.5,0.2,0.2,0.9"], "not an integer"),
        (["1,1,0.5,0.5,0.2,0.2"], "appear normalized"),
        (["frame,id,x1,y1,x2,y2", "1,1,5,5,20,20"], "corners"),
        (["1,1,900,500,80,80"], "100% of its boxes are outside the 160x96 frame"),
        (["1,1,5,5,0,0"], "Every box"),
        ([*TRACK_LINES, "31,7,5,5,20,20,1"], "has 30 frames .* extends to frame 31"),
    ],
)
def test_crops_rejects_invalid_tracks_and_writes_nothing(lines, message):
    with pytest.raises(UserError, match=message):
        crops(write_video(), write_tracks(lines), "north", "out")
    assert not [*Path("out").iterdir()]


def test_crops_accepts_zero_based_frames():
    crops(
        write_video(),
        write_tracks(["0,1,5,5,20,20", "29,2,5,5,20,20"]),
        "north",
        "out",
        first_frame=0,
    )
    assert [round(read_pixels(row).mean() / 8) for row in read_manifest_rows()] == [1, 30]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi"])
@pytest.mark.parametrize("size_fraction", [0.001, 0.6])
def test_crops_reports_truncated_video(name, size_fraction):
    content = Path(write_video(name)).read_bytes()
    Path(name).write_bytes(content[: int(size_fraction * len(content))])
    with pytest.raises(UserError, match=f"{name}.*truncated"):
        crops(name, write_tracks(), "north", "out")


def test_crops_skips_same_video_under_another_name(cli):
    summary = json.loads(
        cli("crops", write_video(), write_tracks(), "--camera", "north", "-o", "out", "--json")
    )
    assert summary == {"manifest": "out/manifest.csv", "added": 8, "tracks": 1, "images": 8}
    shutil.copy("a.mp4", "copy.mp4")
    assert "already there" in cli("crops", "copy.mp4", "a.txt", "--camera", "north", "-o", "out")
    assert len(read_manifest_rows()) == len([*Path("out").rglob("*.jpg")]) == 8


def test_crops_rejects_changed_options_until_clip_is_deleted():
    crops(write_video(), write_tracks(), "north", "out")
    with pytest.raises(UserError, match="other values for: camera, per_track"):
        crops("a.mp4", "a.txt", "south", "out", per_track=2)
    shutil.rmtree(next(Path("out").glob("a-*")))
    assert crops("a.mp4", "a.txt", "south", "out", per_track=2)["images"] == 2
    assert [row["camera"] for row in read_manifest_rows()] == ["south"] * 2


def test_concurrent_crops_add_each_video_once_with_distinct_tracks():
    videos = [write_video(f"{seed}.mp4", seed=seed) for seed in range(3)]
    tracks_path = write_tracks()
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda video: crops(video, tracks_path, "north", "out"), videos * 2))
    assert (
        len(read_manifest_rows()) == 24 and len({row["track"] for row in read_manifest_rows()}) == 3
    )


def test_crops_preserves_manifest_edits():
    crops(write_video(), write_tracks(), "north", "out", per_track=1)
    template = "ID;Time;Camera;Track;Path;note\nred;{time};{camera};{track};{path};a, b\n"
    text = template.format(**read_manifest_rows()[0])
    Path("out/manifest.csv").write_text(text)
    crops(write_video("b.mp4", seed=1), write_tracks(), "south", "out", per_track=1)
    images = list_source_images("out")[1]
    assert (images.labels, images.cameras) == (["red", ""], ["north", "south"])
    assert Path("out/manifest.csv").read_text().startswith(text)


def test_crops_offsets_times_by_start_and_rejects_mixed_formats():
    crops(
        write_video(),
        write_tracks(TRACK_LINES[-1:]),
        "north",
        "out",
        start="2024-05-01T10:00:59+02:00",
    )
    assert read_manifest_rows()[0]["time"] == "2024-05-01T08:01:00.160Z"
    with pytest.raises(UserError, match="Give --start in the same form"):
        crops(write_video("b.mp4", seed=1), write_tracks(), "south", "out")


def test_synthetic_footage_has_ground_truth_for_each_track():
    synthetic_footage("footage", vehicles=6)
    for camera in ("north", "south"):
        crops(f"footage/{camera}.mp4", f"footage/{camera}.txt", camera, "out")
    ground_truth = list(csv.DictReader(Path("footage/truth.csv").read_text().splitlines()))
    assert {row["track"] for row in read_manifest_rows()} == {row["track"] for row in ground_truth}
    assert (len(ground_truth), len({row["id"] for row in ground_truth})) == (10, 6)
