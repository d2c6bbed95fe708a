"""`link`: cluster the tracks or images of a dataset into vehicles, without labels."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fastvehicle.clustering.linking import LinkResult, check_tracklet_count, cluster_images
from fastvehicle.data.catalog import open_dataset
from fastvehicle.data.dataset import NO_IMAGES, Dataset, ImageTable, encode_tracks
from fastvehicle.data.labels import parse_times
from fastvehicle.data.manifest import list_source_images
from fastvehicle.engine.members import MemberLoader, prepare_features
from fastvehicle.engine.model_factory import Members, normalize_members
from fastvehicle.ranking.features import FeatureSet, Split, require_features
from fastvehicle.ranking.fusion import Fusion
from fastvehicle.ranking.kernels.dispatch import use_device, validate_device
from fastvehicle.ranking.options import ScoringOptions
from fastvehicle.report.link_review import check_output_replaceable, write_links
from fastvehicle.utils.errors import UserError
from fastvehicle.utils.io import OptionalPath, PathLike


def link(
    members: Members,
    data: PathLike,
    output: OptionalPath = None,
    *,
    root: OptionalPath = None,
    fusion: str = "mean",
    weights: Sequence[float] | None = None,
    leniency: float = 0.0,
    repeats: bool | None = None,
    device: str | None = None,
) -> LinkResult:
    """Group tracks, or images without a track, into vehicles. The identities are model-labelled.

    A vehicle that appears once stays a singleton, and tracks that overlap in time in one camera are
    never merged. Identities in `data` are used only to score the result, never to compute it.
    The result tells where and when each vehicle, and so the people in it, went.

    Args:
        members: As for `evaluate`.
        data: A manifest or a directory, all of which is linked, or the name of a dataset, whose test
            images are. Its `camera`, `track` and `time` are used where it has them.
        output: A .csv file for the manifest with `id` and `confidence`. A page of the links, least
            certain first, is written beside it as .html. A file that was edited is not replaced.
        root: The named datasets' directory. The default is $FASTREID_DATASETS, else "datasets".
        fusion: "mean", "sfm" or "mfm", as for `evaluate`.
        weights: As for `evaluate`.
        leniency: Above zero for more links, below for fewer. One is a large step.
        repeats: Whether a vehicle usually has several tracks, or images without a track, in one
            camera. By default this is estimated from the features.
        device: As for `evaluate`.

    Example:
        >>> linked = fastvehicle.link("logs/a", "cars.csv", "linked.csv")
        >>> len(linked.ids), list(linked.scores)
        (93, ['precision', 'recall', 'F1'])
    """
    device = validate_device(device)
    if not -10 <= leniency <= 10:
        raise UserError(f"`leniency` must be between -10 and 10, got {leniency}.")
    if fusion == "learned" and weights is None:
        raise UserError(
            'Linking learns no weights, so fusion="learned" needs `weights`. Give them, or use another fusion.'
        )
    if output is not None:
        check_output_replaceable(Path(output))
    dataset = _load_link_dataset(data, root)
    images = dataset.gallery
    tracks = encode_tracks(images.cameras, images.tracks)
    check_tracklet_count(len(np.unique(tracks)), dataset.source)

    loader = MemberLoader(normalize_members(members), device=device, scored=False)
    loaded_members = loader.load(dataset.name)
    require_features(
        [member for member in loaded_members if isinstance(member, FeatureSet)], "Linking"
    )
    merged_members = [
        _merge_into_gallery(member, images) if isinstance(member, FeatureSet) else member
        for member in loaded_members
    ]
    unlabeled_images = replace(images, labels=[""] * len(images))
    unlabeled_dataset = replace(dataset, query=unlabeled_images, gallery=unlabeled_images)
    aligned_members = prepare_features(
        MemberLoader(merged_members, scored=False), unlabeled_dataset
    )

    dimensions = [member.dimension for member in aligned_members]
    member_fusion = Fusion.from_scoring(dimensions, ScoringOptions(fusion, weights))
    galleries = [member.gallery for member in aligned_members]
    row_order = _find_row_order(galleries[0], images)
    if row_order is not None:
        galleries = [gallery.take(row_order) for gallery in galleries]
    vectors = member_fusion.fuse_splits(galleries)

    cameras = np.array(images.cameras)
    times = parse_times(images.times)
    with use_device(device):
        groups = cluster_images(vectors, cameras, tracks, times, leniency=leniency, repeats=repeats)

    # A member names a training image by its identity, or without one by its track or its path.
    trained_names = {name for member in aligned_members for name in member.trained_vehicles}
    trained_labels = frozenset(
        label
        for label, vehicle, path in zip(images.labels, unlabeled_images.vehicles, images.paths)
        if not trained_names.isdisjoint((label, vehicle, path))
    )
    result = LinkResult(dataset.root, images, tracks, groups, trained_labels)
    if output is not None:
        write_links(result, Path(output))
    return result


def _load_link_dataset(data: PathLike, root: OptionalPath) -> Dataset:
    """Return a dataset whose query and gallery both list each image of `data` once, in order."""
    if str(data).isidentifier() and not os.path.exists(data):
        dataset = open_dataset(data, root)
        images = dataset.test
        return Dataset(dataset.name, Path(data), dataset.root, NO_IMAGES, images, images)
    directory, images, _ = list_source_images(data)
    row_by_path = {path: row for row, path in enumerate(images.paths)}
    images = images.take(row_by_path.values())
    return Dataset("Manifest", Path(data), directory, NO_IMAGES, images, images)


def _merge_into_gallery(features: FeatureSet, images: ImageTable) -> FeatureSet:
    """Return `features` with one unlabeled row per image, as both the query and the gallery."""
    merged = features.gallery
    query = features.query
    if merged.paths is not None and query.paths is not None:
        query = query.take(np.flatnonzero(~np.isin(query.paths, merged.paths)))
    if len(query) and len(merged) < len(images):
        merged = Split.concatenate([merged, query])
    if len(merged) != len(images):
        raise UserError(
            f"{features.source} has features of {len(merged)} images, but there are {len(images)} to "
            "link. Give the model itself, or a manifest of just those images."
        )
    if merged.paths is None and not (
        _is_same_partition(merged.labels.tolist(), images.labels)
        and _is_same_partition(merged.cameras.tolist(), images.cameras)
    ):
        raise UserError(
            f"{features.source} has no paths, and its identities or cameras are not in the "
            "manifest's order. Save gallery_path in it, or list the images in one order."
        )
    merged = merged.replace_columns(
        labels=np.full(len(merged), ""), cameras=np.full(len(merged), "")
    )
    return replace(features, query=merged, gallery=merged, val=None)


def _is_same_partition(first: Sequence[object], second: Sequence[object]) -> bool:
    """Return whether two columns group their rows identically. A constant column matches any."""
    group_counts = {len(set(first)), len(set(second)), len(set(zip(first, second)))}
    return min(group_counts) <= 1 or len(group_counts) == 1


def _find_row_order(split: Split, images: ImageTable) -> np.ndarray | None:
    """Return the rows of `split` in the order of `images`, or None if that is their order already."""
    assert split.paths is not None
    paths = split.paths.tolist()
    if paths == images.paths:
        return None
    row_by_path = {path: row for row, path in enumerate(paths)}
    return np.array([row_by_path[path] for path in images.paths])
