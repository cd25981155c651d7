"""Running into a folder, and comparing what two runs stored."""

import time

import numpy as np
import psutil
import torch

import flcore


def run(folder, flags, **more):
    return flcore.run(quiet=True, results_dir=folder, **flags | more)


def log_of(result):
    return (result.path.with_suffix("") / "run.log").read_text()


def weights_of(result):
    return {path.name: torch.load(path) for path in (result.path.with_suffix("") / "weights").iterdir()}


def assert_same_run(one, other):
    """Bit for bit, in the final weights and at the rounds that both scored."""
    rows = {row["round"]: row for row in other.stored.rows}
    assert one.stored.rows[-1]["round"] == other.stored.rows[-1]["round"]
    for row in (row for row in one.stored.rows if row["round"] in rows):
        assert row.keys() == rows[row["round"]].keys()
        for name in row.keys() - {"round_seconds"}:
            np.testing.assert_array_equal(
                row[name], rows[row["round"]][name], err_msg=f"{name}, {row['round']}"
            )
    np.testing.assert_equal(one.stored.rounds, other.stored.rounds)
    weights = weights_of(one)
    assert weights
    torch.testing.assert_close(weights, weights_of(other), rtol=0, atol=0)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found
