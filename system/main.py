"""PFLlib's entry point: the same as `flcore run`. It can replace the main.py of a PFLlib checkout."""

import sys
from pathlib import Path

from flcore.cli import main

if __name__ == "__main__":
    checkout = Path(__file__).parent.resolve().parent
    folders = {"data_dir": checkout / "dataset", "results_dir": checkout / "results"}
    sys.exit(main(["run", *sys.argv[1:]], **(folders if folders["data_dir"].is_dir() else {})))
