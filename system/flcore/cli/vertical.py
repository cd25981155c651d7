"""`flcore vertical`: training on columns that different parties hold."""

from pathlib import Path
from typing import Any, get_origin

from flcore.cli import run
from flcore.cli.parser import Parser
from flcore.config import Config
from flcore.options import Options
from flcore.vertical.running import run_vertical
from flcore.vertical.settings import AS_IN_ANY_RUN, GROUPS

_DESCRIPTION = (
    "Train one network on columns that different parties hold, with the labels on the server. "
    "The same command resumes it, and a larger -gr extends it."
)


def main(argv: list[str]) -> None:
    parser = Parser("vertical", _DESCRIPTION)
    parser.add_argument("--config", metavar="FILE.toml", help="settings by long name; flags override them")
    for options in GROUPS:
        _add_flags(parser.add_argument_group(options.__doc__), options, tuple(options.fields()))
    _add_flags(parser.add_argument_group("As in `flcore run`"), Config, AS_IN_ANY_RUN)
    flags = {name: value for name, value in vars(parser.read(argv)).items() if value is not None}
    from_file = run.read_config(Path(flags.pop("config"))) if "config" in flags else {}
    run_vertical(**from_file | flags)


def _add_flags(group: Any, options: type[Options], names: tuple[str, ...]) -> None:
    kinds = options.kinds()
    for name in names:
        field = options.fields()[name]
        help = field.metadata["help"] + f" (default: {field.default})" * bool(field.default)
        if get_origin(kinds[name]) is tuple:
            spellings = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
            group.add_argument(*spellings, dest=name, action="append", metavar="X", help=help)
        else:
            run.add_flag(
                group, name, field.metadata["short"], kinds[name], help, "|".join(field.metadata["choices"])
            )
