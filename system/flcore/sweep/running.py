"""Running a sweep and reporting on it: the command line and the Python API both end here."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import indent
from typing import Any

import pandas as pd

from flcore.config import Config
from flcore.data import open_dataset, prepare
from flcore.errors import RunError, UsageError
from flcore.files import chosen_folder, replacing
from flcore.names import can_name_a_file
from flcore.printing import say
from flcore.report.making import Report, report_on, teller
from flcore.report.tables import as_csv
from flcore.results.files import RunFiles
from flcore.sweep.course import Course
from flcore.sweep.driving import drive
from flcore.sweep.pools import open_pool
from flcore.sweep.progress import Progress
from flcore.sweep.search import load_optuna
from flcore.sweep.spec import Sweep, read_sweep, sweep_of

Tell = Callable[[str], None]

_OF_THE_POOL = ("executor", "workers", "ray_address", "device", "device_id", "fresh")


@dataclass(frozen=True, eq=False)
class SweepResult:
    folder: Path
    files: list[Path] = field(repr=False)
    """Of the final runs. The folder may hold others, from earlier versions of the sweep."""
    trials: pd.DataFrame = field(repr=False)
    """As tuning.csv."""
    report: Report = field(repr=False)


def run_sweep(name: str | os.PathLike[str], *, quiet: bool = False, **keys: Any) -> SweepResult:
    """Run a sweep, or resume it, and report on it.

    `keys` are those of a sweep's file, with a dict for each table, and `name` names the folder of results.
    Or `name` is the path of a TOML file, and `keys` are the long flags of `flcore sweep`.
    """
    if Path(name).suffix.lower() == ".toml":
        return carry_out(read_sweep(Path(name).expanduser(), keys), teller(quiet))
    if not can_name_a_file(str(name)):
        raise UsageError(f"{name!r} cannot name a folder of results. Use letters, digits and _ . + -")
    flags = {"fresh": keys.pop("fresh", False)}
    return carry_out(sweep_of(str(name), keys, Path.cwd(), flags), teller(quiet))


def results_folder(sweep: Sweep) -> Path:
    return chosen_folder(sweep.machine.get("results_dir"), "results") / sweep.name


def planned(sweep: Sweep) -> list[Course]:
    """Touches no file."""
    if sweep.tuning and sweep.tuning.sampler == "optuna":
        load_optuna()
    places: dict[str, Any] = {
        name: value for name, value in sweep.machine.items() if name not in _OF_THE_POOL
    }
    places |= {
        "data_dir": str(chosen_folder(sweep.machine.get("data_dir"), "dataset")),
        "results_dir": str(results_folder(sweep)),
    }
    return [Course(sweep, experiment, dict(places)) for experiment in sweep.experiments]


def carry_out(sweep: Sweep, tell: Tell) -> SweepResult:
    courses, folder = planned(sweep), results_folder(sweep)
    progress = _run_all(sweep, courses, tell)
    tell(f"\n{', '.join(f'{count:,} {status}' for status, count in progress.tally.items())}.\n")
    for cell, outcome in progress.troubles:
        say(f"{cell.label}: {outcome.status}\n{indent(outcome.message.strip(), '  ')}", sys.stderr)
    if records := [record for course in courses for record in course.records()]:
        with replacing(folder / "tuning.csv") as draft:
            draft.write_text(as_csv(records), encoding="utf-8")
    files = [path for course in courses for path in course.files]
    report = report_on(files, sweep.report, tell) if files else None
    if progress.troubles or not report:
        raise RunError(
            f"{len(progress.troubles):,} of the runs did not finish, as listed above. "
            "The same command tries them again, and skips the rest."
        )
    return SweepResult(folder, files, pd.DataFrame(records), report)


def _run_all(sweep: Sweep, courses: Sequence[Course], tell: Tell) -> Progress:
    folder = results_folder(sweep)
    with closing(open_pool(Config.parse(sweep.machine), tell)) as pool:
        _prepare_data(sweep, courses, tell)
        try:
            if sweep.machine.get("fresh") and folder.exists():
                place = RunFiles(folder.with_name(f"{folder.name}.h5")).move_aside()
                tell(f"The earlier sweep is now in {place}")
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"Cannot write to {folder}: {error.strerror}. Change --results-dir.") from None
        tell(f"{headcount(courses)}, {pool.description}. Results go to {folder}")
        progress = Progress(courses, pool.size, tell)
        drive(courses, pool, progress)
    return progress


def headcount(courses: Sequence[Course]) -> str:
    runs = sum(len(course.sweep.seeds) for course in courses)
    trials = sum(course.trial_count for course in courses)
    return f"{runs:,} run{'s' * (runs != 1)}" + f" after {trials:,} tuning trials" * bool(trials)


def _prepare_data(sweep: Sweep, courses: Sequence[Course], tell: Tell) -> None:
    data_dir, opened = chosen_folder(sweep.machine.get("data_dir"), "dataset"), {}
    for name in dict.fromkeys(experiment.settings["dataset"] for experiment in sweep.experiments):
        if partition := sweep.partitions.get(name):
            data = prepare(partition.source, partition.settings, data_dir, tell, partition.raw, name)
        else:
            data = open_dataset(name, data_dir, tell)
        opened[name] = data.name, bool(data.sizes("validation").any())
    for course in courses:
        course.places["dataset"], course.has_validation = opened[course.experiment.settings["dataset"]]
