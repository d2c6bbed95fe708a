"""`Leaderboard`, and its output formats: text, Markdown, LaTeX with BibTeX, CSV and JSON.

Names are user input, so each format escapes them.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tabulate import tabulate

from fastvehicle.data.manifest import check_output_is_not_manifest
from fastvehicle.leaderboards.build import LeaderboardTable
from fastvehicle.leaderboards.entries import LeaderboardEntry, describe_reranking
from fastvehicle.leaderboards.readers import PUBLISHED_CSV
from fastvehicle.leaderboards.tables import FormattedTable
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.runs.rows import SCORE_NAMES
from fastvehicle.utils.errors import UserError, check_choice
from fastvehicle.utils.io import (
    FORMAT_VERSION,
    OptionalPath,
    PathLike,
    compute_digest,
    encode_json,
    write_text,
)
from fastvehicle.utils.logging import escape_control_characters, print_table
from fastvehicle.utils.tables import escape_formula, format_csv_rows

FORMAT_BY_SUFFIX = {".md": "markdown", ".tex": "latex", ".csv": "csv", ".json": "json"}
BIB_HEADER = "% Written by fastvehicle leaderboard, which replaces this file each time."
_HTML_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
# Characters that occur in model names and are errors in pdfLaTeX.
_MATH_SYMBOLS = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ±≤≥≈∞"
_MATH_COMMANDS = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega pm leq geq approx infty"
)
_LATEX_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    **{
        symbol: rf"$\{command}$"
        for symbol, command in zip(_MATH_SYMBOLS, _MATH_COMMANDS.split(), strict=True)
    },
}
# The record keys that are the first and the last columns of a full CSV file.
_LEADING_CSV_KEYS = ("rank", "dataset", "protocol", "ap", "split", "model")
_TRAILING_CSV_KEYS = (
    "seed_count",
    "dimension",
    "parameters",
    "ms_per_image",
    "rerank",
    "status",
    "source",
    "precision",
    "on",
    "tracks",
)


class Leaderboard:
    """What `leaderboard` returns. It prints as text tables, and a notebook shows it as Markdown.

    Args:
        tables: One for each evaluation protocol.
        has_custom_columns: Whether columns were selected or renamed. If so, a CSV file contains
            only the visible columns.
        sources: The files and directories that it was read from, which `save` does not overwrite.
    """

    def __init__(
        self,
        tables: Sequence[FormattedTable],
        has_custom_columns: bool,
        sources: Sequence[PathLike],
    ) -> None:
        self.tables = tables
        self._has_custom_columns = has_custom_columns
        self._sources = sources

    def __repr__(self) -> str:
        return format_text(self.tables)

    def _repr_markdown_(self) -> str:
        return self.text("markdown")

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The rows of all tables, as `--json` prints them."""
        return build_records(self.tables)

    def text(self, format: str, cite: bool = False) -> str:
        """Format as "markdown", "latex", "csv" or "json". With `cite`, LaTeX rows cite sources."""
        check_choice("format", format, list(FORMAT_BY_SUFFIX.values()))
        if cite and format != "latex":
            raise UserError(
                f"Citations require the latex format, got {format!r}. "
                "Use a .tex output file or --format latex."
            )
        if format == "latex":
            return format_latex(self.tables, cite)
        if format == "csv":
            return format_csv(self.tables, visible_columns_only=self._has_custom_columns)
        if format == "markdown":
            return format_markdown(self.tables)
        return format_json(self.tables)

    def save(self, path: PathLike, format: str | None = None, bib: OptionalPath = None) -> None:
        """Write `format`, by default inferred from the suffix. LaTeX cites the entries in `bib`."""
        path = Path(path)
        format = format or FORMAT_BY_SUFFIX.get(path.suffix.lower())
        if not format:
            raise UserError(
                f"Cannot infer the format of {path}. Use one of the suffixes "
                f"{', '.join(FORMAT_BY_SUFFIX)}, or set --format."
            )
        protected_paths = (RunDirectory(path.parent).results, *self._sources)
        if path.resolve() in (Path(protected).resolve() for protected in protected_paths):
            raise UserError(f"Writing {path} would replace results. Choose another name.")
        check_output_is_not_manifest(path)
        text = self.text(format, cite=bool(bib))
        if bib:
            self.save_bib(bib)
        write_text(path, text)

    def save_bib(self, path: PathLike) -> None:
        """Write the BibTeX entries that the rows cite. Only a generated file is overwritten."""
        path = Path(path)
        if path.suffix.lower() != ".bib":
            raise UserError(f"The BibTeX file must be a .bib file, got {path}.")
        if path.exists() and not path.read_bytes().startswith(BIB_HEADER.encode()):
            raise UserError(
                f"{path} exists and was not written by fastvehicle. Choose another name."
            )
        write_text(path, format_bibtex(self.tables))


def print_tables(tables: Sequence[FormattedTable]) -> None:
    """Print each table in the terminal."""
    for table in tables:
        left_aligned_columns = []
        bold_cells = set()
        for column_index, column in enumerate(table.columns):
            if column.values is None:
                left_aligned_columns.append(column_index)
            for row_index in column.best_indices:
                bold_cells.add((row_index, column_index))
        header = [column.name for column in table.columns]
        print_table(
            table.heading, header, table.rows, table.notes, left_aligned_columns, bold_cells
        )


def _sanitize_text(text: str) -> str:
    """Escape control characters, and collapse whitespace so that the text is a single line."""
    return " ".join(escape_control_characters(text).split())


def _render_table(
    table: FormattedTable,
    style: str,
    escape: Callable[[str], str] = _sanitize_text,
    bold_template: str = "%s",
    model_suffixes: Sequence[str] = (),
) -> str:
    """Render the header and cells in a `tabulate` style. `model_suffixes` are not escaped."""
    cells_by_column = []
    for column in table.columns:
        cells = [escape(cell) for cell in column.cells]
        for index in column.best_indices:
            cells[index] = bold_template % cells[index]
        if model_suffixes and column.key == "model":
            cells = [cell + suffix for cell, suffix in zip(cells, model_suffixes)]
        cells_by_column.append(cells)
    header = [escape(column.name) for column in table.columns]
    alignments = ["left" if column.values is None else "right" for column in table.columns]
    return tabulate(
        zip(*cells_by_column), header, style, colalign=alignments, disable_numparse=True
    )


def format_text(tables: Sequence[FormattedTable]) -> str:
    """Format the tables as unstyled text, in a layout similar to the terminal's."""
    blocks = []
    for table in tables:
        lines = [_sanitize_text(table.heading), _render_table(table, "plain")]
        lines += map(_sanitize_text, table.notes)
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def format_markdown(tables: Sequence[FormattedTable]) -> str:
    """Format each table as a heading, a pipe table and its notes."""
    blocks = []
    for table in tables:
        blocks.append(f"### {_escape_markdown(table.heading)}")
        blocks.append(_render_table(table, "pipe", _escape_markdown, "**%s**"))
        blocks += map(_escape_markdown, table.notes)
    return "\n\n".join(blocks) + "\n"


def _escape_markdown(text: str) -> str:
    def escape_character(match: re.Match[str]) -> str:
        return _HTML_ENTITIES.get(match[0], "\\" + match[0])

    return re.sub(r"[\\`*_\[\]|~$!&<>]", escape_character, _sanitize_text(text))


def format_latex(tables: Sequence[FormattedTable], cite: bool = False) -> str:
    """Format each table with its notes in the caption. `cite` replaces sources by citations."""
    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    for table in tables:
        citations = []
        if cite:
            citations = [_format_citation(entry) for entry in table.entries]
            columns = [column for column in table.columns if column.key != "source"]
            table = replace(table, columns=columns)
        # tabulate's booktabs style would escape the cells a second time.
        body = _render_table(table, "latex_raw", _escape_latex, r"\textbf{%s}", citations)
        for rule in (r"\toprule", r"\midrule", r"\bottomrule"):
            body = body.replace("\n\\hline\n", f"\n{rule}\n", 1)
        caption = _escape_latex(" ".join([f"{table.heading}.", *table.notes]))
        lines += [
            r"\begin{table*}",
            r"\centering",
            rf"\caption{{{caption}}}\smallskip",
            r"\resizebox{\ifdim\width>\textwidth\textwidth\else\width\fi}{!}{%",
            body + "}",
            r"\end{table*}",
            "",
        ]
    return "\n".join(lines)


def _escape_latex(text: str) -> str:
    escaped = _sanitize_text(text).translate(str.maketrans(_LATEX_ESCAPES))
    escaped = re.sub(r"-(?=-)", "-{}", escaped)  # "--" is a ligature.
    return re.sub(r"^\*", "{*}", escaped)  # A leading "*" would attach to the preceding "\\".


def _get_citation_key(entry: LeaderboardEntry) -> str:
    """Return the entry's BibTeX key. A reported entry without any gets one from its source."""
    if entry.is_measured or entry.citation_key or entry.quoting_citation_key:
        return entry.citation_key
    return f"source{compute_digest(entry.source)[:8]}"


def _format_citation(entry: LeaderboardEntry) -> str:
    key = _get_citation_key(entry)
    citation = rf"~\cite{{{key}}}" if key else ""
    if entry.quoting_citation_key:
        citation += rf" (from~\cite{{{entry.quoting_citation_key}}})"
    return citation


def format_bibtex(tables: Sequence[FormattedTable]) -> str:
    """Format a BibTeX entry for each citation, except for keys from the user's bibliography."""
    published_texts = PUBLISHED_CSV.with_suffix(".bib").read_text("utf-8").strip().split("\n\n")
    published_by_key = {re.split("[{,]", text)[1]: text for text in published_texts}
    cited_by_key: dict[str, str] = {}
    for table in tables:
        for entry in table.entries:
            key = _get_citation_key(entry)
            for cited_key in (key, entry.quoting_citation_key):
                if cited_key in published_by_key:
                    cited_by_key[cited_key] = published_by_key[cited_key]
            if key != entry.citation_key:
                # BibTeX requires balanced braces, even if they are escaped with a backslash.
                note = re.sub(r"(?<=\\)([{}])", _get_brace_command, _escape_latex(entry.source))
                cited_by_key[key] = f"@misc{{{key},\n  key = {{{key}}},\n  note = {{{note}}}\n}}"
    return "\n\n".join([BIB_HEADER, *(cited_by_key[key] for key in sorted(cited_by_key))]) + "\n"


def _get_brace_command(brace_match: re.Match[str]) -> str:
    return "textbraceleft{}" if brace_match[1] == "{" else "textbraceright{}"


def format_json(tables: Sequence[FormattedTable]) -> str:
    """Format the records of all entries as one JSON object."""
    return encode_json({"format": FORMAT_VERSION, "rows": build_records(tables)}) + "\n"


def build_records(tables: Sequence[FormattedTable]) -> list[dict[str, Any]]:
    """Build a dict of all fields for each entry. Its "config" has the visible config columns."""
    records = []
    for table in tables:
        config_columns = [column for column in table.columns if column.is_config]
        for index, entry in enumerate(table.entries):
            record = _build_record(table.leaderboard_table, entry)
            if config_columns:
                record["config"] = {column.name: column.cells[index] for column in config_columns}
            records.append(record)
    return records


def _build_record(table: LeaderboardTable, entry: LeaderboardEntry) -> dict[str, Any]:
    row = entry.row
    protocol = table.protocol
    record: dict[str, Any] = {
        "board": table.title,
        "rank": entry.rank,
        "dataset": protocol.dataset,
        "protocol": protocol.name,
        "ap": protocol.ap,
        "split": protocol.split_id or None,
        "on": protocol.split,
        "tracks": row.tracks,
        "model": row.model,
        **row.scores,
        "rerank": describe_reranking(row) or None,
        "uses": row.uses,
        "precision": row.precision,
        "status": "measured" if entry.is_measured else "reported",
        "source": entry.source,
    }
    if row.queries:
        for key in ("intervals", "dimension", "parameters", "ms_per_image"):
            record[key] = row[key]
    if row.unrefined_scores:
        record["plain"] = row.unrefined_scores
    if entry.seed_entries:
        record["seed_count"] = len(entry.seed_entries)
        record["seed_spread"] = entry.seed_std
    if entry.difference:
        record["difference"] = {
            "from": table.reference_name,
            "score": table.score_name,
            "value": entry.difference.value,
            "low": entry.difference.low,
            "high": entry.difference.high,
            "p": entry.difference.p,
        }
    if entry.published_entry:
        record["from_paper"] = {
            "model": entry.published_entry.row.model,
            "protocol": entry.published_entry.protocol.name,
            **entry.published_differences,
        }
    return record


def format_csv(tables: Sequence[FormattedTable], visible_columns_only: bool = False) -> str:
    """Format all entries as one CSV table, with all fields or with only the visible columns."""
    if visible_columns_only:
        rows = [
            _build_visible_row(table, index)
            for table in tables
            for index in range(len(table.entries))
        ]
    else:
        rows = [_flatten_record(record) for record in build_records(tables)]
    header = list(dict.fromkeys(name for row in rows for name in row))
    lines = [[_format_csv_cell(name) for name in header]]
    for row in rows:
        lines.append([_format_csv_cell(row.get(name)) for name in header])
    return format_csv_rows(lines)


def _flatten_record(record: dict[str, Any]) -> dict[str, object]:
    row: dict[str, object] = {key: record.get(key) for key in _LEADING_CSV_KEYS}
    for name in SCORE_NAMES:
        low, high = record.get("intervals", {}).get(name, (None, None))
        row[name] = record.get(name)
        row[f"{name} low"] = low
        row[f"{name} high"] = high
        row[f"{name} seed sd"] = record.get("seed_spread", {}).get(name)
    for key in ("from", "score", "value", "low", "high", "p"):
        row[f"difference {key}"] = record.get("difference", {}).get(key)
    for name in ("mAP", "Rank-1"):
        row[f"{name} from paper"] = record.get("from_paper", {}).get(name)
    row["uses"] = "; ".join(record["uses"])
    row |= {key: record.get(key) for key in _TRAILING_CSV_KEYS}
    row |= {key: value for key, value in record.items() if "TPR" in key}
    row |= record.get("config", {})
    return row


def _build_visible_row(table: FormattedTable, index: int) -> dict[str, object]:
    """Return the visible cells of row `index`. Scores are numbers, with a separate seed sd."""
    seed_std = table.entries[index].seed_std
    row: dict[str, object] = {"table": table.heading}
    for column in table.columns:
        if column.values and column.key != "95% interval":
            row[column.name] = column.values[index]
        else:
            row[column.name] = column.cells[index]
        if column.key in seed_std:
            row[f"{column.name} seed sd"] = seed_std[column.key]
    row["notes"] = " ".join(table.notes)
    return row


def _format_csv_cell(value: object) -> object:
    if isinstance(value, str):
        return escape_formula(_sanitize_text(value), in_segments=True)
    if isinstance(value, float):
        return None if math.isnan(value) else round(value, 4)
    return value
