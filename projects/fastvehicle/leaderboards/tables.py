"""Format leaderboard tables as columns and notes, and print results as terminal tables."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from fastvehicle.evaluation.correlation import CORRELATION_SUBSETS, Correlation
from fastvehicle.evaluation.selection import SELECTION_DESCRIPTIONS, Selection
from fastvehicle.leaderboards.build import LeaderboardTable
from fastvehicle.leaderboards.entries import (
    LeaderboardEntry,
    describe_reranking,
    list_extra_inputs,
    make_unknown_name_error,
)
from fastvehicle.leaderboards.readers import find_differing_keys, read_entry_config
from fastvehicle.ranking.features import SPLIT_DISPLAY_NAMES
from fastvehicle.runs.results import Results
from fastvehicle.runs.rows import SCORE_NAMES, ResultRow
from fastvehicle.utils.logging import print_table

UNLIMITED_CONFIG_COLUMNS = 1000
# Unless it is requested, a column is hidden if all of its cells are "-" or this default value.
_DEFAULT_CELLS = {"re-ranking": "no", "extra": "none", "status": "measured"}
_OPT_IN_COLUMNS = ("Rank-10", "mINP", "seeds")


@dataclass(frozen=True)
class Column:
    """One column of a table.

    Attributes:
        key: Its name before any renaming.
        values: The numeric sort key of each cell. None for a text column.
        best_indices: The cells to show in bold.
    """

    key: str
    name: str
    cells: list[str]
    values: Sequence[float | None] | None = None
    best_indices: Sequence[int] = ()
    is_config: bool = False


@dataclass(frozen=True)
class FormattedTable:
    """The visible columns of a leaderboard table, and the notes below them."""

    leaderboard_table: LeaderboardTable
    columns: list[Column]
    notes: list[str]

    @property
    def heading(self) -> str:
        """The heading of the leaderboard table."""
        return self.leaderboard_table.heading

    @property
    def entries(self) -> list[LeaderboardEntry]:
        """The entry of each row."""
        return self.leaderboard_table.entries

    @property
    def rows(self) -> list[tuple[str, ...]]:
        """The cells in row-major order."""
        return list(zip(*(column.cells for column in self.columns)))


@dataclass(frozen=True)
class TableFormatter:
    """Selects and renames the columns of leaderboard tables.

    Attributes:
        requested_columns: Case-insensitive column keys, in order. Empty for the default columns.
        max_config_columns: The config keys in which the runs differ become columns if there are at
            most this many.
        new_names: The new name of a column, by key.
    """

    requested_columns: Sequence[str] = ()
    max_config_columns: int = 0
    new_names: Mapping[str, str] = field(default_factory=dict)

    def format_tables(self, tables: Sequence[LeaderboardTable]) -> list[FormattedTable]:
        """Format each table. Raise `UserError` if no table has a requested column."""
        columns_by_table = [self._build_available_columns(table) for table in tables]
        valid_keys = {key.casefold(): key for columns in columns_by_table for key in columns}
        for name in self.requested_columns:
            if name.casefold() not in valid_keys:
                # Config keys are upper case, so suggest only keys of the same category.
                candidates = [key for key in valid_keys.values() if key.isupper() == name.isupper()]
                candidates = candidates or list(valid_keys.values())
                raise make_unknown_name_error("column", name, candidates)
        requested_keys = [valid_keys[name.casefold()] for name in self.requested_columns]
        return [
            self._format_table(table, columns, requested_keys)
            for table, columns in zip(tables, columns_by_table)
        ]

    def _build_available_columns(self, table: LeaderboardTable) -> dict[str, Column]:
        """Build every column that `table` can show, by key."""
        columns = _build_entry_columns(table)
        if self.requested_columns or self.max_config_columns:
            configs = [read_entry_config(entry) for entry in table.entries]
            for key in sorted({key for config in configs for key in config}):
                cells = [config.get(key) or "-" for config in configs]
                columns.append(Column(key, key, cells, is_config=True))
        return {column.key: column for column in columns}

    def _format_table(
        self,
        table: LeaderboardTable,
        available_columns: Mapping[str, Column],
        requested_keys: list[str],
    ) -> FormattedTable:
        keys = [key for key in requested_keys if key in available_columns]
        if not keys:
            keys = _select_default_keys(_build_entry_columns(table))
        if "model" not in keys:
            keys.insert(1 if keys[0] == "#" else 0, "model")
        config_notes = []
        if self.max_config_columns:
            config_keys = find_differing_keys([read_entry_config(entry) for entry in table.entries])
            if len(config_keys) > self.max_config_columns:
                config_notes.append(
                    f"The runs differ in {len(config_keys)} config keys; see leaderboard --settings."
                )
            else:
                offset = keys.index("model") + 1
                keys[offset:offset] = config_keys
        columns = [
            replace(available_columns[key], name=self.new_names.get(key, key))
            for key in dict.fromkeys(keys)
        ]
        notes = _build_column_notes(table, keys) + _build_hidden_column_notes(table, keys)
        return FormattedTable(table, columns, notes + config_notes)


def format_number(value: float | None, digits: int = 2, sign: str = "") -> str:
    """Format `value` with `digits` decimal places, or as "-" if it is None or NaN."""
    return "-" if value is None or math.isnan(value) else f"{value:{sign}.{digits}f}"


def format_interval(interval: Sequence[float] | None) -> str:
    """Format `interval` as "low to high", or as "-" if there is none."""
    return f"{interval[0]:.1f} to {interval[1]:.1f}" if interval else "-"


def format_p_value(p_value: float | None) -> str:
    """Format `p_value` with three decimal places, as "<0.001", or as "-" if there is none."""
    return "<0.001" if p_value is not None and p_value < 0.001 else format_number(p_value, 3)


def build_text_column(name: str, cells: list[str]) -> Column:
    """Build a column that has no numeric values."""
    return Column(name, name, cells)


def build_number_column(
    name: str, values: Sequence[float | None], digits: int = 2, sign: str = ""
) -> Column:
    """Build a column of `values`, formatted with `digits` decimal places."""
    return Column(name, name, [format_number(value, digits, sign) for value in values], values)


def _build_score_column(
    name: str, rows: Sequence[ResultRow], seed_stds: Sequence[Mapping[str, float]]
) -> Column:
    digits = 2 if name in SCORE_NAMES else 4  # True-positive rates are fractions, as in fast-reid.
    values = [row.scores.get(name) for row in rows]
    means = [format_number(value, digits) for value in values]
    cells = means.copy()
    for index, seed_std in enumerate(seed_stds):
        if name in seed_std:
            cells[index] += f" ± {seed_std[name]:.{digits}f}"
    present_values = [value for value in values if value is not None]
    best_mean = format_number(max(present_values), digits) if len(present_values) > 1 else None
    best_indices = [index for index, mean in enumerate(means) if mean == best_mean]
    return Column(name, name, cells, values, best_indices)


def build_row_columns(
    rows: Sequence[ResultRow], score_name: str, seed_stds: Sequence[Mapping[str, float]] = ()
) -> dict[str, Column]:
    """Build the score and cost columns common to result tables and leaderboards, by key.

    Args:
        rows: One row for each cell of a column.
        score_name: The score whose interval and value without re-ranking get a column each.
        seed_stds: For each row, the standard deviation of each score over the seeds.
    """
    score_names = dict.fromkeys([*SCORE_NAMES, *(name for row in rows for name in row.scores)])
    intervals = [row.intervals.get(score_name) for row in rows]
    lower_bounds = [interval[0] if interval else None for interval in intervals]
    unrefined_scores = [(row.unrefined_scores or {}).get(score_name) for row in rows]
    columns = [
        *(_build_score_column(name, rows, seed_stds) for name in score_names),
        Column("95% interval", "95% interval", list(map(format_interval, intervals)), lower_bounds),
        build_number_column(f"plain {score_name}", unrefined_scores),
        build_number_column("dim", [row.dimension for row in rows], 0),
        build_number_column("ms/image", [row.ms_per_image for row in rows]),
        build_text_column("precision", [row.precision or "-" for row in rows]),
    ]
    return {column.key: column for column in columns}


def _build_entry_columns(table: LeaderboardTable) -> list[Column]:
    """Build all columns of `table` except the config columns, in their default order."""
    entries = table.entries
    score_name = table.score_name
    rows = [entry.row for entry in entries]
    columns = build_row_columns(rows, score_name, [entry.seed_std for entry in entries])
    tpr_names = dict.fromkeys(name for row in rows for name in row.scores if name.startswith("TPR"))
    differences = [entry.difference.value if entry.difference else None for entry in entries]
    p_values = [entry.difference.p if entry.difference else None for entry in entries]
    published_differences = [entry.published_differences.get(score_name) for entry in entries]
    seed_counts = [
        len(entry.seed_entries) or (1 if entry.is_measured else None) for entry in entries
    ]
    parameter_millions = [row.parameters and row.parameters / 1e6 for row in rows]
    statuses = ["measured" if entry.is_measured else "reported" for entry in entries]
    sources = ["-" if entry.is_measured else entry.source for entry in entries]
    return [
        build_number_column("#", [entry.rank for entry in entries], 0),
        build_text_column("model", _format_model_names(entries)),
        columns[score_name],
        columns["95% interval"],
        *(columns[name] for name in (*SCORE_NAMES, *tpr_names) if name != score_name),
        columns[f"plain {score_name}"],
        build_number_column("difference", differences, sign="+"),
        Column("p", "p", list(map(format_p_value, p_values)), p_values),
        build_number_column("from paper", published_differences, sign="+"),
        build_number_column("seeds", seed_counts, 0),
        columns["dim"],
        build_number_column("params (M)", parameter_millions, 1),
        columns["ms/image"],
        columns["precision"],
        build_text_column("re-ranking", [describe_reranking(row) or "no" for row in rows]),
        build_text_column("extra", ["; ".join(list_extra_inputs(row)) or "none" for row in rows]),
        build_text_column("status", statuses),
        build_text_column("source", sources),
    ]


def _format_model_names(entries: Sequence[LeaderboardEntry]) -> list[str]:
    """Return each model name, with its seed count if the counts differ. Else a note states it."""
    has_mixed_counts = len({len(entry.seed_entries) for entry in entries}) > 1
    names = []
    for entry in entries:
        name = entry.row.model
        if has_mixed_counts and entry.seed_entries:
            name += f" ({len(entry.seed_entries)} seeds)"
        names.append(name)
    return names


def _select_default_keys(columns: Sequence[Column]) -> list[str]:
    keys = []
    for column in columns:
        is_empty = set(column.cells) <= {"-", _DEFAULT_CELLS.get(column.key)}
        if not is_empty and column.key not in _OPT_IN_COLUMNS:
            keys.append(column.key)
    return keys


def _build_column_notes(table: LeaderboardTable, visible_keys: Sequence[str]) -> list[str]:
    """Build the notes that explain the differences, the seeds and the published scores."""
    entries = table.entries
    notes = []
    if "difference" in visible_keys or "p" in visible_keys:
        note = f"Differences in {table.score_name} are from {table.reference_name}"
        if any(entry.difference and entry.difference.p >= 0 for entry in entries):
            note += "; p pairs the rows query by query and resamples identities"
        notes.append(f"{note}.")
    seed_counts = {len(entry.seed_entries) for entry in entries if entry.seed_entries}
    if seed_counts:
        seeds = f"{seed_counts.pop()} seeds" if len(seed_counts) == 1 else "the seeds"
        note = f"± is the standard deviation over {seeds}"
        if "95% interval" in visible_keys or "p" in visible_keys:
            note += "; intervals and p do not include it"
        notes.append(f"{note}.")
    published_protocols = {
        entry.published_entry.protocol.name for entry in entries if entry.published_entry
    }
    for name in published_protocols - {table.protocol.name}:
        notes.append(f"The paper's own figures follow the {name} protocol.")
    return notes


def _build_hidden_column_notes(table: LeaderboardTable, visible_keys: Sequence[str]) -> list[str]:
    """Build notes for the "extra", "re-ranking" and "status" columns that are not visible."""
    names_by_note: dict[str, list[str]] = defaultdict(list)
    for entry in table.entries:
        name = entry.row.model
        if "extra" not in visible_keys:
            for label in list_extra_inputs(entry.row):
                names_by_note[f"Uses {label}"].append(name)
        reranking = describe_reranking(entry.row)
        if reranking and "re-ranking" not in visible_keys:
            names_by_note[f"Re-ranked ({reranking})"].append(name)
        if not entry.is_measured and "status" not in visible_keys:
            names_by_note["Reported, not measured here"].append(name)
    return [
        f"{note}: {_format_row_subset(names, len(table.entries))}."
        for note, names in names_by_note.items()
    ]


def _format_row_subset(names: Sequence[str], row_count: int) -> str:
    """Join `names`, or return "every row" if they cover all `row_count` rows."""
    return "every row" if len(names) == row_count else "; ".join(names)


def print_results(results: Results) -> None:
    """Print a table for each dataset and split, and one for each attribute that was scored."""
    results = results.merge_validation()
    for table_name in results.tables:
        for row in results.rows:
            if row.table == table_name and row.confusion is not None:
                _print_attribute_scores(row)
        ranked_rows = results.get_ranked_rows(table_name)
        if ranked_rows:
            _print_ranking_scores(list(ranked_rows.values()))


def _format_heading(row: ResultRow) -> str:
    return f"{row.dataset}, {SPLIT_DISPLAY_NAMES[row.on]} split"


def _print_ranking_scores(rows: list[ResultRow]) -> None:
    last_row = rows[-1]
    row_columns = build_row_columns(rows, "mAP")
    columns = [
        build_text_column("model", [row.model for row in rows]),
        row_columns["mAP"],
        row_columns["95% interval"],
        row_columns["plain mAP"],
        *(row_columns[name] for name in last_row.scores if name != "mAP"),
        row_columns["dim"],
        build_number_column("Rank-1 sd", [(row.draw_spread or {}).get("Rank-1") for row in rows]),
        row_columns["ms/image"],
        row_columns["precision"],
    ]
    cells_by_name = {column.name: column.cells for column in columns if set(column.cells) != {"-"}}
    sizes = f"{last_row.queries} queries, {last_row.gallery} gallery images"
    if last_row.tracks:
        pooling = "nearest image" if last_row.tracks == "nearest" else "mean feature"
        sizes += f" in {last_row.gallery_tracks} tracks, ranked by their {pooling}"
    title = f"{_format_heading(last_row)}: {sizes}, {last_row.protocol} protocol, {last_row.ap} AP"
    print_table(title, list(cells_by_name), zip(*cells_by_name.values()), _build_result_notes(rows))


def _build_result_notes(rows: list[ResultRow]) -> list[str]:
    last_row = rows[-1]
    notes = []
    if last_row.unmatched:
        notes.append(f"{last_row.unmatched} more queries have no true match, and are not scored.")
    if last_row.rerank:
        notes.append(f"Re-ranked: {last_row.rerank}. This uses other test images.")
    for refinement in dict.fromkeys(row.refine for row in rows if row.refine):
        names = [row.model for row in rows if row.refine == refinement]
        notes.append(f"Refining of {_format_row_subset(names, len(rows))}: {refinement}.")
    for label in dict.fromkeys(label for row in rows for label in row.uses):
        names = [row.model for row in rows if label in row.uses]
        notes.append(f"Uses {label}: {_format_row_subset(names, len(rows))}.")
    if last_row.fusion == "learned":
        member_weights = zip(last_row.members or (), last_row.weights or ())
        weights = ", ".join(f"{name} {weight:.2f}" for name, weight in member_weights)
        notes.append(f"Weights learned on validation identities: {weights}.")
    if last_row.penalties:
        penalties = ", ".join(f"{name} {weight:.3g}" for name, weight in last_row.penalties.items())
        notes.append(f"Penalties learned on validation identities: {penalties}.")
    if last_row.dc_weight is not None:
        notes.append(f"Pairwise DC's share of the short list's order: {last_row.dc_weight:g}.")
    return notes


def _print_attribute_scores(row: ResultRow) -> None:
    if not row.confusion:
        print_table(f"{_format_heading(row)}: no image has a color or type label to score", [], [])
        return
    for attribute, confusion in row.confusion.items():
        classes = confusion["classes"]
        score_name = f"{attribute}_accuracy"
        title = (
            f"{_format_heading(row)}: {attribute} accuracy {row.scores[score_name]:.2f}% "
            f"({format_interval(row.intervals[score_name])}), "
            f"{row.images_per_second:.0f} images/s in {row.precision}"
        )
        class_rows = [
            [label, *counts, format_number(accuracy, 1)]
            for label, counts, accuracy in zip(classes, confusion["counts"], confusion["accuracy"])
        ]
        print_table(title, ["true \\ predicted", *classes, "accuracy"], class_rows)


def print_correlation(correlation: Correlation) -> None:
    """Print a correlation matrix for each subset of the gallery."""
    names = [f"{number} {name}" for number, name in enumerate(correlation.members, 1)]
    header = ["", *map(str, range(1, len(names) + 1))]
    for subset in CORRELATION_SUBSETS:
        matrix = getattr(correlation, subset)
        title = f"Rank correlation, {subset}, {SPLIT_DISPLAY_NAMES[correlation.on]} split"
        if math.isnan(matrix[0][0]):
            print_table(f"{title}: no query has two such images", [], [])
            continue
        rows = [
            [name, *(format_number(value, 3) for value in values)]
            for name, values in zip(names, matrix)
        ]
        print_table(title, header, rows)


def print_selection(selection: Selection) -> None:
    """Print each step of a greedy selection, and the selected members with their weights."""
    rows = []
    for index, step in enumerate(selection.steps):
        member_name = " / ".join(dict.fromkeys(step.added))
        cells = {"member": f"+ {member_name}" if index else member_name}
        scores_by_split = {"val": step.val_scores, selection.scored: step.scores}
        for split, scores in scores_by_split.items():
            if scores:
                cells |= {
                    f"{split} {name}": format_number(scores[name]) for name in SCORE_NAMES[:3]
                }
        cells[f"{selection.scored} gain"] = format_number(step.gain, sign="+")
        cells["ms/image"] = format_number(step.ms_per_image)
        rows.append(cells)
    title = f"Greedy selection ({selection.fusion}), {SELECTION_DESCRIPTIONS[selection.on]}"
    member_weights = zip(selection.selected, selection.weights)
    weights = ", ".join(f"{name} {weight:.3g}" for name, weight in member_weights)
    notes = [f"Selected, with weights: {weights}"]
    print_table(title, list(rows[0]), [list(row.values()) for row in rows], notes)
