import numpy as np
import pytest
import torch

from flcore import ops
from flcore.config import Config
from flcore.privacy.accounting import epsilon
from flcore.uploads.checks import settled
from tests import toys
from tests.tracing import Trace, assert_close


@pytest.mark.parametrize(
    ("rate", "noise", "rounds", "delta", "renyi", "exact"),
    # From Google's dp-accounting 0.7.0: its RdpAccountant, and its tighter PLDAccountant.
    [
        (0.1, 1.0, 100, 1e-05, 7.90385, 7.047),
        (0.01, 1.1, 1000, 1e-06, 1.97675, 1.754),
        (1.0, 5.0, 10, 1e-5, 2.81365, 2.594),
        (0.3, 2.0, 3, 1e-5, 1.65002, 1.433),
        (0.05, 8.0, 20, 1e-5, 0.10047, 0.089),
    ],
)
def test_epsilon_agrees_with_another_accountant(rate, noise, rounds, delta, renyi, exact):
    spent = epsilon(Config(join_ratio=rate, dp_noise=noise, dp_delta=delta), rounds)
    assert spent == pytest.approx(renyi, rel=1e-3)
    assert spent > exact


def test_a_target_epsilon_is_met_and_not_passed():
    cfg = settled(Config(dp_epsilon=2.81365, global_rounds=10, num_clients=5))
    assert cfg.dp_noise == pytest.approx(5, rel=0.01)
    assert epsilon(cfg, 10) <= 2.81365


def test_clipped_changes_are_summed_equally_over_the_expected_count():
    clients = toys.clients(sizes=toys.TEN_SIZES)
    trace = Trace("FedAvg", 1, dataset=clients, join_ratio=0.45, dp_noise=1e-6, clip_norm=0.01)
    local = Trace("Local", 1, dataset=clients)
    changes = [
        ops.flatten(ops.subtract(local.client(i)["private"], local.initial))
        for i in trace.attendance[0].accepted
    ]
    moved = ops.flatten(ops.subtract(trace.server()["model"], trace.initial))
    assert_close(moved, sum(0.01 * change / change.norm() for change in changes) / 4.5, 1e-7)


def test_every_round_gets_fresh_noise_even_if_nobody_replies():
    flags = {"dataset": toys.clients("image"), "model": "DNN", "connectivity": "HOMO-1"}
    trace = Trace("FedAvg", 2, join_ratio=0.5, dp_noise=3, clip_norm=2, **flags)
    steps = torch.stack([ops.flatten(trace.server(round)["model"]) for round in range(3)]).diff(dim=0)
    assert not any(each.accepted for each in trace.attendance)
    assert steps.std(1).tolist() == pytest.approx([3 * 2 / 1.5] * 2, rel=0.04)
    assert abs(torch.corrcoef(steps)[0, 1]) < 0.05


def test_clients_are_drawn_independently():
    trace = Trace("FedAvg", 0, dataset=toys.clients(sizes=toys.TEN_SIZES), join_ratio=0.2, dp_noise=1)
    sizes = np.array([len(trace.cohort(round)) for round in range(3000)])
    assert (sizes.mean(), sizes.var(), np.mean(sizes == 0)) == pytest.approx((2, 1.6, 0.8**10), rel=0.1)


def test_one_client_moves_the_model_by_no_more_than_the_bound():
    clients, (x, y) = toys.clients(), toys.clients()[1]["train"]
    others = [clients[0], clients[1] | {"train": (np.tile(50 * x, (5, 1)), np.tile(y, 5))}, clients[2]]
    flags = {"dp_noise": 1, "clip_norm": 0.01, "top_k": 0.5, "quantise_bits": 2}
    one, other = (Trace("FedAvg", 1, dataset=each, **flags).server()["model"] for each in (clients, others))
    assert 0 < ops.flatten(ops.subtract(one, other)).norm() <= 2 * 0.01 / 3


def test_a_buffer_never_reaches_the_server():
    class Remembering(toys.Tiny):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(5))

        def forward(self, x):
            if self.training:
                self.seen.copy_(x[0])
            return super().forward(x)

    for flags, arrives in (({}, True), ({"dp_noise": 1}, False)):
        model = Trace("FedAvg", 1, model=Remembering, **flags).server()["model"]
        assert [bool(model[name].any()) for name in model if name.endswith("seen")] == [arrives]
