"""Every method at its defaults: whether it learns, and what a round costs beside FedAvg's."""

import argparse
import contextlib
import tempfile
import time
from typing import Any
from unittest import mock

import torch
from torch import nn
from workloads import WORKLOADS, Workload, add_data_flags, prepare

import flcore
from flcore.algorithms import METHODS
from flcore.results.console import Console

SMALL = Workload("BenchFashionMNIST2000", "FashionMNIST", "--rows 2000 --clients 4", "")


def learn(names: list[str], arguments: argparse.Namespace) -> None:
    """Fashion-MNIST, Dirichlet 0.1, DNN, 20 rounds. Finished runs are kept, so it can be interrupted."""
    workload = WORKLOADS["image"]
    settings = {"dataset": workload.folder, "model": "DNN", "global_rounds": 20, "eval_gap": 20}
    settings |= {"data_dir": prepare(workload, arguments, False), "results_dir": arguments.scratch / "learn"}
    settings |= {"device": arguments.device, "executor": arguments.executor}
    print("| Method | Scores | Accuracy, % | Global model, % |\n|---|---|---|---|")
    for name in names:
        try:
            last = flcore.run(algorithm=name, quiet=True, **settings).history.iloc[-1]
        except flcore.RunError as error:
            print(f"| {name} | | {str(error).splitlines()[0]} | |", flush=True)
            continue
        kind = "personal" if METHODS[name].personal else "global"
        beside = f"{100 * last['global/rs_test_acc']:.1f}" if "global/rs_test_acc" in last else ""
        print(f"| {name} | {kind} | {100 * last['rs_test_acc']:.1f} | {beside} |", flush=True)


def cost(names: list[str], arguments: argparse.Namespace) -> None:
    """The third round, with its scoring, of a CNN on four clients of about 375 images, on one core."""
    settings = {"dataset": SMALL.folder, "data_dir": prepare(SMALL, arguments, False), "global_rounds": 4}
    print("| Method | Passes | Time | Time a pass |\n|---|---|---|---|")
    _round_cost("FedAvg", settings)
    base_passes, base_seconds = _round_cost("FedAvg", settings)
    for name in names:
        passes, seconds = _round_cost(name, settings)
        work, wait = passes / base_passes, seconds / base_seconds
        print(f"| {name} | {work:.2f} | {wait:.2f} | {wait / work:.2f} |", flush=True)


def _round_cost(name: str, settings: dict[str, Any]) -> tuple[float, float]:
    """Images through the first layer, a backward pass counting as two more; and processor seconds."""
    passes, marks = [0], []

    def count(module: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        if isinstance(module, nn.Conv2d) and module.in_channels == 1:
            passes[0] += len(output) * (3 if output.requires_grad else 1)

    class Stopwatch(Console):
        def round_time(self, seconds: float) -> None:
            marks.append((passes[0], time.process_time()))
            if len(marks) == 4:
                raise KeyboardInterrupt

    with (
        nn.modules.module.register_module_forward_hook(count),
        tempfile.TemporaryDirectory() as folder,
        mock.patch("flcore.experiment.Console", Stopwatch),
        contextlib.suppress(KeyboardInterrupt),
    ):
        flags = {"device": "cpu", "executor": "serial", "results_dir": folder, "checkpoint_every": 100}
        flcore.run(algorithm=name, quiet=True, **settings | flags)
    return marks[3][0] - marks[2][0], marks[3][1] - marks[2][1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=("learn", "cost"))
    parser.add_argument(
        "--algorithms", nargs="+", default=[m.name for m in METHODS if not (m.model or m.defaults)]
    )
    parser.add_argument("--device", default="cuda", help="for learn")
    parser.add_argument("--executor", default="pool", help="for learn")
    add_data_flags(parser)
    arguments = parser.parse_args()
    {"learn": learn, "cost": cost}[arguments.table](arguments.algorithms, arguments)


if __name__ == "__main__":
    main()
