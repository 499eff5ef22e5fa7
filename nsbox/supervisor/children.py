"""Ending the supervisor's own child processes, without waiting for one that cannot die."""

from __future__ import annotations

import os
import select
import signal
from contextlib import suppress

from nsbox.supervisor.loop import Loop
from nsbox.system.linux.descriptors import pidfd_open

_PATIENCE = 1.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 10.0


def end(pid: int) -> int | None:
    """Kill a child and return its exit code, or None if it has not died within a second."""
    os.kill(pid, signal.SIGKILL)  # a child keeps its pid until it is reaped
    with suppress(OSError):
        pidfd, poller = pidfd_open(pid), select.poll()
        poller.register(pidfd, select.POLLIN)
        poller.poll(1000 * _PATIENCE)
        os.close(pidfd)
    return _reap(pid)


def end_soon(loop: Loop, pid: int) -> None:
    """Kill a child, and reap it from the loop whenever it has died."""

    def look(pause: float) -> None:
        if _reap(pid) is None:
            loop.after(pause, lambda: look(min(2 * pause, _LONGEST_PAUSE)))

    os.kill(pid, signal.SIGKILL)
    look(_FIRST_PAUSE)


def _reap(pid: int) -> int | None:
    reaped, status = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if reaped else None
