"""A comparison as terminal text, Markdown, LaTeX and CSV. In each, a name stays text."""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from flcore.names import for_spreadsheet
from flcore.report.comparison import Choices, Comparison, Row
from flcore.report.measures import BEST_ON_TEST, TABLES, Column, measures

Grid = list[list[str]]
"""The headings, then the rows."""

_NAME = 1  # The column of the labels, which alone is aligned left.
_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
}


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def cell(row: Row, column: Column) -> str:
    value, runs = row.values.get(column), len(row.line.finished)
    if value is None:
        return "never" if column.key == "round_to_target" and runs else ""
    if not column.is_share:
        text = f"{value.mean:,.0f}" if value.mean >= 100 else f"{value.mean:.3g}"
    else:
        margin = value.std if column == BEST_ON_TEST else value.margin
        text = f"{100 * value.mean:{'+z' if column.is_signed else ''}.2f}"
        text += "" if value.count < 2 else f" ± {100 * margin:.2f}"
    if column.is_signed:
        return f"tie ({text})" if value.could_be_zero else text
    return text if value.count == runs else f"{text} ({value.count} of {runs})"


def rank(row: Row) -> str:
    return f"{row.rank or ''}{'=' * row.is_tied}"


def _grids(comparison: Comparison, tables: Iterable[str]) -> Iterator[tuple[str, Grid]]:
    for table in tables:
        if columns := [column for column in comparison.columns if column.table == table]:
            grid = [["Rank", "Method", "Runs", *(column.heading for column in columns)]]
            for row in comparison.rows:
                grid.append([rank(row), row.line.label, row.line.tally, *(cell(row, c) for c in columns)])
            is_regression = any(column.key == "rmse" for column in columns)
            title = "Test R2, %, and RMSE" if is_regression else TABLES[table]
            yield title, [[printable(text) for text in cells] for cells in grid]
    if not comparison.columns:  # No run has finished.
        rows = [["", printable(row.line.label), printable(row.line.tally)] for row in comparison.rows]
        yield "Runs", [["Rank", "Method", "Runs"], *rows]


def _aligned(grid: Grid) -> Grid:
    widths = [max(3, *map(len, column)) for column in zip(*grid, strict=True)]
    return [
        [text.ljust(widths[at]) if at == _NAME else text.rjust(widths[at]) for at, text in enumerate(cells)]
        for cells in grid
    ]


def as_text(comparisons: Sequence[Comparison], tables: Iterable[str]) -> str:
    lines = []
    for comparison in comparisons:
        for heading, grid in _grids(comparison, tables):
            top, *rows = ("  ".join(cells).rstrip() for cells in _aligned(grid))
            lines += [f"{printable(comparison.title)}. {heading}", "", top, "-" * len(top), *rows, ""]
    return "\n".join([*lines, *dict.fromkeys(note for each in comparisons for note in each.notes)])


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~#!]|:(?=//)", r"\\\g<0>", text)


def as_markdown(comparisons: Sequence[Comparison]) -> str:
    lines = []
    for comparison in comparisons:
        lines += [f"## {_markdown(printable(comparison.title))}", ""]
        for heading, grid in _grids(comparison, TABLES):
            top, *rows = _aligned([[_markdown(text) for text in cells] for cells in grid])
            rule = ["-" * (len(text) - 1) + ("-" if at == _NAME else ":") for at, text in enumerate(top)]
            lines += [f"### {heading}", "", *(f"| {' | '.join(cells)} |" for cells in (top, rule, *rows)), ""]
        lines += [*comparison.notes, ""]
    return "\n".join(lines)


def _latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))


def as_latex(comparisons: Sequence[Comparison]) -> str:
    lines = [r"% Needs \usepackage{booktabs,adjustbox}."]
    for comparison in comparisons:
        for heading, grid in _grids(comparison, TABLES):
            escaped = [[_latex(text) for text in cells] for cells in grid]
            for cells in escaped[1:]:
                cells[_NAME] = rf"\textbf{{{cells[_NAME]}}}" if cells[0] in ("1", "1=") else cells[_NAME]
                cells[3:] = [re.sub(r"(?<!e)-(?=\d)", "$-$", text) for text in cells[3:]]
            top, *rows = (" & ".join(cells) + r" \\" for cells in _aligned(escaped))
            caption = _latex(" ".join([f"{printable(comparison.title)}. {heading}.", *comparison.notes]))
            lines += ["", r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"]
            lines += [r"\begin{adjustbox}{max width=\linewidth, max totalheight=0.85\textheight}"]
            lines += [rf"\begin{{tabular}}{{rl{'r' * (len(grid[0]) - 2)}}}", r"\toprule", top, r"\midrule"]
            lines += [*rows, r"\bottomrule", r"\end{tabular}", r"\end{adjustbox}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def _field(value: Any) -> Any:
    if isinstance(value, str):
        return for_spreadsheet(printable(value))
    return "" if isinstance(value, float) and math.isnan(value) else value


def as_csv(records: Sequence[dict[str, Any]]) -> str:
    names = list(dict.fromkeys(name for record in records for name in record))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_field, names))
    writer.writerows([_field(record.get(name)) for name in names] for record in records)
    return text.getvalue()


def summary_csv(comparisons: Sequence[Comparison]) -> str:
    """One record a row of the tables, unrounded, with shares as fractions."""
    records = []
    for comparison in comparisons:
        for row in comparison.rows:
            line = row.line
            record = {"comparison": comparison.title, "method": line.label, "rank": row.rank}
            record |= {"tied": row.is_tied, "runs": len(line.runs), "finished": len(line.finished)}
            record["diverged"] = sum(run.status == "diverged" for run in line.runs)
            for column in comparison.columns:
                for suffix, part in (
                    ("", "mean"),
                    ("_margin", "margin"),
                    ("_std", "std"),
                    ("_runs", "count"),
                ):
                    record[column.key + suffix] = getattr(row.values.get(column), part, None)
            records.append(record)
    return as_csv(records)


def runs_csv(comparisons: Sequence[Comparison], choices: Choices) -> str:
    """One record a file, with all its settings."""
    per_run = measures(choices.best_on_test, choices.target)
    return as_csv(
        [
            {"comparison": comparison.title, "method": row.line.label, "file": str(run.path)}
            | {"seed": run.seed, "status": run.status}
            | {column.key: of(run) if run.status == "finished" else None for column, of in per_run.items()}
            | {f"setting.{name}": value for name, value in run.settings.items()}
            for comparison in comparisons
            for row in comparison.rows
            for run in row.line.runs
        ]
    )
