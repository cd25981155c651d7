"""Putting a report into its folder."""

import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from flcore.errors import UsageError
from flcore.files import replacing
from flcore.report import tables
from flcore.report.comparison import Choices, Comparison
from flcore.report.curves import MOST_LINES
from flcore.report.page import page

PARTS = ("tables", "figures", "page")
PAGE = "report.html"
FORMATS = ("png", "pdf", "svg")


@dataclass(frozen=True)
class Drawing:
    x: Sequence[str] = ("round", "seconds", "virtual_time", "bytes")
    y: Sequence[str] = ("accuracy",)
    formats: Sequence[str] = ("png",)
    lines: int = MOST_LINES


def write_report(
    comparisons: Sequence[Comparison],
    choices: Choices,
    drawing: Drawing,
    out: Path,
    parts: Collection[str] = PARTS,
) -> list[Path]:
    """Returns what was written."""
    texts = {}
    if "tables" in parts:
        texts["tables.md"], texts["tables.tex"] = (
            tables.as_markdown(comparisons),
            tables.as_latex(comparisons),
        )
        texts["summary.csv"] = tables.summary_csv(comparisons)
        texts["runs.csv"] = tables.runs_csv(comparisons, choices)
    if "page" in parts:
        texts[PAGE] = page(comparisons, drawing.lines)
    try:
        out.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            with replacing(out / name) as draft:
                draft.write_text(text, encoding="utf-8")
        drawn = list(_draw(comparisons, drawing, out)) if "figures" in parts else []
    except OSError as error:
        raise UsageError(
            f"Cannot write to {out}: {error.strerror}. Name another folder with --out."
        ) from None
    return [*drawn, *(out / name for name in texts)]


def _draw(comparisons: Sequence[Comparison], drawing: Drawing, out: Path) -> Iterator[Path]:
    import matplotlib

    from flcore.report.figures import STYLE, figures, save

    taken: set[str] = set()
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        for comparison in comparisons:
            stem = re.sub(r"[^\w.+]+", "-", comparison.title, flags=re.ASCII).strip("-.")[:100] or "runs"
            stem += f"-{len(taken) + 1}" * (stem.casefold() in taken)
            taken.add(stem.casefold())
            for name, figure in figures(comparison, drawing.x, drawing.y, drawing.lines):
                for path in (out / f"{stem}-{name}.{suffix}" for suffix in drawing.formats):
                    save(figure, path)
                    yield path
