"""Four methods on the partition that PFLlib's generator makes, beside the figures that PFLlib publishes."""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "system"))

import flcore
from flcore.data.pfllib import is_pfllib_folder

PUBLISHED = {"FedPer": 97.44, "FedRep": 97.56, "FedROD": 97.52, "FedALA": 97.66}
"""Fashion-MNIST, Dirichlet 0.1, CNN, 20 clients: the best of 2,000 rounds on test data, in percent."""
ALLOWED_GAP = 1.5


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=Path, help="what PFLlib's `generate_FashionMNIST.py noniid - dir` wrote"
    )
    parser.add_argument("-gr", type=int, default=40, help="rounds; more extend the runs (default: 40)")
    parser.add_argument("--results-dir")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    if not is_pfllib_folder(folder):
        parser.error(f"{folder} does not hold PFLlib's config.json, train/ and test/")
    print("| Method | Published | Best on test | Its round | Final | Gap |\n|---|---|---|---|---|---|")
    gaps = []
    for name, published in PUBLISHED.items():
        history = flcore.run(
            dataset=folder.name,
            data_dir=folder.parent,
            model="CNN",
            algorithm=name,
            global_rounds=arguments.gr,
            batch_size=10,
            local_learning_rate=0.005,
            goal="published",
            results_dir=arguments.results_dir,
            quiet=True,
        ).history
        accuracy = 100 * history.set_index("round")["rs_test_acc"]
        gaps.append(accuracy.max() - published)
        scores = f"{accuracy.max():.2f} | {accuracy.idxmax()} | {accuracy.iloc[-1]:.2f}"
        print(f"| {name} | {published} | {scores} | {gaps[-1]:+.2f} |", flush=True)
    return int(max(map(abs, gaps)) > ALLOWED_GAP)


if __name__ == "__main__":
    sys.exit(main())
