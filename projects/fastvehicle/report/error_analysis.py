"""The data of the report's query explorer: subsets of queries, and the images to show for each.

Subsets use the same ranks that were scored. A query index is an index into `PerQueryResults`, and
an image index is an index into the `ImageTable`.
"""

import os
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from fastvehicle.evaluation.metrics import PerQueryResults
from fastvehicle.leaderboards.entries import format_row_label
from fastvehicle.report.thumbnails import ThumbnailCollector
from fastvehicle.runs.results import Results
from fastvehicle.runs.rows import ResultRow

MAX_QUERIES = 2000
SAMPLE_SIZE = 24
MAX_BASELINES = 16
MAX_QUERIES_WITH_BASELINES = 600  # The queries per page that include each baseline's top results.
_LARGE_IMAGE_KEYS = ("image", "match", "negative")


@dataclass(frozen=True)
class QuerySubset:
    """Query indices in display order. The page includes at most `max_count` of them."""

    name: str
    description: str
    query_indices: np.ndarray
    max_count: int = SAMPLE_SIZE

    @property
    def candidate_indices(self) -> list[int]:
        """The first `max_count` query indices."""
        return self.query_indices[: self.max_count].tolist()


def build_query_subsets(
    row: ResultRow,
    per_query_results: PerQueryResults,
    baselines: Sequence[PerQueryResults],
    is_fusion: bool,
    identity_codes: np.ndarray,
) -> list[QuerySubset]:
    """Build the subsets of the queries of `row`. The first one has the failing queries.

    `baselines` are other rows' results on the same queries: the members, if `is_fusion`.
    """
    average_precision = per_query_results.get_average_precision(row.ap)
    first_ranks = per_query_results.first_ranks
    worst_first = np.lexsort((average_precision, -first_ranks))
    subsets = [
        QuerySubset(
            "Failing queries",
            "The first result is another vehicle. Those whose true match ranks lowest come first.",
            worst_first[first_ranks[worst_first] > 1],
            MAX_QUERIES,
        )
    ]
    if is_fusion and len(baselines) > 1:
        rank_threshold = max((row.gallery_tracks or row.gallery or 0) // 4, 10)
        description = (
            "Every member puts the same other vehicle first, or every member ranks the true match "
            f"below rank {rank_threshold}. "
            "Check the labels of the query and of the two pictures beside it."
        )
        mask = (first_ranks > 1) & _find_unanimous_errors(baselines, identity_codes, rank_threshold)
        indices = worst_first[mask[worst_first]]
        subsets.append(QuerySubset("Likely label errors", description, indices, MAX_QUERIES))
    if (per_query_results.match_counts > 1).any():
        description = (
            "The first result is right, but other true matches rank behind other vehicles."
        )
        mask = (first_ranks == 1) & (average_precision < 1 - 1e-9)
        indices = _sort_masked_indices(mask, average_precision)
        subsets.append(QuerySubset("Missed matches", description, indices, 4 * SAMPLE_SIZE))
    if baselines:
        baseline_precisions = [baseline.get_average_precision(row.ap) for baseline in baselines]
        gain = average_precision - np.mean(baseline_precisions, axis=0)
        subject = "Fusion" if is_fusion else "The last row"
        reference = "its members" if is_fusion else "the other rows"
        subsets += [
            QuerySubset(
                f"{subject} helped most",
                f"The average precision is furthest above the mean of {reference}.",
                _sort_masked_indices(gain > 1e-9, -gain),
            ),
            QuerySubset(
                f"{subject} hurt most",
                f"The average precision is furthest below the mean of {reference}.",
                _sort_masked_indices(gain < -1e-9, gain),
            ),
        ]
    shuffled_indices = np.random.default_rng(0).permutation(len(first_ranks))
    subsets.append(QuerySubset("Random queries", "They show what is usual.", shuffled_indices))
    return subsets


def _sort_masked_indices(mask: np.ndarray, sort_keys: np.ndarray) -> np.ndarray:
    """Return the indices where `mask` is True, in ascending order of `sort_keys`."""
    order = np.argsort(sort_keys, kind="stable")
    return order[mask[order]]


def _find_unanimous_errors(
    members: Sequence[PerQueryResults], identity_codes: np.ndarray, rank_threshold: int
) -> np.ndarray:
    """Return a mask of the queries on which all members fail in the same way.

    All rank the same wrong identity first, or all rank the first match after `rank_threshold`.
    """
    best_ranks = np.min([member.first_ranks for member in members], axis=0)
    is_beyond_threshold = best_ranks > rank_threshold
    if not all(member.nearest_negatives.shape[1] for member in members):
        return is_beyond_threshold
    negative_codes = np.array(
        [identity_codes[member.nearest_negatives[:, 0]] for member in members]
    )
    has_same_negative = (negative_codes == negative_codes[0]).all(axis=0)
    return is_beyond_threshold | ((best_ranks > 1) & has_same_negative)


class ErrorAnalysis:
    """The queries of a result table's last row, in the first gallery draw.

    The baselines are the members of that row, or else the table's other single models.

    Attributes:
        rows: The baselines, followed by the analyzed row.
        query_records: The JSON record of each query that the page includes, by query index.
        image_indices: The images that those records refer to.
    """

    def __init__(self, results: Results, table_name: str) -> None:
        ranked_rows = results.get_ranked_rows(table_name)
        last_index = max(ranked_rows)
        # A compressed fusion counts as one member, and follows the row of the fusion itself.
        member_names = next(
            (row.members for row in reversed(ranked_rows.values()) if row.members), ()
        )
        other_rows = {index: row for index, row in ranked_rows.items() if index != last_index}
        baseline_indices = [index for index, row in other_rows.items() if row.model in member_names]
        self.is_fusion = bool(baseline_indices)
        if not self.is_fusion:
            baseline_indices = [index for index, row in other_rows.items() if not row.members]

        self.rows = []
        self._results_by_row = []
        for row_index in [*baseline_indices[:MAX_BASELINES], last_index]:
            self.rows.append(ranked_rows[row_index])
            all_draws = results.per_query_results[row_index]
            self._results_by_row.append(all_draws.select_entries(all_draws.draws == 0))

        self._image_table = results.images[table_name]
        self._image_root = results.image_roots[table_name]
        self._first_ranks = np.array([ranks.first_ranks for ranks in self._results_by_row])
        self._results = self._results_by_row[-1]
        self._match_offsets = self._results.starts
        self._average_precision = self._results.get_average_precision(self.rows[-1].ap)
        self.subsets = build_query_subsets(
            self.rows[-1],
            self._results,
            self._results_by_row[:-1],
            self.is_fusion,
            results.identity_codes[table_name],
        )
        self.query_records: dict[int, dict[str, Any]] = {}
        self.image_indices: set[int] = set()

    @property
    def name(self) -> str:
        """The label of the analyzed row."""
        return format_row_label(self.rows[-1])

    def collect_queries(
        self, collector: ThumbnailCollector, fraction: float, analysis_count: int
    ) -> None:
        """Add queries and then their top results, using `fraction` of the remaining thumbnails.

        Repeated calls add to the earlier ones. `analysis_count` is the total for the page.
        """
        # The first pass over the failing queries reserves capacity for the other subsets.
        initial_quota = collector.large.compute_quota(0.85 * fraction)
        full_quota = collector.large.compute_quota(fraction)
        self._add_queries(self.subsets[:1], collector, initial_quota)
        self._add_queries(self.subsets[1:], collector, full_quota)
        self._add_queries(self.subsets[:1], collector, full_quota)

        query_indices = _interleave_unique(map(self._get_included_queries, self.subsets))
        baseline_queries = query_indices[: MAX_QUERIES_WITH_BASELINES // analysis_count]
        row_indices = range(len(self.rows))
        initial_quota = collector.small.compute_quota(0.6 * fraction)
        full_quota = collector.small.compute_quota(fraction)
        self._add_top_results(query_indices, row_indices[-1:], collector, initial_quota)
        self._add_top_results(baseline_queries, row_indices, collector, full_quota)
        self._add_top_results(query_indices, row_indices[-1:], collector, full_quota)

    def to_dict(self, thumbnail_indices: Mapping[str, int]) -> dict[str, Any]:
        """Return the data for explorer.js. `thumbnail_indices` has an index per readable file."""
        subsets = [
            {
                "name": subset.name,
                "description": subset.description,
                "total": len(subset.query_indices),
                "queries": self._get_included_queries(subset),
            }
            for subset in self.subsets
        ]
        table = self._image_table
        columns = (table.labels, table.cameras, table.colors, table.types, table.paths)
        images = {}
        for image_index in self.image_indices:
            thumbnail_index = thumbnail_indices.get(self._get_image_file(image_index))
            images[image_index] = [*(column[image_index] for column in columns), thumbnail_index]
        return {
            "rows": [format_row_label(row) for row in self.rows],
            "baselineLabel": "member" if self.is_fusion else "other row",
            "queryCount": len(self._results.queries),
            "notices": self._build_notices(thumbnail_indices),
            "subsets": subsets,
            "queries": self.query_records,
            "images": images,
        }

    def _get_image_file(self, image_index: int) -> str:
        """Return the image's path below the dataset root, or "" if it has no path."""
        path = self._image_table.paths[image_index]
        return os.path.join(self._image_root, path) if path else ""

    def _get_included_queries(self, subset: QuerySubset) -> list[int]:
        return [index for index in subset.candidate_indices if index in self.query_records]

    def _add_queries(
        self, subsets: Sequence[QuerySubset], collector: ThumbnailCollector, quota: float
    ) -> None:
        """Add queries from `subsets` in round-robin order, until `quota` large thumbnails."""
        for query_index in _interleave_unique(subset.candidate_indices for subset in subsets):
            if query_index in self.query_records:
                continue
            record = self._build_query_record(query_index)
            image_indices = [record[key][0] for key in _LARGE_IMAGE_KEYS if record[key]]
            files = map(self._get_image_file, image_indices)
            if not collector.try_add_files(files, collector.large, quota):
                return
            self.query_records[query_index] = record
            self.image_indices.update(image_indices)

    def _build_query_record(self, query_index: int) -> dict[str, Any]:
        """Build a query's record, with its best match if it fails, else its worst stored match.

        "match" is [image index, rank, match number, match count]. "negative" is the nearest image
        of another identity as [image index, rank or None], or [] if there is none.
        """
        results = self._results
        offset = self._match_offsets[query_index]
        match_slice = slice(offset, offset + results.stored_counts[query_index])
        ranks = results.ranks[match_slice].tolist()
        match_count = int(results.match_counts[query_index])
        match_index = 0 if ranks[0] > 1 else len(ranks) - 1
        match_image = int(results.matches[match_slice][match_index])

        negative: list[int | None] = []
        nearest_negatives = results.nearest_negatives[query_index].tolist()
        if nearest_negatives and nearest_negatives[0] >= 0:
            leading_match_count = sum(rank == number for number, rank in enumerate(ranks, 1))
            # If every stored match precedes the negative, matches that were not stored may too.
            is_rank_exact = leading_match_count < len(ranks) or len(ranks) == match_count
            negative = [nearest_negatives[0], leading_match_count + 1 if is_rank_exact else None]
        return {
            "image": [int(results.queries[query_index])],
            "match": [match_image, ranks[match_index], match_index + 1, match_count],
            "negative": negative,
            "ap": round(100 * float(self._average_precision[query_index]), 1),
            "firstRanks": self._first_ranks[:, query_index].tolist(),
            "topResults": {},
        }

    def _add_top_results(
        self,
        query_indices: Sequence[int],
        row_indices: Sequence[int],
        collector: ThumbnailCollector,
        quota: float,
    ) -> None:
        """Add the top results of these rows to each query, until `quota` small thumbnails."""
        for query_index in query_indices:
            existing = self.query_records[query_index]["topResults"]
            new_results = {
                row_index: self._results_by_row[row_index].get_top_results(query_index)
                for row_index in row_indices
                if row_index not in existing
            }
            image_indices = [index for results in new_results.values() for index, _ in results]
            files = map(self._get_image_file, image_indices)
            if not collector.try_add_files(files, collector.small, quota):
                return
            for row_index, results in new_results.items():
                existing[row_index] = [[index, int(is_match)] for index, is_match in results]
            self.image_indices.update(image_indices)

    def _build_notices(self, readable_files: Container[str]) -> list[str]:
        """Return the sentences that explain missing thumbnails or subsets, tracks and draws."""
        files = {self._get_image_file(index) for index in self.image_indices}
        missing_files = sorted(file for file in files if file not in readable_files)
        notices = []
        if not any(files):
            notices.append(
                "The queries have no pictures, because the features hold no images' paths."
            )
        elif missing_files:
            notices.append(
                f"{len(missing_files)} of {len(files)} pictures are absent, because their images "
                f"have moved or cannot be read. The first is {missing_files[0]}."
            )
        if not (self.is_fusion and len(self.rows) > 2):
            notices.append(
                "Likely label errors are listed only for a fusion, whose members can agree."
            )
        if self.rows[-1].tracks:
            notices.append("Tracks are ranked, and each is shown by its first image.")
        if self.rows[-1].draw_spread:
            notices.append(
                "The scores are means over the gallery draws. The queries show the first draw."
            )
        return notices


def _interleave_unique(sequences: Iterable[Sequence[int]]) -> list[int]:
    """Merge `sequences` in round-robin order, dropping duplicates."""
    values = (value for group in zip_longest(*sequences) for value in group if value is not None)
    return list(dict.fromkeys(values))
