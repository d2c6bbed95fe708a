"""Top-k lists of each query, and their CSV and AI City Challenge submission formats."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import PureWindowsPath
from typing import TYPE_CHECKING, Any

import numpy as np

from fastvehicle.evaluation.weight_search import build_selected_distance, fit_scoring_options
from fastvehicle.ranking.features import ROW_COLUMN, FeatureSet, Split, Tracks
from fastvehicle.ranking.knn import find_top_k
from fastvehicle.ranking.options import ScoringOptions
from fastvehicle.ranking.self_matches import SelfMatches, find_self_matches
from fastvehicle.utils.errors import UserError
from fastvehicle.utils.memory import Array
from fastvehicle.utils.tables import escape_formula, format_csv_rows

if TYPE_CHECKING:
    from fastvehicle.ranking.postprocess.refine import RefinementSelection


MAX_LIST_ENTRIES = 20_000_000


def get_image_names(split: Split) -> Array:
    """Return each image's path, or without paths its 0-based row in the original arrays."""
    if split.paths is None:
        return split.extras.get(ROW_COLUMN, np.arange(len(split)))
    return split.paths


@dataclass(frozen=True, eq=False)
class RankedLists:
    """What `rank` returns: the K best matches of each of Q queries, best first.

    Attributes:
        images: (Q, K) rows of `features.gallery`, padded with -1. A track is represented by its
            nearest image, or by its first image if it was ranked by its mean.
        distances: (Q, K) distances, or NaN. Unless they were re-ranked or rescored, they are one
            minus the cosine, or Euclidean, as the metric is.
        features: The first member, whose `query` and `gallery` describe the images.
        scoring: The options, with any weights that were learned.
        choice: The selected refinement, if one was requested. `str(choice)` describes it.

    Example:
        >>> ranking = fastvehicle.rank("a.npz", top=2)
        >>> str(ranking.queries[0]), ranking.paths.shape, ranking.distances.shape
        ('query/0.jpg', (30, 2), (30, 2))
    """

    images: Array
    distances: Array
    features: FeatureSet = field(repr=False)
    scoring: ScoringOptions = field(repr=False)
    choice: "RefinementSelection | None" = None

    @property
    def queries(self) -> Array:
        """The (Q,) queries' paths. Features without paths have row numbers instead, from 0."""
        return get_image_names(self.features.query)

    @property
    def paths(self) -> Array:
        """The (Q, K) matches' paths or row numbers. Short lists are padded with "" or -1."""
        names = get_image_names(self.features.gallery)
        return np.where(self.images < 0, "" if names.dtype.kind == "U" else -1, names[self.images])

    def columns(self) -> dict[str, Array]:
        """Return flat `query`, `rank`, `path` and `distance`, and for tracks `camera` and `track`."""
        query_rows, rank_indices = np.nonzero(self.images >= 0)
        images = self.images[query_rows, rank_indices]
        gallery = self.features.gallery
        columns = {
            "query": self.queries[query_rows],
            "rank": rank_indices + 1,
            "path": get_image_names(gallery)[images],
            "distance": self.distances[query_rows, rank_indices],
        }
        if self.scoring.tracks:
            columns |= {"camera": gallery.cameras[images], "track": gallery.extras["track"][images]}
        return columns

    def rows(self) -> list[dict[str, Any]]:
        """Return `columns` as one dict per query and rank."""
        columns = self.columns()
        value_lists = [column.tolist() for column in columns.values()]
        return [dict(zip(columns, row)) for row in zip(*value_lists)]


def compute_ranked_lists(
    members: Sequence[FeatureSet], scoring: ScoringOptions, top: int, skip_self_matches: bool = True
) -> RankedLists:
    """Return the `top` nearest gallery images or tracks of each query, for aligned `members`.

    With `skip_self_matches`, a query's list excludes its copies in the gallery, or their tracks.
    """
    features = members[0]
    tracks = Tracks.from_features(features) if scoring.tracks else None
    self_matches = SelfMatches(np.full(len(features.query), -1), np.arange(len(features.gallery)))
    if skip_self_matches:
        self_matches = find_self_matches(features)
    gallery_columns = tracks.codes if tracks else np.arange(len(features.gallery))
    # One column per query is skipped while ranking. Further copies are removed afterwards.
    is_self_match = np.isin(self_matches.gallery_codes, self_matches.query_codes)
    self_codes = self_matches.gallery_codes[is_self_match]
    extra_count = int(np.bincount(self_codes).max(initial=1)) - 1
    entry_count = len(features.query) * min(top + extra_count, len(features.gallery))
    if entry_count > MAX_LIST_ENTRIES:
        raise UserError(
            f"`top`={top} for {len(features.query):,} queries requires {entry_count:,} list entries, "
            f"but the limit is {MAX_LIST_ENTRIES:,}. Reduce `top` or the number of queries."
        )
    scoring = fit_scoring_options(members, scoring)
    distance, choice = build_selected_distance(members, scoring)
    query_codes = self_matches.query_codes
    skipped_columns = np.where(query_codes < 0, -1, gallery_columns[query_codes])
    columns, distances, images = find_top_k(distance, top + extra_count, skipped_columns)
    if tracks and scoring.tracks == "mean":
        images = np.where(columns < 0, -1, tracks.representative_rows[columns])
    if extra_count:
        self_keys = self_codes * len(gallery_columns) + gallery_columns[is_self_match]
        keys = query_codes[:, None] * len(gallery_columns) + columns
        is_removed = np.isin(keys, self_keys) | (columns < 0)
        order = np.argsort(is_removed, axis=1, kind="stable")[:, :top]
        images = np.take_along_axis(np.where(is_removed, -1, images), order, 1)
        distances = np.take_along_axis(np.where(is_removed, np.nan, distances), order, 1)
    return RankedLists(images, distance.convert_units(distances), features, scoring, choice)


def format_csv(ranked_lists: RankedLists) -> str:
    """Return CSV text with one line per query and rank.

    A cell that resembles a spreadsheet formula is prefixed: a path with "./", a label with "'".
    """
    columns = {}
    for name, values in ranked_lists.columns().items():
        cells = values.tolist()
        if values.dtype.kind == "U":
            prefix = "./" if name in ("query", "path") else "'"
            cells = [escape_formula(cell, prefix) for cell in cells]
        if name == "distance":
            cells = [f"{cell:.9g}" for cell in cells]
        columns[name] = cells
    return format_csv_rows(chain([columns], zip(*columns.values())))


def parse_submission_numbers(features: FeatureSet) -> tuple[Array, Array]:
    """Return the query and gallery numbers: 123 for 000123.jpg, or without paths the 1-based row."""

    def parse_numbers(split: Split) -> Array:
        if split.paths is None:
            return get_image_names(split) + 1
        stems = [PureWindowsPath(str(path)).stem for path in split.paths.tolist()]
        numbers = [int(stem) if stem.isdecimal() else -1 for stem in stems]
        if min(numbers) < 0 or len(set(numbers)) < len(numbers):
            raise UserError(
                f"An AI City submission requires unique numeric file names, such as 000123.jpg, "
                f"but {features.source} has {split.paths[int(np.argmin(numbers))]}."
            )
        return np.array(numbers)

    return parse_numbers(features.query), parse_numbers(features.gallery)


def format_submission(
    ranked_lists: RankedLists, query_numbers: Array, gallery_numbers: Array, top: int
) -> str:
    """Return one line of `top` gallery numbers per query, ordered by query number.

    A ranked track is expanded to all of its images.
    """
    tracks = Tracks.from_features(ranked_lists.features) if ranked_lists.scoring.tracks else None
    lines = []
    for images in ranked_lists.images[np.argsort(query_numbers)]:
        gallery_rows = tracks.get_image_rows(tracks.codes[images])[:top] if tracks else images
        lines.append(" ".join(map(str, gallery_numbers[gallery_rows].tolist())) + "\n")
    return "".join(lines)
