"""The `Manifest` dataset in fast-reid's registry, for trainers other than VehicleTrainer."""

from typing import Any

from fastvehicle.data.checks import validate_dataset
from fastvehicle.data.dataset import Dataset
from fastvehicle.data.labels import has_cameras
from fastvehicle.data.manifest import load_manifest

from fastreid.data.datasets import DATASET_REGISTRY
from fastreid.data.datasets.bases import ImageDataset


def build_test_items(dataset: Dataset) -> list[tuple[str, int, int]]:
    """Return fast-reid's (path, identity, camera) tuples for the queries, then the gallery.

    An image with an unknown identity or camera gets a unique code for it.
    """
    images = dataset.query + dataset.gallery
    files = dataset.get_files(images)

    def encode_labels(labels: list[str]) -> list[int]:
        codes: dict[object, int] = {}
        return [codes.setdefault(name or (file,), len(codes)) for name, file in zip(labels, files)]

    cameras = images.cameras if has_cameras(images.cameras) else [""] * len(images)
    return list(zip(files, encode_labels(images.labels), encode_labels(cameras)))


@DATASET_REGISTRY.register()
class Manifest(ImageDataset):
    """A CSV file or an image directory: `manifest` (DATASETS.MANIFEST) if set, otherwise `root`."""

    dataset_name = "manifest"

    def __init__(self, root: str = "datasets", manifest: str = "", **kwargs: Any) -> None:
        dataset = load_manifest(manifest or root)
        validate_dataset(dataset)
        labeled = dataset.train.filter(map(bool, dataset.train.labels))
        rows = zip(dataset.get_files(labeled), labeled.labels, labeled.cameras)
        train = [(file, f"manifest_{pid}", f"manifest_{camera}") for file, pid, camera in rows]
        test = build_test_items(dataset)
        query_count = len(dataset.query)
        super().__init__(train, test[:query_count], test[query_count:], **kwargs)
