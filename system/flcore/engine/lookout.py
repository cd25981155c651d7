"""Saying what a run is waiting for, when that takes long."""

import contextlib
import threading
from collections.abc import Iterator

from flcore.engine.federation import Federation
from flcore.results.console import Console

_FIRST_REPORT, _BETWEEN_REPORTS = 15, 30  # Seconds.


@contextlib.contextmanager
def lookout(federation: Federation, console: Console) -> Iterator[None]:
    is_over, first_report = threading.Event(), min(_FIRST_REPORT, federation.cfg.stall_seconds / 2)
    gap = first_report / 20

    def watch() -> None:
        awaited, waited, report_at = None, 0.0, first_report
        while not is_over.wait(gap):
            waited += gap
            if (first := next(iter(federation.under_way.copy()), None)) is not awaited:
                awaited, waited, report_at = first, 0.0, first_report
            if awaited is None or not waited:
                continue
            batches = federation.executor.batches_of(awaited)
            done = "" if batches is None else f", {batches} batches done"
            console.beside_bar(f"{awaited}{done}")
            if waited >= report_at:
                console.aside(f"Waiting for {awaited}: {waited:.0f} s so far{done}.")
                report_at += _BETWEEN_REPORTS

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
