"""How much of the machine this process may use. In a container, that is less than it can see."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def visible_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def available_cores() -> int:
    """The cores that this process may run on, or its CPU quota, rounded up, if that is less."""
    cores = visible_cores()
    for group in _groups("cpu"):
        old = [*_words(group / "cpu.cfs_quota_us"), *_words(group / "cpu.cfs_period_us")]
        match _words(group / "cpu.max") or old:
            case [quota, period] if quota.isdigit() and period.isdigit():
                cores = min(cores, math.ceil(int(quota) / int(period)))
    return max(1, cores)


def memory_limit() -> int:
    """In bytes: the machine's memory, or the container's limit if that is less."""
    limits = [
        int(word)
        for group in _groups("memory")
        for name in ("memory.max", "memory.limit_in_bytes")
        for word in _words(group / name)
        if word.isdigit()
    ]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def out_of_memory_kills() -> int:
    """How many processes the kernel has killed for memory: in this cgroup, or else in all."""
    names = ("memory.events", "memory.oom_control")
    for file in [*(group / name for group in _groups("memory") for name in names), PROC / "vmstat"]:
        if "oom_kill" in (words := _words(file)):
            return int(words[words.index("oom_kill") + 1])
    return 0


def _groups(controller: str) -> Iterator[Path]:
    """This process's cgroup and those around it, whose limits hold too. Versions 1 and 2 alike."""
    for line in _text(PROC / "self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, own = CGROUPS / (controllers and controller), Path(name.lstrip("/"))
            # A container may be told its name on the host, and have only its own group mounted.
            yield from (mount / part for part in (own, *own.parents))


def _words(file: Path) -> list[str]:
    return _text(file).split()


def _text(file: Path) -> str:
    with suppress(OSError):
        return file.read_text(errors="replace")
    return ""
