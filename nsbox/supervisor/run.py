"""One run, from the caller's request to the answer.

The caller sends (plan, stdio, witness), and then any number of (signal, reach). It hears "started",
any number of "event" and "stopped", and last "result", "error" or "no overlay". That last message
is sent only when init has exited and the cgroup is gone, so it means that nothing is left.
"""

from __future__ import annotations

import math
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from nsbox.channel import MAX_FDS, Channel, close_all
from nsbox.errors import OverlayError, SetupError
from nsbox.launcher.steps import OVERLAY_STEP
from nsbox.linux.process import NAMESPACES
from nsbox.supervisor import remedies
from nsbox.supervisor.gateway import Link
from nsbox.supervisor.host import Host
from nsbox.supervisor.limits import Limits
from nsbox.supervisor.loop import Loop, Scope
from nsbox.supervisor.outbox import Outbox
from nsbox.supervisor.streams import Streams
from nsbox.supervisor.violations import Violations
from nsbox.supervisor.witness import Witness

if TYPE_CHECKING:
    from nsbox import wire

_SETUP_DEADLINE = 60.0
_KILL_DEADLINE = 2.0  # for init to kill the tree, before it is killed itself
_REMOVAL_RETRY, _REMOVAL_TRIES = 0.01, 500


class Run:
    def __init__(
        self,
        loop: Loop,
        host: Host,
        caller: Channel,
        done: Callable[[Run], None],
        plan: wire.Plan,
        stdio: wire.Stdio,
        witness: wire.Witness,
    ) -> None:
        self._host, self._caller, self._done, self._plan, self._stdio = (
            host,
            caller,
            done,
            plan,
            stdio,
        )
        self._isolated = bool(plan["namespaces"])
        self._scope = Scope(loop, self._on_error)
        self._outbox = Outbox(loop, caller)
        self._witness = Witness(plan, witness, lambda record: self._outbox.send(("event", record)))
        self._limits = Limits(plan, host.layout, self._scope, self._end)
        self._streams = Streams(self._scope, plan["limits"]["max_output"])
        self._violations = Violations(plan["response"], self._scope, self._witness, self._on_escape)
        self._init: Channel | None = None
        self._link: Link | None = None
        self._pidfd: int | None = None
        self._handover: list[int] = []  # for init: cgroup entries, then mount trees
        self._held: list[int] = []
        self._early_signals: list[tuple[int, str]] = []
        self._stop_pending = False
        self._began: float | None = None
        self._ended_by: str | None = None
        self._answer: tuple[str, Any] | None = None
        self._not_before = 0.0
        self._padding = False

    def start(self) -> None:
        self._scope.watch(self._caller.fileno(), self._on_caller)
        self._scope.call(self._launch)

    def abandon(self) -> None:
        """The caller is gone."""
        self._not_before = 0.0
        self._settle("error", "the caller is exiting")
        self._outbox.give_up()
        if self._padding:
            self._answer_caller()

    def _on_error(self, error: Exception) -> None:
        if isinstance(error, SetupError):
            self._settle("no overlay" if isinstance(error, OverlayError) else "error", str(error))
        elif isinstance(error, OSError):
            self._settle("error", f"the supervisor failed: {error}")
        else:
            self._settle("error", f"the supervisor failed, which is a bug in nsbox: {error!r}")

    def _on_caller(self) -> None:
        try:
            message, _ = self._caller.receive()
        except EOFError:
            self._settle("error", "the run was called off")
            return
        if self._began is None:
            self._early_signals.append(message)
        else:
            self._forward(*message)

    def _forward(self, number: int, reach: str) -> None:
        self._stop_pending &= number != signal.SIGCONT
        self._tell_init(number, reach)
        self._witness.signal(number, "forwarded")

    def _launch(self) -> None:
        plan = self._plan
        self._scope.after(
            "setup", _SETUP_DEADLINE, lambda: self._settle("error", "the set-up timed out")
        )
        # The command makes the cgroup namespace itself, once it is in its cgroup.
        flags = sum(NAMESPACES[name] for name in plan["namespaces"] if name != "cgroup")
        self._init, init_end = Channel.pair()
        try:
            self._host.clone(flags, plan["uid"], plan["gid"], init_end)
        finally:
            init_end.close()
        self._scope.watch(self._init.fileno(), self._on_init)

        # The launcher is cloning meanwhile.
        self._witness.created()
        if plan["network"]:
            self._link = Link(self._host.gateways, plan["network"], self._scope, self._violations)
        self._limits.apply(self._isolated)
        if self._stdio["streams"][1] != "buffer":
            self._limits.enforced["max_output"] = None, None  # streamed output has no limit
        self._limits.arm()
        for member in self._limits.cgroup.members:
            self._handover.append(member.open_entry())
        self._host.identity.open_trees(plan["root"], plan["stage"], self._handover)
        self._streams.open(self._stdio, self._host.identity)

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
        elif kind == "network" and self._link:
            self._link.start(fields, fds, lambda: self._tell_init(0, ""))
        elif kind == "listener":
            self._violations.listen(*fds)
        elif kind == "started":
            self._held.append(fds[0])
            self._on_started(float(fields[0]), *fds)
        elif kind == "stopped":
            # One at a time, or a command could make the outbox grow without end.
            if not self._stop_pending:
                self._outbox.send(("stopped", None))
            self._stop_pending = True
        elif kind == "limit":
            self._end(fields[0])
        elif kind == "ended":
            self._on_ended(fields)
        else:
            step, subject, code, cause = fields
            failure = OverlayError if step == OVERLAY_STEP else SetupError
            raise failure(remedies.explain(step, subject, int(code), cause))

    def _send_job(self) -> None:
        assert self._init
        plan, limits, pipes = self._plan, self._limits, self._streams.command_ends
        job: wire.Job = {
            "isolated": self._isolated,
            "own_network": "network" in plan["namespaces"],
            "network": plan["network"],
            "uid": plan["uid"],
            "gid": plan["gid"],
            "hostname": plan["hostname"],
            "root": [
                *plan["root"],
                *(limits.view() if plan["show_cgroup"] else []),
                *plan["masks"],
            ],
            "stage": plan["stage"],
            "quota": (plan["limits"]["max_total_size"], plan["limits"]["max_inodes"]),
            "command": plan["command"],
            "rlimits": limits.rlimits,
            "affinity": limits.affinity,
            "terminal": self._stdio["terminal"],
            "stdio": self._streams.wiring,
            "pipes": len(pipes),
            "cgroups": len(limits.cgroup.members),
            "trees": len(self._handover) - len(limits.cgroup.members),
        }
        # Before init has the job, so that a log that cannot be written keeps it from starting.
        self._witness.record("SANDBOX_ENTERED", limits=limits.in_force())
        fds = pipes + self._handover
        with suppress(ConnectionError):  # it has failed already, and its report says why
            self._init.send(job, fds[:MAX_FDS])
            for first in range(MAX_FDS, len(fds), MAX_FDS):
                self._init.send(None, fds[first : first + MAX_FDS])
        close_all(pipes)
        close_all(self._handover)

    def _on_started(self, began: float, proc: int, *master: int) -> None:
        self._began = began
        self._scope.cancel("setup")
        self._limits.watch(time.monotonic() - began, proc)
        ends, self._streams.caller_ends = self._streams.caller_ends, []
        self._outbox.send(("started", self._limits.fallback_warning()), [*ends, *master])
        for message in self._early_signals:
            self._forward(*message)

    def _on_escape(self, violation: dict[str, Any], count: int) -> None:
        self._end("violation")
        self._ended_by = "violation"  # even if a limit came first: the changes must not be applied
        self._witness.escape(violation, count)

    def _end(self, cause: str) -> None:
        """Kill the whole tree."""
        if self._ended_by is None:
            self._ended_by = cause
            self._tell_init(signal.SIGKILL, "all")
            self._scope.after("kill", _KILL_DEADLINE, self._kill_init)
            with self._witness.leniently():
                self._witness.signal(signal.SIGKILL, "nsbox")

    def _on_init_lost(self) -> None:
        if self._ended_by is None or self._began is None:
            self._settle("error", "the sandbox's init was killed from outside")
        else:
            self._finish(signal.SIGKILL.value, {"wall_time": time.monotonic() - self._began})

    def _on_ended(self, fields: list[str]) -> None:
        status, wall, cpu, read, written, exec_status, exec_error, *full = fields
        usage: dict[str, float | None] = {"wall_time": float(wall), "cpu_time": float(cpu)}
        usage |= {"io_read": int(read), "io_write": int(written)}
        self._finish(int(status), usage, (int(exec_status), exec_error), tuple(full))

    def _finish(
        self,
        wait_status: int,
        usage: dict[str, float | None],
        exec_failure: tuple[int, str] = (0, ""),
        full: tuple[str, ...] = (),
    ) -> None:
        limits, streams, violations = self._limits, self._streams, self._violations
        streams.drain()
        if self._link:
            self._link.drain()
        hit = {"pids": limits.refused_forks(), "max_output": streams.truncated}
        outcome: wire.Outcome = {
            "wait_status": wait_status,
            "ended_by": self._ended_by or limits.exceeded(usage["wall_time"] or 0, wait_status),
            "exec_status": exec_failure[0],
            "exec_error": exec_failure[1],
            "stdout": streams.output[1],  # type: ignore[typeddict-item]  # marshal makes it bytes
            "stderr": streams.output[2],  # type: ignore[typeddict-item]
            "hit": [name for name in hit if hit[name]],
            "full": list(full),
            "usage": self._padded(usage | limits.usage()),
            "enforced": limits.enforced,
            "violations": violations.listed,
            "unlisted_violations": violations.counts.total() - len(violations.listed),
            "alert": self._witness.alert,
            "warnings": self._witness.warnings,
            "chain_head": "",
            "network": self._link.enforced if self._link else {},
        }
        self._settle("result", outcome)

    def _padded(self, usage: dict[str, float | None]) -> dict[str, float | None]:
        if (unit := self._plan["limits"]["pad_time"]) and self._began:
            usage["wall_time"] = time.monotonic() - self._began
            for name in "wall_time", "cpu_time":
                if (seconds := usage.get(name)) is not None:
                    usage[name] = round(max(1, math.ceil(seconds / unit)) * unit, 9)
            self._not_before = self._began + (usage["wall_time"] or 0)
        return usage

    def _settle(self, kind: str, content: object) -> None:
        """Fix the answer, unless there is one, and take everything down."""
        if self._answer is not None:
            return
        self._answer = kind, content
        self._scope.close()
        if self._isolated:
            self._kill_init()
        else:  # there, killing init would leave the command's children behind
            self._scope.after("kill", _KILL_DEADLINE, self._kill_init)
        if self._init:
            self._init.close()  # on which init exits by itself
        self._streams.close()
        self._limits.close()
        close_all(self._handover)
        close_all(self._held)
        if kind == "result":  # the command's tree is gone, so this need not wait for init's exit
            self._limits.cgroup.remove()
        if self._pidfd is None:
            self._clean_up(_REMOVAL_TRIES)
        else:
            self._scope.watch(self._pidfd, lambda: self._clean_up(_REMOVAL_TRIES))

    def _clean_up(self, tries: int) -> None:
        self._scope.close()
        self._violations.close()
        if link := self._link:
            self._link = None
            link.close(lambda: self._clean_up(tries))
            return
        if not self._limits.cgroup.remove() and tries:
            self._scope.after("remove", _REMOVAL_RETRY, lambda: self._clean_up(tries - 1))
            return
        if self._pidfd is not None:
            os.close(self._pidfd)
        self._padding = (rest := self._not_before - time.monotonic()) > 0
        if self._padding:
            self._scope.after("pad", rest, self._answer_caller)
            self._scope.watch(self._caller.fileno(), self._answer_caller)  # it was signalled
        else:
            self._answer_caller()

    def _answer_caller(self) -> None:
        assert self._answer
        self._padding = False
        self._scope.close()
        kind, content = self._answer
        output = {"stdout": self._streams.output[1], "stderr": self._streams.output[2]}
        if kind == "result":
            with self._witness.leniently():
                self._witness.exited(content, self._violations.counts)
            self._witness.destroyed(output)
            content["chain_head"] = self._witness.chain.head
        else:
            self._witness.destroyed(output, error=content)
        self._outbox.send(self._answer)
        self._outbox.close(then=lambda: self._done(self))

    def _kill_init(self) -> None:
        if self._pidfd is not None:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._pidfd, signal.SIGKILL)

    def _tell_init(self, number: int, reach: str) -> None:
        assert self._init
        with suppress(OSError):  # it has exited, and its report is on the way
            self._init.send((int(number), reach), wait=False)
