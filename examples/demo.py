"""Five methods on scikit-learn's Digits, split unevenly among 20 clients. It needs no download."""

import flcore
from flcore.cli import main

print(f"{'Method':10}{'Accuracy':>10}{'Worst client':>14}{'MB sent':>10}")
results = []
for algorithm in ("Local", "FedAvg", "FedPer", "Ditto", "FedALA"):
    result = flcore.run(
        dataset="Digits",
        model="DNN",
        algorithm=algorithm,
        global_rounds=20,
        local_learning_rate=0.1,
        eval_gap=2,
        goal="demo",
        quiet=True,
    )
    last = result.history.iloc[-1]
    megabytes = (last["bytes_up"] + last["bytes_down"]) / 1e6
    print(
        f"{algorithm:10}{last['rs_test_acc']:>10.1%}{result.clients['test_acc'].min():>14.1%}{megabytes:>10.1f}"
    )
    results.append(result)

folder = results[0].path.parent / "demo"
main(["report", *(str(result.path) for result in results), "--out", str(folder), "--only", "figures", "page"])
