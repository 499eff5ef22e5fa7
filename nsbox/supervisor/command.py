"""One command in a sandbox: its process is prepared, takes an order, starts and ends.

The caller can send any number of ("signal", number, reach). It hears "started" if it has streams to
relay, any number of "stopped", and last "result" or "error".
"""

from __future__ import annotations

import math
import os
import select
import signal
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from nsbox.cgroups.group import Cgroup
from nsbox.errors import SetupError
from nsbox.launcher import trees
from nsbox.protocol.channel import Channel, close_all
from nsbox.protocol.spool import LARGE
from nsbox.supervisor import setup_errors, survivors, usage_polling
from nsbox.supervisor.loop import Scope
from nsbox.supervisor.outbox import Outbox
from nsbox.supervisor.resource_monitor import ResourceMonitor
from nsbox.supervisor.streams import Streams
from nsbox.supervisor.violations import Findings, Listener
from nsbox.text import printable

if TYPE_CHECKING:
    from nsbox.protocol import messages
    from nsbox.supervisor.sandbox import Box

_RUNTIME_FAILED = "125"
KILL_DEADLINE = 2.0  # for init to kill the tree, before it is killed itself
_INIT_PATIENCE = 120.0  # it covers the set-up, and the boot of a runtime
_REAPED_POLL = 2.0
_OWN_SIZE = 16 << 10  # roughly, with its sandbox's objects
_TURNS_BEHIND = 20  # or a flood of reports could put a deadline off


class Command:
    def __init__(self, box: Box, number: int, cgroup: Cgroup) -> None:
        self._box, self.number, self.cgroup = box, number, cgroup
        self._alone = cgroup is box.cgroup
        self.scope = Scope(box.loop, box.on_error)
        self.streams = Streams(self.scope)
        self.findings = Findings()
        self._meter = ResourceMonitor(box.plan["limits"], cgroup, self.scope, self._on_limit)
        self._listener = Listener(box.violations, self.findings, self.scope)
        self._label = {} if self._alone else {"command": number}  # in its audit records
        self._tag = b""
        self._filter: int | None = None
        self._when_gone: Callable[[], None] = lambda: None
        self._stop_pending = self._is_doomed = False
        self._early_signals: list[tuple[int, str]] = []
        self._prepared_in = -1
        self.order: messages.Order | None = None
        self.outbox: Outbox | None = None  # from the order until the answer
        self.channel: Channel | None = None
        self.may_have_run = self.was_killed = self.was_spare = False
        self.began: float | None = None
        self.ended_by: str | None = None
        self.outcome: messages.Outcome | None = None
        self.not_before = 0.0  # for the answer

    def prepare(self, stdio: messages.Stdio, task: messages.Task | None) -> None:
        box = self._box
        with setup_errors.step("watch the cgroup's memory"):
            self._meter.arm()
        with setup_errors.step("make the standard streams"):
            fds, wiring = self.streams.open(stdio, box.host.identity)
        pipes = len(fds)
        try:
            with setup_errors.step("open the cgroup"):
                self.cgroup.open_entries(fds)
        except BaseException:
            close_all(fds)
            raise
        tag = f"/{box.cgroup.name}/{self.cgroup.name}".encode() if self.cgroup.members else b""
        berth: messages.Berth = {
            "number": self.number,
            "tag": tag,
            "task": task,
            "terminal": stdio["terminal"],
            "stdio": wiring,
            "pipes": pipes,
        }
        box.tell_init(("prepare", self.number, berth), fds)
        self._prepared_in = box.loop.turns

    def dismiss(self) -> None:
        """It will get no order."""
        self._box.tell_init(("signal", self.number, int(signal.SIGKILL), "process"))

    def accept(self, order: messages.Order, outbox: Outbox) -> None:
        self.order, self.outbox = order, outbox
        self.was_spare = self._prepared_in != self._box.loop.turns
        self._box.witness.add_secrets(order["secrets"])

    def listen(self, channel: Channel) -> None:
        """To a channel of its own, whose end kills it."""
        self.channel = channel
        self.scope.watch(channel.fileno(), lambda: self._on_caller(channel))

    def _on_caller(self, channel: Channel) -> None:
        try:
            self.forward(*channel.receive()[0][1:])
        except EOFError:
            self.scope.unwatch(channel.fileno())
            self.forward(signal.SIGKILL, "all")

    def hang_up(self) -> Outbox | None:
        """Stop listening. Returns where the answer goes, unless it has been given."""
        outbox, self.outbox = self.outbox, None
        if outbox and self.channel:
            self.scope.unwatch(self.channel.fileno())
        return outbox

    def start(self) -> None:
        box, order = self._box, self.order
        if order is None or self.may_have_run:
            return
        # Before init has the order, so that a log that cannot be written keeps it from starting.
        limits = {name: value for name, (value, by) in self._enforced().items() if by}
        about = {} if self._alone else order["about"]
        if not self._alone:
            with setup_errors.step("read the cgroup"):
                self._meter.share_pids(box.cgroup)
        box.witness.record("SANDBOX_ENTERED", **self._label, **about, limits=limits)
        self.may_have_run = True
        box.violations.watchers.append(self.findings)
        env = box.limits.announced_in(order["env"])
        box.tell_init(("start", self.number, order["argv"], env, order["cwd"]))
        # The timeout counts from the start, and looking for the program can hang before that.
        self.scope.after("watch init", _INIT_PATIENCE, box.give_up)
        with setup_errors.step("connect the standard streams"):
            self.streams.attach(order["stdio"], order["max_output"])
        for early in self._early_signals:
            self.forward(*early)

    def _enforced(self) -> dict[str, tuple[object, str | None]]:
        assert self.order
        timeout, most = self.order["timeout"], self.order["max_output"]
        if self.order["stdio"]["streams"][1] != "buffer":
            most = None  # streamed output has no limit
        own = {"timeout": timeout, "max_output": most}
        by = {name: (value, None if value is None else "supervisor") for name, value in own.items()}
        return self._box.limits.enforced | by

    def forward(self, number: int, reach: str) -> None:
        if not self.may_have_run:
            self._early_signals.append((number, reach))
        elif self.outcome is None:
            self._stop_pending &= number != signal.SIGCONT
            self.was_killed |= reach == "all"
            self._box.tell_init(("signal", self.number, int(number), reach))
            if number == signal.SIGKILL and not self._is_doomed:
                self._is_doomed = True
                self.scope.after("death", survivors.PATIENCE, self._on_unheeded_kill)
            self._box.witness.signal(number, "forwarded", **self._label)

    def _on_limit(self, cause: str, turns: int = _TURNS_BEHIND) -> None:
        """A busy supervisor may have yet to read that the command ended in time."""
        if cause == "timeout" and turns and self._box.is_behind():
            self.scope.after("timeout", 1e-4, lambda: self._on_limit(cause, turns - 1))
        else:
            self.end(cause)

    def end(self, cause: str) -> None:
        """Kill the whole tree."""
        box = self._box
        if self.outcome:  # what it has left in the background
            box.tell_init(("kill", self.number, self._tag))
        elif self.may_have_run and self.ended_by is None:
            self.ended_by, self.was_killed = cause, True
            box.tell_init(("signal", self.number, int(signal.SIGKILL), "all"))
            if self._alone:
                self.scope.after("kill", KILL_DEADLINE, box.kill_init)
            self.scope.after("death", survivors.PATIENCE, self._on_overdue)
            with box.witness.leniently():
                box.witness.signal(signal.SIGKILL, "nsbox", **self._label)
        elif cause == "violation":  # even if a limit came first: the changes must not be applied
            self.ended_by = cause

    def _on_unheeded_kill(self) -> None:
        """No limit was passed, so init gets more time if it is only slow to report."""
        if stuck := self._box.find_stuck():
            self._box.give_up(stuck)
        else:
            self.scope.after("death", _INIT_PATIENCE, self._on_overdue)

    def _on_overdue(self) -> None:
        """It was killed, and init has not said that it has ended."""
        if self._box.is_behind():
            self.scope.after("death", _REAPED_POLL, self._box.give_up)
        else:
            self._box.give_up()

    def _watch_reaping(self, pid: int, waited: float) -> None:
        """A sandbox for one command reports its end only once all other processes have died."""
        is_reaped = not os.access(str(pid), os.F_OK, dir_fd=self._box.proc)
        if not (stuck := self._box.find_stuck() if is_reaped else {}):
            waited = 0
        elif waited >= survivors.PATIENCE:
            self._box.give_up(stuck)
            return
        again = partial(self._watch_reaping, pid, waited + _REAPED_POLL)
        self.scope.after("watch init", _REAPED_POLL, again)

    def owns(self, proc: int, pid: int) -> bool:
        return bool(self._tag and trees.carries(proc, pid, self._tag))

    def _polled_cpu_time(self) -> float:
        proc = self._box.proc
        assert proc is not None
        return usage_polling.cpu_time(proc, None if self._alone else partial(self.owns, proc))

    def is_gone(self) -> bool:
        """Whether the last of its processes has been reaped, on which its filter hangs up."""
        if self._filter is None:
            return True
        poller = select.poll()
        poller.register(self._filter, select.POLLHUP)
        return bool(poller.poll(0))

    def when_gone(self, then: Callable[[], None]) -> None:
        if self._filter is None:
            then()
        else:
            self._when_gone = then

    def _on_gone(self) -> None:
        self._filter = None
        self._when_gone()

    def on_report(self, kind: str, fields: list[str], fds: list[int]) -> None:
        if kind == "listener":
            (self._filter,) = fds
            self._listener.listen(self._filter)
            self._listener.when_unused(self._on_gone)
        elif kind == "started":
            self._on_started(float(fields[0]), int(fields[1]), fields[2], fds)
        elif kind == "stopped":
            # One at a time, or a command could make the outbox grow without end.
            if self.outbox and not self._stop_pending:
                self.outbox.send(("stopped", None))
            self._stop_pending = True
        elif kind == "ended":
            self._on_ended(fields)
        elif kind == "lost" and self.may_have_run and self._deserves_no_retry():
            self.cut_short()
            self._box.on_outcome(self)
        elif kind == "lost":
            self._box.on_lost(self, "the command's process was killed before it could start")
        else:
            self.was_spare, (step, subject, code, cause) = False, fields
            self._box.on_lost(self, setup_errors.explain(step, subject, int(code), cause))

    def _deserves_no_retry(self) -> bool:
        killed = self.was_killed or (self.began is not None and not self.was_spare)
        return killed or self._meter.exceeded({}, 0, None) is not None

    def _on_started(self, began: float, pid: int, tag: str, master: list[int]) -> None:
        assert self.order and self.outbox
        self.began, self._tag = began, os.fsencode(tag)
        self._meter.watch(time.monotonic() - began, self.order["timeout"], self._polled_cpu_time)
        self._box.poll_memory()
        if self._alone:
            self.scope.after("watch init", _REAPED_POLL, partial(self._watch_reaping, pid, 0))
        else:
            self.scope.cancel("watch init")
        if ends := [*self.streams.hand_over(), *master]:
            facts = {"pid": pid, "fallback": self._box.limits.fallback_warning()}
            self.outbox.send(("started", facts), ends)

    def _on_ended(self, fields: list[str]) -> None:
        status, wall, cpu, read, written, exec_status, exec_error, *peaks = fields
        usage: dict[str, float | None] = {"wall_time": float(wall), "cpu_time": float(cpu)}
        usage |= {"io_read": int(read), "io_write": int(written)}
        if self.ended_by == "timeout":  # init's figure decides, as the kill may have come too late
            self.ended_by = None
        outcome = self._finish(int(status), usage)
        if exec_status != _RUNTIME_FAILED:
            outcome["exec_status"], outcome["exec_error"] = int(exec_status), exec_error
        elif outcome["ended_by"] or "pids" in outcome["hit"]:  # gVisor survives no limit's refusal
            outcome["ended_by"] = outcome["ended_by"] or "host_tasks"
            outcome["wait_status"] = signal.SIGKILL.value
        else:
            raise SetupError(printable(exec_error))
        for most, last, path in (each.split(" ", 2) for each in peaks):
            outcome["tmpfs"][path] = int(most), int(last)
        swept = outcome["ended_by"] or (self.order and self.order["sweep"])
        if swept and not (self._alone or self.was_killed):
            self.was_killed = True
            self._box.tell_init(("kill", self.number, self._tag))
        self._box.on_outcome(self)

    def cut_short(self) -> None:
        """It ends with its sandbox, so init will not report on it."""
        if self.outcome is None:
            wall_time = time.monotonic() - self.began if self.began else 0.0
            self._finish(signal.SIGKILL.value, {"wall_time": wall_time})
        elif self.ended_by:
            self.outcome["ended_by"] = self.ended_by

    def _finish(self, wait_status: int, usage: dict[str, float | None]) -> messages.Outcome:
        assert self.order
        box, meter, streams, findings = self._box, self._meter, self.streams, self.findings
        streams.drain()
        if box.link:
            box.link.drain()
        if findings in box.violations.watchers:
            box.violations.watchers.remove(findings)
        hit = {"pids": meter.refused_forks(), "max_output": streams.truncated}
        late = meter.exceeded(usage, wait_status, self.order["timeout"])
        outcome: messages.Outcome = {
            "wait_status": wait_status,
            "ended_by": self.ended_by or late,
            "exec_status": 0,
            "exec_error": "",
            "stdout": b"",  # only the answer has these two, so that nothing keeps them
            "stderr": b"",
            "hit": [name for name in hit if hit[name]],
            "tmpfs": {},
            "usage": self._padded(usage | meter.usage()),
            "enforced": self._enforced(),
            "violations": findings.listed,
            "unlisted_violations": findings.unlisted(),
            "not_on_whitelist": list(findings.not_on_whitelist),
            "alert": box.witness.alert,
            "warnings": box.witness.warnings if self._alone else box.witness.take_warnings(),
            "chain_head": "",
            "fallback": box.limits.fallback_warning(),
            "idle_after": None,
            "network": box.link.enforced if box.link else {},
        }
        meter.close()
        for timer in "kill", "death", "watch init":
            self.scope.cancel(timer)
        self.outcome = outcome
        return outcome

    def _padded(self, usage: dict[str, float | None]) -> dict[str, float | None]:
        if (unit := self._box.plan["limits"]["pad_time"]) and self.began:
            usage["wall_time"] = time.monotonic() - self.began
            for name in "wall_time", "cpu_time":
                if (seconds := usage.get(name)) is not None:
                    usage[name] = round(max(1, math.ceil(seconds / unit)) * unit, 9)
            self.not_before = self.began + (usage["wall_time"] or 0)
        return usage

    def record_end(self, defer: bool = False) -> None:
        assert self.outcome
        with self._box.witness.leniently():
            self._box.witness.exited(self.outcome, self.findings.counts, defer, **self._label)
        if not self._alone:
            self.outcome["warnings"] += self._box.witness.take_warnings()

    def close(self) -> None:
        self.scope.close()
        if self.findings in self._box.violations.watchers:
            self._box.violations.watchers.remove(self.findings)
        self.streams.close()
        self._meter.close()
        self._listener.close()
        placed = (op[2] for op in self._box.plan["root"] if op[0] == "file" and self._alone)
        given = self.order["stdio"]["input"] if self.order else b""
        copies = 2 * min(len(given), LARGE)  # in the order and in `streams`
        self._box.loop.discard(_OWN_SIZE + copies + sum(map(len, placed)))
