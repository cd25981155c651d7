"""`flcore report`: tables, figures and a web page from result files."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from flcore.cli.parser import Parser
from flcore.errors import UsageError
from flcore.files import default_folder, say
from flcore.names import fold, unknown_name
from flcore.report.comparison import Choices, baseline_among, compare
from flcore.report.curves import Drawing
from flcore.report.grouping import grouped
from flcore.report.logs import LOG_SUFFIXES, log_summary
from flcore.report.measures import COSTS, SCORES, TABLES
from flcore.report.runs import Run, read_runs
from flcore.report.tables import as_text, printable
from flcore.report.writing import FORMATS, PAGE, PARTS, write_report


def _parser() -> Parser:
    parser = Parser("report", "Make tables, figures and a web page from our result files or PFLlib's.")

    def several(names: Any, default: Any, help: str) -> dict[str, Any]:
        shown = f"{help}: {', '.join(names)} (default: {' '.join(default)})"
        return {"nargs": "+", "type": str.lower, "choices": names, "default": default} | {
            "metavar": "NAME",
            "help": shown,
        }

    add = parser.add_argument
    add("paths", nargs="*", type=Path, metavar="PATH", help=".h5 files, folders or logs (default: results/)")
    add("--out", type=Path, metavar="DIR", help="default: report/ beside the first file")
    add("--only", **several(PARTS, PARTS, "what to write"))
    add("--show", **several(TABLES, ["accuracy"], "tables to print"))

    add = parser.add_argument_group("what is compared").add_argument
    add("--methods", "-algo", nargs="+", metavar="NAME", help="leave the others out")
    add(
        "--split-by",
        nargs="*",
        default=["dataset", "model"],
        metavar="SETTING",
        help="a table and figures for each value (default: dataset model); with none, all runs share one",
    )
    add("--at", choices=("final", "validation"), default="final", help="the round to report (default: final)")
    add("--baseline", metavar="METHOD", help="for the differences (default: Local, or else FedAvg)")
    add("--target", type=_share, metavar="ACCURACY", help="add the cost of reaching it, such as 0.9 or 90%%")
    add(
        "--best-on-test", action="store_true", help="add PFLlib's figure: the best round, picked on test data"
    )

    add = parser.add_argument_group("figures").add_argument
    add("--x", **several(COSTS, Drawing.x, "draw curves against"))
    add("--y", **several(SCORES, Drawing.y, "draw curves of"))
    add("--format", **several(FORMATS, Drawing.formats, "file types"))
    add(
        "--lines",
        type=int,
        default=Drawing.lines,
        metavar="N",
        help="most in a figure (default: %(default)s)",
    )
    return parser


def _share(word: str) -> float:
    try:
        number = float(word.removesuffix("%"))
    except ValueError:
        number = 0
    if not 0 < number <= 100:
        raise argparse.ArgumentTypeError(f"expected an accuracy such as 0.9 or 90%, not {word!r}")
    return number / 100 if number > 1 or word.endswith("%") else number


def _warn(text: str) -> None:
    print(printable(text), file=sys.stderr)


def arguments(argv: list[str]) -> argparse.Namespace:
    parser = _parser()
    args = parser.read(argv)
    if args.lines < 1:
        parser.error("--lines must be at least 1")
    return args


def main(argv: list[str]) -> None:
    args = arguments(argv)
    paths = args.paths or [default_folder("results")]
    logs = [path for path in paths if path.suffix.lower() in LOG_SUFFIXES and path.is_file()]
    if _summed_up(logs) and len(logs) == len(paths):
        return
    runs = _of_methods(read_runs([path for path in paths if path not in logs], args.at, _warn), args.methods)
    if not runs:
        raise UsageError(
            f"There is no result to report in {', '.join(map(str, paths[:3]))}. Name .h5 files, or the "
            "folder that holds them: subfolders are not searched."
        )
    if args.at == "validation" and all(run.at is None for run in runs):
        raise UsageError("--at validation needs runs made with --validation-share. Leave it out.")
    groups = grouped(runs, [name.replace("-", "_") for name in args.split_by], _warn)
    baseline = baseline_among([line for lines in groups.values() for line in lines], args.baseline)
    choices = Choices(args.at, args.best_on_test, args.target)
    comparisons = [
        compare(
            title, lines, replace(choices, baseline=(args.baseline and baseline) or baseline_among(lines))
        )
        for title, lines in groups.items()
    ]
    if "tables" in args.only:
        say(as_text(comparisons, dict.fromkeys([*args.show, *["cost"] * bool(args.target)])) + "\n")
    out = args.out or runs[0].path.parent / "report"
    written = write_report(
        comparisons, choices, Drawing(args.x, args.y, args.format, args.lines), out, args.only
    )
    say(f"Wrote {len(written)} files to {out}" + f"\nOpen {out / PAGE}" * ("page" in args.only))


def _summed_up(logs: list[Path]) -> int:
    count = 0
    for path in logs:
        try:
            say(log_summary(path))
            count += 1
        except UsageError as error:
            _warn(f"Skipped {error}")
    return count


def _of_methods(runs: list[Run], names: list[str] | None) -> list[Run]:
    if not (names and runs):
        return runs
    present = {fold(str(run.settings["algorithm"])): str(run.settings["algorithm"]) for run in runs}
    for name in (name for name in names if fold(name) not in present):
        raise unknown_name("method among these results", name, present.values())
    wanted = set(map(fold, names))
    return [run for run in runs if fold(str(run.settings["algorithm"])) in wanted]
