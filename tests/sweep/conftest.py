import csv
from types import SimpleNamespace

import pytest

from flcore.algorithms import METHODS
from flcore.cli import main

SMALL = """
model = "DNN"
device = "cpu"
batch_size = 32
report = { only = "tables" }
"""


def records(path):
    return list(csv.DictReader(path.read_text("utf-8").splitlines())) if path.exists() else []


@pytest.fixture
def sweep(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(METHODS, "_entries", dict(METHODS._entries))
    monkeypatch.setattr("os.fsync", lambda file: None)

    def sweeping(text, *flags, name="study", start=SMALL):
        file, folder = tmp_path / f"{name}.toml", tmp_path / "results" / name
        file.write_text(start + text, encoding="utf-8")
        places = ["--data-dir", str(tmp_path / "dataset"), "--results-dir", str(folder.parent)]
        status = main(["sweep", str(file), *places, "--executor", "serial", *flags])
        out, err = capsys.readouterr()
        tables = {"runs": records(folder / "report" / "runs.csv"), "trials": records(folder / "tuning.csv")}
        return SimpleNamespace(status=status, out=out, err=err, folder=folder, **tables)

    return sweeping
