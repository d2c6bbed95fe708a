"""The decoded-image cache and batched augmentation, against per-image decoding and augmentation."""

import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.transforms import Compose

from fastvehicle.backends.device import derive_seed, seed_everything
from fastvehicle.config.loading import load_config
from fastvehicle.engine.datamodule import DataModule
from fastvehicle.engine.loader import image_cache
from fastvehicle.engine.loader.build import TrainDataset, build_train_transforms
from fastvehicle.engine.loader.image_cache import DecodedImageCache
from fastvehicle.utils.image import read_image

SHAPE = (5, 3, 3)
ROWS = [3, 0, 3, 17, 9, 30, 21, 4]


@pytest.fixture(autouse=True)
def _isolated_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(image_cache, "MIN_FREE_DISK_BYTES", 0)
    monkeypatch.setenv("FASTVEHICLE_CACHE", str(tmp_path / "cache"))


class ImageFiles:
    """Single-byte files, which decode to pixels of that value."""

    def __init__(self, directory, count=4):
        self.names = [str(directory / f"{number}.img") for number in range(count)]
        self.decoded = []
        for number in range(count):
            self.write(number, number + 1)

    def write(self, number, value):
        with open(f"{self.names[number]}.new", "wb") as file:
            file.write(bytes([value]))
        os.replace(f"{self.names[number]}.new", self.names[number])

    def decode(self, name):
        self.decoded.append(name)
        return np.full(SHAPE, np.fromfile(name, np.uint8)[0])

    def open_cache(self):
        return DecodedImageCache(self.names, SHAPE, self.decode)


def test_decoded_image_cache_decodes_only_changed_file(tmp_path):
    files = ImageFiles(tmp_path)
    files.open_cache()[range(4)]
    before = os.stat(files.names[2])
    files.write(2, 99)
    os.utime(files.names[2], ns=(before.st_atime_ns, before.st_mtime_ns))
    files.decoded.clear()
    assert files.open_cache()[range(4)][:, 0, 0, 0].tolist() == [1, 2, 99, 4]
    assert files.decoded == [files.names[2]]


ACTIONS = ["read", "read", "read", "change", "corrupt", "truncate", "delete"]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 200)), max_size=25))
def test_decoded_image_cache_returns_file_pixels_after_corruption(tmp_path_factory, steps):
    files = ImageFiles(tmp_path_factory.mktemp("files"))
    values = [1, 2, 3, 4]
    cache = files.open_cache()
    for action, number in steps:
        if action == "change":  # A file changes between two runs.
            values[number % 4] = number
            files.write(number % 4, number)
            cache = files.open_cache()
        elif action == "delete":
            cache.path.unlink(missing_ok=True)
        elif action in ("corrupt", "truncate") and cache.path.exists():
            with open(cache.path, "r+b") as file:
                file.seek(number)
                if action == "corrupt":
                    file.write(bytes(9))
                else:
                    file.truncate()
        rows = [number % 4, number // 4 % 4, number % 4]
        assert np.array_equal(cache[rows], [np.full(SHAPE, values[row]) for row in rows])


def test_decoded_image_cache_respects_size_limit(tmp_path, monkeypatch):
    monkeypatch.setenv(image_cache.LIMIT_VARIABLE, str(150 / 2**30))
    for name in "ab":
        (tmp_path / name).mkdir()
        cache = ImageFiles(tmp_path / name).open_cache()
        assert cache[range(4)][:, 0, 0, 0].tolist() == [1, 2, 3, 4]
    assert [file.stat().st_size for file in cache.path.parent.iterdir()] == [2 * 56]


def test_decoded_image_cache_skips_writes_if_disk_is_full(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    cache = ImageFiles(tmp_path).open_cache()
    assert cache[[1]].max() == 2 and cache.path.stat().st_size == 0


def test_decoded_image_cache_works_without_cache_directory(tmp_path):
    (tmp_path / "cache").write_text("a file instead of the cache directory")
    assert ImageFiles(tmp_path).open_cache()[[1, 0]][:, 0, 0, 0].tolist() == [2, 1]


SIZES = ["INPUT.SIZE_TRAIN", [48, 40], "INPUT.CROP.SIZE", [36, 44]]
ERASING = ["INPUT.REA.ENABLED", True]
AUGMENTATIONS = {
    "none": ("gmbff_veri.yml", [], 0),
    "strong": ("strong_veri.yml", [], 5),
    "edge padding": ("gmbff_custom.yml", [], 3),
    "erasing": ("gmbff_custom.yml", [*ERASING, "INPUT.PADDING.MODE", "constant"], 4),
    "auto": ("gmbff_custom.yml", ["INPUT.AUTOAUG.ENABLED", True, "INPUT.AUTOAUG.PROB", 0.5], 3),
    "hue stays on the host": ("strong_veri.yml", ["INPUT.CJ.HUE", 0.1, *ERASING], 3),
    "affine stays on the host": ("gmbff_custom.yml", ["INPUT.AFFINE.ENABLED", True], 0),
}


def load_case(manifest, name, on_device):
    config, overrides, _ = AUGMENTATIONS[name]
    data = ["DATASETS.NAMES", "Manifest", "DATASETS.MANIFEST", manifest]
    cfg = load_config(config, [*SIZES, *data, *overrides])
    images = DataModule(cfg).get_training_images(cfg)
    return cfg, images, TrainDataset(cfg, images, on_device)


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_build_batch_matches_per_image_augmentation(manifest, name):
    cfg, images, dataset = load_case(manifest, name, on_device=False)
    dataset[7, ROWS]  # Fills the cache.
    actual = dataset.build_batch(*dataset[7, ROWS])["images"]
    seed_everything(derive_seed(cfg.SEED, 7, 0, 1))
    transform = Compose(build_train_transforms(cfg))
    expected = torch.stack([transform(read_image(images.paths[row])) for row in ROWS])
    assert actual.equal(expected.float())


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_train_dataset_moves_trailing_batch_transforms_to_device(manifest, name):
    dataset = load_case(manifest, name, on_device=True)[2]
    assert len(dataset.batch_transforms) == AUGMENTATIONS[name][2]


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_build_batch_gives_the_same_shape_on_the_device_and_the_host(manifest, name):
    datasets = [load_case(manifest, name, on_device)[2] for on_device in (True, False)]
    on_device, on_host = (dataset.build_batch(*dataset[7, ROWS]) for dataset in datasets)
    assert on_device["images"].shape == on_host["images"].shape
