"""Runs experiments on a private Ray cluster, to which it adds a second node that it later kills."""

import os
import shutil
import sys
import threading
from pathlib import Path

import psutil

from flcore.executors.cluster import connect
from tests import toys
from tests.comparing import log_of, run, wait_until

AS_IF_UNDISTURBED = dict.fromkeys(("lost node", "faults"), {"algorithm": "Ditto", "plugin": None})  # noqa: RUF024


def experiments(folder):
    toy = {
        "dataset": toys.clients(sizes=toys.TEN_SIZES),
        "model": toys.Tiny,
        "device": "cpu",
        "global_rounds": 4,
    }
    rough = {
        "connectivity": "HOMO-0.2",
        "completeness": "PDU",
        "responsiveness": "UNI-5-1000",
        "join_ratio": 0.5,
    }
    unlucky = {"algorithm": "Unlucky", "plugin": Path(__file__).with_name("faults.py")}
    stored = {"dataset": "Digits", "model": "DNN", "num_clients": 6, "data_dir": folder / "data"}
    return {
        "rough": toy | rough | {"algorithm": "SCAFFOLD"},
        "asynchronous": toy | rough | {"algorithm": "FedBuff", "K": 3},
        "lost node": toy | stored | unlucky,
        "faults": toy | unlucky,
    }


def main():
    folder = Path(sys.argv[1])
    os.environ["RAY_OVERRIDE_RESOURCES"] = '{"CPU": 0}'  # So that at first all work runs on the second node.
    ray = connect(None)
    del os.environ["RAY_OVERRIDE_RESOURCES"]
    address = ray.get_runtime_context().gcs_address
    cache = Path(ray.get_runtime_context().get_temp_dir()) / "flcore-data"
    shutil.rmtree(cache, ignore_errors=True)

    def add_node():
        settings = ray._private.parameter.RayParams(
            gcs_address=address, num_cpus=2, object_store_memory=10**8, node_ip_address="127.0.0.1"
        )
        return ray._private.node.Node(settings, head=False, spawn_reaper=True)

    def on_ray(name, *tickets, **more):
        (folder / name).mkdir()
        for ticket in tickets:
            (folder / name / ticket).touch()
        result = run(
            folder / name / "results", experiments(folder)[name], executor="ray", ray_address=address, **more
        )
        assert len(list((folder / name).glob("used-*"))) == len(tickets)
        return result

    def kill_when_stalled(node):
        (ticket,) = wait_until(lambda: list((folder / "lost node").glob("used-*")), 200)
        stalled = psutil.Process(int(ticket.name.split("-")[1]))
        nodes.append(add_node())
        node.kill_raylet()
        if stalled.is_running():
            stalled.kill()

    nodes = [add_node()]
    on_ray("rough")
    on_ray("asynchronous")
    threading.Thread(target=kill_when_stalled, args=nodes[:1], daemon=True).start()
    on_ray("lost node", "train-sleep-0")
    assert len(nodes) == 2 and any(cache.glob("*/x.npy"))
    assert "overdue" in log_of(on_ray("faults", "train-card-0", "predictor-sleep-0", stall_seconds=0.5))
