"""Clients that are drawn when they are loaded: the overlap partition and Synthetic."""

import pickle
import tracemalloc

import numpy as np
import pytest
from scipy import stats
from sklearn.linear_model import LogisticRegression

from flcore.data import Samples
from flcore.data.samples import SPLITS
from flcore.errors import UsageError


def numbered(labels, **more):
    """Each sample is its own row number."""
    return Samples(np.arange(len(labels), dtype=np.float32)[:, None], np.asarray(labels), **more)


def rows_seen(data, split):
    return {int(row) for client in range(data.num_clients) for row in data.load(client, split)[0].ravel()}


def mixes(data, split):
    counts = [
        np.bincount(data.labels(c, split), minlength=data.spec.num_classes) for c in range(data.num_clients)
    ]
    return counts / data.sizes(split)[:, None]


@pytest.mark.parametrize("alpha", [None, 1e-6, 1.0])
def test_no_sample_or_group_is_in_two_splits_of_any_clients(partitioned, alpha):
    samples = numbered(np.arange(120) % 3, groups=np.arange(120) // 2)
    data = partitioned(samples, partition="overlap", clients=200, alpha=alpha, validation_share=0.2)
    pools = [{row // 2 for row in rows_seen(data, split)} for split in SPLITS]
    assert [len(pool) for pool in pools] == [36, 9, 15] and len(set.union(*pools)) == 60
    for split, size in zip(SPLITS, (60, 15, 25), strict=True):
        x, y = data.load(199, split)
        assert data.sizes(split).tolist() == [size] * 200
        assert len(y) == size and (x.ravel() % 3 == y).all()


def test_an_official_test_split_is_the_test_pool_even_if_it_lacks_a_class(partitioned):
    samples = numbered([0, 1, 2] * 10 + [0, 2] * 5, is_test=np.arange(40) >= 30, keep_split=True)
    data = partitioned(samples, partition="overlap", clients=50, alpha=1e-6)
    assert (rows_seen(data, "train"), rows_seen(data, "test")) == (set(range(30)), set(range(30, 40)))


@pytest.mark.parametrize("alpha", [0.1, 2.0])
def test_class_mixes_are_dirichlet_and_the_same_in_every_split(partitioned, alpha):
    samples = numbered(np.arange(8000) % 4, is_test=np.arange(8000) >= 4000, keep_split=True)
    data = partitioned(samples, partition="overlap", clients=500, alpha=alpha, samples_per_client=2000)
    train, test = mixes(data, "train"), mixes(data, "test")
    assert train.var() == pytest.approx(stats.dirichlet.var([alpha] * 4)[0], rel=0.1)
    assert np.abs(train - test).max() < 0.12


def test_without_alpha_clients_differ_only_by_chance(partitioned):
    mix = mixes(partitioned(numbered(np.arange(4000) % 5 == 0), partition="overlap", clients=400), "train")
    assert mix[:, 1].mean() == pytest.approx(0.2, abs=0.02)
    assert mix[:, 1].var() == pytest.approx(0.2 * 0.8 / 75, rel=0.2)


def test_synthetic_inputs_follow_the_paper(flcore_data):
    data = flcore_data("Synthetic", "--beta", 3, "--clients", 300, "--samples-per-client", 80)
    x = np.array([data.load(client, "train")[0] for client in range(300)])
    np.testing.assert_allclose(x.var(axis=1, ddof=1).mean(axis=0), np.arange(1, 61) ** -1.2, rtol=0.05)
    centres = x.mean(axis=1)
    assert centres.var(axis=1, ddof=1).mean() == pytest.approx(1, abs=0.05)
    assert centres.mean(axis=1).std() == pytest.approx(3, rel=0.15)
    assert not np.isin(data.load(0, "test")[0], x[0]).all(axis=1).any()


def test_synthetic_sizes_are_log_normal_and_are_what_loads(flcore_data):
    data = flcore_data("Synthetic", "--clients", 50_000, "--validation-share", 0.1)
    totals = sum(data.sizes(split) for split in SPLITS)
    np.testing.assert_allclose(np.log(np.quantile(totals - 49.5, stats.norm.cdf([0, 1]))), [4, 6], atol=0.05)
    assert (totals.min(), totals.max()) == (50, 10_000)
    assert [len(data.load(49_999, split)[1]) for split in SPLITS] == [data.sizes(s)[-1] for s in SPLITS]


def test_a_linear_rule_labels_a_synthetic_client_and_only_iid_clients_share_it(flcore_data):
    def scores(*flags):
        data = flcore_data("Synthetic", "--clients", 2, "--samples-per-client", 2000, *flags)
        rule = LogisticRegression(C=100, max_iter=1000).fit(*data.load(0, "train"))
        return [rule.score(*data.load(client, "test")) for client in (0, 1)]

    own, other = scores("--beta", 0)
    assert own > 0.9 and other < 0.5
    assert min(scores("--partition", "iid")) > 0.85


def test_synthetic_alpha_changes_no_label_and_says_so(flcore_data, capsys):
    one, other = (flcore_data("Synthetic", "--alpha", alpha, "--clients", 5) for alpha in (0, 1))
    assert "changes no label" in capsys.readouterr().out
    np.testing.assert_array_equal(mixes(one, "train"), mixes(other, "train"))


@pytest.mark.parametrize("command", ["Digits --partition overlap", "Synthetic"])
def test_the_hash_follows_every_setting_that_changes_a_client(flcore_data, command):
    changes = ["", "--seed 1", "--samples-per-client 9", "--train-share 0.5", "--concept-shift", ""]
    changes.insert(1, "--beta 2" if command == "Synthetic" else "--alpha 1")
    made = [flcore_data(*command.split(), "--clients", 2, *change.split()) for change in changes]
    contents = [pickle.dumps(data.load(1, "train")) for data in made]
    hashes = [data.partition_hash for data in made]
    assert [*map(hashes.index, hashes)] == [*map(contents.index, contents)] == [0, 1, 2, 3, 4, 5, 0]


@pytest.mark.parametrize("command", ["Digits --partition overlap --alpha 0.5", "Synthetic"])
def test_a_million_clients_take_little_disk_memory_and_print(flcore_data, home, command, capsys):
    flcore_data(*command.split())  # Imports must not count.
    tracemalloc.start()
    try:
        data = flcore_data(*command.split(), "--clients", 1_000_000)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
    assert len(data.sizes("train")) == 1_000_000
    assert len(data.load(999_999, "test")[1]) == data.sizes("test")[-1] > 0
    assert sum(path.stat().st_size for path in home.rglob("*")) < 1e6
    assert len(pickle.dumps(data)) < 2000 and len(capsys.readouterr().out) < 2000
    with pytest.raises(IndexError):
        data.load(1_000_000, "train")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("Digits --clients 1000000", "--partition overlap"),
        ("Synthetic --clients 10000001", "at most 10,000,000"),
        ("Synthetic --samples-per-client 100001", "at most 100,000"),
        ("Synthetic --samples-per-client 1", "at least 2"),
        ("Synthetic --partition dir", "makes its own clients"),
        ("Synthetic --partition iid --beta 0", "--beta has no effect"),
        ("Synthetic --beta -1", "--beta must be"),
        ("Synthetic --rows 10", "--rows has no effect"),
        ("Synthetic --raw .", "reads no files"),
        ("Synthetic --clients 100001 --export-pfllib {home}/out", "two files a client"),
        ("MNIST --beta 1", "Synthetic data set only"),
        ("MNIST --samples-per-client 10", "reads it: overlap"),
        ("MNIST --partition overlap --alpha 0", "positive"),
        ("MNIST --partition overlap --min-size 5", "--samples-per-client"),
        ("MNIST --balance perhaps", "True or False"),
        ("MNIST --client-s 5", "Did you mean --clients"),
    ],
)
def test_refusals(flcore_data, home, command, message):
    with pytest.raises(UsageError, match=message):
        flcore_data(*(word.format(home=home) for word in command.split()))


@pytest.mark.parametrize(("size", "counted"), [(10, 200), (100_000, 20)])
def test_the_summary_stops_early_and_says_so(partitioned, capsys, size, counted):
    data = partitioned(numbered(np.arange(20) % 2), partition="overlap", clients=300, samples_per_client=size)
    client, count = np.loadtxt(data.folder / "counts.csv", int, delimiter=",", skiprows=1, usecols=(0, 3)).T
    assert np.bincount(client, count).tolist() == [size] * counted
    assert f"the first {counted} clients" in capsys.readouterr().out
