"""The memory that this process may really use, and how it is handed out."""

import ctypes
import platform
from pathlib import Path

import psutil

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def available_memory(
    cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """The least that the machine, or any control group that this process is in, has to spare."""
    spare = [int(psutil.virtual_memory().available)]
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        limit, used = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
        for ancestor in (Path(group), *Path(group).parents):
            folder = cgroups / controllers / ancestor.relative_to("/")
            if (folder / limit).exists() and (text := (folder / limit).read_text().strip()) != "max":
                # Cached files are left out of what is used: the kernel gives them up when asked.
                spare.append(int(text) - _counters(folder / "memory.stat").get(used, 0))
    return min(spare)


def keep_freed_memory(largest_block: int = 2**25) -> None:
    """glibc would hand each large gradient back to the system, and fault it in again at the next step.

    Still larger blocks, such as embedding tables, are handed back, or they would fragment the heap.
    """
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, largest_block)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**28)
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def release_freed_memory() -> None:
    """Small things that last, such as a round's scores, split the kept blocks, and the gaps add up."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def kills_for_memory() -> int:
    """How many processes Linux has ended for lack of memory since it started."""
    statistics = Path("/proc/vmstat")
    return _counters(statistics).get("oom_kill", 0) if statistics.exists() else 0


def _counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, path.read_text().splitlines())}
