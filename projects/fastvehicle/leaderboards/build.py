"""Group entries by evaluation protocol, rank them, and compute their paired differences."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fastvehicle.data.benchmark_sizes import BENCHMARKS
from fastvehicle.evaluation.statistics import PairedDifference, compute_paired_difference
from fastvehicle.leaderboards.entries import (
    EvaluationProtocol,
    LeaderboardEntry,
    build_run_entries,
    find_entries_by_name,
    list_entry_names,
    make_unknown_name_error,
    merge_seeds,
)
from fastvehicle.leaderboards.readers import PUBLISHED_CSV, read_reported_entries
from fastvehicle.ranking.features import SPLIT_DISPLAY_NAMES
from fastvehicle.runs.results import Results
from fastvehicle.utils.errors import UserError, check_choice, format_truncated_list
from fastvehicle.utils.logging import logger


@dataclass(frozen=True)
class LeaderboardTable:
    """The entries of one protocol, in descending order of `score_name`.

    Each entry's `difference` is relative to the entry called `reference_name`.
    """

    protocol: EvaluationProtocol
    title: str
    score_name: str
    entries: list[LeaderboardEntry]
    reference_name: str

    @property
    def heading(self) -> str:
        """The title, prefixed with the name of the scored split."""
        return f"{SPLIT_DISPLAY_NAMES[self.protocol.split].capitalize()} scores on {self.title}"


def select_splits(
    runs: Mapping[str, Results], external_entries: Sequence[LeaderboardEntry], split: str | None
) -> list[str]:
    """Return `[split]`, or by default "test", with "val" if a run has only validation scores."""
    splits_by_source = {name: {row.on for row in results.rows} for name, results in runs.items()}
    for entry in external_entries:
        splits_by_source.setdefault(entry.setting or entry.source, set()).add(entry.protocol.split)
    if split is None:
        return ["test", "val"] if {"val"} in splits_by_source.values() else ["test"]
    check_choice("split", split, list(SPLIT_DISPLAY_NAMES))
    missing = [name for name, splits in splits_by_source.items() if split not in splits]
    if missing:
        message = (
            f"There are no {SPLIT_DISPLAY_NAMES[split]} scores of {format_truncated_list(missing)}."
        )
        if split == "val":
            message += " They require a val split or DATASETS.VAL_FRACTION."
        if len(missing) == len(splits_by_source):
            raise UserError(message)
        logger.warning(message)
    return [split]


def collect_entries(
    runs: Mapping[str, Results],
    external_entries: Sequence[LeaderboardEntry],
    splits: Sequence[str],
    published: str = "headline",
    requested_names: Sequence[str] = (),
) -> list[LeaderboardEntry]:
    """Return the entries on `splits`, with seeds merged and published entries added.

    Published entries are added for each official test set among the entries, or for all benchmarks
    if there are no sources.

    Args:
        external_entries: The entries from fast-reid runs and CSV files.
        published: "none", "all", or "headline" for headline rows and those in `requested_names`.
    """
    native_entries = [
        entry for name, results in runs.items() for entry in build_run_entries(name, results)
    ]
    aligned_entries = [_align_split_id(entry, native_entries) for entry in external_entries]
    entries = [
        entry for entry in native_entries + aligned_entries if entry.protocol.split in splits
    ]
    if published != "none" and "test" in splits:
        benchmarks = {
            entry.protocol.dataset
            for entry in entries
            if not entry.protocol.split_id and entry.protocol.split == "test"
        }
        has_sources = bool(runs or external_entries)
        for entry in read_reported_entries(PUBLISHED_CSV):
            if has_sources and entry.protocol.dataset not in benchmarks:
                continue
            if entry.is_headline or published == "all" or entry.row.model in requested_names:
                entries.append(entry)
    return [entry for group in _group_by_protocol(entries).values() for entry in merge_seeds(group)]


def _align_split_id(
    entry: LeaderboardEntry, native_entries: Sequence[LeaderboardEntry]
) -> LeaderboardEntry:
    """Give a fast-reid entry the ID of the only native split with its dataset and image counts."""
    signature = _get_split_signature(entry)
    split_ids = {
        native_entry.protocol.split_id
        for native_entry in native_entries
        if _get_split_signature(native_entry) == signature
    }
    if len(split_ids) != 1 or not entry.protocol.split_id or entry.protocol.dataset == "Manifest":
        return entry
    return replace(entry, protocol=replace(entry.protocol, split_id=split_ids.pop()))


def _get_split_signature(entry: LeaderboardEntry) -> tuple[object, ...]:
    query_count = (entry.row.queries or 0) + entry.row.unmatched
    return entry.protocol.dataset, entry.protocol.split, query_count, entry.row.gallery


def _group_by_protocol(
    entries: Sequence[LeaderboardEntry],
) -> dict[EvaluationProtocol, list[LeaderboardEntry]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.protocol].append(entry)
    return groups


def build_leaderboard_tables(
    entries: Sequence[LeaderboardEntry], reference_name: str | None = None
) -> list[LeaderboardTable]:
    """Build one table for each protocol.

    Differences are relative to `reference_name`, or else to the best entry with per-query scores.
    """
    if reference_name and not find_entries_by_name(entries, reference_name):
        raise make_unknown_name_error("row or setting", reference_name, list_entry_names(entries))
    published_entries = []
    if any(entry.row.paper for entry in entries):
        published_entries = read_reported_entries(PUBLISHED_CSV)
    return [
        _build_table(protocol, group, published_entries, reference_name)
        for protocol, group in _group_by_protocol(entries).items()
    ]


def _build_table(
    protocol: EvaluationProtocol,
    entries: list[LeaderboardEntry],
    published_entries: list[LeaderboardEntry],
    reference_name: str | None,
) -> LeaderboardTable:
    # VehicleID is ranked by Rank-1, and most papers report no mAP for it.
    benchmark = BENCHMARKS.get(protocol.dataset)
    is_vehicleid = benchmark is not None and benchmark.family == "VehicleID"
    has_map = any("mAP" in entry.row.scores for entry in entries)
    score_name = "mAP" if has_map and not is_vehicleid else "Rank-1"
    entries = sorted(entries, key=lambda entry: -entry.row.scores.get(score_name, -1))

    requested = find_entries_by_name(entries, reference_name) if reference_name else []
    candidates = requested or [entry for entry in entries if entry.per_query_scores]
    reference = candidates[0] if candidates else None

    # Published scores are comparable only on the official test set with default scoring options.
    published_by_name = {}
    if protocol == EvaluationProtocol(protocol.dataset, protocol.name):
        for entry in published_entries:
            if entry.protocol.dataset == protocol.dataset:
                published_by_name[entry.row.model] = entry

    ranked_entries = []
    for rank, entry in enumerate(entries, 1):
        difference = None
        if reference and entry is not reference and (requested or entry.is_paired_with(reference)):
            difference = compute_entry_difference(entry, reference, score_name)
        published_entry = published_by_name.get(entry.row.paper or "")
        ranked_entries.append(
            replace(entry, rank=rank, difference=difference, published_entry=published_entry)
        )
    return LeaderboardTable(
        protocol=protocol,
        title=_format_title(protocol, entries),
        score_name=score_name,
        entries=ranked_entries,
        reference_name=reference.row.model if reference else "",
    )


def compute_entry_difference(
    entry: LeaderboardEntry, reference: LeaderboardEntry, score_name: str
) -> PairedDifference | None:
    """Return `entry` minus `reference` in percentage points, or None if either lacks the score.

    The interval and the p-value are NaN unless both have per-query scores for the same queries.
    """
    if entry.is_paired_with(reference):
        assert entry.identities is not None
        difference = compute_paired_difference(
            entry.per_query_scores[score_name],
            reference.per_query_scores[score_name],
            entry.identities,
        )
        return PairedDifference(
            100 * difference.value, 100 * difference.low, 100 * difference.high, difference.p
        )
    if score_name in entry.row.scores and score_name in reference.row.scores:
        value = entry.row.scores[score_name] - reference.row.scores[score_name]
        return PairedDifference(value, low=math.nan, high=math.nan, p=math.nan)
    return None


def _format_title(protocol: EvaluationProtocol, entries: Sequence[LeaderboardEntry]) -> str:
    """Describe `protocol`, taking the query count and the dataset directory from `entries`."""
    name = protocol.dataset
    if protocol.split_id:
        row = max(entries, key=lambda entry: bool(entry.row.split)).row
        if name == "Manifest" and row.dataset_directory:
            name += f" in {row.dataset_directory}"
        details = []
        if name in BENCHMARKS and protocol.split == "test":
            details.append("not the official test set" if row.queries else "size unverified")
        if row.queries:
            details.append(f"{row.queries} queries")
        is_digest = not protocol.split_id.startswith("of ")
        details.append(f"split {protocol.split_id[:6] if is_digest else protocol.split_id}")
        name += f" ({', '.join(details)})"
    return f"{name}, {protocol.name} protocol{protocol.variant_suffix}"
