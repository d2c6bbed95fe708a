"""Generate two short videos of synthetic vehicles, with tracker output and ground truth."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fastvehicle.data.synthetic import SIZE, render_vehicle
from fastvehicle.utils.io import PathLike, write_text
from fastvehicle.utils.tables import format_csv_rows
from fastvehicle.video.crops import make_clip_name
from fastvehicle.video.reader import import_pyav

FRAME_WIDTH = 320
FRAME_HEIGHT = 2 * SIZE + 24
FRAME_RATE = 10
_PIXELS_PER_FRAME = 16
_FRAMES_BETWEEN_VEHICLES = 6
_FIRST_VEHICLE_NUMBER = 1000  # The demo's vehicles have lower numbers.


def synthetic_footage(folder: PathLike, vehicles: int = 24) -> None:
    """Write north.mp4 and south.mp4, their tracks in north.txt and south.txt, and truth.csv.

    Of every six vehicles, four pass both cameras and two pass only one. truth.csv has the columns
    `camera`, `track` and `id`, with the tracks named as `fastvehicle crops` names them.
    """
    output_directory = Path(folder)
    output_directory.mkdir(parents=True, exist_ok=True)
    av = import_pyav()
    ground_truth = [("camera", "track", "id")]
    for camera, name in enumerate(("north", "south"), 1):
        vehicle_numbers = [number for number in range(vehicles) if number % 6 != 6 - camera]
        vehicle_numbers = np.random.default_rng(camera).permutation(vehicle_numbers).tolist()
        boxes: list[tuple[int, ...]] = []
        video_path = output_directory / f"{name}.mp4"
        with av.open(str(video_path), "w") as container:
            stream = container.add_stream("h264", FRAME_RATE, {"crf": "18", "preset": "veryfast"})
            stream.codec_context.width = FRAME_WIDTH
            stream.codec_context.height = FRAME_HEIGHT
            for pixels in _render_frames(vehicle_numbers, camera, boxes):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            container.mux(stream.encode())
        write_text(output_directory / f"{name}.txt", format_csv_rows(boxes))
        clip_name = make_clip_name(video_path)
        for track, number in enumerate(vehicle_numbers, 1):
            ground_truth.append((name, f"{clip_name}-{track}", f"v{number:04d}"))
    write_text(output_directory / "truth.csv", format_csv_rows(ground_truth))


def _render_frames(
    vehicle_numbers: list[int], camera: int, boxes: list[tuple[int, ...]]
) -> Iterator[np.ndarray]:
    """Yield (H, W, 3) uint8 frames of two lanes, and append their MOTChallenge rows to `boxes`."""
    path_length = FRAME_WIDTH + SIZE
    frame_count = _FRAMES_BETWEEN_VEHICLES * len(vehicle_numbers) + path_length // _PIXELS_PER_FRAME
    for frame in range(frame_count):
        canvas = np.full((FRAME_HEIGHT, FRAME_WIDTH + 2 * SIZE, 3), 110, np.uint8)
        for track, number in enumerate(vehicle_numbers):
            distance = (frame - _FRAMES_BETWEEN_VEHICLES * track) * _PIXELS_PER_FRAME
            if 0 < distance < path_length:
                x = path_length - distance if camera % 2 else distance
                y = 8 + track % 2 * (SIZE + 8)
                image = render_vehicle(_FIRST_VEHICLE_NUMBER + number, camera, frame)
                canvas[y : y + SIZE, x : x + SIZE] = np.asarray(image)
                boxes.append((frame + 1, track + 1, x - SIZE, y, SIZE, SIZE, 1, -1, -1, -1))
        yield np.ascontiguousarray(canvas[:, SIZE:-SIZE])
