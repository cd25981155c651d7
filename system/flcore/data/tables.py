"""Tables as people save them: CSV with any common separator, xlsx and Parquet, read as cells of text."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from flcore.data.cells import SEPARATORS, column_key
from flcore.data.reading import read_text, reading
from flcore.errors import UsageError
from flcore.names import unknown_name

TABLE_PATTERNS = ("*.csv", "*.tsv", "*.xlsx", "*.parquet")
ROWS_INSPECTED = 100
LONGEST_CELL = 2**31 - 1
TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)


class Row(NamedTuple):
    number: int
    """As an editor or a spreadsheet shows it."""
    cells: list[str]


@dataclass(frozen=True)
class Sheet:
    path: Path
    rows: list[Row]
    """Without the empty ones."""
    separator: str = ""

    def fault(self, row: Row, cause: str) -> UsageError:
        return UsageError(f"{self.path}, row {row.number}: {cause}")

    def check_width(self, rows: Sequence[Row], used: int) -> None:
        """All rows must be equally wide, with nothing past the first `used` cells."""
        usual = max(used, Counter(len(row.cells) for row in rows).most_common(1)[0][0])
        for row in rows:
            if len(row.cells) != usual or any(row.cells[used:]):
                expected = used if any(row.cells[used:]) else usual
                raise self.fault(
                    row,
                    f"it has {len(row.cells)} cells where {expected} are expected. "
                    "Complete or remove the row, and quote any text that holds a separator.",
                )


def read_sheet(path: Path) -> Sheet:
    suffix, separator = path.suffix.lower(), ""
    with reading(path):
        if suffix == ".xlsx":
            records = _workbook_records(path)
        elif suffix == ".parquet":
            records = _parquet_records(path)
        else:
            separator, records = _delimited_records(path)
        rows = [Row(number, [_cell(value) for value in values]) for number, values in records]
    rows = [
        row for row in rows if any(row.cells) and not (row.cells[0].startswith("```") and len(row.cells) == 1)
    ]
    if not rows:
        raise UsageError(f"{path} is empty. Export it again.")
    return Sheet(path, rows, separator)


def _cell(value: Any) -> str:
    return "" if value is None else str(value).strip()


Records = Iterator[tuple[int, Sequence[Any]]]


def _workbook_records(path: Path) -> Records:
    from openpyxl import load_workbook

    with closing(load_workbook(path, read_only=True, data_only=True)) as workbook:
        for sheet in workbook.worksheets:
            # Some writers record a wrong extent, which would cut the sheet short.
            sheet.reset_dimensions()
        visible = (list(sheet.values) for sheet in workbook.worksheets if sheet.sheet_state == "visible")
        rows = max(visible, key=len)
    width = max(map(len, rows), default=0)
    return enumerate(([*row, *[None] * (width - len(row))] for row in rows), start=1)


def _parquet_records(path: Path) -> Records:
    from pyarrow import parquet

    table = parquet.read_table(path)
    yield 0, table.column_names
    yield from enumerate(zip(*(column.to_pylist() for column in table.columns), strict=True), start=1)


def _delimited_records(path: Path) -> tuple[str, Records]:
    text = read_text(path)
    csv.field_size_limit(LONGEST_CELL)

    def records(separator: str, **dialect: Any) -> Records:
        lines = (line.group() for line in re.finditer(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text))
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, **dialect)
        number = 1
        try:
            for cells in reader:
                yield number, cells
                number = reader.line_num + 1
        except csv.Error as error:
            raise UsageError(
                f"{path}, row {number}: its quotes do not pair up ({error}). "
                "Double any quote inside a quoted text."
            ) from error

    def rows_that_agree(separator: str) -> int:
        widths = Counter(
            len(cells) for _, cells in islice(records(separator), ROWS_INSPECTED) if len(cells) > 1
        )
        return max(widths.values(), default=0)

    separator = max(SEPARATORS, key=rows_that_agree)
    if separator != "\t":
        return separator, records(separator, strict=True)
    # Spreadsheets quote tab-separated cells; most other programs treat a quote as an ordinary character.
    with suppress(UsageError):
        return separator, iter(list(records(separator, strict=True)))
    return separator, records(separator, quoting=csv.QUOTE_NONE)


@dataclass(frozen=True)
class Table:
    """Named columns, from one file or from several with the same columns."""

    names: list[str]
    columns: list[Sequence[str]]
    places: list[tuple[Path, int]]
    """Each row's file and number."""
    separator: str

    def find(self, name: str) -> int:
        keys = [column_key(each) for each in self.names]
        if column_key(name) not in keys:
            raise UsageError(f"{self.places[0][0]}: {unknown_name('column', name, self.names)}")
        return keys.index(column_key(name))

    def __getitem__(self, name: str) -> Sequence[str]:
        return self.columns[self.find(name)]

    def fault(self, row: int, column: str, cause: str) -> UsageError:
        path, number = self.places[row]
        return UsageError(f"{path}, row {number}, column {column!r}: {cause}")


def read_table(paths: Sequence[Path], known_column: str | None) -> Table:
    """The header is the row that names `known_column`. With None, columns are called 1, 2, and so on."""
    first, *others = (_table(read_sheet(path), known_column) for path in paths)
    for other in others:
        if odd := set(map(column_key, first.names)) ^ set(map(column_key, other.names)):
            raise UsageError(
                f"{first.places[0][0]} and {other.places[0][0]} differ in the columns "
                f"{', '.join(sorted(odd))}. Give them the same columns, or give --raw one file."
            )
    columns: list[Sequence[str]] = [
        [cell for table in (first, *others) for cell in table[name]] for name in first.names
    ]
    return Table(
        first.names, columns, [place for table in (first, *others) for place in table.places], first.separator
    )


def _table(sheet: Sheet, known_column: str | None) -> Table:
    if known_column is None:
        names, rows = [str(place + 1) for place in range(len(sheet.rows[0].cells))], sheet.rows
    else:
        names, rows = _header_and_rows(sheet, known_column)
    named = [place for place, name in enumerate(names) if name]
    sheet.check_width(rows, named[-1] + 1)
    for place, cell in enumerate(rows[-1].cells):
        if TOTAL.fullmatch(cell) and sum(row.cells[place] == cell for row in rows) == 1:
            raise sheet.fault(rows[-1], f"{cell!r} looks like a row of totals, not a sample. Remove it.")
    columns = list(zip(*(row.cells for row in rows), strict=True))
    places = [(sheet.path, row.number) for row in rows]
    return Table(
        [names[place] for place in named], [columns[place] for place in named], places, sheet.separator
    )


def _header_and_rows(sheet: Sheet, known_column: str) -> tuple[list[str], list[Row]]:
    top = sheet.rows[:ROWS_INSPECTED]
    naming = [row for row in top if column_key(known_column) in map(column_key, row.cells)]
    # A title or an export note may name the column too, but it fills fewer cells.
    header = max(naming or top, key=lambda row: sum(map(bool, row.cells)))
    names = [name for name in header.cells if name]
    # In a file without a header, a column's number is easily found among the values.
    numbered = names in ([str(first + place) for place in range(len(names))] for first in (0, 1))
    if known_column.isdecimal() and not numbered and (len(naming) > 1 or header != top[0]):
        raise UsageError(f"{sheet.path}: to choose column {known_column} by its number, give --no-header.")
    if not naming:
        raise UsageError(
            f"{sheet.path}: {unknown_name('column', known_column, [name[:40] for name in names])} "
            "For a file without a header, give --no-header and column numbers."
        )
    name, count = Counter(map(column_key, names)).most_common(1)[0]
    if count > 1:
        raise sheet.fault(header, f"{count} columns are called {name!r}. Rename them.")
    # Files that were joined end to end repeat the header.
    rows = [row for row in sheet.rows if row.number > header.number and row.cells != header.cells]
    if not rows:
        raise UsageError(f"{sheet.path} has a header but no rows below it. Export it again.")
    return header.cells, rows
