"""One run, from the caller's request to the answer.

The caller sends (plan, stdio), and then any number of (signal, reach). It hears "started", any
number of "stopped", and last "result" or "error". That last message is sent only when init has
exited and the cgroup is gone, so a caller that has its answer has nothing left behind.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from nsbox.channel import MAX_FDS, Channel, close_all
from nsbox.errors import SetupError
from nsbox.linux.process import NAMESPACES
from nsbox.supervisor import remedies
from nsbox.supervisor.host import Host
from nsbox.supervisor.limits import Limits
from nsbox.supervisor.loop import Loop, Scope
from nsbox.supervisor.streams import Streams

if TYPE_CHECKING:
    from nsbox.wire import Job, Outcome, Plan, Stdio

_SETUP_DEADLINE = 60.0
_KILL_DEADLINE = 2.0  # for init to kill the tree, before it is killed itself
_REMOVAL_RETRY, _REMOVAL_TRIES = 0.01, 500


class Run:
    _plan: Plan
    _stdio: Stdio

    def __init__(
        self, loop: Loop, host: Host, caller: Channel, done: Callable[[Run], None]
    ) -> None:
        self._host = host
        self._caller = caller
        self._done = done
        self._scope = Scope(loop, self._on_error)
        self._init: Channel | None = None
        self._pidfd: int | None = None
        self._limits: Limits | None = None
        self._streams: Streams | None = None
        self._handover: list[int] = []  # for init: cgroup entries, then mount trees
        self._held: list[int] = []
        self._early_signals: list[tuple[int, str]] = []
        self._stop_pending = False
        self._began: float | None = None
        self._ended_by: str | None = None
        self._answer: tuple[str, object] | None = None
        self._scope.watch(caller.fileno(), self._on_caller)

    def abort(self, message: str) -> None:
        """End the run with an error, unless its answer is already settled."""
        self._settle("error", message)

    def _on_error(self, error: Exception) -> None:
        if isinstance(error, SetupError):
            self.abort(str(error))
        elif isinstance(error, OSError):
            self.abort(f"the supervisor failed: {error}")
        else:
            self.abort(f"the supervisor failed, which is a bug in nsbox: {error!r}")

    def _on_caller(self) -> None:
        try:
            message, _ = self._caller.receive()
        except EOFError:
            self.abort("the run was called off")
            return
        if self._limits is None:
            self._launch(*message)
        elif self._began is None:
            self._early_signals.append(message)
        else:
            self._stop_pending &= message[0] != signal.SIGCONT
            self._tell_init(message)

    def _launch(self, plan: Plan, stdio: Stdio) -> None:
        self._plan, self._stdio = plan, stdio
        self._scope.after("setup", _SETUP_DEADLINE, lambda: self.abort("the set-up timed out"))
        # The command makes the cgroup namespace itself, once it is in its cgroup.
        flags = sum(NAMESPACES[name] for name in plan["namespaces"] if name != "cgroup")
        self._init, init_end = Channel.pair()
        try:
            self._host.clone(flags, plan["uid"], plan["gid"], init_end)
        finally:
            init_end.close()
        self._scope.watch(self._init.fileno(), self._on_init)

        # The launcher is cloning meanwhile.
        self._limits = Limits(plan, self._host.layout, self._scope, self._end)
        self._limits.apply()
        self._limits.arm()
        for member in self._limits.cgroup.members:
            self._handover.append(member.open_entry())
        self._host.identity.open_trees(plan["root"], self._handover)
        self._streams = Streams(self._scope, plan["limits"]["max_output"])
        self._streams.open(stdio, self._host.identity)

    def _on_init(self) -> None:
        assert self._init
        try:
            (kind, *fields), fds = self._init.receive_report()
        except EOFError:
            self._on_init_lost()
            return
        if kind == "cloned":
            (self._pidfd,) = fds
            self._send_job()
        elif kind == "started":
            self._held += fds
            self._on_started(float(fields[0]), *fds)
        elif kind == "stopped":
            # One at a time, or a command could fill the channel and crowd out the answer.
            if not self._stop_pending:
                self._tell_caller(("stopped", None))
            self._stop_pending = True
        elif kind == "ended":
            self._on_ended(fields)
        else:
            step, subject, code, cause = fields
            self.abort(remedies.explain(step, subject, int(code), cause))

    def _send_job(self) -> None:
        assert self._init and self._limits and self._streams
        plan, limits, pipes = self._plan, self._limits, self._streams.command_ends
        job: Job = {
            "uid": plan["uid"],
            "gid": plan["gid"],
            "hostname": plan["hostname"],
            "root": [
                *plan["root"],
                *(limits.view() if plan["show_cgroup"] else []),
                *plan["masks"],
            ],
            "command": plan["command"],
            "rlimits": limits.rlimits,
            "affinity": limits.affinity,
            "terminal": self._stdio["terminal"],
            "stdio": self._streams.wiring,
            "pipes": len(pipes),
            "cgroups": len(limits.cgroup.members),
            "trees": len(self._handover) - len(limits.cgroup.members),
        }
        fds = pipes + self._handover
        self._init.send(job, fds[:MAX_FDS])
        for first in range(MAX_FDS, len(fds), MAX_FDS):
            self._init.send(None, fds[first : first + MAX_FDS])
        close_all(pipes)
        close_all(self._handover)

    def _on_started(self, began: float, proc: int, *master: int) -> None:
        assert self._limits and self._streams
        self._began = began
        self._scope.cancel("setup")
        self._limits.watch(time.monotonic() - began, proc)
        started = "started", self._limits.fallback_warning()
        self._caller.send(started, [*self._streams.caller_ends, *master])
        close_all(self._streams.caller_ends)
        for message in self._early_signals:
            self._tell_init(message)

    def _end(self, limit: str) -> None:
        """Kill the whole tree because it passed a limit."""
        if self._ended_by is None:
            self._ended_by = limit
            self._tell_init((signal.SIGKILL.value, "all"))
            self._scope.after("kill", _KILL_DEADLINE, self._kill_init)

    def _on_init_lost(self) -> None:
        if self._ended_by is None or self._began is None:
            self.abort("the sandbox's init was killed from outside")
        else:
            wall_time = time.monotonic() - self._began
            self._finish(signal.SIGKILL.value, {"wall_time": wall_time}, None, [])

    def _on_ended(self, fields: list[str]) -> None:
        status, wall, cpu, read, written, exec_status, exec_reason, *full = fields
        usage: dict[str, float | None] = {"wall_time": float(wall), "cpu_time": float(cpu)}
        usage |= {"io_read": int(read), "io_write": int(written)}
        exec_error = (int(exec_status), exec_reason) if exec_reason else None
        self._finish(int(status), usage, exec_error, full)

    def _finish(
        self,
        status: int,
        usage: dict[str, float | None],
        exec_error: tuple[int, str] | None,
        full: list[str],
    ) -> None:
        assert self._limits and self._streams
        limits, streams = self._limits, self._streams
        streams.drain()
        hit = {"pids": limits.refused_forks(), "max_output": streams.truncated}
        outcome: Outcome = {
            "wait_status": status,
            "ended_by": self._ended_by or limits.exceeded(usage["wall_time"] or 0),
            "exec_error": exec_error,
            "stdout": streams.output[1],  # type: ignore[typeddict-item]  # marshal makes it bytes
            "stderr": streams.output[2],  # type: ignore[typeddict-item]
            "hit": [name for name in hit if hit[name]],
            "full": full,
            "usage": usage | limits.usage(),
            "enforced": limits.enforced,
            "fallback": limits.fallback_warning(),
        }
        self._settle("result", outcome)

    def _settle(self, kind: str, content: object) -> None:
        if self._answer is not None:
            return
        self._answer = kind, content
        self._scope.close()
        self._kill_init()
        if self._init:
            self._init.close()  # an init that has no job yet exits on this
        if self._streams:
            self._streams.close()
        if self._limits:
            self._limits.close()
        close_all(self._handover)
        close_all(self._held)
        if self._pidfd is None:
            self._clean_up(_REMOVAL_TRIES)
        else:
            self._scope.watch(self._pidfd, lambda: self._clean_up(_REMOVAL_TRIES))

    def _clean_up(self, tries: int) -> None:
        self._scope.close()
        if self._limits and not self._limits.cgroup.remove() and tries:
            self._scope.after("remove", _REMOVAL_RETRY, lambda: self._clean_up(tries - 1))
            return
        if self._pidfd is not None:
            os.close(self._pidfd)
        self._tell_caller(self._answer)
        self._caller.close()
        self._done(self)

    def _kill_init(self) -> None:
        if self._pidfd is not None:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._pidfd, signal.SIGKILL)

    def _tell_init(self, message: object) -> None:
        assert self._init
        with suppress(OSError):  # it has exited, and its report is on the way
            self._init.send(message, wait=False)

    def _tell_caller(self, message: object) -> None:
        with suppress(OSError):  # it is gone
            self._caller.send(message, wait=False)
