"""Messages, tables and progress bars. User input is never interpreted as markup or escape codes."""

import logging
import re
import time
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.table import Table
from rich.text import Text

ProgressCallback = Callable[..., None]
PROGRESS_LOG_INTERVAL_SECONDS = 30
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_stderr_console = Console(stderr=True, markup=False, highlight=False, emoji=False)

# Messages for the user. They go to stderr, which keeps stdout for results.
logger = logging.getLogger("fastvehicle")
# Training records. All of them reach log.txt, and `logger` shows those from its level up.
training_logger = logging.getLogger("fastvehicle.training")


def escape_control_characters(text: object) -> str:
    """Return `str(text)` with control characters escaped, so that a terminal interprets none."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], str(text))


class _ConsoleHandler(logging.Handler):
    """Prints records on stderr through rich, above any progress bar and without wrapping paths."""

    def emit(self, record: logging.LogRecord) -> None:
        # A user's script may send fast-reid's log, which has these records too, to the terminal.
        handler_types = map(type, logging.getLogger("fastreid").handlers)
        if record.name != training_logger.name or logging.StreamHandler not in handler_types:
            _stderr_console.print(escape_control_characters(self.format(record)), soft_wrap=True)


class _FastReidHandler(logging.Handler):
    """Copies records to fast-reid's log, which `fastvehicle train` writes to log.txt."""

    def emit(self, record: logging.LogRecord) -> None:
        logging.getLogger("fastreid").info(escape_control_characters(record.getMessage()))


class _ParentHandler(logging.Handler):
    """Passes a training record to `logger`, if that logger's level allows it."""

    def emit(self, record: logging.LogRecord) -> None:
        if logger.isEnabledFor(record.levelno):
            logger.handle(record)


def _configure_loggers() -> None:
    """Set the defaults, except where the caller has configured the logger already."""
    training_logger.setLevel(logging.DEBUG)
    training_logger.addHandler(_FastReidHandler())
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.handlers:
        logger.addHandler(_ConsoleHandler())
        logger.propagate = False
    # Propagation ignores the parent's level, so that level is applied here.
    training_logger.propagate = False
    training_logger.addHandler(_ParentHandler())


_configure_loggers()


def print_table(
    title: str,
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    notes: Iterable[str] = (),
    left_columns: Container[int] = (0,),
    bold_cells: Container[tuple[int, int]] = (),
) -> None:
    """Print a table on stdout at its full width, so that no value is truncated.

    `left_columns` are the indices of left-aligned columns. `bold_cells` are (row, column) indices.
    """
    table = Table(box=None, header_style="bold", pad_edge=False)
    for column_index, name in enumerate(header):
        table.add_column(
            Text(escape_control_characters(name)),
            justify="left" if column_index in left_columns else "right",
        )
    for row_index, row in enumerate(rows):
        cells = []
        for column_index, value in enumerate(row):
            style = "bold" if (row_index, column_index) in bold_cells else ""
            cells.append(Text(escape_control_characters(value), style))
        table.add_row(*cells)
    console = Console(width=10_000, markup=False, highlight=False, emoji=False)
    console.print(escape_control_characters(title), style="bold")
    console.print(table)
    for note in notes:
        console.print(escape_control_characters(note), style="dim")
    console.print()


@contextmanager
def track_progress(
    title: str, total: int, initial_count: int = 0, show: bool = True
) -> Iterator[ProgressCallback]:
    """Yield the callback `advance(steps=1, note="")`.

    If stderr is a terminal, show a progress bar. Otherwise log a line every
    PROGRESS_LOG_INTERVAL_SECONDS.
    """
    if show and _stderr_console.is_terminal:
        from rich import progress

        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=20),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            progress.TextColumn("{task.fields[note]}", markup=False),
        )
        with progress.Progress(*columns, console=_stderr_console, refresh_per_second=2) as bar:
            description = escape_control_characters(title)
            task = bar.add_task(description, total=total, completed=initial_count, note="")
            yield lambda steps=1, note="": bar.update(task, advance=steps, note=note)
        return

    completed_count = initial_count
    start_time = time.monotonic()
    last_log_time = start_time

    def advance(steps: int = 1, note: str = "") -> None:
        nonlocal completed_count, last_log_time
        completed_count += steps
        now = time.monotonic()
        if show and now - last_log_time > PROGRESS_LOG_INTERVAL_SECONDS:
            last_log_time = now
            elapsed = now - start_time
            seconds = elapsed * (total - completed_count) / (completed_count - initial_count)
            remaining = timedelta(seconds=round(seconds))
            logger.info(f"{title}: {completed_count}/{total}, {remaining} left  {note}".rstrip())

    yield advance
