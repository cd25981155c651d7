"""Data folders written in format 1 must go on giving the same samples.

The store in the fixture has 24 samples: number `i` is `[i, -i]`, of class `i % 3`.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

from flcore.data import DataSpec, open_dataset
from flcore.data.samples import SPLITS

FIXTURE = Path(__file__).parents[1] / "fixtures" / "partition-1"


@pytest.fixture
def opened(home):
    shutil.copytree(FIXTURE, home)
    return lambda name: open_dataset(name, home, print)


@pytest.mark.parametrize(
    ("name", "partition_hash", "clients", "last_clients_rows"),
    [
        ("Stored", "0ad4f965cc99ede3", 3, [[0, 5, 19, 13], [22, 2], [20, 6]]),
        ("Overlap", "f1a9bd2334e72f54", 1000000, [[10, 13, 1, 10, 9], [22, 22], [21, 21, 6]]),
    ],
)
def test_partitions_of_stored_samples(opened, name, partition_hash, clients, last_clients_rows):
    data = opened(name)
    assert (data.spec, data.classes) == (DataSpec("vector", (2,), 3), ["red", "green", "blue"])
    assert (data.partition_hash, data.num_clients) == (partition_hash, clients)
    for split, rows in zip(SPLITS, last_clients_rows, strict=True):
        x, y = data.load(clients - 1, split)
        assert (x.tolist(), y.tolist()) == ([[row, -row] for row in rows], [row % 3 for row in rows])


def test_synthetic(opened):
    data = opened("Synthetic")
    x, y = data.load(0, "test")
    assert data.sizes("train").tolist() == [66, 124, 48, 124]
    assert y[:10].tolist() == [3, 6, 6, 6, 6, 6, 8, 6, 3, 8]
    np.testing.assert_allclose(x[0, :3], [-2.14321, 0.58622, 1.67409], atol=1e-5)
