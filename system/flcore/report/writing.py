"""Putting a report into its folder."""

import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from joblib import Parallel, cpu_count, delayed

from flcore.errors import UsageError
from flcore.files import replacing
from flcore.report import tables
from flcore.report.comparison import Choices, Comparison
from flcore.report.curves import Drawing
from flcore.report.page import page

PARTS = ("tables", "figures", "page")
PAGE = "report.html"
FORMATS = ("png", "pdf", "svg")


def write_report(
    comparisons: Sequence[Comparison],
    choices: Choices,
    drawing: Drawing,
    out: Path,
    parts: Collection[str] = PARTS,
) -> list[Path]:
    """Returns what was written."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        # Begun first, so that other processes draw while this one writes the rest.
        drawn = _drawing(comparisons, drawing, out) if "figures" in parts else []
        texts = _texts(comparisons, choices, drawing, parts)
        for name, text in texts.items():
            with replacing(out / name) as draft:
                draft.write_text(text, encoding="utf-8")
        return [*(out / name for name in texts), *itertools.chain.from_iterable(drawn)]
    except OSError as error:
        raise UsageError(
            f"Cannot write to {out}: {error.strerror}. Name another folder with --out."
        ) from None


def _texts(
    comparisons: Sequence[Comparison], choices: Choices, drawing: Drawing, parts: Collection[str]
) -> dict[str, str]:
    texts = {}
    if "tables" in parts:
        texts["tables.md"] = tables.as_markdown(comparisons)
        texts["tables.tex"] = tables.as_latex(comparisons)
        texts["summary.csv"] = tables.summary_csv(comparisons)
        texts["runs.csv"] = tables.runs_csv(comparisons, choices)
    if "page" in parts:
        texts[PAGE] = page(comparisons, drawing.lines)
    return texts


def _drawing(comparisons: Sequence[Comparison], drawing: Drawing, out: Path) -> Iterable[list[Path]]:
    stems: dict[str, Path] = {}
    for comparison in comparisons:
        stem = re.sub(r"[^\w.+]+", "-", comparison.title, flags=re.ASCII).strip("-.")[:100] or "runs"
        while stem.casefold() in stems:
            stem += f"-{len(stems) + 1}"
        stems[stem.casefold()] = out / stem
    # Starting a process takes about as long as drawing one comparison.
    in_parallel = Parallel(max(1, min(cpu_count(), len(comparisons) // 2)), return_as="generator")
    tasks = zip(comparisons, stems.values(), strict=True)
    return in_parallel(delayed(_draw)(comparison, drawing, stem) for comparison, stem in tasks)


def _draw(comparison: Comparison, drawing: Drawing, stem: Path) -> list[Path]:
    from flcore.report.figures import draw  # Only a process that draws waits for Matplotlib.

    return draw(comparison, drawing, stem)
