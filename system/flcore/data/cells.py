"""What one cell of a table says. An exported model takes a copy of this file, so it needs Python alone."""

import re
import unicodedata
from decimal import Decimal

MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?"})
NO_NUMBER = MISSING | {"none", "-", "--", "."}
SEPARATORS = "\t;,|"
"""In order of preference, for a file that two of them divide equally well."""

_NUMBER = r"[-+]?([1-9]\d{{0,2}}([{group} ']\d{{3}})+|\d+|(?=[{point}]\d))([{point}]\d*)?([eE][-+]?\d+)?"
_BY_DECIMAL_MARK = {
    ".": re.compile(_NUMBER.format(point=".", group=","), re.ASCII),
    ",": re.compile(_NUMBER.format(point=",", group="."), re.ASCII),
}


def _tidy(cell: str) -> str:
    return cell if cell.isascii() else unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")


def number_text(cell: str, decimal: str) -> str | None:
    """The cell as Python spells the number, or None if it is not one."""
    bare = _tidy(cell).strip("$€£¥% ")
    if not _BY_DECIMAL_MARK[decimal].fullmatch(bare):
        return None
    return re.sub("[, ']", "", bare) if decimal == "." else re.sub("[. ']", "", bare).replace(",", ".")


def spelling(cell: str) -> str:
    return " ".join(_tidy(cell).split())


def category_key(cell: str, decimal: str | None = None) -> str | Decimal:
    """Equal for cells that differ only in case and spacing or, given a decimal mark, are one number."""
    if decimal and (number := number_text(cell, decimal)):
        return Decimal(number)
    return spelling(cell).casefold().rstrip(".")


def column_key(name: str) -> str:
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())
