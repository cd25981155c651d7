import re
import runpy
import shlex
from pathlib import Path

import pytest

from flcore.algorithms import METHODS
from flcore.cli import main
from flcore.data import DATASETS
from flcore.models import MODELS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def in_a_fresh_place(tmp_path, monkeypatch):
    for registry in (METHODS, MODELS, DATASETS):
        monkeypatch.setattr(registry, "_entries", dict(registry._entries))
    monkeypatch.setattr("flcore.files.default_folder", lambda name: tmp_path / name)
    monkeypatch.chdir(ROOT)
    return tmp_path / "results"


def test_the_table_of_methods_is_current():
    page = runpy.run_path(str(ROOT / "docs" / "write_methods.py"))["page"]()
    assert (ROOT / "docs" / "methods.md").read_text(encoding="utf-8") == page, "run docs/write_methods.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("name", ["running.md", "new-method.md", "simulation.md"])
def test_the_examples_run(name, in_a_fresh_place, tmp_path):
    blocks = dict(re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "docs" / name).read_text("utf-8"), re.S))
    assert main(shlex.split(blocks["sh"])[1:]) == 0
    (tmp_path / "example.py").write_text(blocks["python"])
    runpy.run_path(str(tmp_path / "example.py"), run_name="__main__")
    assert len(list(in_a_fresh_place.glob("*.h5"))) == 2


def test_the_demo_compares_methods_that_learn(in_a_fresh_place, capsys):
    runpy.run_path(str(ROOT / "examples" / "demo.py"))
    accuracies = re.findall(r"^\w+ +([\d.]+)%", capsys.readouterr().out, re.M)
    assert len(accuracies) == 5 and min(map(float, accuracies)) > 85
    assert (in_a_fresh_place / "demo" / "Digits-DNN-accuracy-round.png").exists()
