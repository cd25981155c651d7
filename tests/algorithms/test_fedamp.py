import math

import pytest
import torch

from flcore.errors import UsageError
from tests.algorithms import maths
from tests.tracing import Trace, assert_close, assert_same


@pytest.mark.parametrize("alpha", [0.1, 2.0], ids=["convex", "rescaled"])
def test_rounds_follow_the_maths(alpha):
    run = Trace("FedAMP", rounds=4, alphaK=alpha, sigma=0.5, lamda=0.3, join_ratio=0.67)
    uploads = {}
    for t in range(4):
        known = dict(uploads)
        for i in run.cohort(t):
            own, peers = known.get(i, run.initial), [known[j] for j in known if j != i]
            shares = [alpha / 0.5 * math.exp(-maths.squared_distance(own, peer) / 0.5) for peer in peers]
            mixture = maths.average([own, *peers], [max(0, 1 - sum(shares)), *shares])

            def tied(v, x, y, mixture=mixture):
                return maths.ce(v, x, y) + 0.3 / (2 * alpha) * maths.squared_distance(v, mixture)

            uploads[i] = maths.sgd(own, run.batches(t, i), tied)
    assert_close({i: run.predictor(i).state_dict() for i in uploads}, uploads)
    assert_close(run.server()["attention"].sum(1), torch.ones(3).double())
    assert any("scaled" in note for note in run.notes) == (alpha > 1)


def test_without_a_pull_it_is_local():
    assert_same(Trace("FedAMP", lamda=0).client(1)["personal"], Trace("Local").client(1)["private"])


def test_too_many_copies_are_refused_before_training():
    with pytest.raises(UsageError, match=r"2.82e-06 GiB.*--memory-limit"):
        Trace("FedAMP", memory_limit=1e-6)
