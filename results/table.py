"""Print and write the tables of `flcore report`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "system"))

from flcore.cli import main

if __name__ == "__main__":
    sys.exit(main(["report", "--show", "accuracy", "clients", "cost", "--only=tables", *sys.argv[1:]]))
