"""Draw accuracy, AUC and loss curves, and the other figures of `flcore report`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "system"))

from flcore.cli import main

if __name__ == "__main__":
    sys.exit(main(["report", "--y", "accuracy", "auc", "loss", "--only=figures", *sys.argv[1:]]))
