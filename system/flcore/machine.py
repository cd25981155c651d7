"""The memory that this process may really use."""

from pathlib import Path

import psutil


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


def kills_for_memory() -> int:
    """How many processes Linux has ended for lack of memory since it started."""
    statistics = Path("/proc/vmstat")
    return _counters(statistics).get("oom_kill", 0) if statistics.exists() else 0


def _counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, path.read_text().splitlines())}
