"""The datasets of one run, each loaded and validated once."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from fastvehicle.compat.internals import get_process_group
from fastvehicle.data.catalog import get_scored_dataset_name, load_named_dataset
from fastvehicle.data.checks import validate_dataset, validate_test_split
from fastvehicle.data.dataset import NO_IMAGES, TEST_FRACTION, Dataset, ImageTable, split_by_vehicle
from fastvehicle.data.leakage import NO_TRAINING_HASHES, TrainingImageHashes
from fastvehicle.data.manifest import save_manifest
from fastvehicle.engine.loader.image_cache import ResidentImages
from fastvehicle.engine.recipes import Recipe, get_recipe
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.utils.errors import DatasetError, ScoringError
from fastvehicle.utils.io import compute_digest

from fastreid.config import CfgNode

TrainedIdentities = dict[str, Sequence[str]]


class DataModule:
    """Loads the datasets that a config names, and generates their held-out splits.

    Args:
        cfg: The run's config.
        inherited_hashes: The training images of the initial weights and teachers. Their identities
            are excluded from generated validation and test splits.
        trained_identities: Those identities by dataset name, as recorded by a run that is resumed.
    """

    def __init__(
        self,
        cfg: CfgNode,
        inherited_hashes: TrainingImageHashes = NO_TRAINING_HASHES,
        trained_identities: TrainedIdentities | None = None,
    ) -> None:
        self.datasets_cfg = cfg.DATASETS.clone()
        self.inherited_hashes = inherited_hashes
        self.trained_identities = trained_identities or {}
        self._fits_after_training = cfg.TEST.PCA.DIM or cfg.TEST.FUSION.METHOD == "learned"
        self._needs_identities = get_recipe(cfg).needs_identities
        self._datasets: dict[str, Dataset] = {}
        self.resident_images = ResidentImages()

    def __deepcopy__(self, memo: object) -> "DataModule":
        return self  # Clones of a config share the datasets that `bind_context` stored on it.

    def __getitem__(self, name: str) -> Dataset:
        if name not in self._datasets:
            self._datasets[name] = self._load_dataset(name)
        return self._datasets[name]

    def _load_dataset(self, name: str) -> Dataset:
        datasets_cfg = self.datasets_cfg
        manifest = datasets_cfg.MANIFEST
        val_fraction = datasets_cfg.VAL_FRACTION
        if manifest and "Manifest" not in (*datasets_cfg.NAMES, *datasets_cfg.TESTS):
            raise DatasetError(
                f"DATASETS.MANIFEST is set, but this config reads {name}. Use a *_custom.yml config, "
                "or set DATASETS.NAMES and DATASETS.TESTS to Manifest."
            )
        dataset = load_named_dataset(get_scored_dataset_name(name), datasets_cfg.ROOT, manifest)
        if dataset.is_auto_split and not self._needs_identities and name in datasets_cfg.NAMES:
            dataset = replace(dataset.with_test(dataset.images, NO_IMAGES), is_auto_split=False)
        if val_fraction and not (self._needs_identities or dataset.train.identities or dataset.val):
            raise DatasetError(
                f"DATASETS.VAL_FRACTION needs identities, and {dataset.source} has none."
            )

        if self.inherited_hashes.trained and (dataset.is_auto_split or val_fraction):
            vehicles = self.inherited_hashes.find_trained_vehicles(
                dataset, dataset.images, get_process_group()
            )
            self.trained_identities[name] = sorted(vehicles)
        trained_identities = self.trained_identities.get(name, ())
        if trained_identities and dataset.is_auto_split:
            train, test = split_by_vehicle(dataset.images, TEST_FRACTION, trained_identities)
            dataset = dataset.with_test(train, test)

        full_train = dataset.train
        dataset = dataset.with_validation(val_fraction, trained_identities)
        if dataset.is_auto_val and not self._needs_identities:
            # The recipe trains on unlabeled images too, so only labeled ones are held out.
            val = dataset.val.filter(map(bool, dataset.val.labels))
            dataset = replace(dataset, train=full_train.exclude_images(val), val=val)
        if trained_identities and dataset.is_auto_val and not dataset.val:
            raise DatasetError(
                "DATASETS.VAL_FRACTION finds no vehicle that is new to MODEL.WEIGHTS."
            )
        return dataset

    @cached_property
    def training_datasets(self) -> list[Dataset]:
        """The datasets in DATASETS.NAMES. Raises an error if `validate_dataset` rejects one."""
        for name in self.datasets_cfg.NAMES:
            validate_dataset(self[name])
        return [self[name] for name in self.datasets_cfg.NAMES]

    @cached_property
    def digest(self) -> str:
        """The digest of the training datasets' paths and labels.

        Pixels are excluded, so that a run can resume after a corrupt image is replaced.
        """
        columns = [
            [split.columns for split in dataset.splits.values()]
            for dataset in self.training_datasets
        ]
        return compute_digest(columns)

    def get_used_datasets(self, cfg: CfgNode) -> list[Dataset]:
        """Return the datasets that `cfg` trains or tests on, without duplicates."""
        return [self[name] for name in dict.fromkeys([*cfg.DATASETS.NAMES, *cfg.DATASETS.TESTS])]

    def get_test_dataset_names(self, cfg: CfgNode) -> list[str]:
        """Return the names in DATASETS.TESTS to evaluate on.

        If the recipe needs no identities, training datasets without a labeled gallery are omitted.
        """
        optional_names = () if get_recipe(cfg).needs_identities else cfg.DATASETS.NAMES
        return [
            name
            for name in cfg.DATASETS.TESTS
            if name not in optional_names or self[name].gallery.identities
        ]

    def get_validation_datasets(self, cfg: CfgNode) -> list[Dataset]:
        """Return the training datasets whose validation split can be scored."""
        datasets = []
        for name in cfg.DATASETS.NAMES:
            dataset = self[name]
            with suppress(ScoringError):
                view = dataset.with_test(NO_IMAGES, dataset.val)
                validate_test_split(view, identities=not get_recipe(cfg).learns_attributes)
                datasets.append(dataset)
        return datasets

    def get_training_images(self, cfg: CfgNode) -> ImageTable:
        """Return the training images that have the labels that the recipe of `cfg` needs.

        Paths are absolute. Identities and cameras are prefixed with the dataset's name.
        """
        recipe = get_recipe(cfg)
        combined = NO_IMAGES
        for name in cfg.DATASETS.NAMES:
            dataset = self[name]
            images = _select_training_images(dataset, cfg, recipe)
            prefix = f"{dataset.name}_"
            preserve_empty = not recipe.needs_identities
            combined += replace(
                images,
                paths=dataset.get_files(images),
                labels=_add_prefix(prefix, images.labels, preserve_empty),
                cameras=_add_prefix(prefix, images.cameras, preserve_empty),
            )
        return combined

    def compute_training_hashes(self, cfg: CfgNode) -> TrainingImageHashes:
        """Hash the training and validation images of `cfg`. Every process calls this."""
        if not (cfg.SOLVER.MAX_EPOCH or self._fits_after_training):
            return NO_TRAINING_HASHES
        val_files = [
            file for dataset in self.training_datasets for file in dataset.get_files(dataset.val)
        ]
        train_files = self.get_training_images(cfg).paths
        return TrainingImageHashes.from_files(train_files, val_files, get_process_group())

    def save_split(self, run: RunDirectory) -> None:
        """Write the split of a Manifest dataset to `run`, if the split was generated."""
        for dataset in self.training_datasets:
            if dataset.name == "Manifest" and (dataset.is_auto_split or dataset.is_auto_val):
                save_manifest(dataset, run.split)


def _select_training_images(dataset: Dataset, cfg: CfgNode, recipe: Recipe) -> ImageTable:
    """Return the images of `dataset` that `recipe` trains on, or raise a DatasetError if none."""
    images = dataset.train
    if cfg.DATASETS.COMBINEALL:
        if dataset.name in map(get_scored_dataset_name, cfg.DATASETS.TESTS):
            raise DatasetError(
                f"DATASETS.COMBINEALL trains on {dataset.name}'s test identities, "
                "so it cannot also be in DATASETS.TESTS."
            )
        images += dataset.test
    if not recipe.needs_identities:
        requirement = ""
    elif recipe.learns_attributes:
        requirement = " with a color or a type"
        images = images.filter(map(any, zip(images.colors, images.types)))
    else:
        requirement = " with an identity"
        images = images.filter(map(bool, images.labels))
    if not len(images):
        raise DatasetError(f"{dataset.source} has no training image{requirement}.")
    return images


def _add_prefix(prefix: str, labels: Sequence[str], preserve_empty: bool) -> list[str]:
    return ["" if preserve_empty and not label else f"{prefix}{label}" for label in labels]
