"""Running a sweep: preparing its data, and keeping a pool busy with its runs."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flcore.config import Config
from flcore.data import open_dataset, prepare
from flcore.errors import UsageError
from flcore.files import chosen_folder, replacing
from flcore.report.tables import as_csv
from flcore.results.files import RunFiles
from flcore.sweep.cells import Cell, Outcome
from flcore.sweep.course import Batches, Course
from flcore.sweep.pools import Pool, open_pool
from flcore.sweep.progress import Progress
from flcore.sweep.search import load_optuna
from flcore.sweep.spec import Sweep

Tell = Callable[[str], None]

_OF_THE_POOL = ("executor", "workers", "ray_address", "device", "device_id", "fresh")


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


def run_sweep(sweep: Sweep, tell: Tell) -> tuple[list[Course], Progress]:
    courses, folder = planned(sweep), results_folder(sweep)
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
        _drive(courses, pool, progress)
    if records := [record for course in courses for record in course.records()]:
        with replacing(folder / "tuning.csv") as draft:
            draft.write_text(as_csv(records), encoding="utf-8")
    return courses, progress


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


@dataclass
class _Batch:
    course: Course
    source: Batches
    cells: list[Cell]
    outcomes: dict[Cell, Outcome] = field(default_factory=dict)


def _drive(courses: Sequence[Course], pool: Pool, progress: Progress) -> None:
    """An experiment that has begun comes before a new one, so that whole rows of the table arrive early."""
    unbegun, waiting, running = deque(courses), deque[tuple[Cell, _Batch]](), dict[Cell, _Batch]()

    def advance(course: Course, source: Batches, outcomes: Any) -> None:
        with suppress(StopIteration):
            batch = _Batch(course, source, source.send(outcomes))
            waiting.extend((cell, batch) for cell in batch.cells)

    while unbegun or waiting or running:
        if len(running) < pool.size and waiting:
            cell, batch = waiting.popleft()
            running[cell] = batch
            pool.start(cell)
        elif len(running) < pool.size and unbegun:
            course = unbegun.popleft()
            advance(course, course.batches(), None)
        else:
            cell, outcome = pool.wait()
            batch = running.pop(cell)
            batch.outcomes[cell] = outcome
            progress.note(batch.course, cell, outcome)
            if len(batch.outcomes) == len(batch.cells):
                advance(batch.course, batch.source, [batch.outcomes[each] for each in batch.cells])
