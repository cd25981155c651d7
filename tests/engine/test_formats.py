"""Results and checkpoints written in format 1 must go on opening, whole.

The fixture is three rounds of Ditto with `MLR` on `toys.clients()`, with dropouts and latency.
"""

from pathlib import Path

import numpy as np
import pytest
import torch

import flcore
from flcore.engine.checkpoints import Checkpoints
from flcore.results.files import RunFiles
from tests import toys

FILES = RunFiles(Path(__file__).parents[1] / "fixtures" / "run-1" / "Custom_Ditto_test_0.h5")


def test_the_result_opens():
    result = flcore.load(FILES.result)
    assert (result.status, result.config["connectivity"]) == ("finished", "HOMO-0.3")
    assert list(result.history["round"]) == [0, 1, 2, 3] and list(result.clients["train_samples"]) == [
        14,
        11,
        8,
    ]
    for _, round in result.rounds.iterrows():
        assert sorted([*round["dropped"], *round["accepted"]]) == list(round["selected"]) == [0, 1, 2]


def test_the_checkpoint_holds_the_models_that_the_result_scored():
    result, (state, _) = flcore.load(FILES.result), Checkpoints(FILES.checkpoints, 3).restore(pytest.fail)
    assert (state.round, state.virtual_time) == (3, result.history["virtual_time"].iloc[-1])
    for client, own in enumerate(toys.clients()):
        x, y = map(torch.from_numpy, own["test"])
        for weights, column in ((state.server["model"], "global/"), (state.clients[client]["personal"], "")):
            loss = torch.nn.functional.cross_entropy(x @ weights["head.weight"].T + weights["head.bias"], y)
            np.testing.assert_allclose(loss, result.clients[f"{column}test_loss"][client], rtol=1e-5)
