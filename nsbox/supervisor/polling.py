"""Measuring a sandbox's memory through its /proc, where there is no memory cgroup."""

from __future__ import annotations

import os
from contextlib import suppress

from nsbox.linux import kernelfs


def exceeds(proc: int, limit: int) -> bool:
    """Whether the processes in this /proc, other than init, hold more than `limit` bytes."""
    top = f"/proc/self/fd/{proc}"
    tasks = [f"{top}/{name}" for name in os.listdir(top) if name.isdigit() and name != "1"]
    # RSS is cheap but counts a page once for each fork that shares it, so PSS confirms.
    rough = [_held(task, "status", "RssAnon", "RssShmem", "VmSwap") or 0 for task in tasks]
    if sum(rough) <= limit:
        return False
    exact = [_held(task, "smaps_rollup", "Pss_Anon", "Pss_Shmem", "SwapPss") for task in tasks]
    return sum(r if e is None else e for r, e in zip(rough, exact, strict=True)) > limit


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
