"""Load the members of a fusion, check them for leakage, and align their features.

torch is imported only for members that need it.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from fastvehicle.data.dataset import CROSS_CAMERA, NO_IMAGES, Dataset
from fastvehicle.data.leakage import TrainingImageHashes, check_no_leakage
from fastvehicle.engine.model_factory import Member, get_member_name, load_member
from fastvehicle.inference.model import Model, extract_features
from fastvehicle.ranking.alignment import align_members
from fastvehicle.ranking.feature_io import load_features
from fastvehicle.ranking.features import SPLIT_DISPLAY_NAMES, FeatureSet, Split
from fastvehicle.ranking.postprocess.attribute_filter import attach_predictions
from fastvehicle.ranking.protocol import VALIDATION_HINT, build_validation_view
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.utils.errors import ScoringError, UserError, check_choice
from fastvehicle.utils.parallel import SINGLE_PROCESS, ProcessGroup


def remove_test_split(
    dataset: Dataset, hashes: TrainingImageHashes, process_group: ProcessGroup = SINGLE_PROCESS
) -> Dataset:
    """Return `dataset` with only its training and validation images.

    If it has no val split, the vehicles in `hashes.validated` become one, since their run held
    them out.
    """
    # After a label change, a generated split may assign those vehicles to training or to test.
    images = dataset.images if dataset.is_auto_split else dataset.train
    dataset = replace(dataset, query=NO_IMAGES, gallery=NO_IMAGES, is_auto_split=False)
    if len(dataset.val):
        return dataset
    val_hashes = TrainingImageHashes(hashes.validated)
    val_vehicles = val_hashes.find_trained_vehicles(dataset, images, process_group)
    val = images.exclude_images(images.exclude_vehicles(val_vehicles))
    train = dataset.train.exclude_vehicles(val_vehicles)
    return replace(dataset, train=train, val=val, is_auto_val=True)


def use_val_as_test(dataset: Dataset) -> Dataset:
    """Return `dataset` with its validation images as both the queries and the gallery."""
    val = dataset.val
    if not len(val):
        raise ScoringError(
            f"{dataset.source} has no validation images that are new to every member. "
            f"{VALIDATION_HINT}"
        )
    return replace(dataset, query=val, gallery=val, val=NO_IMAGES, protocol=CROSS_CAMERA)


def _get_run_directory(member: Member | None) -> RunDirectory | None:
    if isinstance(member, str | os.PathLike) and os.path.isdir(member):
        return RunDirectory(member)
    return None


def _load_saved_features(run: RunDirectory, dataset_name: str) -> FeatureSet | Path:
    """Return the features saved in `run`, or its path if they are not from its current model."""
    features = load_features(run.get_features_path(dataset_name))
    if not run.has_weights:
        return features
    is_current = run.read_spec().digest in ("", features.digest)
    return replace(features, name=run.name) if is_current else run.path


def _mark_as_validation(features: FeatureSet) -> FeatureSet:
    """Mark `features` as validation features that `check_leakage` has accepted.

    `trained_vehicles` is cleared, since tuning on validation images is not leakage in this split.
    """
    networks = [_mark_as_validation(network) for network in features.networks]
    return replace(features, on="val", trained_vehicles=(), networks=networks)


def _build_label_reference(dataset: Dataset, fallback_val: Split | None) -> FeatureSet:
    """Return a member with zero-length features and the labels, tracks and times of `dataset`.

    `fallback_val` is used if the dataset has no val split.
    """
    query, gallery, val = (
        Split.from_outputs(images, {"features": np.zeros((len(images), 0))})
        for images in (dataset.query, dataset.gallery, dataset.val)
    )
    fallback_labels = None
    if fallback_val:
        fallback_labels = fallback_val.with_features(np.zeros((len(fallback_val), 0)))
    return FeatureSet(
        query=query,
        gallery=gallery,
        val=val or fallback_labels,
        name="",
        source=str(dataset.source),
        dataset=dataset.name,
        protocol=dataset.protocol,
        root=str(dataset.root),
    )


@dataclass(frozen=True)
class MemberLoader:
    """Loads the members of a fusion and caches them.

    Attributes:
        members: The models and feature sets to fuse.
        attributes: A member that predicts the colors and types of the other members' images.
        device: The device that models are loaded on.
        split: "test", or "val" to use the validation images, which needs no test image or label.
        scored: If False, members need no identities and may have been trained on the images.
    """

    members: Sequence[Member]
    attributes: Member | None = None
    device: str | None = None
    split: str = "test"
    scored: bool = True
    _loaded: dict[str | int, FeatureSet | Model] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_choice("split", self.split, list(SPLIT_DISPLAY_NAMES))

    def expand_ensemble(self) -> "MemberLoader":
        """If the only member is a fused run, return a loader with its networks as the members."""
        run = _get_run_directory(self.members[0]) if len(self.members) == 1 else None
        if not (run and run.has_weights):
            return self
        spec = run.read_spec()
        if not spec.fusion:
            return self
        return replace(self, members=[(run / name).path for name in spec.networks])

    def _load_member(
        self, member: Member, number: int, dataset_name: str | None
    ) -> FeatureSet | Model:
        if isinstance(member, FeatureSet | Model):
            return member
        name = get_member_name(member)
        if name is not None:
            if "{dataset}" in name and dataset_name is None:
                raise UserError(f"{name} contains {{dataset}}, but no dataset is specified.")
            name = name.replace("{dataset}", dataset_name or "")
            member = name
        key = name or id(member)
        if key not in self._loaded:
            require_labels = self.scored and self.split == "test"
            self._loaded[key] = load_member(member, f"member {number}", self.device, require_labels)
        return self._loaded[key]

    @property
    def _has_attribute_model(self) -> bool:
        return self.attributes is not None and get_member_name(self.attributes) != ""

    @property
    def _all_members(self) -> list[Member]:
        """`members`, followed by the attribute model if there is one."""
        if self.attributes is None or not self._has_attribute_model:
            return list(self.members)
        return [*self.members, self.attributes]

    def load(self, dataset_name: str) -> list[FeatureSet | Model]:
        """Load every member for `dataset_name`, followed by the attribute model if there is one."""
        return [
            self._load_member(member, number, dataset_name)
            for number, member in enumerate(self._all_members, 1)
        ]

    def check_leakage(
        self,
        dataset: Dataset,
        process_group: ProcessGroup = SINGLE_PROCESS,
        *run_hashes: TrainingImageHashes,
    ) -> Dataset:
        """Return `dataset` without held-out identities that a member or the run was trained on.

        They are removed from automatic splits. In a user-defined split they raise a `UserError`.
        `run_hashes` are the training images of the current run's networks.
        """
        members = self.load(dataset.name)
        member_hashes = [
            member.card.seen if isinstance(member, Model) else member.seen for member in members
        ]
        all_hashes = TrainingImageHashes.union([*member_hashes, *run_hashes])
        if not self.scored:
            # Settings are still selected on validation identities, so those must be untrained.
            trained_vehicles = all_hashes.find_trained_vehicles(dataset, dataset.val, process_group)
            return replace(dataset, val=dataset.val.exclude_vehicles(trained_vehicles))
        if self.split == "val":
            dataset = remove_test_split(dataset, all_hashes, process_group)
        dataset = all_hashes.exclude_trained_vehicles(dataset, process_group)
        models = [member for member in members if isinstance(member, Model)]
        sources = [(model.source, model.card.seen) for model in models]
        sources += [("This run", hashes) for hashes in run_hashes]
        for source, hashes in sources:
            leaked_vehicles = hashes.find_leaked_vehicles(dataset, process_group)
            check_no_leakage(source, dataset.source, leaked_vehicles)
        return use_val_as_test(dataset) if self.split == "val" else dataset

    def can_score_validation(
        self, dataset: Dataset, process_group: ProcessGroup = SINGLE_PROCESS
    ) -> bool:
        """Return whether every member can be scored on all validation images of `dataset`."""

        def can_score_member(member: FeatureSet | Model) -> bool:
            if isinstance(member, Model):
                return not member.card.seen.find_trained_vehicles(
                    dataset, dataset.val, process_group
                )
            val = member.gallery if member.on == "val" else member.val
            return val is not None and len(val) == len(dataset.val)

        return all(map(can_score_member, self.load(dataset.name)))

    def select_split(self, members: Sequence[FeatureSet]) -> list[FeatureSet]:
        """Return `members` with the images of `split` as their queries and gallery."""
        if self.split == "val":
            return build_validation_view(members, "Scoring on val")
        val_only_sources = [member.source for member in members if member.on == "val"]
        if val_only_sources:
            raise UserError(
                f"{val_only_sources[0]} has features of validation images only. Score them with --on val, "
                "or name a dataset with --data to run a model on its test images."
            )
        return list(members)

    def load_saved_features(self) -> list[list[FeatureSet]]:
        """Return the aligned members for each dataset whose features all run directories saved.

        Run directories without any saved features do not restrict the datasets.
        """
        runs = [_get_run_directory(member) for member in self._all_members]
        names_by_run = [list(run.list_feature_files()) for run in runs if run]
        names_by_run = [names for names in names_by_run if names]
        candidates = names_by_run[0] if names_by_run else []
        common_names = [name for name in candidates if all(name in names for names in names_by_run)]
        members_by_dataset = []
        for dataset_name in common_names or [""]:
            members = []
            for number, (member, run) in enumerate(zip(self._all_members, runs), 1):
                source = member
                if run and dataset_name in run.list_feature_files():
                    source = _load_saved_features(run, dataset_name)
                members.append(self._load_member(source, number, dataset_name or None))
            members_by_dataset.append(self.align(members))
        return members_by_dataset

    def align(self, members: Sequence[FeatureSet | Model]) -> list[FeatureSet]:
        """Put the members' rows in the same order, and attach any attribute predictions."""
        for member in members:
            if isinstance(member, Model):
                raise UserError(
                    f"{member.source} has no saved features. Name a dataset with --data."
                )
        feature_sets = [member for member in members if isinstance(member, FeatureSet)]
        aligned = align_members(self.select_split(feature_sets), self.scored)
        # A feature file without metadata has no dataset name or root, so it takes another member's.
        reference = next((member for member in aligned if member.root), aligned[0])
        aligned = [
            replace(member, dataset=reference.dataset, root=reference.root) for member in aligned
        ]
        if self._has_attribute_model:
            return attach_predictions(aligned[:-1], aligned[-1])
        return aligned


def prepare_features(
    loader: MemberLoader,
    dataset: Dataset,
    process_group: ProcessGroup = SINGLE_PROCESS,
    *,
    align: bool = True,
) -> list[FeatureSet]:
    """Check `dataset` for leakage, then extract or load each member's features and align them.

    Every process calls this. Returns one `FeatureSet` per member on rank 0, and `[]` on the other
    ranks. `align` is False for attribute models, whose test images need no identities.
    """
    dataset = loader.check_leakage(dataset, process_group)
    members = loader.load(dataset.name)
    models = [member for member in members if isinstance(member, Model)]
    extracted = extract_features(models, dataset, process_group)
    if process_group.rank:
        return []
    if loader.split == "val":
        extracted = list(map(_mark_as_validation, extracted))
    features = [extracted.pop(0) if isinstance(member, Model) else member for member in members]
    features = loader.select_split(features)
    if not (align and features):
        return features
    if models:
        return loader.align(features)
    # Every member is a file, so the dataset's labels are aligned with them as a check.
    reference = replace(_build_label_reference(dataset, features[0].val), on=loader.split)
    return loader.align([reference, *features])[1:]
