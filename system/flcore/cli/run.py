"""`flcore run`: one experiment."""

import argparse
import tomllib
from pathlib import Path
from typing import Any

from flcore.algorithms import METHODS
from flcore.cli.parser import Parser
from flcore.config import GROUPS, PFLLIB_METHOD_FLAGS
from flcore.errors import UsageError
from flcore.experiment import run
from flcore.planning import method_flags
from flcore.plugins import load_plugins

_DESCRIPTION = "Run one experiment. The same command resumes it, and a larger -gr extends it."
_REPEATABLE = ("plugin", "party", "party_file", "categorical", "ignore")


def main(argv: list[str]) -> None:
    run(**read_settings(argv))


def read_settings(argv: list[str], command: str = "run", description: str = _DESCRIPTION) -> dict[str, Any]:
    """Those that the flags and the --config file give."""
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    early.add_argument("--config", nargs="?")
    early.add_argument("--plugin", nargs="?", action="append", default=[])
    found, _ = early.parse_known_args(argv)
    from_file = read_config(Path(found.config)) if found.config else {}
    # Before the flags are read, since a plugin's method may add some.
    load_plugins(list(filter(None, found.plugin)) or from_file.get("plugin", []))
    flags = vars(_parser(command, description).read(argv))
    del flags["config"]
    return from_file | {name: value for name, value in flags.items() if value is not None}


def read_config(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(
            f"Cannot read --config {path}: {error}. It should be TOML, with long flag names as keys."
        ) from None
    settings = {name.replace("-", "_"): value for name, value in values.items()}
    for name, value in settings.items():
        if isinstance(value, dict) or (isinstance(value, list) and name not in _REPEATABLE):
            raise UsageError(f"{path}: `{name}` must be a single value, such as `global_rounds = 20`.")
    if plugins := settings.get("plugin"):
        settings["plugin"] = [
            path.parent / str(each) for each in (plugins if isinstance(plugins, list) else [plugins])
        ]
    return settings


def _parser(command: str, description: str) -> Parser:
    parser = Parser(command, description)
    parser.add_argument("--config", metavar="FILE.toml", help="settings by long name; flags override them")
    declared = set()
    for options in GROUPS:
        group = parser.add_argument_group(options.__doc__)
        for name, kind in options.kinds().items():
            field = options.fields()[name]
            default = (
                ""
                if field.default in (None, ()) or (kind is bool and not field.default)
                else f" (default: {field.default})"
            )
            choices = "|".join(field.metadata["choices"])
            add_flag(group, name, field.metadata["short"], kind, field.metadata["help"] + default, choices)
            declared.add(name)
    group = parser.add_argument_group("Methods' own flags; `flcore list algorithms NAME` explains each")
    kinds = {method.name: method.options.kinds() for method in METHODS}
    for name in (name for name in method_flags() if name not in declared):
        readers = {method: own[name] for method, own in kinds.items() if name in own}
        kind = bool if bool in readers.values() else str
        add_flag(group, name, PFLLIB_METHOD_FLAGS.get(name), kind, ", ".join(readers) or "read by no method")
    return parser


def add_flag(group: Any, name: str, short: str | None, kind: Any, help: str, choices: str = "") -> None:
    # PFLlib's flags keep their underscores, ours are shown with hyphens, and each takes both.
    long = [f"--{name}", f"--{name.replace('_', '-')}"]
    spellings = [short, *long] if short else long[::-1]
    behaviour: dict[str, Any] = {"metavar": choices or "X"}
    if kind is bool:
        behaviour = {"nargs": "?", "const": True, "metavar": "BOOL"}
    elif name == "plugin":
        behaviour = {"action": "append", "metavar": "FILE.py"}
    older = ["-nb"] if name == "num_classes" else []  # As in the commands published with several papers.
    action = group.add_argument(
        *dict.fromkeys(spellings), *older, dest=name, help=help.replace("%", "%%"), **behaviour
    )
    action.option_strings = spellings[:-1]
