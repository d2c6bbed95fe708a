"""`rank`: list each query's best matches, for any members and scoring options. No labels are needed."""

import os
from collections.abc import Sequence
from dataclasses import replace

from fastvehicle.data.catalog import open_dataset
from fastvehicle.data.checks import validate_test_split
from fastvehicle.data.dataset import NO_IMAGES
from fastvehicle.data.manifest import check_output_is_not_manifest
from fastvehicle.engine.members import MemberLoader, prepare_features
from fastvehicle.engine.model_factory import Member, Members, get_member_name, normalize_members
from fastvehicle.evaluation.ranked_lists import (
    RankedLists,
    compute_ranked_lists,
    format_csv,
    format_submission,
    parse_submission_numbers,
)
from fastvehicle.ranking.features import FeatureSet
from fastvehicle.ranking.kernels.dispatch import use_device, validate_device
from fastvehicle.ranking.options import QueryExpansionConfig, Rerank
from fastvehicle.utils.errors import UserError, check_choice
from fastvehicle.utils.io import OptionalPath, PathLike, write_text
from fastvehicle.workflows.evaluate import build_scoring_options, require_single_dataset

# The default list length of each output format.
DEFAULT_TOP_BY_FORMAT = {"csv": 10, "aicity": 100}


def rank(
    members: Members,
    *,
    data: OptionalPath = None,
    root: OptionalPath = None,
    top: int | None = None,
    output: OptionalPath = None,
    format: str = "csv",
    fusion: str = "mean",
    weights: Sequence[float] | None = None,
    metric: str | None = None,
    rerank: bool | Rerank = False,
    refine: bool = False,
    tracks: str | None = None,
    travel_times: bool | OptionalPath = False,
    expansion: bool | QueryExpansionConfig = False,
    centre_cameras: bool = False,
    attributes: Member | None = None,
    filter: str | None = None,
    dc: bool = False,
    dc_shortlist: int = 100,
    device: str | None = None,
) -> RankedLists:
    """List each query's best matches, by the distances that `evaluate` scores. No labels are needed.

    The query image is excluded from its list, or with `tracks` the track that contains it.

    Args:
        members: As for `evaluate`.
        data: As for `evaluate`. In data without splits, every image is searched among the others.
        root: The named datasets' directory. The default is $FASTREID_DATASETS, else "datasets".
        top: The length of each list. The default is 10, or 100 for "aicity".
        output: A file to write the lists to.
        format: "csv" for the columns query, rank, path and distance, or "aicity" for a submission
            to the AI City Challenge.
        fusion: As for `evaluate`.
        weights: As for `evaluate`.
        metric: As for `evaluate`.
        rerank: As for `evaluate`.
        refine: As for `evaluate`.
        tracks: "nearest" or "mean" lists tracks instead of images.
        travel_times: As for `evaluate`.
        expansion: As for `evaluate`.
        centre_cameras: As for `evaluate`.
        attributes: As for `evaluate`.
        filter: As for `evaluate`.
        dc: As for `evaluate`.
        dc_shortlist: As for `evaluate`.
        device: As for `evaluate`.

    Example:
        >>> ranking = fastvehicle.rank(["a.npz", "b.npz"], top=3, output="matches.csv")
        >>> ranking.paths.shape, list(ranking.rows()[0])
        ((30, 3), ['query', 'rank', 'path', 'distance'])
    """
    options = {
        "fusion": fusion,
        "weights": weights,
        "metric": metric,
        "rerank": rerank,
        "refine": refine,
        "tracks": tracks,
        "travel_times": travel_times,
        "expansion": expansion,
        "centre_cameras": centre_cameras,
        "attributes": attributes,
        "filter": filter,
        "dc": dc,
        "dc_shortlist": dc_shortlist,
    }
    device = validate_device(device)
    check_choice("format", format, list(DEFAULT_TOP_BY_FORMAT))
    if top is None:
        top = DEFAULT_TOP_BY_FORMAT[format]
    if top < 1:
        raise UserError(f"`top` must be at least 1, got {top}.")
    inputs = [data, *map(get_member_name, normalize_members(members))]
    if output is not None:
        _check_output_is_not_input(output, inputs)
        check_output_is_not_manifest(output)
    scoring = build_scoring_options(options, [data] if data else [], root)
    aligned_members = _collect_unscored_features(members, data, root, attributes, device)
    is_submission = format == "aicity"
    image_numbers = parse_submission_numbers(aligned_members[0]) if is_submission else None
    with use_device(device):
        ranking = compute_ranked_lists(
            aligned_members, scoring, top, skip_self_matches=not is_submission
        )
    if output is not None:
        text = (
            format_submission(ranking, *image_numbers, top)
            if image_numbers
            else format_csv(ranking)
        )
        write_text(output, text)
    return ranking


def _check_output_is_not_input(output: PathLike, inputs: Sequence[OptionalPath]) -> None:
    if not os.path.exists(output):
        return
    for path in inputs:
        if path and os.path.exists(path) and os.path.samefile(path, output):
            raise UserError(f"{output} is one of the inputs. Write the lists to another file.")


def _collect_unscored_features(
    members: Members,
    data: OptionalPath = None,
    root: OptionalPath = None,
    attributes: Member | None = None,
    device: str | None = None,
) -> Sequence[FeatureSet]:
    """Return the aligned members' features, which need no identities.

    In data without splits, every image is both a query and a gallery image.
    """
    loader = MemberLoader(normalize_members(members), attributes, device, scored=False)
    if not data:
        return require_single_dataset(loader.load_saved_features())
    dataset = open_dataset(data, root)
    if dataset.is_auto_split:
        images = dataset.images
        dataset = replace(
            dataset, train=NO_IMAGES, query=images, gallery=images, is_auto_split=False
        )
    validate_test_split(dataset, identities=False)
    return prepare_features(loader, dataset)
