"""Write the report as one offline HTML file.

It has a summary, the leaderboard, a section that compares the runs for each evaluation protocol,
and a section with figures and queries for each run's result table.
"""

import base64
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jinja2
import matplotlib

from fastvehicle.leaderboards.build import (
    LeaderboardTable,
    build_leaderboard_tables,
    collect_entries,
    select_splits,
)
from fastvehicle.leaderboards.entries import (
    CMC_DEPTH,
    EvaluationProtocol,
    LeaderboardEntry,
    describe_scored_data,
)
from fastvehicle.leaderboards.tables import FormattedTable, TableFormatter
from fastvehicle.report.error_analysis import ErrorAnalysis
from fastvehicle.report.plot_utils import STYLE, Palette, Plot
from fastvehicle.report.plots import (
    list_network_directories,
    plot_cmc,
    plot_confusion_matrices,
    plot_correlation,
    plot_cost,
    plot_greedy_selection,
    plot_map_by_attribute,
    plot_roc,
    plot_run_comparison,
    plot_training_curves,
)
from fastvehicle.report.summary import build_summary, select_glossary_terms
from fastvehicle.report.thumbnails import ThumbnailCollector
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.runs.results import Results
from fastvehicle.utils.constants import VERSION
from fastvehicle.utils.errors import format_truncated_list
from fastvehicle.utils.io import write_atomically, write_text

ASSETS_DIRECTORY = Path(__file__).with_name("assets")
MAX_COMPARED_SETTINGS = 24
MAX_RUNS = 12  # Applies separately to fastvehicle's runs and to fast-reid's.
MAX_CONFIG_COLUMNS = 5


@dataclass
class Section:
    """A section of the page. `notices` explain why something is not shown."""

    title: str
    file_prefix: str
    plots: list[Plot] = field(default_factory=list)
    error_analysis: ErrorAnalysis | None = None
    notices: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Page:
    """The summary paragraphs of a written page, and its plots by file name."""

    summary: list[str]
    plots: dict[str, Plot]

    def save_plots(self, directory: Path, file_format: str) -> list[Path]:
        """Save each plot in `directory` in `file_format`, such as "pdf", and return the paths."""
        paths = [directory / f"{name}.{file_format}" for name in self.plots]
        for path, plot in zip(paths, self.plots.values()):
            with write_atomically(path) as stream:
                stream.write(plot.render(file_format))
        return paths


def write_report(
    runs: Mapping[str, Results],
    path: Path,
    external_entries: Sequence[LeaderboardEntry] = (),
    include_images: bool = True,
    split: str | None = None,
) -> Page:
    """Write the page for the scores on `split`, whose default is that of `select_splits`."""
    splits = select_splits(runs, external_entries, split)
    tables = build_leaderboard_tables(collect_entries(runs, external_entries, splits))
    with matplotlib.rc_context(STYLE):
        comparison_sections = list(_iter_comparison_sections(tables, Palette()))
        run_sections, omitted_runs = _build_run_sections(
            runs, external_entries, tables, splits, Palette(), include_images
        )
    all_sections = comparison_sections + run_sections
    explorer_data = _build_explorer_data(run_sections)
    summary = build_summary(tables, runs, splits)
    formatted_tables = TableFormatter(max_config_columns=MAX_CONFIG_COLUMNS).format_tables(tables)
    settings = [entry.setting for table in tables for entry in table.entries if entry.is_measured]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ASSETS_DIRECTORY),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    text = environment.get_template("report.html").render(
        title=format_truncated_list(list(dict.fromkeys(settings or runs))) or "Leaderboard",
        version=VERSION,
        summary=summary,
        tables=formatted_tables,
        glossary=_build_glossary(formatted_tables, all_sections),
        comparison_sections=comparison_sections,
        run_sections=run_sections,
        omitted_runs=omitted_runs,
        make_data_url=_make_data_url,
        data=explorer_data,
    )
    write_text(path, text)
    return Page(summary, _assign_file_names(all_sections))


def _iter_comparison_sections(
    tables: Sequence[LeaderboardTable], palette: Palette
) -> Iterator[Section]:
    """Yield a section for each protocol with several runs, with and without re-ranking together."""
    tables_by_protocol: dict[EvaluationProtocol, list[LeaderboardTable]] = defaultdict(list)
    for table in sorted(tables, key=lambda table: table.protocol.is_reranked):
        tables_by_protocol[replace(table.protocol, is_reranked=False)].append(table)
    for protocol, group in tables_by_protocol.items():
        entries = [
            entry
            for table in group
            for entry in table.entries
            if entry.is_measured and entry.is_headline
        ]
        sources = {seed.source for entry in entries for seed in entry.single_seed_entries}
        if len(sources) < 2:
            continue
        score_name = group[0].score_name
        entries.sort(key=lambda entry: -entry.row.scores.get(score_name, -1))
        section = Section(
            title=f"Runs compared on {describe_scored_data(entries[0].row)}{protocol.variant_suffix}",
            file_prefix=f"compared-{protocol.dataset}",
            plots=list(plot_run_comparison(entries[:MAX_COMPARED_SETTINGS], palette)),
        )
        if len(entries) > MAX_COMPARED_SETTINGS:
            section.notices.append(
                f"The best {MAX_COMPARED_SETTINGS} of {len(entries)} settings are drawn."
            )
        yield section


def _build_run_sections(
    runs: Mapping[str, Results],
    external_entries: Sequence[LeaderboardEntry],
    tables: Sequence[LeaderboardTable],
    splits: Sequence[str],
    palette: Palette,
    include_images: bool,
) -> tuple[list[Section], list[str]]:
    """Return the sections of single runs, best first, and the names of runs beyond `MAX_RUNS`."""
    ranked_names = [
        seed.setting
        for table in tables
        for entry in table.entries
        for seed in entry.single_seed_entries
        if seed.setting in runs
    ]
    run_names = list(dict.fromkeys([*ranked_names, *runs]))
    sections = []
    for name in run_names[:MAX_RUNS]:
        results = runs[name]
        for table_name in dict.fromkeys(row.table for row in results.rows if row.on in splits):
            sections.append(
                _build_native_section(name, results, table_name, palette, include_images)
            )
    fastreid_entries = {entry.setting: entry for entry in external_entries if entry.is_measured}
    fastreid_names = list(fastreid_entries)
    for name in fastreid_names[:MAX_RUNS]:
        sections.append(_build_fastreid_section(fastreid_entries[name], palette))
    return sections, run_names[MAX_RUNS:] + fastreid_names[MAX_RUNS:]


def _build_native_section(
    run_name: str, results: Results, table_name: str, palette: Palette, include_images: bool
) -> Section:
    """Build the plots and the error analysis of one result table of a fastvehicle run."""
    run = results.saved_in
    rows = [row for row in results.rows if row.table == table_name]
    scored_rows = [row for row in rows if "mAP" in row.scores]
    ranked_rows = results.get_ranked_rows(table_name)
    variant_suffix = EvaluationProtocol.from_row(rows[-1], dataset="", split_id="").variant_suffix
    section = Section(
        title=f"{run_name} on {describe_scored_data(rows[0])}{variant_suffix}",
        file_prefix=f"{run_name}-{table_name}",
    )

    if ranked_rows:
        curves = [
            100 * results.per_query_results[index].compute_cmc(CMC_DEPTH) for index in ranked_rows
        ]
        section.plots.append(plot_cmc(list(ranked_rows.values()), curves, palette))
    elif scored_rows:
        file = (run or RunDirectory("")).per_query_file
        cause = "belongs to other scores" if run and file.exists() else "is missing"
        section.notices.append(
            f"There are no CMC curves, scores by label or queries to explore, because {file.name} "
            f"{cause}. Score the run again to write it."
        )
    section.plots += plot_roc(scored_rows, palette)
    section.plots += plot_cost(scored_rows, palette)

    selection = results.selection.get(table_name)
    if selection:
        uses_default_options = not (variant_suffix or rows[-1].uses)
        section.plots.append(plot_greedy_selection(selection, uses_default_options))
    elif any(row.members for row in rows):
        section.notices.append(
            "No members were selected, because the fusion has too many members or the test too few "
            "identities. “fastvehicle select” says which, or makes the choice."
        )
    correlation = results.correlation.get(table_name)
    if correlation:
        section.plots += plot_correlation(correlation)

    if ranked_rows:
        last_index = max(ranked_rows)
        section.plots += plot_map_by_attribute(
            ranked_rows[last_index],
            results.per_query_results[last_index],
            results.images[table_name],
            results.identity_codes[table_name],
        )
    for row in rows:
        section.plots += plot_confusion_matrices(row)
    if run:
        section.plots += _plot_network_curves(run, palette)

    if ranked_rows and include_images:
        section.error_analysis = ErrorAnalysis(results, table_name)
    elif ranked_rows:
        section.notices.append(
            "The queries are left out, because the page was made with --no-images."
        )
    return section


def _build_fastreid_section(entry: LeaderboardEntry, palette: Palette) -> Section:
    """Build the section of a fast-reid run, which has only training curves."""
    notice = (
        "There are no CMC curves, scores by label or queries to explore, because fast-reid keeps no "
        "results for single queries. To get them, run “fastvehicle evaluate RUN --data DATASET -o DIR”."
    )
    plots = [plot for run in entry.runs for plot in _plot_network_curves(run, palette)]
    return Section(title=entry.source, file_prefix=entry.setting, plots=plots, notices=[notice])


def _plot_network_curves(run: RunDirectory, palette: Palette) -> Iterator[Plot]:
    groups = {network.name: [network] for network in list_network_directories(run)}
    return plot_training_curves(groups, palette, "One line for each network.")


def _build_explorer_data(sections: Sequence[Section]) -> dict[str, Any]:
    """Build the data for explorer.js, dividing the thumbnail budget between the sections."""
    analyses = [section.error_analysis for section in sections if section.error_analysis]
    collector = ThumbnailCollector()
    for index, analysis in enumerate(analyses):
        analysis.collect_queries(collector, 1 / (len(analyses) - index), len(analyses))
    # Runs usually fail on the same images, so a second pass can use the remaining budget.
    for analysis in analyses:
        analysis.collect_queries(collector, 1, len(analyses))
    thumbnails = collector.encode_all()
    thumbnail_indices = {file: index for index, file in enumerate(thumbnails)}
    explorers = [
        section.error_analysis.to_dict(thumbnail_indices) if section.error_analysis else None
        for section in sections
    ]
    return {"explorers": explorers, "thumbnails": list(thumbnails.values())}


def _build_glossary(
    tables: Sequence[FormattedTable], sections: Sequence[Section]
) -> dict[str, str]:
    """Return the definitions of the terms in the tables and the plot titles."""
    texts = []
    for table in tables:
        for column in table.columns:
            texts += [table.leaderboard_table.title, column.name, *column.cells]
    texts += [plot.title for section in sections for plot in section.plots]
    return select_glossary_terms(" ".join(texts))


def _make_data_url(plot: Plot) -> str:
    """Encode `plot` for an <img>, where an SVG can neither run scripts nor load resources."""
    return "data:image/svg+xml;base64," + base64.b64encode(plot.render("svg")).decode()


def _assign_file_names(sections: Sequence[Section]) -> dict[str, Plot]:
    """Return the plots by file name. Prefixes equal except for punctuation or case get a number."""
    plots: dict[str, Plot] = {}
    used_prefixes = set()
    for section in sections:
        base_prefix = re.sub(r"[^\w.-]+", "_", section.file_prefix).strip("._")[-150:]
        prefix = base_prefix
        number = 1
        while prefix.casefold() in used_prefixes:
            number += 1
            prefix = f"{base_prefix}-{number}"
        used_prefixes.add(prefix.casefold())
        plots |= {f"{prefix}-{plot.name}": plot for plot in section.plots}
    return plots
