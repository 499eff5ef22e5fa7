"""Naming the processes of a sandbox that do not die.

The kernel delivers no signal, not even SIGKILL, to a process that waits for a stalled FUSE or
network mount or for a failing disk. Only such files of /proc are read as do not wait for it.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Iterable
from contextlib import suppress

from nsbox.system.linux import kernelfs
from nsbox.text import printable

PATIENCE = 10.0  # seconds for a process to die
_MOST_NAMED = 5
_CAUSE = "most likely waits for a stalled mount or disk"


def below(pid: int | None) -> list[int]:
    """Return the descendants of a process."""
    found: list[int] = []
    waiting = [pid] if pid else []
    while waiting:
        top = f"/proc/{waiting.pop()}/task"
        with suppress(OSError):
            for thread in os.listdir(top):
                listed = kernelfs.read_optional(f"{top}/{thread}/children") or ""
                children = [int(child) for child in listed.split()]
                found += children
                waiting += children
    return found


def dying(pids: Iterable[int]) -> dict[int, str]:
    """Return the names of those that have been killed or are exiting, but have not ended."""
    found = {}
    for pid in pids:
        with suppress(OSError):
            lines = kernelfs.read(f"/proc/{pid}/status").split("\n")
            status = dict(line.partition(":\t")[::2] for line in lines)
            pending = int(status["SigPnd"], 16) | int(status["ShdPnd"], 16)
            is_zombie = status["State"][0] in "ZX"
            is_killed = pending >> (signal.SIGKILL - 1) & 1
            is_exiting = "VmSize" not in status and not is_zombie
            # A process whose first thread has ended shows as a zombie while the others live.
            if (is_killed or is_exiting) and not (is_zombie and status["Threads"] == "1"):
                found[pid] = status["Name"]
    return found


def explain(stuck: dict[int, str]) -> str:
    """Say why a sandbox does not end. With no other process stuck, it is its init."""
    if not stuck:
        return f"the sandbox's init does not respond, and {_CAUSE}"
    names = [f"{printable(name)} (host pid {pid})" for pid, name in stuck.items()]
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    listed = ", ".join(names[:_MOST_NAMED])
    return f"cannot kill {listed}{more}: a process that survives SIGKILL {_CAUSE}"
