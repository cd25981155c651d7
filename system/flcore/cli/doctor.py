"""`flcore doctor`: whether this machine can run experiments."""

from pathlib import Path

from flcore.cli.parser import Parser
from flcore.errors import RunError
from flcore.files import default_folder, say


def main(argv: list[str]) -> None:
    parser = Parser("doctor", "Check devices, memory and disk, and make a trial run in a temporary folder.")
    for flag, name in (("data", "dataset"), ("results", "results")):
        parser.add_argument(
            f"--{flag}-dir",
            f"--{flag}_dir",
            type=Path,
            default=default_folder(name),
            metavar="DIR",
            help="default: %(default)s",
        )
    arguments = parser.read(argv)
    from flcore.doctor import examine  # After the flags, so that --help does not wait for PyTorch.

    failed = []
    for name, finding in examine(arguments.data_dir, arguments.results_dir):
        say(f"{finding.verdict:6}{name:18}{finding.text.rstrip('.')}. {finding.remedy}".rstrip())
        if finding.verdict == "FAIL":
            failed.append(name)
    if failed:
        raise RunError(f"These checks failed: {', '.join(failed)}.")
