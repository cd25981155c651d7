"""Text on its way out, to a console or a spreadsheet."""

import os
import sys
from collections.abc import Callable
from typing import Any, TextIO


class Outlasting:
    """A stream whose troubles do not end the work: a closed pipe or terminal, or letters that it lacks."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._try(self._stream.write, text)
        except UnicodeEncodeError:  # Windows gives pipes and files a legacy code page.
            self._try(self._stream.write, text.encode("ascii", "backslashreplace").decode())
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


def for_spreadsheet(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
