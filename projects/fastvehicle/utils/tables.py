"""Read and write delimited text, tolerating common separators, blank rows, titles and letter case."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fastvehicle.utils.errors import FileError
from fastvehicle.utils.io import PathLike, read_text

SEPARATORS = ",;\t|"
_QUOTES = "\"'"
# In a file without a header, spaces also separate fields, and quotes have no meaning.
FIELD_GAP = f"[{_QUOTES}]?[ {SEPARATORS}]+[{_QUOTES}]?"
_PADDING = f" {SEPARATORS}{_QUOTES}"
_TO_SPACES = str.maketrans(dict.fromkeys(_PADDING, " "))
_TO_SPACES_WITH_DECIMAL_COMMA = {**_TO_SPACES, ord(","): "."}
_LINE = re.compile("^.*$", re.MULTILINE)
# How spreadsheets and data frames write a missing value, in lower case.
MISSING_VALUES = frozenset(("", "n/a", "#n/a", "na", "nan", "nat", "none", "null"))
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_FORMULA_IN_SEGMENT = re.compile(f"(^|[;,] *)(?=[{re.escape(''.join(_FORMULA_PREFIXES))}].)")
MAX_TITLE_LINES = 30
MAX_ROWS = 20_000_000
# Maps a column's canonical name to its alternative header names.
ColumnAliases = Mapping[str, Collection[str]]


@dataclass(frozen=True)
class Table:
    """The recognized columns of a file, and each row's line number for error messages."""

    columns: dict[str, list[str]]
    lines: list[int]

    def get_column(self, name: str) -> list[str]:
        """Return the cells of the column `name`, or empty strings if the file has no such column."""
        return self.columns.get(name) or [""] * len(self.lines)


def _normalize_header(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def _build_header_lookup(aliases: ColumnAliases) -> dict[str, str]:
    """Map each normalized name and alias to the canonical name of its column."""
    return {
        _normalize_header(alias): name
        for name, column_aliases in aliases.items()
        for alias in (name, *column_aliases)
    }


def _iterate_records(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the last line number and the stripped cells of each record."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        yield reader.line_num, [cell.strip() for cell in cells]


def _is_path(cell: str) -> bool:
    """Return whether `cell` looks like a file name, the only cell after which a row may end."""
    return re.fullmatch(r"[^,;\t|\n]*\.\w{3,4}", cell) is not None


def _find_header(
    path: PathLike, text: str, header_lookup: Mapping[str, str], required: Collection[str]
) -> tuple[str, int, list[str]]:
    """Return the separator, line number and cells of the header with the most recognized columns."""
    leading_text = "".join(itertools.islice(io.StringIO(text), MAX_TITLE_LINES))
    candidates = []
    for separator_index, separator in enumerate(SEPARATORS):
        for line_number, cells in _iterate_records(leading_text, separator):
            column_names = {header_lookup.get(_normalize_header(cell)) for cell in cells} - {None}
            if column_names.issuperset(required):
                candidates.append((-len(column_names), line_number, separator_index, cells))
    if not candidates:
        raise FileError(
            f"{path} has no header row that names {' and '.join(map(repr, required))}. "
            "Add one, with commas, semicolons or tabs between the columns, and no open quote above it."
        )
    _, line_number, separator_index, cells = min(candidates)
    return SEPARATORS[separator_index], line_number, cells


def _find_column_indices(
    path: PathLike, header: list[str], header_lookup: Mapping[str, str]
) -> dict[str, int]:
    """Map the canonical name of each column in `header` to its index. It overrides an alias."""
    normalized = [_normalize_header(cell) for cell in header]
    column_indices = {}
    for name in dict.fromkeys(header_lookup.values()):
        matches = [i for i, cell in enumerate(normalized) if cell == _normalize_header(name)]
        if not matches:
            matches = [i for i, cell in enumerate(normalized) if header_lookup.get(cell) == name]
        if len(matches) > 1:
            conflicts = " and ".join(repr(header[index]) for index in matches)
            raise FileError(f"{path}: columns {conflicts} could both be {name!r}. Rename one.")
        if matches:
            column_indices[name] = matches[0]
    return column_indices


def read_table(path: PathLike, aliases: ColumnAliases, required: Collection[str]) -> Table:
    """Read the columns in `aliases`, each under its canonical name or an alias.

    The header is a line within the first MAX_TITLE_LINES that names every `required` column.
    """
    text = read_text(path)
    if text.count("\n") > MAX_ROWS:
        raise FileError(f"{path} has more than {MAX_ROWS:,} rows, which is the limit.")
    header_lookup = _build_header_lookup(aliases)
    try:
        separator, header_line_number, header = _find_header(path, text, header_lookup, required)
        column_indices = _find_column_indices(path, header, header_lookup)
        column_count = max(index for index, cell in enumerate(header) if cell) + 1
        table = Table({name: [] for name in column_indices}, [])
        for line_number, cells in _iterate_records(text, separator):
            if line_number <= header_line_number or not any(cells) or cells == header:
                continue
            is_note = len(cells) == 1 < column_count and not _is_path(cells[0])
            if is_note or any(cells[len(header) :]):
                raise FileError(
                    f"{path}, line {line_number}: {len(cells)} cell(s) under a header of "
                    f"{column_count}. Quote values that contain {separator!r}, and remove notes "
                    "below the table."
                )
            cells += [""] * (column_count - len(cells))
            for name, column_index in column_indices.items():
                cell = cells[column_index]
                if "\n" in cell:
                    raise FileError(
                        f"{path}, line {line_number}: {name} spans lines. Close its quotes."
                    )
                # Only a file system distinguishes composed from decomposed Unicode characters.
                if name != "path":
                    cell = unicodedata.normalize("NFC", cell)
                table.columns[name].append(cell)
            table.lines.append(line_number)
    except csv.Error as error:
        raise FileError(f"{path} is not a readable table ({error}). Check its quotes.") from None
    if not table.lines:
        raise FileError(f"{path} has a header but no rows.")
    return table


def format_edited_table(
    path: PathLike,
    aliases: ColumnAliases,
    columns: Sequence[str],
    removed_indices: Iterable[int],
    new_rows: Iterable[Sequence[str]],
) -> str:
    """Return the table at `path` as text, without `removed_indices` and with `new_rows` appended.

    `new_rows` hold the values of `columns`, and are written in the file's column order and with its
    separator. The other rows and columns are unchanged.
    """
    text = read_text(path)
    header_lookup = _build_header_lookup(aliases)
    line_numbers = read_table(path, aliases, columns).lines
    separator, _, header = _find_header(path, text, header_lookup, columns)
    indices_by_name = _find_column_indices(path, header, header_lookup)
    column_indices = [indices_by_name[name] for name in columns]
    removed_lines = {line_numbers[index] for index in removed_indices}
    records = _iterate_records(text, separator)
    rows = [cells for line_number, cells in records if line_number not in removed_lines]
    for row in new_rows:
        cells_by_index = dict(zip(column_indices, row))
        rows.append([cells_by_index.get(index, "") for index in range(len(header))])
    return format_csv_rows(rows, separator)


def iterate_lines(text: str, offset: int = 0) -> Iterator[tuple[int, str]]:
    """Yield the 1-based number and the text of each non-empty line, from the line at `offset`."""
    first_line_number = text.count("\n", 0, offset) + 1
    for line_number, regex_match in enumerate(_LINE.finditer(text, offset), first_line_number):
        line = regex_match[0]
        if line:
            yield line_number, line


def normalize_separators(line: str, decimal_comma: bool = False) -> str:
    """Replace separators and quotes by spaces. With `decimal_comma`, a comma becomes a point."""
    return line.translate(_TO_SPACES_WITH_DECIMAL_COMMA if decimal_comma else _TO_SPACES)


def split_fields(line: str, decimal_comma: bool = False) -> list[str]:
    """Split a line of a file without a header at whitespace, separators and quotes."""
    return normalize_separators(line, decimal_comma).split()


def build_line_error(path: PathLike, line_number: int, line: str, hint: str) -> FileError:
    """Build the error for a line that cannot be parsed. `hint` describes the expected format."""
    return FileError(f"{path}, line {line_number}: cannot read {line[:60]!r}. {hint}.")


def read_list(path: PathLike, row_pattern: str, example: str) -> list[list[str]]:
    """Read a file without a header, and return one column for each group in `row_pattern`.

    Blank lines are skipped, and so are titles above the first row. Errors show the row `example`.
    """
    text = read_text(path)
    padding = f"[{_PADDING}]*"
    pattern = re.compile(f"^{padding}{row_pattern}{padding}$", re.MULTILINE | re.IGNORECASE)
    # Splitting yields one flat list, which is far cheaper than a tuple for each row.
    pieces = pattern.split(text)
    stride = pattern.groups + 1
    title, *gaps = pieces[::stride]
    invalid_lines = {line for line in title.split("\n") if re.match(rf"{padding}\d+(\W|$)", line)}
    invalid_lines |= {line for line in "".join(set(gaps)).split("\n") if line.strip(_PADDING)}
    if invalid_lines:
        line_number, line = next(row for row in iterate_lines(text) if row[1] in invalid_lines)
        raise build_line_error(path, line_number, line, f"Expected {example!r}")
    if not gaps:
        raise FileError(f"{path} has no rows like {example!r}.")
    return [pieces[group::stride] for group in range(1, stride)]


def escape_formula(cell: str, prefix: str = "'", in_segments: bool = False) -> str:
    """Insert `prefix` before text that a spreadsheet would evaluate as a formula.

    With `in_segments`, also escape after each comma and semicolon, where a spreadsheet in another
    locale may split the cell, but leave a sign that ends the cell, such as the placeholder "-".
    """
    if in_segments:
        return _FORMULA_IN_SEGMENT.sub(lambda regex_match: regex_match[1] + prefix, cell)
    return prefix + cell if cell.startswith(_FORMULA_PREFIXES) else cell


def format_csv_rows(rows: Iterable[Iterable[object]], separator: str = ",") -> str:
    """Return `rows` as CSV text, with `separator` between cells."""
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(rows)
    return text.getvalue()
