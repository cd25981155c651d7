import pickle
import shutil

import numpy as np
import pytest

from flcore.data import from_clients
from flcore.data.samples import SPLITS
from tests import toys


def contents(data):
    return [data.load(client, split) for client in range(data.num_clients) for split in SPLITS]


def shipped(data, folder):
    for name, path in data.files().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)


@pytest.fixture(params=["Digits", "Digits --partition overlap --alpha 1", "Synthetic", "memory"])
def data(request, flcore_data):
    if request.param == "memory":
        return from_clients(toys.clients("text"))
    return flcore_data(*request.param.split(), "--clients", 3, "--validation-share", 0.2, "--concept-shift")


def test_labels_are_those_that_load_gives(data):
    labels = [data.labels(client, split) for client in range(data.num_clients) for split in SPLITS]
    np.testing.assert_equal(labels, [y for _, y in contents(data)])
    assert {each.dtype for each in labels} == {np.dtype(np.int64)}


def test_a_copy_of_its_files_is_all_that_a_data_set_needs(data, home, tmp_path):
    expected, sent = contents(data), pickle.dumps(data.relocated(tmp_path / "node"))
    shipped(data, tmp_path / "node")
    shutil.rmtree(home, ignore_errors=True)
    arrived = pickle.loads(sent)
    np.testing.assert_equal(contents(arrived), expected)
    assert (arrived.name, arrived.partition_hash) == (data.name, data.partition_hash)
    assert arrived.files() == {name: tmp_path / "node" / name for name in arrived.files()}


def test_partitions_share_a_folder_and_one_set_aside_still_ships(flcore_data, home, tmp_path):
    both = [flcore_data("Digits", "--clients", 2), flcore_data("Digits", "--clients", 3)]
    expected = [contents(data) for data in both]
    for data in both:
        shipped(data, tmp_path / "node")
    shutil.rmtree(home)
    np.testing.assert_equal([contents(data.relocated(tmp_path / "node")) for data in both], expected)
    assert len(list((tmp_path / "node").rglob("x.npy"))) == 1
