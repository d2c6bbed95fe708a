"""The report's figures: scores, matrices, greedy selection, training curves and run comparisons."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from fastvehicle.data.dataset import ImageTable
from fastvehicle.evaluation.correlation import CORRELATION_SUBSETS, Correlation
from fastvehicle.evaluation.metrics import FALSE_POSITIVE_RATES, PerQueryResults
from fastvehicle.evaluation.selection import Selection
from fastvehicle.evaluation.statistics import compute_confidence_interval
from fastvehicle.leaderboards.entries import LeaderboardEntry, describe_reranking, format_row_label
from fastvehicle.leaderboards.tables import format_interval
from fastvehicle.ranking.features import SPLIT_DISPLAY_NAMES
from fastvehicle.report.plot_utils import (
    COLORS,
    FIGURE_WIDTH,
    AxesWithLegend,
    Palette,
    Plot,
    compute_label_margin,
    create_axes,
    create_row_axes,
    draw_row_values,
    shorten_labels,
)
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.runs.rows import ResultRow

MAX_BARS = 40
MAX_CURVE_POINTS = 200
_MIN_TEXT_CELL_WIDTH = 0.27  # Inches. A narrower heat map cell has no text.
_MAX_COLUMN_LABEL_LENGTH = 12
_SELECTION_CAPTIONS = {
    "val": "The order was chosen on validation identities.",
    "folds": "The scores are cross-validated, so no identity is scored with a choice that it helped "
    "to make. They tell what a fusion of each size is worth.",
    "test": "The order was chosen on the scored identities, so these scores are optimistic.",
}
# The file name and title of each training plot, by the suffix of its key in metrics.json.
_TRAINING_PLOTS = {
    "total_loss": ("loss", "Training loss"),
    "val/mAP": ("validation", "Validation mAP"),
}

Curve = dict[int, float]  # Value by iteration.


def plot_cmc(rows: Sequence[ResultRow], curves: Sequence[np.ndarray], palette: Palette) -> Plot:
    """Plot each row's CMC curve, which is in percent. A re-ranked row is dashed."""
    chart = AxesWithLegend([format_row_label(row) for row in rows])
    legend_handles = []
    for row, curve in zip(rows, curves):
        legend_handles += chart.axes.plot(
            np.arange(1, len(curve) + 1),
            curve,
            linestyle=_get_line_style(row),
            linewidth=1.2,
            markevery=[0, 4, 9],
            markersize=4,
            **palette.get_style(row.model),
        )
    chart.axes.set(xlabel="rank", ylabel="matched (%)", xticks=[1, 5, 10, 15, 20])
    caption = "The share of queries with a true match within each rank."
    return Plot("cmc", "Cumulative matching (CMC)", caption, chart.add_legend(legend_handles))


def _get_line_style(row: ResultRow) -> str:
    return "--" if describe_reranking(row) else "-"


def plot_roc(rows: Sequence[ResultRow], palette: Palette) -> Iterator[Plot]:
    """Yield a plot of the true-positive rates, if any row has them."""
    rows = [row for row in rows if FALSE_POSITIVE_RATES.keys() <= row.scores.keys()]
    if not rows:
        return
    chart = AxesWithLegend([format_row_label(row) for row in rows])
    legend_handles = []
    for row in rows:
        legend_handles += chart.axes.plot(
            [100 * row.scores[name] for name in FALSE_POSITIVE_RATES],
            linestyle=_get_line_style(row),
            markersize=4,
            **palette.get_style(row.model),
        )
    tick_labels = [f"{100 * rate:g}" for rate in FALSE_POSITIVE_RATES.values()]
    chart.axes.set_xticks(range(len(tick_labels)), tick_labels)
    chart.axes.set(xlabel="false-positive rate (%)", ylabel="true-positive rate (%)")
    caption = "The true pairs that one threshold accepts, against the false pairs that it lets in."
    yield Plot("roc", "Verification (ROC)", caption, chart.add_legend(legend_handles))


def plot_cost(rows: Sequence[ResultRow], palette: Palette) -> Iterator[Plot]:
    """Yield a plot of mAP against extraction time, if the rows have at least two distinct times."""
    rows = [row for row in rows if (row.ms_per_image or 0) > 0]
    if len({row.ms_per_image for row in rows}) < 2:
        return
    chart = AxesWithLegend([format_row_label(row) for row in rows])
    legend_handles = []
    for row in rows:
        style = palette.get_style(row.model)
        interval = row.intervals.get("mAP")
        if interval:
            times = [row.ms_per_image, row.ms_per_image]
            chart.axes.plot(times, interval, color=style["color"], linewidth=0.8, alpha=0.5)
        legend_handles += chart.axes.plot(
            row.ms_per_image,
            row.scores["mAP"],
            linestyle="",
            markersize=5,
            fillstyle="none" if describe_reranking(row) else "full",
            **style,
        )
    max_time = max(row.ms_per_image or 0 for row in rows)
    chart.axes.set(xlabel="ms per image", ylabel="mAP (%)", xlim=(0, 1.1 * max_time))
    figure = chart.add_legend(legend_handles)
    yield Plot("cost", "Accuracy against cost", "Bars are 95% intervals.", figure)


def plot_map_by_attribute(
    row: ResultRow,
    per_query_results: PerQueryResults,
    images: ImageTable,
    identity_codes: np.ndarray,
) -> Iterator[Plot]:
    """Yield bar charts of mAP by the query's camera, color and type, lowest first."""
    average_precision = per_query_results.get_average_precision(row.ap)
    identities = identity_codes[per_query_results.queries]
    columns = {"camera": images.cameras, "color": images.colors, "type": images.types}
    for attribute, column in columns.items():
        labels, image_codes = np.unique(column, return_inverse=True)
        codes = image_codes[per_query_results.queries]
        query_counts = np.bincount(codes[per_query_results.draws == 0], minlength=len(labels))
        has_labels = query_counts[labels != ""].any()
        if not has_labels or np.count_nonzero(query_counts) < 2 or query_counts.max() == 1:
            continue
        present_codes = np.unique(codes)
        sums = np.bincount(codes, average_precision)[present_codes]
        means = 100 * sums / np.bincount(codes)[present_codes]
        sorted_codes = present_codes[np.argsort(means, kind="stable")]
        groups = {
            labels[code] or f"no {attribute}": (codes == code, int(query_counts[code]))
            for code in sorted_codes[:MAX_BARS]
        }
        caption = (
            f"“{format_row_label(row)}” by the query's {attribute}, worst first, "
            "with the number of queries and 95% intervals."
        )
        group_count = len(sorted_codes)
        if group_count > MAX_BARS:
            caption += f" The best {group_count - MAX_BARS} of {group_count} are left out."
        unlabeled_count = query_counts[labels == ""].sum()
        if unlabeled_count:
            caption += f" {unlabeled_count} queries have no {attribute}."
        figure = _draw_map_bars(groups, average_precision, identities)
        yield Plot(f"by_{attribute}", f"mAP by {attribute}", caption, figure)


def _draw_map_bars(
    groups: Mapping[str, tuple[np.ndarray, int]],
    average_precision: np.ndarray,
    identities: np.ndarray,
) -> Figure:
    """Draw a bar for each group, which maps a label to (mask over the queries, query count)."""
    masks, query_counts = zip(*groups.values())
    labels = shorten_labels(list(groups), 22)
    figure, axes = create_row_axes(
        [f"{label} ({count})" for label, count in zip(labels, query_counts)]
    )
    means = [100 * average_precision[mask].mean() for mask in masks]
    bounds = 100 * np.array(
        [compute_confidence_interval(average_precision[mask], identities[mask]) for mask in masks]
    )
    axes.barh(range(len(means)), means, color=COLORS[4])
    axes.hlines(range(len(means)), bounds[:, 0], bounds[:, 1], color="black", linewidth=1)
    draw_row_values(axes, [f"{mean:.1f}" for mean in means])
    axes.set(xlabel="mAP (%)", xlim=(0, 100))
    return figure


def plot_correlation(correlation: Correlation) -> Iterator[Plot]:
    """Yield the correlation matrix over all images, and the paper's histogram of member pairs."""
    matrix = correlation.overall
    min_value = min(float(np.nanmin(matrix, initial=1)), 0.99)
    cell_texts = [[f"{value:.2f}" for value in values] for values in matrix]
    figure = _draw_heat_map(matrix, cell_texts, correlation.members, min_value)
    caption = "How alike the members order the gallery. It does not show which of them fuse best."
    yield Plot("correlation", "Rank correlation", caption, figure)

    figure, axes = create_axes()
    upper_triangle = np.triu_indices(len(correlation.members), 1)
    values_by_subset = {}
    for subset in CORRELATION_SUBSETS:
        values = getattr(correlation, subset)[upper_triangle]
        if np.isfinite(values).all():
            values_by_subset[subset] = values
    if values_by_subset:
        subsets, subset_values = zip(*values_by_subset.items())
        all_values = np.concatenate(subset_values)
        bins = np.linspace(all_values.min() - 0.01, min(all_values.max() + 0.01, 1.001), 13)
        axes.hist(subset_values, bins.tolist(), color=COLORS[: len(subsets)], label=subsets)
        axes.margins(y=0.2)
        axes.legend(loc="upper center", ncols=3)
    axes.yaxis.get_major_locator().set_params(integer=True)
    axes.set(xlabel="correlation", ylabel="pairs of members")
    caption = "Over all images, the true matches (positive) and the others (negative)."
    yield Plot("correlation_histogram", "Correlation of pairs of members", caption, figure)


def plot_confusion_matrices(row: ResultRow) -> Iterator[Plot]:
    """Yield a confusion matrix for each attribute that `row` scored."""
    for attribute, confusion in (row.confusion or {}).items():
        counts = np.array(confusion["counts"])
        fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        figure = _draw_heat_map(fractions, counts.astype(str).tolist(), confusion["classes"], 0)
        score_name = f"{attribute}_accuracy"
        interval = format_interval(row.intervals.get(score_name))
        caption = (
            f"Accuracy {row[score_name]:.1f}%, with a 95% interval of {interval}. Rows are the "
            f"true {attribute} and columns the predicted one. The shade is the share of its row."
        )
        yield Plot(f"confusion_{attribute}", f"Confusion of {attribute}", caption, figure)


def _draw_heat_map(
    matrix: np.ndarray, cell_texts: Sequence[Sequence[str]], names: Sequence[str], min_value: float
) -> Figure:
    """Draw a square `matrix` on a color scale from `min_value` to 1.

    If a name is long, the rows are numbered and the columns show only the numbers.
    """
    size = len(names)
    row_labels = shorten_labels(names, 24)
    column_style: dict[str, Any] = {"size": 8 if size < 15 else 6}
    if max(map(len, row_labels)) > _MAX_COLUMN_LABEL_LENGTH:
        column_labels = [str(number) for number in range(1, size + 1)]
        row_labels = [f"{number}: {label}" for number, label in zip(column_labels, row_labels)]
    else:
        column_labels = row_labels
        column_style |= {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    left = compute_label_margin(row_labels)
    right = 0.6
    bottom = 0.1 + 0.75 * compute_label_margin(column_labels)
    figure, axes = create_axes(max(2.6, 0.17 * size), left, bottom, right)
    mesh = axes.pcolormesh(matrix, cmap="Blues", vmin=min_value, vmax=1)
    if (FIGURE_WIDTH - left - right) / size >= _MIN_TEXT_CELL_WIDTH:
        for (y, x), value in np.ndenumerate(matrix):
            color = "white" if value > min_value + 0.55 * (1 - min_value) else "black"
            axes.text(x + 0.5, y + 0.5, cell_texts[y][x], ha="center", va="center", c=color, size=7)
    cell_centers = np.arange(size) + 0.5
    axes.set_xticks(cell_centers, column_labels, **column_style)
    axes.set_yticks(cell_centers, row_labels, size=8)
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    box = axes.get_position()
    colorbar = figure.colorbar(mesh, figure.add_axes((box.x1 + 0.015, box.y0, 0.02, box.height)))
    colorbar.solids.set_rasterized(False)
    colorbar.solids.set_edgecolor("face")
    colorbar.ax.tick_params(labelsize=7)
    return figure


def plot_greedy_selection(selection: Selection, uses_default_options: bool) -> Plot:
    """Plot each step's added member, its mAP and the cumulative extraction time.

    `uses_default_options` is whether the members were scored as `select` scores them.
    """
    steps = selection.steps
    # Without a final order, each step is labeled with the choices of the two folds.
    names = selection.order or [" / ".join(dict.fromkeys(step.added)) for step in steps]
    costs = selection.costs or [step.ms_per_image for step in steps]
    has_costs = all((cost or 0) > 0 for cost in costs)
    labels = [
        f"+ {label}" if index else label for index, label in enumerate(shorten_labels(names, 24))
    ]
    figure, axes = create_row_axes(labels, right=1.2 if has_costs else 0.55, row_height=0.4)
    scores = [step.scores["mAP"] for step in steps]
    axes.plot(scores, range(len(steps)), marker="o", markersize=4, color=COLORS[0])
    axes.margins(x=0.1)
    axes.locator_params(axis="x", nbins=4)
    cost_texts = [f", {cost:.3g} ms" if has_costs else "" for cost in costs]
    draw_row_values(axes, [f"{score:.1f}{text}" for score, text in zip(scores, cost_texts)])
    axes.set(xlabel=f"{SPLIT_DISPLAY_NAMES[selection.scored]} mAP (%)")

    caption = "Each step adds the member that helps most to those above it."
    if has_costs:
        caption += " The time per image is that of all members so far."
    caption += f" {_SELECTION_CAPTIONS[selection.on]}"
    selected_count = len(selection.selected)
    if selected_count:
        index = selected_count - 1
        axes.plot(scores[index], index, "o", markersize=10, color=COLORS[5], fillstyle="none")
        caption += " The ring marks the members to keep"
        if uses_default_options:
            caption += f", as “select --fusion {selection.fusion}” chooses"
        if selected_count == len(steps):
            caption += ": all of them."
        else:
            caption += f": the first {selected_count}."
    return Plot("greedy", "Which members to keep", caption, figure)


def list_network_directories(run: RunDirectory) -> list[RunDirectory]:
    """List the directories that contain the metrics.json files of `run`."""
    return run.networks or [run]


def read_curves(run: RunDirectory) -> dict[str, Curve]:
    """Read the curves in metrics.json, by key. After a resume, an iteration's last value is used."""
    curves: dict[str, Curve] = {}
    with suppress(OSError), run.metrics.open(errors="replace") as lines:
        for line in lines:
            with suppress(ValueError, KeyError, TypeError):  # A killed process can truncate a line.
                record = json.loads(line)
                for key in record:
                    if key.endswith(tuple(_TRAINING_PLOTS)) and math.isfinite(record[key]):
                        curves.setdefault(key, {})[int(record["iteration"])] = record[key]
    return curves


def plot_training_curves(
    groups: Mapping[str, Sequence[RunDirectory]], palette: Palette, caption: str
) -> Iterator[Plot]:
    """Yield the loss and validation plots, with a color per group and a curve per network."""
    all_curves = [
        (group_name, key, curve)
        for group_name, networks in groups.items()
        for network in networks
        for key, curve in read_curves(network).items()
    ]
    for key_suffix, (plot_name, title) in _TRAINING_PLOTS.items():
        curves_by_group: dict[str, list[Curve]] = {}
        for group_name, key, curve in all_curves:
            if key.endswith(key_suffix):
                curves_by_group.setdefault(group_name, []).append(curve)
        if not curves_by_group:
            continue
        chart = AxesWithLegend(list(curves_by_group))
        legend_handles = []
        for group_name, curves in curves_by_group.items():
            for curve in curves:
                # Subsample from the end, so that the last iteration is always included.
                stride = len(curve) // MAX_CURVE_POINTS + 1
                points = sorted(curve.items())[::-stride]
                (line,) = chart.axes.plot(
                    *zip(*points),
                    linewidth=1,
                    markersize=3,
                    markevery=len(points) // 8 + 1,
                    **palette.get_style(group_name),
                )
            legend_handles.append(line)
        chart.axes.set(xlabel="iteration", ylabel="loss" if plot_name == "loss" else "mAP (%)")
        yield Plot(plot_name, title, caption, chart.add_legend(legend_handles))


def plot_run_comparison(entries: Sequence[LeaderboardEntry], palette: Palette) -> Iterator[Plot]:
    """Yield the plots that compare `entries`, which are on the same queries and best first."""
    for score_name in ("mAP", "Rank-1"):
        scored_entries = [entry for entry in entries if score_name in entry.row.scores]
        if scored_entries:
            yield _plot_seed_scores(scored_entries, score_name, palette)
    cmc_rows = [entry.row for entry in entries if entry.cmc is not None]
    if cmc_rows:
        yield plot_cmc(cmc_rows, [entry.cmc for entry in entries if entry.cmc is not None], palette)
    rows = [entry.row for entry in entries]
    yield from plot_roc(rows, palette)
    yield from plot_cost(rows, palette)
    networks_by_name = {}
    for entry in entries:
        networks = [network for run in entry.runs for network in list_network_directories(run)]
        networks_by_name[entry.row.model] = networks
    yield from plot_training_curves(
        networks_by_name, palette, "One line for each seed and network."
    )


def _plot_seed_scores(
    entries: Sequence[LeaderboardEntry], score_name: str, palette: Palette
) -> Plot:
    """Plot a row for each entry, with its score for each seed, their mean and its interval."""
    labels = shorten_labels([format_row_label(entry.row) for entry in entries], 28)
    figure, axes = create_row_axes(labels, right=0.95, row_height=0.45)
    value_texts = []
    for y, entry in enumerate(entries):
        color = palette.get_style(entry.row.model)["color"]
        interval = entry.row.intervals.get(score_name)
        if interval:
            axes.plot(interval, [y, y], color=color, linewidth=8, alpha=0.2, solid_capstyle="butt")
        seed_scores = entry.get_seed_scores(score_name)
        axes.plot(seed_scores, [y] * len(seed_scores), "o", color=color, markersize=4)
        mean = entry.row.scores[score_name]
        axes.plot(mean, y, "|", color="black", markersize=13)
        text = f"{mean:.1f}"
        if entry.seed_entries:
            text += f" ± {entry.seed_std[score_name]:.1f}"
        value_texts.append(text)
    draw_row_values(axes, value_texts)
    axes.locator_params(axis="x", nbins=4)
    axes.set(xlabel=f"{score_name} (%)")
    caption = (
        "A dot for each seed, and a stroke at their mean. The band is the 95% interval over "
        "vehicles, and ± is the standard deviation over seeds."
    )
    return Plot(f"settings_{score_name}", f"{score_name} of each setting", caption, figure)
