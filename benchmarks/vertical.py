"""`flcore vertical` on Titanic: its accuracy, and its time a round on each executor and beside Flower's."""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from runners.follow import Launch, follow
from runners.programs import CORES, flower_environment

import flcore
from flcore.vertical.settings import Inputs
from flcore.vertical.sources import read_rows
from flcore.vertical.summary import table

PARTIES = ["Parch,Pclass", "Sex", "Age,SibSp,Fare,Embarked"]
WARM_UP = 5


def accuracy(inputs: dict[str, object], folder: Path, seeds: int, **more: object) -> None:
    results = flcore.run_vertical(**inputs, **more, times=seeds, results_dir=folder, quiet=True).repeats
    print(table(results))
    seconds = (result.stored.series("round_seconds").sum() for result in results)
    print("Seconds of training and scoring, by seed:", *(f"{each:.2f}" for each in seconds))


def executors(inputs: dict[str, object], folder: Path, names: list[str], rounds: int) -> None:
    first = None
    for name in names:
        result = flcore.run_vertical(
            **inputs,
            executor=name,
            global_rounds=2 * rounds,
            eval_gap=rounds,
            baselines=False,
            results_dir=folder / name,
            quiet=True,
        )
        weights = [result.weights(party) for party in (None, *range(len(PARTIES)))]
        first = first or weights
        torch.testing.assert_close(weights, first, rtol=0, atol=0)
        # The first stretch starts the workers.
        milliseconds = 1000 * result.stored.series("round_seconds")[-1] / rounds
        print(f"{name}: {milliseconds:.2f} ms a round, and the weights of {names[0]}")


def flower(inputs: dict[str, object], folder: Path, python: Path, rounds: int) -> None:
    data = read_rows(Inputs.parse(inputs), folder, lambda text: None).divided(0)
    np.save(folder / "labels.npy", data.labels.values["train"])
    for party, block in enumerate(data.columns.blocks):
        np.save(folder / f"party-{party}.npy", block["train"])
    environment = os.environ | flower_environment(folder) | {"PYTHONPATH": ""}
    command = [
        python,
        "-P",
        Path(__file__).resolve().parent / "runners" / "vertical_on_flower.py",
        folder,
        CORES,
    ]
    measured = follow(Launch(command, folder, environment), WARM_UP, rounds, limit=60 + rounds)
    print(
        f"Flower: {1000 * np.median(measured.seconds):.1f} ms a round (median), "
        f"{1000 * measured.processor_seconds / rounds:.1f} ms of processor time; training accuracy "
        f"{measured.accuracies[0]:.3f} at first and {measured.accuracies[rounds]:.3f} after {rounds} rounds"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("titanic", help="Kaggle's train.csv")
    parser.add_argument("--seeds", type=int, default=5, help="runs of 1,000 rounds; 0 makes none")
    parser.add_argument("--shuffle-labels", action="store_true")
    parser.add_argument("--no-baselines", dest="baselines", action="store_false")
    parser.add_argument("--executors", nargs="*", default=[], choices=("serial", "pool", "ray"))
    parser.add_argument("--flower", type=Path, metavar="PYTHON", help="one that has flwr[simulation]")
    parser.add_argument("--rounds", type=int, default=50, help="timed on each executor and in Flower")
    given = parser.parse_args()
    inputs = {"raw": given.titanic, "label": "Survived", "party": PARTIES}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if given.seeds:
            accuracy(
                inputs, folder, given.seeds, shuffle_labels=given.shuffle_labels, baselines=given.baselines
            )
        executors(inputs, folder, given.executors, given.rounds)
        if given.flower:
            flower(inputs, folder, given.flower.absolute(), given.rounds)


if __name__ == "__main__":
    main()
