"""Saying what a run is waiting for, when that takes long."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from flcore.engine.federation import Federation

_LOOKS_A_PATIENCE = 60
_FIRST_REPORT, _LATER_REPORTS = 15, 30  # In looks, which are a second apart by default.


@contextlib.contextmanager
def lookout(federation: Federation, tell: Callable[[str], None]) -> Iterator[None]:
    is_over, gap = threading.Event(), min(federation.cfg.stall_seconds, 60) / _LOOKS_A_PATIENCE

    def watch() -> None:
        awaited, looks = None, 0
        while not is_over.wait(gap):
            first = next(iter(federation.under_way.copy()), None)
            awaited, looks = first, looks + 1 if first is awaited else 0
            if awaited is not None and looks % _LATER_REPORTS == _FIRST_REPORT:
                batches = federation.executor.batches_of(awaited)
                done = "" if batches is None else f", {batches} batches done"
                tell(f"Waiting for {awaited}: {looks * gap:.0f} s so far{done}.")

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
