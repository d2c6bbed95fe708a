"""Validate the members of a fusion and align their rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fastvehicle.data.dataset import TEN_DRAWS
from fastvehicle.data.labels import SINGLE_VEHICLE_MESSAGE
from fastvehicle.data.leakage import check_no_leakage
from fastvehicle.ranking.feature_io import normalize_label_columns
from fastvehicle.ranking.features import (
    FeatureSet,
    Split,
    check_matrix,
    encode_split_tracks,
    require_features,
)
from fastvehicle.ranking.protocol import (
    apply_first_draw,
    build_ground_truth,
    encode_identities,
    require_matches,
    shorten_paths,
)
from fastvehicle.utils.errors import UserError, format_truncated_list

MAX_MEMBERS = 256
# The square of a feature's length must fit in float32, also when weighted and summed.
MAX_LENGTH = 1e15


def align_members(members: Sequence[FeatureSet], require_labels: bool = True) -> list[FeatureSet]:
    """Return the members in a common row order, with distinct names and without junk images.

    Rows are matched by role and path. Without paths, the labels must agree row by row. Tracks and
    times of any member are copied to all. With `require_labels` False, identities are optional.
    """
    if not 0 < len(members) <= MAX_MEMBERS:
        raise UserError(f"Give between 1 and {MAX_MEMBERS} members, not {len(members)}.")
    members = [normalize_label_columns(member) for member in members]
    Split.cache_lengths([split for member in members for split in member.splits.values()])
    for member in members:
        if require_labels:
            check_no_leakage(member.source, member.dataset, member.trained_vehicles)
        _check_values(member)

    if any(member.protocol == TEN_DRAWS for member in members):
        require_features(members, "Drawing the gallery ten times")
        members = [replace(member, protocol=TEN_DRAWS) for member in members]
        if all(member.query.paths is not None for member in members):
            members = [apply_first_draw(member) for member in members]
    if not require_labels and not all(member.gallery.has_identities for member in members):
        # Some toolboxes write placeholder labels for unlabeled data.
        members = [_clear_labels(member) for member in members]

    # Two members with paths are matched by path, even if the first member has none.
    reference = next((member for member in members if member.query.paths is not None), members[0])
    ground_truth = build_ground_truth(reference)
    aligned = [
        member if member is reference else _align_member(member, reference, ground_truth.views)
        for member in members
    ]
    if require_labels:
        require_matches(reference, ground_truth)
        gallery_identities = encode_identities(reference)[len(reference.query) :]
        if np.ptp(gallery_identities) == 0:
            raise UserError(f"{reference.source} {SINGLE_VEHICLE_MESSAGE}.")
    _propagate_column(aligned, "track")
    _propagate_column(aligned, "time")
    return [
        member if member.name == name else replace(member, name=name)
        for member, name in zip(aligned, _make_unique_names(aligned))
    ]


def _check_values(member: FeatureSet) -> None:
    """Raise UserError for an empty split, unequal dimensions, or values that cannot be ranked."""
    for role, split in member.splits.items():
        if not len(split):
            raise UserError(f"{member.source} has no {role} images.")
        if split.features.shape[1] != member.dimension:
            raise UserError(
                f"{member.source}: query features have {member.dimension} dimensions, "
                f"but {role} features have {split.features.shape[1]}."
            )
        invalid_rows = np.flatnonzero(~(split.lengths < MAX_LENGTH))
        if len(invalid_rows):
            row = invalid_rows[0]
            cause = "too large" if np.isfinite(split.features[row]).all() else "NaN or infinite"
            location = f"row {row}" if split.paths is None else split.paths[row]
            raise UserError(
                f"{member.source}: {len(invalid_rows)} {role} feature(s) are {cause}, "
                f"first at {location}. Extract them again; the model may have diverged."
            )
    if member.distances is not None:
        check_matrix(member, encode_identities(member))


def _clear_labels(member: FeatureSet) -> FeatureSet:
    query = member.query.replace_columns(labels=np.full(len(member.query), ""))
    gallery = member.gallery.replace_columns(labels=np.full(len(member.gallery), ""))
    return replace(member, query=query, gallery=gallery)


def _align_member(
    member: FeatureSet, reference: FeatureSet, reference_views: np.ndarray
) -> FeatureSet:
    """Return `member` with the row order, labels, cameras and paths of `reference`."""
    reordered_splits = {}
    for role, split in member.splits.items():
        if role not in reference.splits:
            continue
        try:
            reordered_splits[role] = _reorder_split(split, reference.splits[role])
        except UserError as error:
            # Validation images are used only if all members have the same ones.
            if role != "val":
                raise UserError(
                    f"{member.source} and {reference.source} cover different {role} images: {error}"
                ) from None
    _check_equivalent_labels(member.with_splits(reordered_splits), reference, reference_views)
    aligned_splits = {
        role: _copy_label_columns(split, reference.splits[role])
        for role, split in reordered_splits.items()
    }
    return member.with_splits(aligned_splits)


def _check_equivalent_labels(
    member: FeatureSet, reference: FeatureSet, reference_views: np.ndarray
) -> None:
    """Raise UserError unless both give the same ground truth. Their rows must be in one order."""
    if all(
        np.array_equal(getattr(member.splits[role], name), getattr(reference.splits[role], name))
        for role in ("query", "gallery")
        for name in ("labels", "cameras")
    ):
        return
    # Toolboxes number identities and cameras differently, so compare the partitions they induce.
    reference_codes = encode_identities(reference)
    member_codes = encode_identities(member)
    pair_count = len(np.unique(reference_codes * (member_codes.max() + 1) + member_codes))
    if not pair_count == len(np.unique(reference_codes)) == len(np.unique(member_codes)):
        raise UserError(
            f"{member.source} and {reference.source} label the same images differently."
        )
    splits_with_member_cameras = {
        role: reference.splits[role].replace_columns(cameras=member.splits[role].cameras)
        for role in ("query", "gallery")
    }
    member_views = build_ground_truth(reference.with_splits(splits_with_member_cameras)).views
    if not np.array_equal(member_views, reference_views):
        raise UserError(f"{member.source} and {reference.source} disagree on the images' cameras.")


def _copy_label_columns(split: Split, source: Split) -> Split:
    return split.replace_columns(labels=source.labels, cameras=source.cameras, paths=source.paths)


def _reorder_split(split: Split, reference: Split) -> Split:
    """Return `split` in the row order of `reference`, or raise UserError with a partial message."""
    if split.paths is None or reference.paths is None:
        if len(split) != len(reference):
            raise UserError(f"{len(split)} against {len(reference)}.")
        if np.array_equal(split.labels, reference.labels):
            return split
        mismatched_rows = np.flatnonzero(
            _remove_zero_padding(split) != _remove_zero_padding(reference)
        )
        if len(mismatched_rows):
            raise UserError(
                f"their labels differ at row {mismatched_rows[0]}. Save query_path and "
                "gallery_path in both, or list the images in the same order."
            )
        return split
    if np.array_equal(split.paths, reference.paths):
        return split

    paths = split.paths.tolist()
    reference_paths = reference.paths.tolist()
    if set(paths).isdisjoint(reference_paths):
        paths = shorten_paths(split).tolist()
        reference_paths = shorten_paths(reference).tolist()
    row_by_path = dict(zip(paths, range(len(paths))))
    unmatched_paths = row_by_path.keys() ^ set(reference_paths)
    if unmatched_paths:
        raise UserError(f"only one of them has {format_truncated_list(sorted(unmatched_paths))}.")
    if not len(row_by_path) == len(paths) == len(reference_paths):
        raise UserError("a path is listed twice, so rows cannot be matched.")
    rows = np.array([row_by_path[path] for path in reference_paths])
    return split if np.array_equal(rows, np.arange(len(rows))) else split.take(rows)


def _remove_zero_padding(split: Split) -> np.ndarray:
    """Return the labels as text without leading zeros, so that "0123" equals the integer 123."""
    return np.char.lstrip(split.labels.astype(str), "0")


def _propagate_column(members: list[FeatureSet], column_name: str) -> None:
    """Copy an extra column from the first member that has it to all `members`, in place."""
    if len(members) == 1:
        return
    for role in ("query", "gallery", "val"):
        splits = [member.splits.get(role) for member in members]
        providers = [
            (member.source, split)
            for member, split in zip(members, splits)
            if split is not None and column_name in split.extras
        ]
        if not providers:
            continue
        if column_name == "track":
            _check_equivalent_tracks(providers)
        _, source_split = providers[0]
        column = source_split.extras[column_name]
        for index, split in enumerate(splits):
            # Only aligned splits have the same label array.
            if split is not None and split.labels is source_split.labels:
                updated = split.replace_columns(extras={**split.extras, column_name: column})
                members[index] = members[index].with_splits(
                    {**members[index].splits, role: updated}
                )


def _check_equivalent_tracks(splits_with_sources: Sequence[tuple[str, Split]]) -> None:
    """Raise UserError if a split of the first one's length groups its images into other tracks."""
    first_source, first_split = splits_with_sources[0]
    for source, split in splits_with_sources[1:]:
        if len(split) != len(first_split):
            continue
        if np.array_equal(split.extras["track"], first_split.extras["track"]):
            continue
        if not np.array_equal(encode_split_tracks(split), encode_split_tracks(first_split)):
            raise UserError(f"{source} and {first_source} disagree on the images' tracks.")


def _make_unique_names(members: Sequence[FeatureSet]) -> list[str]:
    """Replace duplicate names by the last components of their paths, or else add a number."""
    paths = [_split_source_path(member) for member in members]
    fallbacks = [["/".join(path[-depth:]) for path in paths] for depth in range(2, 6)]
    fallbacks.append([f"{member.name} #{number}" for number, member in enumerate(members, 1)])
    names = [member.name for member in members]
    for fallback_names in fallbacks:
        counts = Counter(names)
        names = [
            fallback if counts[name] > 1 else name for name, fallback in zip(names, fallback_names)
        ]
    return names


def _split_source_path(member: FeatureSet) -> tuple[str, ...]:
    """Return the components of a member's path, ending in its run directory or its file's stem."""
    path = Path(member.source).absolute()
    directory = path.parent if path.name.startswith("features") else path
    if directory.name == member.name:
        return directory.parts
    return (*path.parent.parts, path.stem)
