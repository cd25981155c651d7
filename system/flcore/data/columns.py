"""What a table's columns mean: numbers, categories, labels, or nothing that a model can use."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from flcore.data.cells import MISSING, NO_NUMBER, category_key, column_key, number_text, spelling
from flcore.data.samples import Say, first_few
from flcore.data.tables import Table
from flcore.errors import UsageError

MOST_CATEGORIES = 100
MOSTLY = 0.8
"""A column with this share of numbers is numeric, and its other cells are mistakes."""

MOST_LETTERS_FOLDED = 10
"""More classes than this, of one letter each, are an alphabet: `a` and `A` are then two."""

Column = tuple[np.ndarray, dict[str, Any]]
"""Numbers or category codes, with a description as in `Samples.features`."""

_DATE = re.compile(
    r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3(\d\d){1,2}"
    r"|(\d\d?\.?[- ][^\W\d]{3,9}\.?|[^\W\d]{3,9}\.? \d\d?,?)[- ](\d\d){1,2})([T ]\d\d?:.*)?"
)
_CALLED_ID = re.compile(r"(?i:(^|[\W_])(id|mrn))$|[a-z](Id|ID)$")
_CALLED_PERSON = re.compile(r"(patient|subject|person|participant|user|customer)(id|no|nr|number)?\.?|mrn")
_FEWEST_PEOPLE = 10
_CALLED_NUMBER = re.compile(r"(?i:(^|[\W_])(index|no|nr|number)\.?)$|^__index_level")


def decimal_mark(table: Table, columns: Iterable[str]) -> str:
    """The mark that the table's numbers show it to use. `1,234` alone shows nothing, and is refused."""
    shown: set[str] = set()
    doubt: UsageError | None = None
    # Outside semicolon files, a point is in doubt only once some column has shown a decimal comma.
    is_suspect = {name: table.separator == ";" or "," in "".join(table[name]) for name in columns}
    for name in sorted(is_suspect, key=lambda name: not is_suspect[name]):
        if not is_suspect[name] and "," not in shown:
            break
        cells = table[name]
        filled = [cell for cell in dict.fromkeys(cells) if cell.casefold() not in NO_NUMBER]
        fitting = [[mark for mark in ".," if number_text(cell, mark)] for cell in filled]
        if sum(map(bool, fitting)) < MOSTLY * len(filled):
            continue
        own = {marks[0] for marks in fitting if len(marks) == 1}
        shown |= own
        open_cells = (
            cell for cell, marks in zip(filled, fitting, strict=True) if marks and {*cell} & {*".,"}
        )
        if not (own or doubt) and (cell := next(open_cells, None)):
            cause = f"{cell!r} could be a fraction or thousands. Say which with --decimal . or --decimal ,"
            doubt = table.fault(cells.index(cell), name, cause)
    if doubt and len(shown) != 1:
        raise doubt
    return "," if shown == {","} else "."


def _own_mark(cells: Sequence[str], usual: str) -> str:
    """Columns that were put together from several systems may differ in their decimal marks."""
    filled, other = (
        {cell for cell in set(cells) if cell.casefold() not in NO_NUMBER},
        "," if usual == "." else ".",
    )
    return other if _all_numbers(filled, other) and not _all_numbers(filled, usual) else usual


def _distinct(cells: Sequence[str]) -> tuple[list[str], np.ndarray]:
    codes: dict[str, int] = {}
    inverse = np.fromiter((codes.setdefault(cell, len(codes)) for cell in cells), np.int64, len(cells))
    return list(codes), inverse


def numbers(table: Table, name: str, decimal: str) -> np.ndarray | None:
    """The column's numbers with NaN for gaps, or None if it is not a column of numbers."""
    values, inverse = _distinct(table[name])
    parsed = np.array([number_text(value, decimal) or "nan" for value in values], np.float64)
    known = np.isfinite(parsed)[inverse]
    wrong = ~known & np.array([value.casefold() not in NO_NUMBER for value in values])[inverse]
    if not wrong.any():
        return parsed[inverse]
    if wrong.sum() > max(1, (1 - MOSTLY) * (known | wrong).sum()) or known.sum() <= wrong.sum():
        return None
    row = int(wrong.argmax())
    raise table.fault(
        row,
        name,
        f"{table[name][row]!r} is not a finite number, as most of the column is. "
        "Correct or empty the cell, or name the column with --categorical or --ignore.",
    )


def _all_numbers(cells: Iterable[str], decimal: str) -> bool:
    return all(number_text(cell, decimal) for cell in set(cells))


def categories(
    table: Table, name: str, decimal: str | None, say: Say, keep_case: bool = False
) -> tuple[np.ndarray, list[str]]:
    """Codes and their sorted names. Spellings that differ only in case, spacing or `.0` are one value.

    Without a decimal mark, numbers are words: `007` and `7` are two values.
    """
    values, inverse = _distinct(table[name])
    mark = decimal if decimal and _all_numbers(values, decimal) else None
    keys: list[Any] = values if keep_case else [category_key(value, mark) for value in values]
    spelt = [re.sub(r"\.0*$", "", f"{key:f}") for key in keys] if mark else list(map(spelling, values))
    names: dict[Any, str] = {}
    for commonest in np.argsort(-np.bincount(inverse), kind="stable"):
        names.setdefault(keys[commonest], spelt[commonest])
    if merged := [
        f"{value!r} as {names[key]!r}" for key, value in zip(keys, spelt, strict=True) if value != names[key]
    ]:
        say(f"Column {name!r}: read {first_few(merged, 3)}.")
    code = {key: place for place, key in enumerate(sorted(names))}
    return np.array([code[key] for key in keys])[inverse], [names[key] for key in code]


def require_filled(table: Table, name: str, gaps: frozenset[str], what: str) -> None:
    for row, cell in enumerate(table[name]):
        if cell.casefold() in gaps:
            raise table.fault(
                row, name, f"the {what} is missing{f' ({cell})' * bool(cell)}. Fill it in or remove the row."
            )


def labels(table: Table, name: str, decimal: str, say: Say, any_value: bool) -> tuple[np.ndarray, list[str]]:
    require_filled(table, name, MISSING, "label")
    values = None if any_value else numbers(table, name, decimal)
    if values is not None and (odd := values != np.round(values)).any():
        row = int(odd.argmax())
        cause = f"{table[name][row]!r} is not a class number. Correct the row, or give --categorical."
        raise table.fault(row, name, cause)
    letters = {cell.casefold() for cell in table[name]}
    is_alphabet = len(letters) > MOST_LETTERS_FOLDED and all(len(letter) == 1 for letter in letters)
    codes, classes = categories(table, name, decimal, say, keep_case=is_alphabet)
    if len(classes) < 2 or len(classes) > max(MOST_CATEGORIES, len(codes) / 2):
        raise UsageError(
            f"{table.places[0][0]}: column {name!r} has {len(classes):,} different values "
            f"in {len(codes):,} rows, so it cannot be the class. Choose another --label."
        )
    return codes, classes


def clients(table: Table, name: str, say: Say, as_written: bool) -> np.ndarray:
    """The name of each row's client."""
    require_filled(table, name, frozenset({""}), "client")
    if as_written:
        return np.array(table[name])
    codes, names = categories(table, name, None, say)
    return np.array(names)[codes]


def repeats_ids(table: Table, name: str) -> bool:
    """As a patient's id does, which comes again with each visit. A ward's id has too few values."""
    if _CALLED_PERSON.fullmatch(column_key(name)):
        fewest = _FEWEST_PEOPLE
    elif _CALLED_ID.search(name):
        fewest = min(MOST_CATEGORIES, len(table[name]) // 2)
    else:
        return False
    filled = [category_key(cell) for cell in table[name] if cell.casefold() not in MISSING]
    return fewest < len(set(filled)) < len(filled)


def groups(table: Table, name: str) -> np.ndarray:
    """A number for each value. A row without one is a group by itself."""
    cells = table[name]
    codes = np.unique([category_key(cell) for cell in cells], return_inverse=True)[1]
    is_gap = np.array([cell.casefold() in MISSING for cell in cells])
    return np.where(is_gap, len(cells) + np.arange(len(cells)), codes)


def _is_identifier(name: str, values: np.ndarray) -> bool:
    known = values[np.isfinite(values)]
    distinct = len(np.unique(known))
    counts_up = len(values) > 20 and values[0] in (0, 1) and (np.diff(values) == 1).all()
    # An id may come again in another row. So does a measurement such as "Cell number".
    is_named_one = (_CALLED_ID.search(name) and distinct > min(MOST_CATEGORIES, len(known) / 2)) or (
        _CALLED_NUMBER.search(name) and distinct == len(known)
    )
    return bool(counts_up or (is_named_one and (known == np.round(known)).all()))


def _are_dates(values: Sequence[str]) -> bool:
    filled = [value for value in values if value.casefold() not in NO_NUMBER]
    return sum(bool(_DATE.fullmatch(value)) for value in filled) > MOSTLY * len(filled)


def usable(
    table: Table, names: Sequence[str], categorical: Sequence[str], decimal: str, say: Say
) -> list[Column]:
    """Those of the named columns that a model can use."""
    found = []
    report: dict[str, list[str]] = {}
    for name in names:
        mark = _own_mark(table[name], decimal)
        values = None if name in categorical else numbers(table, name, mark)
        feature: dict[str, Any] = {"name": name}
        if values is not None or _all_numbers(table[name], mark):
            feature["decimal"] = mark
        if values is None:
            values, feature["categories"] = categories(table, name, mark, say)
        distinct = len(np.unique(values))
        if distinct == 1:
            verdict = "Left out, as they never vary"
        elif "categories" not in feature:
            verdict = "Left out as ids or row numbers" if _is_identifier(name, values) else "Numbers"
        elif name in categorical:
            verdict = "Categories"
        elif _are_dates(feature["categories"]):
            verdict = "Left out as dates"
        elif distinct <= min(MOST_CATEGORIES, max(10, len(values) / 2)):
            verdict = "Categories"
        else:
            verdict = "Left out for having too many different values (see --categorical)"
        report.setdefault(verdict, []).append(name)
        if verdict in ("Numbers", "Categories"):
            found.append((values, feature))
    for verdict, listed in sorted(report.items()):
        say(f"{verdict}: {first_few(listed)}")
    return found


def features(found: list[Column]) -> tuple[np.ndarray, list[dict[str, Any]]]:
    """The columns side by side, and their descriptions."""
    return np.column_stack([values for values, _ in found]).astype(np.float64), [each for _, each in found]
