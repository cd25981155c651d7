"""Where files go by default, and how to write so that neither a crash nor a closed pipe does harm."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from flcore.errors import RunError


def say(text: str, stream: TextIO | None = None) -> None:
    """Print a line. A closed pipe or terminal must not end the work."""
    try:
        print(text, file=stream, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), (stream or sys.stdout).fileno())


def default_folder(name: str) -> Path:
    """`dataset` or `results`: the checkout's when run from one, else under the current folder."""
    checkout = Path(__file__).resolve().parents[2]
    return (checkout if (checkout / "system" / "main.py").is_file() else Path.cwd()) / name


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """For a run's own files."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write to {folder}: {error}. What was saved before is intact, "
            "and the run can be resumed once there is room."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a name to write to; it becomes `path` only once it is whole and on the disk."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        yield draft
        with draft.open("r+b") as written:
            os.fsync(written.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
