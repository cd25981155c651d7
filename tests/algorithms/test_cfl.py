import numpy as np
import pytest
import torch
from scipy.cluster.hierarchy import cut_tree, linkage
from scipy.spatial.distance import pdist, squareform

from flcore.algorithms.clustered.cfl import bipartition
from tests import toys
from tests.algorithms import maths
from tests.tracing import Trace, assert_close

# Even clients hold class 0 and odd ones mostly class 1.
CAMPS = toys.clients(sizes=(12, 11, 10, 9, 8, 7), labels=[[0], [1, 1, 1, 2]] * 3)
ALWAYS = {"dataset": CAMPS, "eps1": 100, "warmup_rounds": 1}


def halves(distances):
    """By SciPy, with the first row's half first."""
    labels = cut_tree(linkage(distances, "complete"), 2).ravel()
    return [np.flatnonzero(side).tolist() for side in (labels == labels[0], labels != labels[0])]


def flat(w):
    return torch.cat([t.flatten() for t in w.values()]).numpy()


def test_rounds_follow_the_maths():
    run = Trace("CFL", rounds=4, **ALWAYS)
    clusters = [(list(range(6)), run.initial)]
    for t in range(4):
        following = []
        for members, w in clusters:
            trained = [maths.sgd(w, run.batches(t, i)) for i in members]
            groups = [range(len(members))]
            if t >= 1 and len(members) > 2:
                groups = halves(pdist([flat(v) - flat(w) for v in trained], "cosine"))
            following += [([members[j] for j in g], maths.average([trained[j] for j in g])) for g in groups]
        clusters = following
    assert run.server(2)["cluster_of"] == {i: i % 2 for i in range(6)}
    assert len(run.server()["models"]) == len(clusters) == 4
    for members, w in clusters:
        for i in members:
            assert_close(run.logits(i), maths.logits(w, run.data(i, "test")[0]))


def test_a_split_needs_a_short_mean_update_and_a_long_single_one():
    def splits(**thresholds):
        return (
            len(Trace("CFL", rounds=1, dataset=CAMPS, warmup_rounds=0, **thresholds).server()["models"]) == 2
        )

    run = Trace("FedAvg", rounds=0, dataset=CAMPS)
    updates = np.array(
        [flat(maths.sgd(run.initial, run.batches(0, i))) - flat(run.initial) for i in range(6)]
    )
    net, longest = np.linalg.norm(updates.mean(0)), np.linalg.norm(updates, axis=1).max()
    assert splits(eps1=1.01 * net, eps2=0.99 * longest)
    assert not splits(eps1=0.99 * net, eps2=0.99 * longest)
    assert not splits(eps1=1.01 * net, eps2=1.01 * longest)


def test_by_default_it_splits_clients_that_disagree_and_no_others():
    twins = toys.clients(sizes=(12,)) * 4
    opposed = [{split: (x, (y + i) % 3) for split, (x, y) in twins[0].items()} for i in range(3)] * 2
    flags = {"rounds": 3, "warmup_rounds": 2, "local_learning_rate": 0.5, "batch_size": 100}
    assert len(Trace("CFL", dataset=twins, **flags).server()["models"]) == 1
    assert len(Trace("CFL", dataset=opposed, **flags).server()["models"]) == 2


def test_without_splits_it_is_fedavg_on_equal_clients():
    equal = toys.clients(sizes=(9, 9, 9))
    run = Trace("CFL", eps1=0, warmup_rounds=0, dataset=equal)
    assert_close(run.server()["models"], {0: Trace("FedAvg", dataset=equal).server()["model"]})


def test_a_client_that_misses_a_split_takes_the_model_that_fits_it_best():
    run = Trace("CFL", join_ratio=0.67, **ALWAYS)
    assert sorted(run.server()["cluster_of"]) == run.cohort(1) != run.cohort(0)
    for i in set(range(6)) - set(run.cohort(1)):
        best = min((float(maths.ce(w, *run.data(i))), k) for k, w in run.server()["models"].items())[1]
        assert_close(run.logits(i), maths.logits(run.server()["models"][best], run.data(i, "test")[0]))


@pytest.mark.parametrize("count", [3, 8, 30])
def test_the_bipartition_is_complete_linkage(count):
    distances = pdist(np.random.default_rng(count).normal(size=(count, 4)))
    assert [sorted(group) for group in bipartition(squareform(distances))] == halves(distances)
