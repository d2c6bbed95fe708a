"""The benchmark's result table, the peer's process, and synthetic inputs."""

import multiprocessing
import os
import platform
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
from threadpoolctl import threadpool_info

from bench import peer
from fastvehicle.data.synthetic import render_vehicle
from fastvehicle.ranking.features import FeatureSet, Split
from fastvehicle.utils.parallel import get_core_count

# Queries, gallery images, identities.
VERI = (1678, 11579, 200)
WILD_3000 = (3000, 38861, 3000)
WILD_10000 = (10000, 128517, 10000)
# The separation of a true match from other vehicles, in standard deviations.
QUALITIES = {"strong": 4.0, "weak": 1.2}
# The glibc settings that fastvehicle applies before it runs a model. They spare the peer the same
# page faults.
MALLOC_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


def run_in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def _start_peer(scratch_directory: Path, environment: dict[str, str]) -> ProcessPoolExecutor:
    """Start a process that imports an unpatched fast-reid, with extra `environment` variables."""
    fastreid_directory = Path(find_spec("fastreid").origin).parent
    executor = ProcessPoolExecutor(
        max_workers=1,
        mp_context=multiprocessing.get_context("spawn"),
        initializer=peer.initialize_process,
        initargs=(fastreid_directory, scratch_directory),
    )
    with patch.dict(os.environ, environment):
        executor.submit(os.getpid).result()
    return executor


class Bench:
    """The state that all sections use: a scratch directory, the peer's process and result rows."""

    def __init__(self, scratch_directory: Path) -> None:
        self.scratch_directory = scratch_directory
        self.rows: list[dict[str, Any]] = []
        os.environ["FASTVEHICLE_CACHE"] = str(scratch_directory)
        self._peer = _start_peer(scratch_directory / "tuned", MALLOC_ENVIRONMENT)

    def __enter__(self) -> "Bench":
        return self

    def __exit__(self, *_: object) -> None:
        self._peer.shutdown()

    def run_in_peer(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function of `peer.py` in fast-reid's process, which keeps freed memory."""
        return self._peer.submit(function, *args).result()

    def run_in_untuned_peer(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function` in a new peer process with glibc's defaults, as fast-reid's users do."""
        with TemporaryDirectory() as directory, _start_peer(Path(directory), {}) as executor:
            return executor.submit(function, *args).result()

    def describe_machine(self) -> str:
        cpu_info = Path("/proc/cpuinfo")
        if cpu_info.exists():
            hardware = re.search(r"model name\s*: (.*)", cpu_info.read_text())[1]
        else:
            hardware = platform.processor()
        kernels = {pool.get("architecture") for pool in threadpool_info()} - {None}
        gpu_name = run_in_new_process(peer.get_gpu_name)
        if gpu_name:
            hardware = f"{gpu_name}, {hardware}"
        return (
            f"{hardware}, {get_core_count()} cores, torch {version('torch')}, "
            f"BLAS kernels {', '.join(kernels)}"
        )

    def record_comparison(
        self, label: str, peer_time: float, plugin_time: float, note: str = "", unit: str = "s"
    ) -> None:
        """Store and print the peer's and fastvehicle's times, both in `unit`, and their ratio."""
        self.rows.append(
            {"work": label, "peer": peer_time, "ours": plugin_time, "unit": unit, "note": note}
        )
        print(
            f"  {label:<48} peer {peer_time:8.3f}  ours {plugin_time:8.3f} {unit:<3} "
            f"{peer_time / plugin_time:6.2f}x  {note}"
        )

    def record_value(self, label: str, value: str) -> None:
        """Store and print a measurement that has no peer."""
        self.rows.append({"work": label, "value": value})
        print(f"  {label:<48} {value}")

    def save_peer_inputs(self, features: FeatureSet) -> Path:
        """Write `features` in the format of `peer.load_inputs`, and return the path."""
        arrays: dict[str, Any] = {}
        for role, split in features.splits.items():
            arrays[f"{role}_f"] = split.features
            arrays[f"{role}_id"] = split.labels
            arrays[f"{role}_cam"] = split.cameras
        path = self.scratch_directory / "peer.npz"
        np.savez(path, **arrays)
        return path

    @cached_property
    def manifest(self) -> Path:
        """A manifest of JPEG files of about VeRi's resolution: 64 training and 64 test vehicles."""
        lines = ["path,id,camera,split"]
        for identity in range(128):
            split = "train" if identity < 64 else "test"
            for camera in range(4):
                name = f"{identity}_{camera}.jpg"
                image = render_vehicle(identity, camera, 0).resize((256, 224))
                image.save(self.scratch_directory / name, quality=90)
                lines.append(f"{name},{identity},{camera},{split}")
        path = self.scratch_directory / "manifest.csv"
        path.write_text("\n".join(lines))
        return path


def make_synthetic_features(
    size: tuple[int, int, int], dimension: int, quality: float, seed: int = 0
) -> FeatureSet:
    """Return Gaussian features for `size`: the numbers of queries, gallery images and identities.

    The labels depend only on `size`, so results for different seeds and dimensions can be fused.
    """
    query_count, gallery_size, identity_count = size
    label_random = np.random.default_rng(0)
    feature_random = np.random.default_rng([seed, dimension])
    centers = feature_random.standard_normal((identity_count, dimension), np.float32)
    centers *= (quality / (dimension**0.5 - quality)) ** 0.5
    splits = []
    for image_count in (query_count, gallery_size):
        ids = label_random.permutation(image_count) % identity_count
        cameras = label_random.integers(20, size=image_count)
        features = feature_random.standard_normal((image_count, dimension), np.float32)
        for start in range(0, image_count, 10_000):
            features[start : start + 10_000] += centers[ids[start : start + 10_000]]
        splits.append(Split(features, ids, cameras))
    query, gallery = splits
    return FeatureSet(query, gallery, name=f"branch_{dimension}")


def copy_without_caches(features: FeatureSet) -> FeatureSet:
    """Return a feature set with the same arrays, without the cached properties of its splits."""
    return features.with_splits({role: replace(split) for role, split in features.splits.items()})
