"""Render synthetic vehicles for the demo and the tests."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from fastvehicle.utils.io import write_text
from fastvehicle.utils.tables import format_csv_rows

SIZE = 64
COLORS = {
    "red": (190, 45, 45),
    "blue": (50, 85, 185),
    "green": (55, 145, 80),
    "yellow": (225, 195, 60),
    "white": (230, 230, 230),
    "black": (45, 45, 52),
}
# Side views as (x, y) corners of the cabin, above a common body.
CABINS = {
    "sedan": [(-0.5, 0), (-0.28, -0.36), (0.25, -0.36), (0.52, 0)],
    "van": [(-0.9, 0), (-0.88, -0.55), (0.5, -0.55), (0.8, 0)],
    "pickup": [(-0.05, 0), (-0.05, -0.42), (0.35, -0.42), (0.58, 0)],
    "truck": [(-0.9, 0), (-0.9, -0.75), (0.35, -0.75), (0.35, -0.4), (0.9, -0.4), (0.9, 0)],
}


@dataclass(frozen=True)
class Vehicle:
    """A vehicle's appearance. `paint` and `decals` distinguish those of equal color and type."""

    color: str
    type: str
    paint: tuple[int, ...]
    decals: list[tuple[float, float, tuple[int, ...]]]

    @classmethod
    def from_number(cls, number: int) -> "Vehicle":
        """Generate a vehicle deterministically from the seed `number`."""
        rng = np.random.default_rng([1, number])
        color = str(rng.choice(list(COLORS)))
        vehicle_type = str(rng.choice(list(CABINS)))
        paint = tuple(np.clip(COLORS[color] + rng.normal(0, 12, 3), 0, 255).astype(int))
        decals = [
            (x, rng.uniform(0.1, 0.2), tuple(rng.integers(0, 256, 3)))
            for x in rng.uniform([-0.7, 0.2], [-0.2, 0.7])
        ]
        return cls(color, vehicle_type, paint, decals)


def render_vehicle(number: int, camera: int, shot: int) -> Image.Image:
    """Render vehicle `number` at SIZE x SIZE.

    `camera` determines the direction, tint, background and blur, and `shot` seeds the jitter and noise.
    """
    vehicle = Vehicle.from_number(number)
    camera_rng = np.random.default_rng([2, camera])
    rng = np.random.default_rng([3, number, camera, shot])
    canvas_size = 2 * SIZE
    image = Image.new("RGB", (canvas_size, canvas_size), tuple(camera_rng.integers(115, 145, 3)))
    draw = ImageDraw.Draw(image)
    scale = canvas_size * rng.uniform(0.44, 0.52) * np.array([-1 if camera % 2 else 1, 1])
    center = canvas_size * (np.array([0.5, 0.52]) + rng.uniform(-0.04, 0.04, 2))

    def transform_points(*corners: tuple[float, float]) -> list[tuple[float, ...]]:
        return [tuple(center + scale * corner) for corner in corners]

    def make_box(x: float, y: float, half_width: float, half_height: float) -> list[float]:
        corners = np.sort(
            transform_points((x - half_width, y - half_height), (x + half_width, y + half_height)),
            axis=0,
        )
        return corners.ravel().tolist()

    draw.rectangle(
        (0, center[1] + 0.55 * scale[1], canvas_size, canvas_size),
        tuple(camera_rng.integers(70, 95, 3)),
    )
    draw.polygon(transform_points(*CABINS[vehicle.type]), vehicle.paint)
    draw.rounded_rectangle(make_box(0, 0.22, 0.92, 0.24), 5, vehicle.paint)
    window_x = 0.55 if vehicle.type == "truck" else 0.18
    draw.rectangle(make_box(window_x, -0.18, 0.13, 0.1), (160, 205, 225))
    for x, width, color in vehicle.decals:
        draw.rectangle(make_box(x, 0.16, width, 0.13), color)
    for x in (-0.55, 0.55):
        draw.ellipse(make_box(x, 0.5, 0.17, 0.17), (20, 20, 20))
    image = image.filter(ImageFilter.GaussianBlur(camera_rng.uniform(0.5, 1.6))).reduce(2)
    gain = camera_rng.uniform(0.9, 1.1, 3) * rng.uniform(0.85, 1.15)
    pixels = np.asarray(image) * gain + rng.normal(0, 5, (SIZE, SIZE, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def generate_dataset(output_directory: str | Path, train: int, test: int, cameras: int = 4) -> Path:
    """Render `train` + `test` vehicles once per camera, and return the manifest's path."""
    output_directory = Path(output_directory)
    (output_directory / "images").mkdir(parents=True, exist_ok=True)
    rows = [["path", "id", "camera", "split", "color", "type"]]
    for number in range(train + test):
        vehicle = Vehicle.from_number(number)
        split = "train" if number < train else "test"
        for camera in range(1, cameras + 1):
            path = f"images/synthetic_{number:04d}_cam{camera}.jpg"
            render_vehicle(number, camera, 0).save(output_directory / path, quality=92)
            labels = (f"v{number:04d}", f"cam{camera}", split, vehicle.color, vehicle.type)
            rows.append([path, *labels])
    write_text(output_directory / "manifest.csv", format_csv_rows(rows))
    return output_directory / "manifest.csv"
