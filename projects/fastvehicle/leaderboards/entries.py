"""Leaderboard entries: conversion from results, name lookup, renaming and aggregation over seeds."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from fastvehicle.data.benchmark_sizes import BENCHMARKS
from fastvehicle.evaluation.statistics import PairedDifference, compute_confidence_interval
from fastvehicle.ranking.features import SPLIT_DISPLAY_NAMES
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.runs.results import Results
from fastvehicle.runs.rows import ResultRow
from fastvehicle.utils.errors import UserError, format_suggestion, format_truncated_list

CMC_DEPTH = 20
MAX_CHOICES_IN_ERROR = 40
_BENCHMARK_ALIASES = {
    **{name.lower(): name for name in BENCHMARKS},
    **{
        f"{benchmark.family}{benchmark.size}".lower(): name
        for name, benchmark in reversed(BENCHMARKS.items())
    },
    "veri776": "VeRi",
    "veriwild": "LargeVeRiWild",
}
_TOKEN_PATTERN = r"[^\W\d_]+|\d+|."
# Matches the text before the seed number in "strong_seed0", "strong-s0" or "seed=0".
_SEED_MARKER_PATTERN = r"(?i)(?:seed|(?<![^\W\d_])s)?[-_.= ]*$"
_SEED_DIRECTORY_PATTERN = r"(?i)(seed|s)?[-_.= ]*\d+"


@dataclass(frozen=True)
class EvaluationProtocol:
    """The data and scoring rules of an entry. Only entries with equal protocols are comparable.

    Attributes:
        name: The matching rule, such as "cross-camera".
        ap: The average-precision formula, "step" or "trapezoid".
        split_id: Identifies the scored images. Empty for a benchmark's official test set.
        split: "test" or "val".
    """

    dataset: str
    name: str
    ap: str = "step"
    is_reranked: bool = False
    split_id: str = ""
    split: str = "test"
    uses_tracks: bool = False
    uses_times: bool = False

    @classmethod
    def from_row(cls, row: ResultRow, dataset: str, split_id: str) -> "EvaluationProtocol":
        """Return the protocol under which `row` was measured."""
        return cls(
            dataset=dataset,
            name=row.protocol,
            ap=row.ap,
            is_reranked=bool(describe_reranking(row)),
            split_id=split_id,
            split=row.on,
            uses_tracks=bool(row.tracks),
            uses_times="times" in row.uses,
        )

    @property
    def variant_suffix(self) -> str:
        """The differences from default image-to-image scoring, such as ", re-ranked"."""
        flags = {
            "image-to-track": self.uses_tracks,
            "re-ranked": self.is_reranked,
            "with travel times": self.uses_times,
            "trapezoid AP": self.ap != "step",
        }
        return "".join(f", {label}" for label, is_set in flags.items() if is_set)


@dataclass(frozen=True)
class LeaderboardEntry:
    """A result row under its leaderboard name.

    Attributes:
        source: The name of its run, or where its scores were reported.
        is_measured: False for scores from a CSV file, including the published ones.
        per_query_scores: An array of shape (queries,) for each score name.
        identities: The identity code of each query in `per_query_scores`.
        cmc: The CMC curve in percent, of shape (CMC_DEPTH,).
        setting: The name of its run, or the common name of its seeds. A prefix of `row.model`.
        is_headline: Whether it is the main result of its run or paper, not a member or a variant.
        runs: The directories that it was read from.
        seed_entries: The entries that it is the mean of. Empty for a single run.
        aliases: Its names before it was merged or renamed.
        citation_key: The BibTeX key of its paper.
        quoting_citation_key: The BibTeX key of another paper that its scores were copied from.
        rank: Its position in its table, from 1. It is 0 until the entry is in a table.
        difference: Its difference from the reference entry of its table.
        published_entry: The published entry that it reproduces, if the two are comparable.
    """

    protocol: EvaluationProtocol
    row: ResultRow
    source: str
    is_measured: bool = True
    per_query_scores: Mapping[str, np.ndarray] = field(default_factory=dict)
    identities: np.ndarray | None = None
    cmc: np.ndarray | None = None
    setting: str = ""
    is_headline: bool = True
    runs: Sequence[RunDirectory] = ()
    seed_entries: Sequence["LeaderboardEntry"] = ()
    aliases: Sequence[str] = ()
    citation_key: str = ""
    quoting_citation_key: str = ""
    rank: int = 0
    difference: PairedDifference | None = None
    published_entry: "LeaderboardEntry | None" = None

    @property
    def names(self) -> list[str]:
        """The names that select it: with and without the setting's prefix, and its aliases."""
        return [self.row.model, self.row.model.removeprefix(f"{self.setting}: "), *self.aliases]

    @property
    def single_seed_entries(self) -> Sequence["LeaderboardEntry"]:
        """`seed_entries`, or the entry itself if it was not merged."""
        return self.seed_entries or [self]

    @property
    def seed_std(self) -> dict[str, float]:
        """Each score's standard deviation over the seeds. Empty for a single run."""
        if not self.seed_entries:
            return {}
        return {name: float(np.std(self.get_seed_scores(name), ddof=1)) for name in self.row.scores}

    @property
    def published_differences(self) -> dict[str, float]:
        """Each score minus its published value. Empty if `published_entry` is None."""
        if self.published_entry is None:
            return {}
        published_scores = self.published_entry.row.scores
        return {name: self.row.scores[name] - value for name, value in published_scores.items()}

    def get_seed_scores(self, score_name: str) -> list[float]:
        """Return the value of `score_name` for each seed."""
        return [entry.row.scores[score_name] for entry in self.single_seed_entries]

    def is_paired_with(self, other: "LeaderboardEntry") -> bool:
        """Return whether both entries have per-query scores for the same queries."""
        if not (self.per_query_scores and other.per_query_scores):
            return False
        return self.row.split == other.row.split


def describe_reranking(row: ResultRow) -> str:
    """Return how `row` was re-ranked or refined, or "" if it was neither."""
    if row.rerank:
        return row.rerank
    return f"refined: {row.refine}" if row.refine else ""


def list_extra_inputs(row: ResultRow) -> list[str]:
    """List what `row` used in addition to the features of the query and the gallery image."""
    tracks_label = f"tracks ({row.tracks})"
    labels = []
    if row.rerank:
        labels.append("other test images")
    if row.tracks:
        labels.append(tracks_label)
    for label in row.uses:
        labels.append(tracks_label if row.tracks and label == "tracks" else label)
    return list(dict.fromkeys(labels))


def format_row_label(row: ResultRow) -> str:
    """Return the model name followed by its ranking options, such as "a (re-ranked)"."""
    flags = {
        "re-ranked": row.rerank,
        "refined": row.refine,
        "by track": row.tracks,
        "with times": "times" in row.uses,
    }
    options = ", ".join(label for label, is_set in flags.items() if is_set)
    return f"{row.model} ({options})" if options else row.model


def describe_scored_data(row: ResultRow) -> str:
    """Return a phrase such as "the test set of VeRi". A manifest is named by its directory."""
    name = row.dataset_directory if row.dataset == "Manifest" else row.dataset
    description = f"the {SPLIT_DISPLAY_NAMES[row.on]} set"
    if name in ("", "features"):
        return description
    return f"{description} of {name}"


def normalize_benchmark_name(name: str) -> str:
    """Map a spelling such as "VeRi-776" to the registered name. Other names are unchanged."""
    alias = re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).lower())
    return _BENCHMARK_ALIASES.get(alias, name)


def build_run_entries(run_name: str, results: Results) -> list[LeaderboardEntry]:
    """Build an entry for each row with an mAP. The last one of each protocol is the headline."""
    entries = [
        _build_row_entry(run_name, results, row_index)
        for row_index, row in enumerate(results.rows)
        if "mAP" in row.scores
    ]
    last_entries = {entry.protocol: entry for entry in entries}
    return [replace(entry, is_headline=entry is last_entries[entry.protocol]) for entry in entries]


def _build_row_entry(run_name: str, results: Results, row_index: int) -> LeaderboardEntry:
    row = results.rows[row_index]
    if row.official:
        protocol = EvaluationProtocol.from_row(row, normalize_benchmark_name(row.dataset), "")
    else:
        protocol = EvaluationProtocol.from_row(row, row.dataset, row.split or f"of {run_name}")
    # The rows of a single network already begin with the name of its directory.
    base_name, separator, suffix = row.model.partition(" + ")
    has_run_prefix = base_name == Path(run_name).name
    model_name = run_name + separator + suffix if has_run_prefix else f"{run_name}: {row.model}"
    scores = {name: value for name, value in row.scores.items() if value is not None}
    entry = LeaderboardEntry(
        protocol,
        replace(row, model=model_name, scores=scores),
        source=run_name,
        setting=run_name,
        runs=[results.saved_in] if results.saved_in else [],
    )
    per_query_results = results.per_query_results.get(row_index)
    if not per_query_results:
        return entry
    paths = np.array(results.images[row.table].paths)
    # Sorting by draw and path aligns the queries of two runs that listed them in different orders.
    order = np.lexsort((paths[per_query_results.queries], per_query_results.draws))
    measures = per_query_results.compute_measures(row.ap)
    return replace(
        entry,
        per_query_scores={name: values[order] for name, values in measures.items()},
        identities=results.identity_codes[row.table][per_query_results.queries][order],
        cmc=100 * per_query_results.compute_cmc(CMC_DEPTH),
    )


def make_unknown_name_error(category: str, name: str, valid_names: Sequence[str]) -> UserError:
    """Make the error for a `name` that is not in `valid_names`. `category` is e.g. "column"."""
    valid_names = list(dict.fromkeys(filter(None, valid_names)))
    suggestion = format_suggestion(name, valid_names)
    choices = format_truncated_list(list(map(repr, valid_names)), MAX_CHOICES_IN_ERROR)
    return UserError(f"No {category} is named {name!r}.{suggestion} The choices are {choices}.")


def list_entry_names(entries: Sequence[LeaderboardEntry]) -> list[str]:
    """List the setting names, followed by the row names."""
    return [entry.setting for entry in entries] + [entry.row.model for entry in entries]


def find_entries_by_name(entries: Sequence[LeaderboardEntry], name: str) -> list[LeaderboardEntry]:
    """Return the headline entries of the setting `name`, or else the entries called `name`."""
    headlines = [entry for entry in entries if entry.is_headline and entry.setting == name]
    return headlines or [entry for entry in entries if name in entry.names]


def filter_entries(
    entries: Sequence[LeaderboardEntry], patterns: Sequence[str], reference_name: str | None
) -> list[LeaderboardEntry]:
    """Return the entries whose name or setting matches one of the case-insensitive glob `patterns`.

    The entries called `reference_name` are appended if the patterns select none of them.
    """
    for pattern in patterns:
        if not any(_is_pattern_match(entry, pattern) for entry in entries):
            raise make_unknown_name_error("row", pattern, list_entry_names(entries))
    selected = [
        entry for entry in entries if any(_is_pattern_match(entry, pattern) for pattern in patterns)
    ]
    if reference_name and not find_entries_by_name(selected, reference_name):
        selected += find_entries_by_name(entries, reference_name)
    return selected


def _is_pattern_match(entry: LeaderboardEntry, pattern: str) -> bool:
    """Return whether `pattern` matches the entry's setting or current name. Aliases are ignored."""
    pattern = pattern.casefold()
    current_names = [entry.setting, *replace(entry, aliases=()).names]
    names = [name.casefold() for name in current_names if name]
    return any(pattern == name or fnmatchcase(name, pattern) for name in names)


def rename_entry(entry: LeaderboardEntry, new_names: Mapping[str, str]) -> LeaderboardEntry:
    """Apply `new_names` (old name to new name). Renaming a setting renames each of its rows."""
    setting = new_names.get(entry.setting, entry.setting)
    suffix = entry.row.model.removeprefix(entry.setting)
    if suffix.startswith(": ") and suffix[2:] in new_names:
        suffix = f": {new_names[suffix[2:]]}"
    model_name = new_names.get(entry.row.model, setting + suffix)
    aliases = list(entry.names)
    if entry.is_headline:
        aliases.append(entry.setting)
    row = replace(entry.row, model=model_name)
    return replace(entry, row=row, setting=setting, aliases=aliases)


def merge_seeds(entries: Sequence[LeaderboardEntry]) -> list[LeaderboardEntry]:
    """Replace the entries that differ only in their seed by their mean. All have one protocol."""
    groups: dict[object, list[LeaderboardEntry]] = defaultdict(list)
    occurrences: Counter[object] = Counter()
    for index, entry in enumerate(entries):
        row = entry.row
        suffixes = re.findall(r" [+(].*", row.model.removeprefix(entry.setting))
        variant_key = (row.recipe, *suffixes)
        # Repeated evaluations of the same weights are not different seeds.
        weights_key = (variant_key, tuple(row.seeds))
        occurrences[weights_key] += 1
        group_key = (variant_key, occurrences[weights_key]) if row.recipe else index
        groups[group_key].append(entry)

    setting_names = {_get_run_names(group): _infer_setting_name(group) for group in groups.values()}
    name_counts = Counter(setting_names.values())
    merged = []
    for group in groups.values():
        run_names = _get_run_names(group)
        setting = setting_names[run_names]
        if not setting or name_counts[setting] != 1:
            setting = ", ".join(run_names)
        merged.append(group[0] if len(group) == 1 else _average_entries(group, setting))
    return merged


def _get_run_names(entries: Sequence[LeaderboardEntry]) -> tuple[str, ...]:
    """Return the distinct run names. One evaluation directory can contain several seeds."""
    return tuple(dict.fromkeys(entry.setting for entry in entries))


def _infer_setting_name(seed_entries: Sequence[LeaderboardEntry]) -> str:
    """Return the runs' common name. Runs named "seed0" and "seed1" use their parent directory's."""
    names = [entry.setting for entry in seed_entries]
    if len(seed_entries) == 1 or not all(entry.runs for entry in seed_entries):
        return _find_common_name(names)
    depth = max(name.count("/") for name in names) + 1
    directories = [entry.runs[0].path.resolve() for entry in seed_entries]
    path_suffixes = [directory.parts[-depth:] for directory in directories]
    common_components = [_find_common_name(components) for components in zip(*path_suffixes)]
    if any(common_components):
        return "/".join(filter(None, common_components))
    if all(re.fullmatch(_SEED_DIRECTORY_PATTERN, directory.name) for directory in directories):
        return _find_common_name([directory.parent.name for directory in directories])
    return ""


def _find_common_name(names: Sequence[str]) -> str:
    """Join the common prefix and suffix around the seed: "lr3" for "lr3_s0" and "lr3_s1"."""
    if len(set(names)) == 1:
        return names[0]
    token_lists = [re.findall(_TOKEN_PATTERN, name) for name in names]
    prefix = _find_common_prefix(token_lists)
    reversed_remainders = [tokens[len(prefix) :][::-1] for tokens in token_lists]
    suffix = _find_common_prefix(reversed_remainders)[::-1]
    common_name = re.sub(_SEED_MARKER_PATTERN, "", "".join(prefix)) + "".join(suffix)
    return common_name.strip("-_.= /")


def _find_common_prefix(token_lists: Sequence[Sequence[str]]) -> list[str]:
    prefix = []
    for tokens in zip(*token_lists):
        if len(set(tokens)) != 1:
            break
        prefix.append(tokens[0])
    return prefix


def _average_entries(seed_entries: Sequence[LeaderboardEntry], setting: str) -> LeaderboardEntry:
    """Return the mean entry. It has per-query scores only if all seeds scored the same queries."""
    first = seed_entries[0]
    per_query_scores = {}
    intervals = {}
    cmc = None
    if first.identities is not None and all(map(first.is_paired_with, seed_entries)):
        for name in first.per_query_scores:
            mean = np.mean([entry.per_query_scores[name] for entry in seed_entries], axis=0)
            per_query_scores[name] = mean
            bounds = compute_confidence_interval(mean, first.identities)
            intervals[name] = [100 * bound for bound in bounds]
        cmc = np.mean(np.array([entry.cmc for entry in seed_entries]), axis=0)

    # The common suffix can be empty for rows named after directories, like "evaluation: seed0".
    suffixes = [entry.row.model.removeprefix(entry.setting) for entry in seed_entries]
    base_name, separator, additions = _find_common_name(suffixes).partition("+ ")
    model_name = setting + base_name.rstrip(": ")
    if separator:
        model_name += f" + {additions}"

    rows = [entry.row for entry in seed_entries]
    mean_row = replace(
        first.row,
        model=model_name,
        scores=_average_scores([row.scores for row in rows]),
        intervals=intervals,
        precision=", ".join(sorted({row.precision for row in rows if row.precision})) or None,
        ms_per_image=float(np.median([row.ms_per_image or np.nan for row in rows])),
        refine="; ".join(dict.fromkeys(row.refine for row in rows if row.refine)) or None,
        unrefined_scores=_average_scores([row.unrefined_scores or {} for row in rows]) or None,
        uses=list(dict.fromkeys(label for row in rows for label in row.uses)),
    )
    return replace(
        first,
        row=mean_row,
        source=", ".join(entry.source for entry in seed_entries),
        per_query_scores=per_query_scores,
        cmc=cmc,
        setting=setting,
        runs=[run for entry in seed_entries for run in entry.runs],
        seed_entries=seed_entries,
        aliases=[entry.row.model for entry in seed_entries],
    )


def _average_scores(seed_scores: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Return the mean of each score that every seed has."""
    names = [name for name in seed_scores[0] if all(name in scores for scores in seed_scores)]
    return {name: float(np.mean([scores[name] for scores in seed_scores])) for name in names}
