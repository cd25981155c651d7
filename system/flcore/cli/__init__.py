"""The `flcore` command."""

import importlib
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

import flcore
from flcore.errors import RunError, UsageError
from flcore.executors.processes import NURSERY
from flcore.files import Outlasting, say
from flcore.names import unknown_name

COMMANDS = {
    "run": "run one experiment, or resume it",
    "data": "prepare a data set and partition it among clients",
    "list": "show the algorithms, models or data sets",
    "sweep": "tune and run a grid of experiments",
    "report": "make tables, plots and a web page from result files",
    "vertical": "train on columns that different parties hold",
    "nas": "search for an architecture, or train one",
    "doctor": "check that this machine can run experiments",
}
_RESUMABLE = ("run", "sweep", "vertical", "nas")
_HANDLERS: dict[int, Any] = {signal.SIGTERM: signal.default_int_handler}
if sys.platform != "win32":
    _HANDLERS[signal.SIGHUP] = signal.SIG_IGN  # A run outlives its terminal.


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 done, 2 bad usage or input, 1 a failed run, 130 interrupted."""
    command, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    before = {number: signal.signal(number, handler) for number, handler in _HANDLERS.items()}
    try:
        if command in ("-h", "--help"):
            print(
                "usage: flcore COMMAND [--help]\n",
                *(f"  {name:10}{text}" for name, text in COMMANDS.items()),
                sep="\n",
            )
        elif command == "--version":
            print(f"flcore {flcore.__version__}")
        elif command in COMMANDS:
            if command == "run" and "torch" not in sys.modules:
                NURSERY.start()  # So that the workers' PyTorch loads while ours does.
            with redirect_stdout(Outlasting(sys.stdout)), redirect_stderr(Outlasting(sys.stderr)):
                importlib.import_module(f"flcore.cli.{command}").main(rest)
        else:
            raise unknown_name("command", command, COMMANDS)
    except (UsageError, RunError) as error:
        say(f"flcore: {error}", sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        say(
            "\nflcore: interrupted."
            + " The same command, without --fresh, resumes the run." * (command in _RESUMABLE),
            sys.stderr,
        )
        return 130
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return 0
