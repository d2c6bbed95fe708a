"""The style, axes layout, labels and colors common to all figures."""

import io
import math
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fastvehicle.utils.logging import escape_control_characters

# Okabe and Ito's colorblind-safe palette, followed by six of Paul Tol's colors.
COLORS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"),
    *("#332288", "#999933", "#882255", "#44aa99", "#aa4499", "#7f7f7f"),
)
MARKERS = "osD^v"
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A name with dollar signs is not a formula.
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
# All lengths are in inches. The line height and character width are those of a tick label.
FIGURE_WIDTH = 4.8
LINE_HEIGHT = 0.19
CHARACTER_WIDTH = 0.068


@dataclass(frozen=True)
class Plot:
    """A figure, with its file name and the title and caption that the page shows."""

    name: str
    title: str
    caption: str
    figure: Figure

    def render(self, file_format: str) -> bytes:
        """Render the figure in `file_format`, such as "svg"."""
        buffer = io.BytesIO()
        with matplotlib.rc_context(STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # A browser has fallback fonts.
            self.figure.savefig(buffer, format=file_format, transparent=True)
        return buffer.getvalue()


class Palette:
    """Assigns each name the same color and marker in every figure of a page."""

    def __init__(self) -> None:
        self._index_by_name: dict[str, int] = {}

    def get_style(self, name: str) -> dict[str, Any]:
        """Return the `color` and `marker` of `name`, as matplotlib keyword arguments."""
        index = self._index_by_name.setdefault(name, len(self._index_by_name))
        return {"color": COLORS[index % len(COLORS)], "marker": MARKERS[index % len(MARKERS)]}


class AxesWithLegend:
    """Axes above a legend of `names`, so that the legend neither covers curves nor is clipped."""

    def __init__(self, names: Sequence[str]) -> None:
        self._labels = shorten_labels(names, 60)
        column_width = compute_label_margin(self._labels) + 0.35
        self._column_count = max(min(int(FIGURE_WIDTH / column_width), 4), 1)
        line_count = math.ceil(len(names) / self._column_count)
        self.figure, self.axes = create_axes(bottom=0.58 + 0.17 * line_count)

    def add_legend(self, handles: Sequence[Artist]) -> Figure:
        """Add the legend, with one handle for each name, and return the figure."""
        # matplotlib omits a label that begins with "_", so the texts are set afterwards.
        placeholders = ["name"] * len(handles)
        legend = self.figure.legend(
            handles,
            placeholders,
            fontsize=8,
            loc="lower center",
            ncols=self._column_count,
            borderaxespad=0,
        )
        for text, label in zip(legend.get_texts(), self._labels):
            text.set_text(label)
        return self.figure


def shorten_labels(names: Sequence[str], max_length: int = 30) -> list[str]:
    """Shorten `names` to about `max_length` characters, keeping them distinct.

    The words common to all long names are elided first, then the middle of each name. Labels that
    are then equal get a number.
    """
    names = [" ".join(escape_control_characters(name).split()) for name in names]
    words_by_name = {
        name: re.findall(r"[^\W_]+[\W_]*|[\W_]+", name) for name in names if len(name) > max_length
    }
    long_name_count = len(words_by_name)
    word_counts = Counter(word for words in words_by_name.values() for word in set(words))
    labels = []
    for name in names:
        label = name
        if long_name_count > 1 and name in words_by_name:
            words = [
                word if word_counts[word] < long_name_count else "…" for word in words_by_name[name]
            ]
            label = re.sub("…+", "…", "".join(words))
        if len(label) > max_length:
            label = f"{label[: max_length // 2]}…{label[-max_length // 2 :]}"
        labels.append(label)
    return [
        f"{label} #{number}" if labels.count(label) > 1 else label
        for number, label in enumerate(labels, 1)
    ]


def compute_label_margin(labels: Sequence[str]) -> float:
    """Return the margin in inches that `labels` require beside an axis."""
    return 0.2 + CHARACTER_WIDTH * max(map(len, labels))


def create_axes(
    height: float = 2.6, left: float = 0.62, bottom: float = 0.48, right: float = 0.15
) -> tuple[Figure, Axes]:
    """Create axes with fixed margins in inches. Automatic layout would draw every figure twice."""
    figure_height = bottom + height + 0.1
    figure = Figure((FIGURE_WIDTH, figure_height))
    bounds = (
        left / FIGURE_WIDTH,
        bottom / figure_height,
        1 - (left + right) / FIGURE_WIDTH,
        height / figure_height,
    )
    return figure, figure.add_axes(bounds)


def create_row_axes(
    labels: Sequence[str], right: float = 0.55, row_height: float = 0.3
) -> tuple[Figure, Axes]:
    """Create axes with one row per label, top down, and a `right` margin for `draw_row_values`."""
    if len(labels) >= 10:
        row_height = LINE_HEIGHT
    height = max(len(labels) * row_height, 0.9)
    figure, axes = create_axes(height, compute_label_margin(labels), right=right)
    axes.set_yticks(range(len(labels)), labels, size=8)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    return figure, axes


def draw_row_values(axes: Axes, values: Sequence[str]) -> None:
    """Draw each row's value to the right of the axes."""
    for index, value in enumerate(values):
        axes.text(1.02, index, value, transform=axes.get_yaxis_transform(), va="center", size=8)
