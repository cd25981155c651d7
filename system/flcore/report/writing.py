"""Putting a report into its folder."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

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
        drawn = _draw(comparisons, drawing, out) if "figures" in parts else []
    except OSError as error:
        raise UsageError(
            f"Cannot write to {out}: {error.strerror}. Name another folder with --out."
        ) from None
    return [*drawn, *(out / name for name in texts)]


def _draw(comparisons: Sequence[Comparison], drawing: Drawing, out: Path) -> list[Path]:
    from joblib import Parallel, cpu_count, delayed

    from flcore.report.figures import draw

    stems: dict[str, Path] = {}
    for comparison in comparisons:
        stem = re.sub(r"[^\w.+]+", "-", comparison.title, flags=re.ASCII).strip("-.")[:100] or "runs"
        while stem.casefold() in stems:
            stem += f"-{len(stems) + 1}"
        stems[stem.casefold()] = out / stem
    # Starting a process takes about as long as drawing one comparison.
    in_parallel = Parallel(n_jobs=max(1, min(cpu_count(), len(comparisons) // 2)))
    tasks = zip(comparisons, stems.values(), strict=True)
    drawn = in_parallel(delayed(draw)(comparison, drawing, stem) for comparison, stem in tasks)
    return [path for paths in drawn for path in paths]
