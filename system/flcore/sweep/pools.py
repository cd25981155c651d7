"""Where a sweep's runs are made. Each gives the same bits."""

import _thread
import contextlib
import multiprocessing
import multiprocessing.connection
import signal
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import Any, Protocol

from flcore.config import Config
from flcore.executors.devices import client_devices, resolve_device
from flcore.executors.host import workers_that_fit
from flcore.sweep.cells import Cell, Outcome, crashed, run_cell

_TYPICAL_MODEL_BYTES = 50 * 2**20
_SECONDS_TO_SAVE = 60

Seat = dict[str, Any]
"""The settings that put a run on one core or card."""


class Pool(Protocol):
    size: int
    description: str

    def start(self, cell: Cell) -> None: ...

    def wait(self) -> tuple[Cell, Outcome]:
        """For any of the cells that were started."""

    def close(self) -> None: ...


def open_pool(cfg: Config, tell: Callable[[str], None]) -> Pool:
    if cfg.executor == "ray":
        return RayPool(cfg)
    cfg = resolve_device(cfg, tell)
    if cfg.device == "cpu":
        seats = [_on_a_core()] * (cfg.workers or workers_that_fit(cfg.threads, _TYPICAL_MODEL_BYTES))
    else:
        cards = [{"device": cfg.device, "device_id": str(each.index or 0)} for each in client_devices(cfg)]
        seats = [cards[place % len(cards)] for place in range(cfg.workers or len(cards))]
    return InProcess(seats[0]) if cfg.executor == "serial" else Processes(seats)


def _on_a_core() -> Seat:
    """Whole runs side by side waste less than one run's clients do: nothing is sent, and nobody waits."""
    return {"device": "cpu", "executor": "serial"}


class InProcess:
    size, description = 1, "one at a time, in this process"

    def __init__(self, seat: Seat) -> None:
        self._seat = seat

    def start(self, cell: Cell) -> None:
        self._cell = cell

    def wait(self) -> tuple[Cell, Outcome]:
        return self._cell, run_cell(self._cell.under(**self._seat))

    def close(self) -> None:
        pass


@dataclass
class _Worker:
    process: BaseProcess
    pipe: Any


class Processes:
    """Long-lived, one a seat. One that dies takes only its own run with it, and is replaced."""

    def __init__(self, seats: Sequence[Seat]) -> None:
        self.size, self.description = len(seats), f"{len(seats)} at a time on {seats[0]['device']}"
        self._seats = seats
        self._workers: dict[int, _Worker] = {}
        self._busy: dict[int, Cell] = {}

    def start(self, cell: Cell) -> None:
        seat = next(seat for seat in range(self.size) if seat not in self._busy)
        if seat not in self._workers or not self._workers[seat].process.is_alive():
            self._workers[seat] = _spawned()
        self._busy[seat] = cell
        self._workers[seat].pipe.send(cell.under(**self._seats[seat]))

    def wait(self) -> tuple[Cell, Outcome]:
        seats = {self._workers[seat].pipe: seat for seat in self._busy}
        seat = seats[multiprocessing.connection.wait(seats)[0]]
        cell, worker = self._busy.pop(seat), self._workers[seat]
        try:
            outcome = worker.pipe.recv()
        except (EOFError, OSError):
            worker.process.join()
            return cell, crashed(cell, f"exit code {worker.process.exitcode}")
        if outcome.status == "failed" and self._seats[seat]["device"] != "cpu":
            _stop([self._workers.pop(seat)])  # A device fault spoils all that its process does later.
        return cell, outcome

    def close(self) -> None:
        _stop(list(self._workers.values()))


def _spawned() -> _Worker:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,), daemon=True)
    # The worker inherits this: Ctrl-C is for the sweep, which then stops each worker once.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        process.start()
    finally:
        signal.signal(signal.SIGINT, handler)
    theirs.close()
    return _Worker(process, ours)


def _stop(workers: Sequence[_Worker]) -> None:
    for worker in workers:
        worker.process.terminate()
    for worker in workers:
        worker.process.join(_SECONDS_TO_SAVE)
        worker.process.kill()
        worker.pipe.close()


def _serve(pipe: Any) -> None:
    def interrupt_once(*_: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise KeyboardInterrupt  # The run then saves where it is.

    def stop_with_the_sweep() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        _thread.interrupt_main(signal.SIGTERM)

    with contextlib.suppress(KeyboardInterrupt, EOFError, ConnectionError):
        signal.signal(signal.SIGTERM, interrupt_once)
        threading.Thread(target=stop_with_the_sweep, daemon=True).start()
        while True:
            pipe.send(run_cell(pipe.recv()))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


class RayPool:
    """One task a run, on a card if the cluster has any. The nodes must share the data and results folders."""

    def __init__(self, cfg: Config) -> None:
        from flcore.executors.cluster import connect

        self._ray = ray = connect(cfg.ray_address)
        resources = ray.cluster_resources()
        cards = int(resources.get("GPU", 0)) if cfg.device == "cuda" else 0
        self.size = cfg.workers or cards or max(1, int(resources.get("CPU", 0)) // cfg.threads)
        self.description = f"{self.size} at a time on Ray"
        self._seat = {"device": "cuda", "device_id": "0"} if cards else _on_a_core()
        self._task = ray.remote(num_cpus=cfg.threads, num_gpus=min(cards, 1), max_retries=0)(run_cell)
        self._busy: dict[Any, Cell] = {}

    def start(self, cell: Cell) -> None:
        self._busy[self._task.remote(cell.under(**self._seat))] = cell

    def wait(self) -> tuple[Cell, Outcome]:
        (ready,), _ = self._ray.wait(list(self._busy))
        cell = self._busy.pop(ready)
        try:
            return cell, self._ray.get(ready)
        except self._ray.exceptions.RayError as error:
            return cell, crashed(cell, type(error).__name__)

    def close(self) -> None:
        for task in self._busy:
            self._ray.cancel(task)
        if self._busy:
            self._ray.wait(list(self._busy), num_returns=len(self._busy), timeout=_SECONDS_TO_SAVE)
