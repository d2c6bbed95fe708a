"""Load a dataset by name or by path."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fastvehicle.data import benchmarks
from fastvehicle.data.benchmark_sizes import BENCHMARKS
from fastvehicle.data.benchmarks import read_vehicleid, read_veri, read_veriwild
from fastvehicle.data.dataset import Dataset, ImageTable
from fastvehicle.data.labels import find_junk_labels
from fastvehicle.data.manifest import load_manifest
from fastvehicle.data.splitting import UnsplitDataset
from fastvehicle.utils.errors import DatasetError, format_suggestion
from fastvehicle.utils.io import PathLike

# These replace fast-reid's readers under the same names.
READERS = {"VeRi": read_veri, "VehicleID": read_vehicleid, "VeRiWild": read_veriwild}
_CITYFLOW_NAMES = (benchmarks.CITYFLOW, benchmarks.CITYFLOW_VAL)


def get_default_root() -> str:
    """Return the root directory of named datasets, for when no config or flag sets one."""
    return os.environ.get("FASTREID_DATASETS", "datasets")


def get_scored_dataset_name(name: str) -> str:
    """Return `name`, or the held-out substitute if its test identities are not published."""
    return benchmarks.CITYFLOW_VAL if name == benchmarks.CITYFLOW else name


def load_named_dataset(name: str, root: PathLike, manifest: PathLike = "") -> Dataset:
    """List a benchmark or a registered dataset below `root`, or for "Manifest" the `manifest`."""
    if name == "Manifest":
        if not manifest:
            raise DatasetError(
                "Set DATASETS.MANIFEST to your manifest (CSV) or directory of images."
            )
        return load_manifest(manifest)
    if name in BENCHMARKS:
        return READERS[BENCHMARKS[name].family](name, Path(root).expanduser())
    if name in _CITYFLOW_NAMES:
        return benchmarks.read_cityflow(name, Path(root).expanduser())
    return _load_registered_dataset(name, Path(root).expanduser())


def open_dataset(data: PathLike, root: PathLike | None = None, quiet: bool = False) -> Dataset:
    """Load a registered name, a manifest or an image directory. See `load_manifest` for `quiet`."""
    name = str(data)
    if name not in (*BENCHMARKS, *_CITYFLOW_NAMES) and (
        os.path.exists(name) or not name.isidentifier()
    ):
        return load_manifest(name, quiet)
    return load_named_dataset(name, root or get_default_root())


def _load_registered_dataset(name: str, root: Path) -> Dataset:
    """List a dataset through its class in fast-reid's registry."""
    from fastvehicle.compat.internals import get_registered_datasets

    registry = get_registered_datasets()
    if name not in registry:
        hint = format_suggestion(name, [*registry, *_CITYFLOW_NAMES])
        raise DatasetError(f"No dataset, file or directory is named {name!r}.{hint}")
    root = root.absolute()
    try:
        fastreid_dataset = registry[name](root=str(root))
        train, query, gallery = [
            _build_image_table(items, root)
            for items in (fastreid_dataset.train, fastreid_dataset.query, fastreid_dataset.gallery)
        ]
    except (RuntimeError, OSError) as error:
        raise DatasetError(f"Cannot load {name} from {root}: {error}. Set DATASETS.ROOT.") from None
    description = f"{name} is read by its registered class."
    # fast-reid never compares training with test labels, so each may count from 0.
    junk_labels = find_junk_labels(train.labels)
    if (train.identities - junk_labels) & (query.identities | gallery.identities):
        description += " Its training and test vehicles share numbers, and count as different ones."
        labels = [
            label if not label or label in junk_labels else f"train_{label}"
            for label in train.labels
        ]
        train = replace(train, labels=labels)
    splits = ["train"] * len(train) + ["query"] * len(query) + ["gallery"] * len(gallery)
    if not splits:
        raise DatasetError(f"{name} lists no images in {root}. Set DATASETS.ROOT.")
    return UnsplitDataset(root, root, train + query + gallery, splits, description).to_dataset(name)


def _build_image_table(items: Sequence[Sequence[object]], root: Path) -> ImageTable:
    """Convert fast-reid's (path, identity, camera) items, with paths relative to `root`."""
    prefix = os.path.join(root, "")
    paths = [os.path.abspath(str(item[0])).removeprefix(prefix) for item in items]
    labels = [str(item[1]) for item in items]
    cameras = [str(item[2]) for item in items]
    return ImageTable.from_paths(paths, labels=labels, cameras=cameras)
