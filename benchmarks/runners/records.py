"""The log of finished measurements: one JSON object a line."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from runners.follow import Measured

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Record:
    workload: str
    program: str
    conditions: str
    """The work, the device and the cores. A measurement stands for another only if these are the same."""
    begun: str
    """When the command that made it was started."""
    measured: Measured
    reused: bool = False


def append(path: Path, record: Record) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps({"format_version": FORMAT_VERSION, **asdict(record)}) + "\n")


def latest(path: Path, workload: str, program: str, conditions: str) -> list[Record]:
    """All passes of the last command that made this measurement."""
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    rows = [
        row for row in map(json.loads, filter(None, lines)) if row.pop("format_version") == FORMAT_VERSION
    ]
    wanted = (workload, program, conditions)
    found = [each for each in map(_record, rows) if (each.workload, each.program, each.conditions) == wanted]
    return [replace(each, reused=True) for each in found if each.begun == found[-1].begun]


def _record(row: dict[str, Any]) -> Record:
    accuracies = {int(number): value for number, value in row["measured"]["accuracies"].items()}
    return Record(**row | {"measured": Measured(**row["measured"] | {"accuracies": accuracies})})
