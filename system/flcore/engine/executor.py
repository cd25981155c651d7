"""What the engine asks of an executor."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from flcore.api import Message
from flcore.engine.tasks import Outcome, Task


class Executor(Protocol):
    description: str
    """One line for the user on where the work runs."""
    room_for_state: int
    """Bytes of client state that may stay on its devices."""

    def map(self, shared: Message, tasks: Iterable[Task]) -> Iterator[Outcome]:
        """Outcomes in the order of the tasks, which are drawn only as they can be started."""

    def batches_of(self, task: Task) -> int | None:
        """How far a task has come, if that is known. It is called from another thread."""

    def make_room(self) -> bool:
        """After memory ran out: run fewer tasks at once from now on, if that is possible."""

    def close(self) -> None: ...
