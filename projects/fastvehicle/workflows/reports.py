"""Leaderboards and reports, for both the Python API and the command line."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastvehicle.leaderboards.build import build_leaderboard_tables, collect_entries, select_splits
from fastvehicle.leaderboards.entries import (
    filter_entries,
    list_entry_names,
    make_unknown_name_error,
    rename_entry,
)
from fastvehicle.leaderboards.readers import read_sources
from fastvehicle.leaderboards.tables import UNLIMITED_CONFIG_COLUMNS, TableFormatter
from fastvehicle.leaderboards.writers import Leaderboard
from fastvehicle.utils.errors import UserError, check_choice
from fastvehicle.utils.io import OptionalPath, PathLike

Sources = Sequence[PathLike] | PathLike


@dataclass(frozen=True)
class Report:
    """The paths of the HTML page and of its saved figures, and its summary sentences."""

    page: str
    figures: list[str]
    summary: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `report --json` prints."""
        return {
            "page": self.page,
            "figures": self.figures,
            "summary": self.summary,
        }


def _convert_to_list(values: Sources) -> list[str]:
    """Convert a single string or path, or a sequence of them, to a list of strings."""
    if isinstance(values, str | os.PathLike):
        values = [values]
    return [os.fspath(value) for value in values]


def leaderboard(
    runs: Sources = (),
    *,
    on: str | None = None,
    against: str | None = None,
    rows: Sequence[str] = (),
    columns: Sequence[str] = (),
    settings: bool = False,
    rename: Mapping[str, str] | None = None,
    published: str = "headline",
) -> Leaderboard:
    """Rank runs beside published results, with seeds merged, intervals and paired tests.

    Args:
        runs: Run directories (fastvehicle's or fast-reid's), directories that contain runs, and CSV
            files of additional rows. Without any, only the published rows are shown.
        on: "test" or "val". The default is the test scores, and also the validation scores if a
            run has no others.
        against: The row or setting to take differences from. The default is the best measured row.
        rows: The rows or settings to keep. `*` matches any text.
        columns: The columns to show, in this order. A config key may be one.
        settings: Add a column for each config key in which the runs differ.
        rename: New names for rows, settings and columns, by their old names.
        published: Each method's "headline", "all" published rows, or "none".

    Example:
        >>> table = fastvehicle.leaderboard("logs", rows=["*FM"], rename={"a": "ours"})
        >>> sorted(row["model"] for row in table.rows)
        ['ours: MFM', 'ours: SFM']
        >>> table.save("table.tex")
    """
    check_choice("published rows", published, ("headline", "all", "none"))
    sources = _convert_to_list(runs)
    row_patterns = _convert_to_list(rows)
    new_names = rename or {}
    native_runs, external_entries = read_sources(sources)
    splits = select_splits(native_runs, external_entries, on)
    # A published variant is included if it is requested by exact name, but not by a pattern.
    requested_names = [*row_patterns, against or ""]
    entries = collect_entries(native_runs, external_entries, splits, published, requested_names)
    if not entries:
        raise UserError("There are no re-identification scores to rank.")
    if row_patterns:
        entries = filter_entries(entries, row_patterns, against)

    renamed_entries = [rename_entry(entry, new_names) for entry in entries]
    formatter = TableFormatter(
        requested_columns=_convert_to_list(columns),
        max_config_columns=UNLIMITED_CONFIG_COLUMNS if settings else 0,
        new_names=new_names,
    )
    tables = formatter.format_tables(build_leaderboard_tables(renamed_entries, against))

    column_keys = [column.key for table in tables for column in table.columns]
    entry_names = {name for entry in entries for name in (entry.setting, *entry.names)}
    for name in new_names:
        if name not in entry_names and name not in column_keys:
            valid_names = column_keys + list_entry_names(entries)
            raise make_unknown_name_error("row, setting or column", name, valid_names)
    has_custom_columns = bool(columns) or any(name in column_keys for name in new_names)
    return Leaderboard(tables, has_custom_columns, sources)


def write_report(
    runs: Sources,
    output: PathLike = "report.html",
    *,
    on: str | None = None,
    images: bool = True,
    plots: OptionalPath = None,
    plot_format: str = "pdf",
) -> Report:
    """Write one offline HTML file: a summary, the leaderboard, figures, and the failing queries.

    Args:
        runs: As for `leaderboard`.
        output: The .html file to write.
        on: As for `leaderboard`.
        images: False omits the images and their paths.
        plots: A directory in which to save each figure as well.
        plot_format: "pdf" or "svg".

    Example:
        >>> report = fastvehicle.write_report("logs/a", "a.html")
        >>> "mean average precision" in report.summary[0]
        True
    """
    from fastvehicle.report import html  # Imported lazily, because matplotlib is slow to import.

    check_choice("plot format", plot_format, ("pdf", "svg"))
    if Path(output).suffix.lower() not in (".html", ".htm"):
        raise UserError(f"The report must be an .html file, got {output}.")
    native_runs, external_entries = read_sources(_convert_to_list(runs))
    page = html.write_report(
        native_runs, Path(output), external_entries, include_images=images, split=on
    )
    figure_paths = page.save_plots(Path(plots), plot_format) if plots else []
    return Report(os.fspath(output), list(map(str, figure_paths)), page.summary)
