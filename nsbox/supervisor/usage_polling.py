"""Measuring a sandbox's memory and CPU time through its /proc, where there is no cgroup."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress

from nsbox.system.linux import kernelfs


def largest_if_over(proc: int, limit: int) -> int | None:
    """The largest process in this /proc, if all but init together hold more than `limit` bytes."""
    top = f"/proc/self/fd/{proc}"
    pids = [name for name in os.listdir(top) if name.isdigit() and name != "1"]
    # RSS is cheap but counts a page once for each fork that shares it, so PSS confirms.
    held = {p: _held(f"{top}/{p}", "status", "RssAnon", "RssShmem", "VmSwap") or 0 for p in pids}
    if sum(held.values()) <= limit:
        return None
    for pid in pids:
        exact = _held(f"{top}/{pid}", "smaps_rollup", "Pss_Anon", "Pss_Shmem", "SwapPss")
        held[pid] = held[pid] if exact is None else exact
    return int(max(held, key=held.__getitem__)) if sum(held.values()) > limit else None


def cpu_time(proc: int, wanted: Callable[[int], bool] | None) -> float:
    """Of the wanted processes and the children that they have reaped, or else of all but init."""
    top, ticks = f"/proc/self/fd/{proc}", 0
    # Parents first, mostly, so that a child that is reaped meanwhile is not counted twice.
    for pid in sorted(int(name) for name in os.listdir(top) if name.isdigit()):
        if wanted is None or (pid != 1 and wanted(pid)):
            fields = (kernelfs.read_optional(f"{top}/{pid}/stat") or "").rpartition(")")[2].split()
            own, reaped = fields[11:13], fields[13:15]
            ticks += sum(map(int, reaped if pid == 1 else own + reaped))
    return ticks / os.sysconf("SC_CLK_TCK")


def _held(process: str, name: str, *fields: str) -> int | None:
    try:
        # Once a process's first thread has exited, only the others show its memory.
        for thread in os.listdir(f"{process}/task"):
            with suppress(ProcessLookupError, FileNotFoundError):
                counters = kernelfs.counters(f"{process}/task/{thread}/{name}")
                if fields[0] in counters:
                    return 1024 * sum(counters.get(field, 0) for field in fields)
    except PermissionError:
        return None
    except (ProcessLookupError, FileNotFoundError):
        pass
    return 0
