"""An argument parser whose complaints are one line, and name the nearest flag."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from flcore.errors import UsageError
from flcore.names import unknown_name


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str) -> None:
        super().__init__(prog=f"flcore {command}", description=description, allow_abbrev=False)
        self.usage = "%(prog)s [ARGUMENTS]"

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")

    def read(self, argv: Sequence[str], intermixed: bool = False) -> argparse.Namespace:
        """`intermixed` lets flags stand between the words of a list."""
        # Checked first, because argparse would take `-algoo X` for `-al` with the value `goo`.
        for flag in (word.split("=")[0] for word in argv):
            if (
                flag.startswith("-")
                and flag.lstrip("-")[:1].isalpha()
                and flag not in self._option_string_actions
            ):
                shown = [s for action in self._actions for s in action.option_strings[:2]]
                raise unknown_name("flag", flag, shown)
        return self.parse_intermixed_args(argv) if intermixed else self.parse_args(argv)
