"""Measuring a sandbox's memory through its /proc, where there is no memory cgroup."""

from __future__ import annotations

import os
from contextlib import suppress

from nsbox.linux import kernelfs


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
