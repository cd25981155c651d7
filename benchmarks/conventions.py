"""How far three of PFLlib's conventions move FedAvg's figures, on Digits at Dirichlet 0.1.

Both sides of each comparison run in flcore from the same seed, so the convention is all that differs.
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

import flcore
from flcore.algorithms.baselines.fedavg import FedAvgClient, FedAvgServer
from flcore.api import Method, register
from flcore.data import open_dataset

SEEDS = range(3)


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 6 * 6, 10)
    )


def auc_on_logits(result: flcore.Result, folder: Path) -> float:
    data, model = open_dataset("Digits", folder, print), network().eval()
    model.load_state_dict(result.weights())
    scores = []
    for x, y in (data.load(client, "test") for client in range(data.num_clients)):
        with torch.no_grad():
            logits = model(torch.tensor(x).float() * data.spec.scale + data.spec.offset)
        scores.append(roc_auc_score(np.eye(10)[y], logits, average="micro"))
    return float(np.average(scores, weights=data.sizes("test")))


def compare(seed: int, folder: Path) -> list[tuple[str, float, float]]:
    def run(**settings: Any) -> flcore.Result:
        where = {"data_dir": folder, "results_dir": folder, "executor": "serial", "device": "cpu"}
        return flcore.run(seed=seed, quiet=True, **{"model": network} | where | settings)

    local = run(algorithm="LocalStatistics", global_rounds=20, eval_gap=20).history.iloc[-1]
    shared = run(global_rounds=20, eval_gap=20)
    last = shared.history.iloc[-1]
    rows = [
        ("Statistics of one batch-norm layer: local, averaged", local["rs_test_acc"], last["rs_test_acc"]),
        ("AUC: on logits, on probabilities", auc_on_logits(shared, folder), last["rs_test_auc"]),
    ]
    deep = [
        run(algorithm=name, model="ResNet20", global_rounds=10, eval_gap=10).history["rs_test_acc"].iloc[-1]
        for name in ("LocalStatistics", "FedAvg")
    ]
    rows.append(("Statistics of ResNet20: local, averaged", deep[0], deep[1]))
    accuracy = run(global_rounds=100, join_ratio=0.2).history["rs_test_acc"]
    return [*rows, ("Accuracy at -jr 0.2: best round, last", accuracy.max(), accuracy.iloc[-1])]


def main() -> None:
    register(
        Method(
            "LocalStatistics",
            FedAvgServer,
            FedAvgClient,
            personal=True,
            shared=lambda module: dict(module.named_parameters()),
        )
    )
    with tempfile.TemporaryDirectory() as folder:
        rows = [row for seed in SEEDS for row in compare(seed, Path(folder))]
    table = 100 * pd.DataFrame(rows, columns=["%", "PFLlib's way", "flcore's"]).set_index("%")
    table["gap"] = table["flcore's"] - table["PFLlib's way"]
    print(table.groupby("%").agg(["mean", "min", "max"]).round(1).to_string())


if __name__ == "__main__":
    main()
