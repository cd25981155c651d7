"""Tasks on a Ray cluster. Ray places them, moves their data, and runs them again if a worker or node is lost.

Every client's state comes back here, where checkpoints are made, so a lost node takes nothing with it. A copy
stays where it was computed, and Ray then prefers that node for the client's next task.
"""

import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import cloudpickle
import numpy as np
import ray
from torch import Tensor

import flcore
from flcore.api import Message
from flcore.engine.identity import is_users
from flcore.engine.job import Job
from flcore.engine.tasks import ClientTask, Outcome, Task
from flcore.errors import RunError
from flcore.executors import remote, wire
from flcore.executors.cluster import is_private
from flcore.executors.pool import TRIES, tasks_ahead
from flcore.executors.session import Held
from flcore.executors.supervision import BUSY_PATIENCE
from flcore.trees import map_tensors, tensors

_SLOWER_THAN_ANY = 4
_LOOK_SECONDS = 1.0


@dataclass
class _Sent:
    task: Task
    luggage: remote.Luggage
    attempts: list[Any] = field(default_factory=list)
    failures: int = 0


class RayExecutor:
    room_for_state = 0

    def __init__(self, job: Job, tell: Callable[[str], None]) -> None:
        cfg = job.cfg
        self._tell, self._patience = tell, BUSY_PATIENCE * cfg.stall_seconds
        self._needs = {"CPU": cfg.threads} | ({"GPU": 1} if cfg.device == "cuda" else {})
        self._most = cfg.workers
        paths = {} if is_private() and not cfg.ray_address else job.shards.source.files()
        files = {name: ray.put(np.asarray(np.memmap(path, np.uint8, "r"))) for name, path in paths.items()}
        self._luggage = remote.Luggage(flcore.__version__, ray.put(_with_users_code(job)), files)
        self._function = ray.remote(
            num_cpus=cfg.threads, num_gpus=self._needs.get("GPU", 0), max_retries=TRIES - 1, max_calls=0
        )(remote.run)
        self._copies: dict[int, tuple[list[weakref.ref[Tensor]], Any]] = {}
        """For each client: the tensors of its state here, and the reference to their copy on a node."""
        self._waiting: deque[_Sent] = deque()
        self._places = self._count_places()
        nodes = sum(node["Alive"] for node in ray.nodes())
        self.description = (
            f"{self._most or self._places} at once on a Ray cluster of {nodes} node{'s' * (nodes > 1)}"
        )

    def map(self, shared: Message, tasks: Iterable[Task]) -> Iterator[Outcome]:
        luggage = replace(self._luggage, shared=ray.put(wire.pack(shared)))
        self._places, ahead = self._count_places(), tasks_ahead(shared)
        for task in tasks:
            self._waiting.append(_Sent(task, luggage))
            self._attempt(self._waiting[-1], self._copy_of(task))
            while len(self._waiting) >= (self._most or ahead * max(self._places, 1)):
                yield self._next()
        while self._waiting:
            yield self._next()

    def batches_of(self, task: Task) -> int | None:
        return None

    def make_room(self) -> bool:
        self.close()
        before = min(self._most or self._places, self._places)
        self._most = max(1, before // 2)
        return before > 1

    def close(self) -> None:
        while self._waiting:
            _cancel(self._waiting.pop().attempts)
        self._copies.clear()

    def _count_places(self) -> int:
        """Nodes may have come or gone."""
        there = ray.cluster_resources()
        return min(int(there.get(kind, 0) // need) for kind, need in self._needs.items())

    def _attempt(self, sent: _Sent, copy: Any = None) -> None:
        task = sent.task
        if copy is not None and isinstance(task, ClientTask):
            places = count()
            task = replace(task, state=map_tensors(lambda _: Held(next(places)), task.state))
        sent.attempts.append(self._function.remote(sent.luggage, wire.pack(task), copy))

    def _copy_of(self, task: Task) -> Any:
        if not isinstance(task, ClientTask) or task.client not in self._copies:
            return None
        (known, copy), own = self._copies[task.client], tensors(task.state)
        return (
            copy
            if len(known) == len(own) and all(k() is t for k, t in zip(known, own, strict=True))
            else None
        )

    def _next(self) -> Outcome:
        sent = self._waiting[0]
        while (answer := self._answer(sent)) is None:
            pass
        self._waiting.popleft()
        _cancel(sent.attempts)
        outcome, copy = answer
        if copy is not None and isinstance(sent.task, ClientTask):
            self._remember(sent.task.client, tensors(outcome.state), copy)
        return outcome

    def _remember(self, client: int, state: list[Tensor], copy: Any) -> None:
        """For as long as the state is in this process's memory."""
        copies = self._copies
        copies[client] = [weakref.ref(tensor, lambda _: copies.pop(client, None)) for tensor in state], copy

    def _answer(self, sent: _Sent) -> tuple[Outcome, Any] | None:
        """None if the attempt that ended first has failed, and another has been made."""
        done = self._first_done(sent)
        sent.attempts.remove(done)
        try:
            parcel, copy = ray.get(done)
        except ray.exceptions.OutOfMemoryError:
            raise MemoryError from None
        except ray.exceptions.RayError as error:
            is_only_the_copy = isinstance(getattr(error, "cause", error), ray.exceptions.ObjectLostError)
            if not is_only_the_copy or sent.failures:
                raise RunError(
                    f"{sent.task.subject} failed on the Ray cluster. Check the nodes with `ray status`, and "
                    "that each has flcore and what your code imports. The same command resumes the run.\n"
                    f"{error}"
                ) from None
            sent.failures += 1
            self._attempt(sent)
            return None
        if isinstance(outcome := wire.unpack(parcel), Exception):
            raise outcome
        return outcome, copy

    def _first_done(self, sent: _Sent) -> Any:
        """Ray cannot tell a stuck worker from a slow one, so an overdue task is started a second time."""
        gap, started, waited = min(_LOOK_SECONDS, self._patience / 10), time.monotonic(), 0.0
        while not (done := ray.wait(sent.attempts[1 - TRIES :], timeout=gap)[0]):
            waited += gap
            if waited >= self._patience and not self._count_places():  # Until then, nodes may be joining.
                needs = " and ".join(f"{need} {kind}" for kind, need in self._needs.items())
                raise RunError(
                    f"No node of the Ray cluster offers the {needs} that {sent.task} needs. Add one, or "
                    "change -dev or --threads. The same command resumes the run."
                )
            if waited >= self._patience * len(sent.attempts) and len(sent.attempts) < TRIES:
                self._tell(
                    f"{sent.task.subject} is overdue: starting it again, to take whichever ends first."
                )
                self._attempt(sent)
                if len(sent.attempts) == TRIES:  # The first may be holding the only place.
                    _cancel(sent.attempts[:1])
        if done[0] == sent.attempts[0]:
            self._patience = max(self._patience, _SLOWER_THAN_ANY * (time.monotonic() - started))
        return done[0]


def _cancel(attempts: list[Any]) -> None:
    for attempt in attempts:
        ray.cancel(attempt, force=True)


def _with_users_code(job: Job) -> bytes:
    """Other machines do not have the user's own modules, so what the job uses of them travels with it."""
    already = cloudpickle.list_registry_pickle_by_value()
    own = [module for name, module in list(sys.modules.items()) if is_users(name) and name not in already]
    own = [module for module in own if sys.modules.get(getattr(module, "__name__", "")) is module]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        return wire.pickled(job)
    finally:
        for module in {module.__name__: module for module in own}.values():
            cloudpickle.unregister_pickle_by_value(module)
