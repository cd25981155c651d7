"""Where a sweep's runs are made. Each gives the same bits."""

import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, Protocol

from flcore.config import Config
from flcore.executors import wire
from flcore.executors.devices import chosen_cards, client_devices, resolve_device
from flcore.executors.host import workers_that_fit
from flcore.executors.processes import Connection, start_interpreter
from flcore.executors.worker import Pulse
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
        return RayPool(cfg, tell)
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


class Processes:
    """Long-lived, one a seat. One that dies takes only its own run with it, and is replaced."""

    def __init__(self, seats: Sequence[Seat]) -> None:
        self.size, self.description = len(seats), f"{len(seats)} at a time on {seats[0]['device']}"
        self._seats, self._free = seats, list(range(len(seats)))
        self._workers: dict[int, Connection] = {}
        self._busy: dict[Future[Outcome], tuple[int, Cell]] = {}
        self._listeners = ThreadPoolExecutor(len(seats))

    def start(self, cell: Cell) -> None:
        seat = self._free.pop(0)
        work = wire.pickled(partial(_run_and_tell, cell.under(**self._seats[seat])))
        if seat not in self._workers or self._workers[seat].origin.poll() is not None:
            self._workers[seat] = start_interpreter({})
        self._busy[self._listeners.submit(_outcome, self._workers[seat], work)] = seat, cell

    def wait(self) -> tuple[Cell, Outcome]:
        ended = wait(self._busy, return_when=FIRST_COMPLETED).done.pop()
        seat, cell = self._busy.pop(ended)
        self._free.insert(0, seat)
        try:
            outcome = ended.result()
        except (EOFError, OSError):
            return cell, crashed(cell, f"exit code {_stop(self._workers.pop(seat))}")
        if outcome.status == "failed" and self._seats[seat]["device"] != "cpu":
            _stop(self._workers.pop(seat))  # A device fault spoils all that its process does later.
        return cell, outcome

    def close(self) -> None:
        try:
            for seat in (seat for future, (seat, _) in self._busy.items() if not future.done()):
                self._workers[seat].origin.terminate()  # The run then saves where it is.
            wait(self._busy, _SECONDS_TO_SAVE)
        finally:
            for worker in self._workers.values():
                _stop(worker)
            self._listeners.shutdown()


def _run_and_tell(cell: Cell, tell: Callable[[Outcome], None]) -> None:
    tell(run_cell(cell))


def _outcome(worker: Connection, work: bytes) -> Outcome:
    wire.send(worker.requests, ("call", work))
    while (heard := wire.receive(worker.replies)) is not None:
        if isinstance(heard, BaseException):
            return Outcome("failed", message=str(heard) or "Its process was stopped.", has_written=False)
        if not isinstance(heard, Pulse):
            outcome: Outcome = heard
    return outcome


def _stop(worker: Connection) -> int:
    """Returns its exit code."""
    worker.origin.kill()
    worker.hang_up()
    return worker.origin.wait()


def _run_sent(cell: bytes) -> Outcome:
    return run_cell(pickle.loads(cell))


class RayPool:
    """One task a run, on a card if the cluster has any. The nodes must share the data and results folders."""

    def __init__(self, cfg: Config, tell: Callable[[str], None]) -> None:
        from flcore.executors.cluster import connect, is_private

        self._ray = ray = connect(cfg.ray_address, chosen_cards(cfg))
        if is_private() and not cfg.ray_address:
            cfg = resolve_device(cfg, tell)
        resources = ray.cluster_resources()
        cards = int(resources.get("GPU", 0)) if cfg.device == "cuda" else 0
        self.size = cfg.workers or cards or max(1, int(resources.get("CPU", 0)) // cfg.threads)
        self.description = f"{self.size} at a time on Ray"
        self._seat = {"device": "cuda", "device_id": "0"} if cards else _on_a_core()
        self._task = ray.remote(num_cpus=cfg.threads, num_gpus=min(cards, 1), max_retries=0)(_run_sent)
        self._busy: dict[Any, Cell] = {}

    def start(self, cell: Cell) -> None:
        self._busy[self._task.remote(wire.pickled_with_modules(cell.under(**self._seat)))] = cell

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
