import csv
import itertools
import json
from types import SimpleNamespace

import h5py
import numpy as np
import pytest

from flcore.cli import main


@pytest.fixture
def write(tmp_path):
    """Writes a result file by hand, as docs/results.md describes it, with one list of scores a key."""

    numbers = itertools.count()

    def writing(algorithm, seed, accuracy, keys=(), status="finished", partition="aaaaaaaa", **settings):
        path = tmp_path / f"run{next(numbers):03}.h5"
        config = {"dataset": "Toy", "model": "DNN", "algorithm": algorithm, "seed": seed} | settings
        with h5py.File(path, "w") as file:
            file.attrs.update(format_version=1, status=status, seed=seed, partition_hash=partition)
            file.attrs["config"] = json.dumps(config)
            file.update({"round": np.arange(len(accuracy)), "rs_test_acc": accuracy} | dict(keys))
        return path

    return writing


@pytest.fixture
def report(tmp_path, capsys):
    def reporting(*flags, only=("tables",)):
        status = main(["report", str(tmp_path), *map(str, flags), "--only", *only])
        out, err = capsys.readouterr()
        folder, records = tmp_path / "report", []
        if status == 0 and "tables" in only:
            records = list(csv.DictReader((folder / "summary.csv").read_text("utf-8").splitlines()))
        rows = {record["method"]: record for record in records}
        return SimpleNamespace(status=status, out=out, err=err, folder=folder, records=records, rows=rows)

    return reporting
