"""Reading a sweep's file into the experiments that it asks for. Mistakes are refused before any work."""

import itertools
import math
import tomllib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args, get_type_hints

import numpy as np

from flcore.algorithms import METHODS
from flcore.api import Method
from flcore.config import Config, Files, Hardware
from flcore.data import Settings
from flcore.errors import UsageError
from flcore.models import find_architecture
from flcore.names import can_name_a_file, fold, unknown_name
from flcore.options import Options, option
from flcore.planning import method_flags
from flcore.plugins import load_plugins
from flcore.report.options import ReportOptions, report_options

Table = dict[str, Any]
Axes = dict[str, list[Any]]

MOST_RUNS = 100_000
DEFAULT_RATES = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
"""Searched when a file neither fixes the step size nor lists its own."""

_LISTS = list | tuple | range | np.ndarray
_SECTIONS = ("data", "method", "tune", "report")
_OF_THE_MACHINE = {"plugin", *Hardware.fields(), *Files.fields()}
_NOT_FOR_A_FILE = {
    "times": "List the repeats' seeds instead, as in `seed = [1, 2, 3]`.",
    "prev": "A sweep finds by itself which runs are left.",
    "goal": "A sweep names its files itself.",
    "fresh": "Give --fresh on the command line.",
}
_NOT_PER_METHOD = {"algorithm", "dataset", "seed", *_OF_THE_MACHINE, *_NOT_FOR_A_FILE}


class Tuning(Options):
    trials: int = option(8, "settings tried, the same number for every method", at_least=1, at_most=10_000)
    sampler: str = option("grid", "how they are picked", choices=("grid", "optuna"))
    rounds: int | None = option(None, "of each trial (default: global_rounds)", at_least=1)
    seed: int = option(1000, "of every trial", at_least=0)
    objective: str = option(
        "accuracy",
        "on validation data: over all samples, or the lowest",
        choices=("accuracy", "worst_client"),
    )


@dataclass(frozen=True)
class Partition:
    source: str
    settings: Settings
    raw: Path | None


@dataclass(frozen=True, eq=False)
class Experiment:
    """One point of the grid: tuned once, and then run under every seed."""

    method: Method
    settings: Table
    axes: tuple[str, ...]
    """The settings that have other values elsewhere in the grid."""
    space: dict[str, tuple[Any, ...]]
    usual_rounds: int | None
    """Those of the other methods, if the file gives this one its own."""


@dataclass(frozen=True)
class Sweep:
    name: str
    experiments: list[Experiment]
    seeds: list[int]
    tuning: Tuning | None
    partitions: dict[str, Partition]
    """Those that the sweep makes for itself, by name."""
    machine: Table
    """Devices, folders and plugins: what has no bearing on a result."""
    report: ReportOptions


def read_sweep(path: Path, flags: Table) -> Sweep:
    """`flags` override the file, except that `algorithm` and `dataset` pick among its own."""
    try:
        file = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {error}. A sweep is a TOML file in UTF-8.") from None
    try:
        return sweep_of(path.stem, file, path.parent, flags)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def sweep_of(title: str, keys: Table, beside: Path, flags: Table) -> Sweep:
    """Paths among the keys are relative to `beside`."""
    file, flags = _table(keys, "the sweep"), dict(flags)
    for name in _NOT_FOR_A_FILE.keys() & (file.keys() | (flags.keys() - {"fresh"})):
        raise UsageError(f"`{name}` has no place in a sweep. {_NOT_FOR_A_FILE[name]}")
    machine = _machine(beside, file, flags)
    load_plugins(machine["plugin"])
    _refuse_unknown(file, [*Config.fields(), *method_flags(), *_SECTIONS], "key")
    _refuse_unknown(flags, [*Config.fields(), *method_flags(), "raw"], "flag")
    picks = _axes({name: flags.pop(name) for name in ("algorithm", "dataset") if name in flags})
    raw = {source: Path(path).expanduser() for source, path in flags.pop("raw", {}).items()}
    forced = _axes({name: value for name, value in flags.items() if name not in machine})
    common = _axes({k: v for k, v in file.items() if k not in (*_SECTIONS, *_OF_THE_MACHINE)}) | forced

    seeds = list(dict.fromkeys(Config.parse({"seed": seed}).seed for seed in common.pop("seed", [0])))
    names = [str(name) for name in common.pop("algorithm", [Config.algorithm])]
    # A method with a model or a recipe of its own is not comparable with the rest: it runs only when named.
    everyone = [method for method in METHODS if not (method.model or method.defaults)]
    methods = {m.name: m for name in names for m in (everyone if fold(name) == "all" else [METHODS[name]])}
    of_method = _per_method(file.get("method", {}), "method", methods)
    partitions, of_data = _partitions(file.get("data", {}), beside, raw)
    datasets = [*partitions, *map(str, common.pop("dataset", [] if partitions else [Config.dataset]))]
    tuning, space, spaces = _tuning(file.get("tune"), seeds, methods)
    for name in space.keys() & common.keys():
        raise UsageError(f"`{name}` is both fixed and in [tune.space]. Take it out of one of them.")
    read = {*Config.fields(), *(name for method in methods.values() for name in method.options.fields())}
    for name in {*common, *space, *(name for axes in of_data.values() for name in axes)} - read:
        raise UsageError(f"None of the sweep's methods reads `{name}`. Take it out.")

    experiments: list[Experiment] = []
    runs_each = len(seeds) + (tuning.trials if tuning else 0)
    for dataset in _picked(datasets, picks.get("dataset"), "data set"):
        for method in (methods[name] for name in _picked(methods, picks.get("algorithm"), "method")):
            shared, own = common | of_data.get(dataset, {}), of_method.get(method.name, {})
            usual_rounds = None
            if "global_rounds" in own.keys() - forced.keys():
                usual_rounds = max(_read_by(method, shared).get("global_rounds", [Config.global_rounds]))
            axes = _read_by(method, shared | own | {name: forced[name] for name in forced.keys() - {"seed"}})
            if (len(experiments) + math.prod(map(len, axes.values()))) * runs_each > MOST_RUNS:
                raise UsageError(f"It asks for more than {MOST_RUNS:,} runs. Shorten its lists.")
            searched = _space(method, axes, space, spaces.get(method.name, {})) if tuning else {}
            varied = tuple(name for name, values in axes.items() if len(values) > 1)
            for point in _points(axes):
                if "profiles" in point:
                    point["profiles"] = str((beside / Path(point["profiles"]).expanduser()).resolve())
                settings = {"dataset": dataset, "algorithm": method.name} | point
                experiments.append(Experiment(method, settings, varied, searched, usual_rounds))
    used = {name: partitions[name] for e in experiments if (name := e.settings["dataset"]) in partitions}
    report = report_options(_table(file.get("report", {}), "report"))
    _picked(methods, [*filter(None, [*report.methods, report.baseline])], "method")
    if report.out:
        report = report.replace(out=str(beside / Path(report.out).expanduser()))
    if "algorithm" in picks:  # The part may lack the methods that the report names.
        part = {fold(each.method.name) for each in experiments}
        report = report.replace(
            methods=(), baseline=report.baseline if fold(report.baseline or "") in part else None
        )
    return Sweep(title, experiments, seeds, tuning, used, machine, report)


def _table(value: Any, where: str, has_names: bool = False) -> Table:
    """Keys are read as flags are, unless they are names of methods or data sets."""
    if not isinstance(value, dict):
        raise UsageError(f"`{where}` must be a table, which starts with a line such as [{where}].")
    table = {key if has_names else key.replace("-", "_"): each for key, each in value.items()}
    if len(table) < len(value):
        raise UsageError(f"A key of {where} is there twice, once with - and once with _. Keep one.")
    return table


def _refuse_unknown(table: Mapping[str, Any], known: Collection[str], what: str) -> None:
    for name in (name for name in table if name not in known):
        raise unknown_name(what, name, known)


def _axes(table: Table) -> Axes:
    axes = {name: [*value] if isinstance(value, _LISTS) else [value] for name, value in table.items()}
    for name, values in axes.items():
        if not values or any(isinstance(value, _LISTS | dict) for value in values):
            raise UsageError(f"`{name}` must be a value, or a list of one or more values.")
    return axes


def _points(axes: Axes) -> Iterator[Table]:
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def _machine(beside: Path, file: Table, flags: Table) -> Table:
    machine = {name: file[name] for name in _OF_THE_MACHINE & file.keys()}
    machine |= {
        name: beside / Path(str(machine[name])).expanduser()
        for name in {"data_dir", "results_dir"} & {*machine}
    }
    machine |= {name: flags[name] for name in _OF_THE_MACHINE & flags.keys()}
    machine["plugin"] = [
        str((folder / Path(each).expanduser()).absolute())
        for folder, table in ((beside, file), (Path(), flags))
        for each in Config.parse({"plugin": table.get("plugin")}).plugin
    ]
    checked = Config.parse(machine)
    return {name: getattr(checked, name) for name in machine}


def _run_settings(value: Any, where: str, known: Collection[str]) -> Axes:
    table = _table(value, where)
    for name in table.keys() & _NOT_PER_METHOD:
        raise UsageError(f"`{name}` cannot be set in [{where}]. Move it above the first [table].")
    _refuse_unknown(table, known, f"[{where}] key")
    return _axes(table)


def _per_method(value: Any, where: str, methods: Collection[str]) -> dict[str, Axes]:
    found = {}
    for name, table in _table(value, where, has_names=True).items():
        method = METHODS[name]
        if method.name not in methods:
            raise UsageError(
                f"[{where}.{name}] is for a method that `algorithm` does not list. Add it there."
            )
        found[method.name] = _run_settings(
            table, f"{where}.{name}", [*Config.fields(), *method.options.fields()]
        )
    return found


def _read_by(method: Method, axes: Axes) -> Axes:
    """The axes that bear on this method, with their values checked and in one spelling."""
    read = {}
    for name, values in axes.items():
        owner = Config if name in Config.fields() else method.options
        if name == "model" and any(map(callable, values)):
            raise UsageError(
                'A sweep takes models by name: call MODELS.add("Net", from_factory(Net, "Net")).'
            )
        if name in owner.fields():
            checked = [getattr(owner.parse({name: value}), name) for value in values]
            if name == "model":
                checked = [find_architecture(each).name for each in checked]
            read[name] = list(dict.fromkeys(checked))
    return read


def _picked(names: Collection[str], wanted: list[str] | None, what: str) -> list[str]:
    by_fold = {fold(name): name for name in names}
    for name in (name for name in wanted or () if fold(name) not in by_fold):
        raise unknown_name(f"{what} in this sweep", name, names)
    return [name for key, name in by_fold.items() if not wanted or key in map(fold, wanted)]


def _partitions(
    value: Any, beside: Path, raw: dict[str, Path]
) -> tuple[dict[str, Partition], dict[str, Axes]]:
    """Each partition, and the settings of the runs on it."""
    partitions, of_data, taken = {}, {}, set()
    kinds = {name: get_args(hint) or (hint,) for name, hint in get_type_hints(Settings).items()}
    given_raw, sources = {fold(name): path for name, path in raw.items()}, set()
    for title, entry in _table(value, "data", has_names=True).items():
        table = _table(entry, f"data.{title}")
        _refuse_unknown(table, [*kinds, "source", "raw", "run"], f"[data.{title}] key")
        if not isinstance(source := table.pop("source", None), str) or fold(source) == fold(title):
            raise UsageError(f'[data.{title}] needs a name of its own, and a line such as source = "Digits".')
        sources.add(source)
        folder = beside / Path(str(table.pop("raw"))).expanduser() if "raw" in table else None
        run = _run_settings(table.pop("run", {}), f"data.{title}.run", [*Config.fields(), *method_flags()])
        axes = _axes(table)
        if math.prod(map(len, axes.values())) > MOST_RUNS:
            raise UsageError(
                f"[data.{title}] asks for more than {MOST_RUNS:,} partitions. Shorten its lists."
            )
        for point in _points(axes):
            name = title + "".join(f"-{key}{point[key]}" for key in axes if len(axes[key]) > 1)
            if not can_name_a_file(name) or fold(name) in taken:
                raise UsageError(f"{name!r} is taken, or cannot name a folder. Rename [data.{title}].")
            settings = Settings(**{key: _typed(key, each, kinds[key]) for key, each in point.items()})
            partitions[name] = Partition(source, settings, given_raw.get(fold(source), folder))
            of_data[name] = run
            taken.add(fold(name))
    for name in (name for name in raw if fold(name) not in map(fold, sources)):
        raise UsageError(f"--raw names {name}, which is the source of no [data] table. Leave it out.")
    return partitions, of_data


def _typed(name: str, value: Any, kinds: tuple[type, ...]) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    value = float(value) if float in kinds and type(value) is int else value
    if type(value) not in kinds:
        raise UsageError(f"`{name}` of a partition must be of type {kinds[0].__name__}, not {value!r}.")
    return value


def _tuning(
    value: Any, seeds: list[int], methods: Collection[str]
) -> tuple[Tuning | None, Axes, dict[str, Axes]]:
    """With the space for all methods, and those for single ones."""
    if value is None:
        return None, {}, {}
    table = _table(value, "tune")
    _refuse_unknown(table, [*Tuning.fields(), "space", "method"], "[tune] key")
    tuning = Tuning.parse(table)
    if tuning.seed in seeds:
        raise UsageError(f"Seed {tuning.seed} tunes, so it cannot be reported too. Change `seed` in [tune].")
    space = _run_settings(table.get("space", {}), "tune.space", [*Config.fields(), *method_flags()])
    spaces = _per_method(table.get("method", {}), "tune.method", methods)
    for name in {"global_rounds", "validation_share"} & {*space, *itertools.chain(*spaces.values())}:
        raise UsageError(f"`{name}` must be the same in every trial. Take it out of the search.")
    return tuning, space, spaces


def _space(method: Method, fixed: Axes, common: Axes, own: Axes) -> dict[str, tuple[Any, ...]]:
    """What the file fixes is not searched."""
    for name in own.keys() & fixed.keys():
        raise UsageError(f"`{name}` is both fixed and in [tune.method.{method.name}]. Take it out of one.")
    listed: dict[str, Any] = {"local_learning_rate": DEFAULT_RATES} | method.options.search_space()
    listed |= _read_by(method, common | own)
    space = {name: tuple(values) for name, values in listed.items() if name not in fixed}
    if math.prod(map(len, space.values())) > MOST_RUNS:
        raise UsageError(f"{method.name}'s search space has over {MOST_RUNS:,} points. Shorten its lists.")
    return space
