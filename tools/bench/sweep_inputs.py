"""Realistic input files for the sweep: text labels, paths, and rows in different orders."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from sklearn.metrics.pairwise import cosine_distances

from bench.harness import make_synthetic_features
from fastvehicle.data.dataset import TEN_DRAWS
from fastvehicle.data.footage import synthetic_footage
from fastvehicle.data.synthetic import render_vehicle
from fastvehicle.ranking.feature_io import save_features
from fastvehicle.ranking.features import FeatureSet, Split

DIMENSIONS = (640, 384, 192)


@dataclass(frozen=True)
class InputSizes:
    """`test` counts queries, gallery images and identities. Each vehicle has four images."""

    test: tuple[int, int, int]
    validation: int
    train_vehicles: int
    test_vehicles: int


SMALL = InputSizes((90, 700, 60), 120, 20, 30)
LARGE = InputSizes((2500, 24000, 2000), 2000, 100, 400)


@dataclass(frozen=True)
class Inputs:
    """The files. `integer_labeled` is the first member with a trainer's integer labels."""

    integer_labeled: FeatureSet
    members: list[Path]
    draws: Path
    maps: Path
    manifest: Path
    image_directory: Path
    travel_manifest: Path
    matrix: Path
    footage: Path


def _make_realistic_split(split: Split, role: str, seed: int, with_maps: bool) -> Split:
    """Return `split` shuffled, with text labels, paths, tracks, times and attribute predictions."""
    random = np.random.default_rng(seed)
    count = len(split)
    extras = {}
    for name, class_count in (("color_prob", 10), ("type_prob", 8)):
        scores = random.random((count, class_count), np.float32)
        scores[np.arange(count), split.labels % class_count] += 0.9
        extras[name] = scores**4 / (scores**4).sum(axis=1, keepdims=True)
    if with_maps:
        extras["dc_map"] = split.features[:, :600].reshape(count, 5, 5, -1)
    extras["track"] = np.char.add("pass ", split.labels.astype(str))
    extras["time"] = 40.0 * split.labels + 9.0 * split.cameras
    labels = np.char.add(f"{'held' if role == 'val' else 'car'}_", split.labels.astype(str))
    paths = np.array([f"{role}/{label}/{row:06d}.jpg" for row, label in enumerate(labels)])
    cameras = np.char.add("gate ", split.cameras.astype(str))
    return Split(split.features, labels, cameras, paths, extras).take(random.permutation(count))


def _make_member(sizes: InputSizes, dimension: int, with_maps: bool = False) -> FeatureSet:
    member = make_synthetic_features(sizes.test, dimension, 3.0)
    validation_size = (1, sizes.validation, sizes.validation // 8)
    validation = make_synthetic_features(validation_size, dimension, 3.0, 1).gallery
    splits = {
        role: _make_realistic_split(split, role, dimension, with_maps)
        for role, split in {**member.splits, "val": validation}.items()
    }
    return member.with_splits(splits)


def _write_images(directory: Path, sizes: InputSizes) -> None:
    """Write the images to training/ and photos/, and their manifest to cars.csv."""
    lines = ["path,id,camera,split"]
    for identity in range(sizes.train_vehicles + sizes.test_vehicles):
        split = "train" if identity < sizes.train_vehicles else "test"
        subdirectory = f"{'training' if split == 'train' else 'photos'}/{identity}"
        (directory / subdirectory).mkdir(parents=True)
        for camera in range(4):
            image = render_vehicle(identity, camera, 1).resize((400 + 40 * camera, 330))
            image.save(directory / subdirectory / f"{camera}.jpg", quality=90)
            lines.append(f"{subdirectory}/{camera}.jpg,{identity},{camera},{split}")
    (directory / "cars.csv").write_text("\n".join(lines))


def write_inputs(directory: Path, sizes: InputSizes) -> Inputs:
    inputs = Inputs(
        integer_labeled=make_synthetic_features(sizes.test, DIMENSIONS[0], 3.0),
        members=[directory / f"{dimension}.npz" for dimension in DIMENSIONS],
        draws=directory / "draws.npz",
        maps=directory / "maps.npz",
        manifest=directory / "cars.csv",
        image_directory=directory / "photos",
        travel_manifest=directory / "trips.csv",
        matrix=directory / "matrix.npz",
        footage=directory / "footage",
    )
    for path, dimension in zip(inputs.members, DIMENSIONS):
        save_features(_make_member(sizes, dimension), path)
    lines = [
        f"{identity}_{camera}.jpg,{identity},gate {camera},{40 * identity + 9 * camera},train"
        for identity in range(99)
        for camera in range(20)
    ]
    inputs.travel_manifest.write_text("\n".join(["path,id,camera,time,split", *lines]))
    with np.load(inputs.members[0]) as saved:
        arrays = {key: saved[key] for key in saved if key.startswith(("query", "gallery"))}
    distances = cosine_distances(arrays.pop("query_f"), arrays.pop("gallery_f"))
    np.savez(inputs.matrix, **arrays, distances=distances)
    synthetic_footage(inputs.footage, sizes.test_vehicles // 4)
    member_with_maps = _make_member(sizes, DIMENSIONS[0], with_maps=True)
    save_features(replace(member_with_maps, val=None), inputs.maps)
    save_features(replace(_make_member(sizes, DIMENSIONS[0]), protocol=TEN_DRAWS), inputs.draws)
    _write_images(directory, sizes)
    return inputs
