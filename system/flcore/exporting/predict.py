"""Predicts the class of a table's rows with the model in this folder. It needs PyTorch alone.

From a shell, `python predict.py ROWS.csv` prints each row with its class and the classes' probabilities.
From Python, `probabilities(rows)` takes one mapping of column names to cells for each row.
"""

import argparse
import csv
import json
import math
import numbers
import sys
import warnings
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch

from flcore.data.cells import NO_NUMBER, SEPARATORS, category_key, column_key, number_text

HERE = Path(__file__).parent


@cache
def description() -> Any:
    return json.loads((HERE / "model.json").read_bytes())


@cache
def model() -> torch.nn.Module:
    return torch.export.load(HERE / "model.pt2").module()


def probabilities(rows: Iterable[Mapping[str, Any]], decimal: str | None = None) -> torch.Tensor:
    """One column for each of `description()["classes"]`. The decimal mark is the training table's."""
    return _scored([_inputs(row, f"Row {place}", decimal) for place, row in enumerate(rows, start=1)])


def _scored(inputs: list[list[float]]) -> torch.Tensor:
    with torch.no_grad():
        return model()(torch.tensor(inputs, dtype=getattr(torch, description()["dtype"]))).softmax(dim=1)


def _inputs(row: Mapping[str, Any], where: str, decimal: str | None) -> list[float]:
    cells = {column_key(str(name)): cell for name, cell in row.items()}
    _check_client(cells)
    values: list[float] = []
    is_known: dict[str, bool] = {}
    for each in description()["inputs"]:
        column, mark = each["column"], each.get("decimal") and (decimal or each["decimal"])
        if column_key(column) not in cells:
            raise ValueError(f"{where} has no column {column!r}.")
        cell = _text(cells[column_key(column)], mark)
        is_gap = cell.casefold() in NO_NUMBER
        if "mean" in each:
            number = each["mean"] if is_gap else float(number_text(cell, mark) or "nan")
            if not math.isfinite(number):
                raise ValueError(
                    f"{where}, column {column!r}: {cell!r} is no number with decimal mark {mark!r}."
                )
            values.append((number - each["mean"]) / each["deviation"])
        elif each["equals"] is None:
            values.append(is_gap)
        else:
            values.append(category_key(cell, mark) == category_key(each["equals"], mark and "."))
            label = f"{cell!r} in column {column!r}"
            is_known[label] = is_known.get(label, False) or bool(values[-1])
    for label in (label for label, known in is_known.items() if not known):
        warnings.warn(f"No training row had {label}, so it counts as none of the categories.", stacklevel=1)
    return values


def _check_client(cells: Mapping[str, Any]) -> None:
    own, column = description()["client"], description()["client_column"]
    named = _text(cells.get(column_key(column)), None) if column else ""
    if named and category_key(named) != category_key(own):
        warnings.warn(f"This is the model of {own!r}, and some rows are from {named!r}.", stacklevel=1)


def _text(cell: Any, decimal: str | None) -> str:
    """pandas gives numbers, and NaN for an empty cell."""
    if isinstance(cell, numbers.Real) and not isinstance(cell, bool):
        return "" if math.isnan(cell) else str(cell).removesuffix(".0").replace(".", decimal or ".")
    return "" if cell is None else str(cell).strip()


def _table(path: Path, encoding: str) -> tuple[list[str], dict[int, list[str]]]:
    """The header, which is the first row to name every column, and the rows below it by their numbers."""
    needed = {column_key(each["column"]): each["column"] for each in description()["inputs"]}
    tables = []
    for separator in SEPARATORS:
        with path.open(encoding=encoding, newline="") as file:
            rows = list(csv.reader(file, delimiter=separator, skipinitialspace=True))
        tables += [
            (needed.keys() - map(column_key, row), place, rows) for place, row in enumerate(rows[:100])
        ]
    if not tables:
        raise ValueError("It is empty.")
    # A wrong separator can find a lone column too, but leaves the row narrower.
    absent, top, rows = min(tables, key=lambda each: (len(each[0]), -len(each[2][each[1]])))
    if absent:
        raise ValueError(f"It has no column {', '.join(sorted(repr(needed[key]) for key in absent))}.")
    header, below = rows[top], enumerate(rows[top + 1 :], start=top + 2)
    filled = {number: row for number, row in below if "".join(row).strip() and row != header}
    if not filled:
        raise ValueError("It has no rows below its header.")
    for number, row in filled.items():
        if len(row) != len(header):
            raise ValueError(f"Row {number} has {len(row)} cells where {len(header)} are expected.")
    return header, filled


def _inert(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    is_number = any(number_text(cell, mark) for mark in ".,")
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) and not is_number else cell


def main() -> None:
    parser = argparse.ArgumentParser(description="Print each row of a CSV file with its predicted class.")
    parser.add_argument("rows", type=Path, metavar="ROWS.csv")
    parser.add_argument("--decimal", choices=[".", ","], metavar=".|,", help="default: the training table's")
    parser.add_argument("--encoding", default="utf-8-sig", help="such as cp1252 or utf-16 (default: UTF-8)")
    args = parser.parse_args()
    try:
        header, rows = _table(args.rows, args.encoding)
        inputs = [
            _inputs(dict(zip(header, row, strict=True)), f"Row {number}", args.decimal)
            for number, row in rows.items()
        ]
    except UnicodeError:
        parser.error(f"{args.rows} is not in {args.encoding}. Give its --encoding.")
    except (OSError, LookupError, ValueError, csv.Error) as error:
        parser.error(f"{args.rows}: {error}")
    classes, writer = description()["classes"], csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(_inert, [*header, "predicted", *(f"p({name})" for name in classes)]))
    for row, shares in zip(rows.values(), _scored(inputs), strict=True):
        writer.writerow(
            [*map(_inert, [*row, classes[shares.argmax()]]), *(f"{p:.6f}" for p in shares.tolist())]
        )


if __name__ == "__main__":
    main()
