"""Where files go by default, and how to write so that neither a crash nor a closed pipe does harm."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from flcore.errors import RunError


class Outlasting:
    """A stream that writes to nothing once its pipe or terminal has closed, which must not end the work."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._try(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def _try(self, action: Callable[..., Any], *arguments: str) -> None:
        try:
            action(*arguments)
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


def say(text: str, stream: TextIO | None = None) -> None:
    print(text, file=Outlasting(stream or sys.stdout), flush=True)


def default_folder(name: str) -> Path:
    """`dataset` or `results`: the checkout's when run from one, else under the current folder."""
    checkout = Path(__file__).resolve().parents[2]
    return (checkout if (checkout / "system" / "main.py").is_file() else Path.cwd()) / name


def chosen_folder(given: str | Path | None, default: str) -> Path:
    """The folder that --data-dir or --results-dir names, or else the default one."""
    return Path(given).expanduser().absolute() if given else default_folder(default)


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
