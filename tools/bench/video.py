"""Crop extraction from a video, against decoding alone."""

import resource
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
from PIL import Image

from bench.harness import Bench, run_in_new_process
from fastvehicle import crops as extract_crops
from fastvehicle.data.synthetic import render_vehicle

FRAME_RATE = 25
CLIP_FRAMES = 250
LANE_COUNT = 5
# A vehicle crosses the frame in five seconds, and each lane holds two vehicles.
CROSSING_FRAMES = 5 * FRAME_RATE


def _compute_boxes(frame: int, width: int, height: int) -> list[tuple[int, int, int, int]]:
    """Return the (track, left, top, side) of each vehicle in `frame`."""
    side = height // LANE_COUNT
    boxes = []
    for slot in range(2 * LANE_COUNT):
        lane = slot // 2
        crossing, step = divmod(frame + slot * CROSSING_FRAMES // 2 + 7 * lane, CROSSING_FRAMES)
        left = (width - side) * step // CROSSING_FRAMES
        boxes.append((2 * LANE_COUNT * crossing + slot, left, lane * side, side))
    return boxes


def _write_clip(path: Path, width: int, height: int) -> None:
    """Write ten seconds of traffic with sensor noise, at about a surveillance camera's bit rate."""
    random = np.random.default_rng(0)
    side = height // LANE_COUNT
    texture = Image.fromarray(random.integers(60, 180, (height // 8, width // 8, 3), np.uint8))
    road = np.asarray(texture.resize((width, height)))
    backgrounds = [road + random.integers(0, 6, (height, width, 1), np.uint8) for _ in range(7)]
    vehicles = [
        np.asarray(render_vehicle(identity, 2, 0).resize((side, side)))
        for identity in range(2 * LANE_COUNT)
    ]
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", FRAME_RATE, {"preset": "superfast"})
        encoder = stream.codec_context
        encoder.width = width
        encoder.height = height
        encoder.bit_rate = 2 * width * height
        for frame in range(CLIP_FRAMES):
            pixels = backgrounds[frame % 7].copy()
            for vehicle, (_, left, top, _) in zip(vehicles, _compute_boxes(frame, width, height)):
                pixels[top : top + side, left : left + side] = vehicle
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())


def _repeat_clip(clip: Path, repeat_count: int, width: int, height: int) -> tuple[Path, Path]:
    """Write a video that plays `clip` `repeat_count` times. Returns it and its MOT track file."""
    video = clip.with_name(f"{repeat_count}.mp4")
    with av.open(str(video), "w") as output:
        for repetition in range(repeat_count):
            with av.open(str(clip)) as source:
                stream = source.streams.video[0]
                if repetition == 0:
                    output.add_stream_from_template(stream)
                offset = repetition * stream.duration
                for packet in filter(lambda packet: packet.size, source.demux(stream)):
                    packet.pts += offset
                    packet.dts += offset
                    packet.stream = output.streams[0]
                    output.mux(packet)
    lines = [
        f"{frame + 1},{track},{left},{top},{side},{side},0.9,-1,-1,-1\n"
        for frame in range(repeat_count * CLIP_FRAMES)
        for track, left, top, side in _compute_boxes(frame, width, height)
    ]
    tracks = clip.with_name(f"{repeat_count}.txt")
    tracks.write_text("".join(lines))
    return video, tracks


def _time_decoding(video: Path) -> float:
    """Return the seconds to decode every frame on all cores, without converting any to RGB."""
    started = time.perf_counter()
    with av.open(str(video)) as container:
        container.streams.video[0].codec_context.thread_type = "AUTO"
        for _ in container.decode(video=0):
            pass
    return time.perf_counter() - started


def _time_cropping(video: Path, tracks: Path) -> tuple[float, int]:
    """Return the seconds of `fastvehicle.crops` and the number of crops."""
    with TemporaryDirectory(dir=video.parent) as output_directory:
        started = time.perf_counter()
        crop_count = extract_crops(video, tracks, "north", output_directory)["added"]
        return time.perf_counter() - started, crop_count


def _measure_peak_megabytes(video: Path, tracks: Path) -> float:
    """Crop, and return this process's peak memory. Linux's `ru_maxrss` includes the parent's."""
    _time_cropping(video, tracks)
    status = Path("/proc/self/status")
    if status.exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1e3
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def benchmark_crops(bench: Bench) -> None:
    clip = bench.scratch_directory / "clip.mp4"
    for width, height in ((1920, 1080), (640, 360)):
        _write_clip(clip, width, height)
        video, tracks = _repeat_clip(clip, 3, width, height)
        runs = [(_time_decoding(video), *_time_cropping(video, tracks)) for _ in range(3)]
        decode_seconds, crop_seconds, crop_count = map(min, zip(*runs))
        label = f"crops of 30 s of H.264, {width} x {height}"
        ratio = crop_seconds / decode_seconds
        note = f"{crop_count} crops, in {ratio:.2f} times the time of decoding"
        bench.record_comparison(label, decode_seconds, crop_seconds, note)
    short_peak, long_peak = (
        run_in_new_process(_measure_peak_megabytes, *_repeat_clip(clip, count, width, height))
        for count in (6, 60)
    )
    bench.record_value(
        "peak memory for 1 and for 10 minutes", f"{short_peak:.0f} and {long_peak:.0f} MB"
    )
