"""Answering the calls that a sandbox's filter passes to the supervisor.

None is ever let through, unless `nsbox learn` has sent along those that the policy allows anyway.
"""

from __future__ import annotations

import marshal
import os
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from nsbox.audit.log import now
from nsbox.supervisor import response
from nsbox.supervisor.audit_recorder import Witness
from nsbox.supervisor.loop import Scope
from nsbox.system.linux import seccomp
from nsbox.system.properties import cached_property

if TYPE_CHECKING:
    from nsbox.protocol.messages import Refusals, Response
    from nsbox.supervisor.syscall_tracer import Recorder

# A flood is counted but not listed. Each severity has its own room, so noise hides nothing graver.
_LISTED_OF_A_SEVERITY, _LISTED_OF_A_CALL = 50, 10


class Findings:
    """What one command was refused."""

    def __init__(self) -> None:
        self.counts: Counter[tuple[str, str, str]] = Counter()  # by call, type and severity
        self.listed: list[dict[str, Any]] = []
        self.attempts: response.Attempts = {}
        self.not_on_whitelist: dict[str, None] = {}
        self._by_severity: Counter[str] = Counter()

    def count(self, name: str, kind: str, severity: str, most: int) -> bool:
        """Returns whether there is room to list it."""
        self.counts[name, kind, severity] += 1
        room = self._by_severity[severity] < _LISTED_OF_A_SEVERITY
        return room and self.counts[name, kind, severity] <= most

    def add(self, violation: dict[str, Any]) -> None:
        self._by_severity[violation["severity"]] += 1
        self.listed.append(violation)

    def unlisted(self) -> dict[str, int]:
        """How many of each severity are only counted."""
        total: Counter[str] = Counter()
        for (_, _, severity), count in self.counts.items():
            total[severity] += count
        return dict(total - self._by_severity)


class Violations:
    """A sandbox's response. It is also the gateway's `Sink`."""

    def __init__(
        self, rules: Response, witness: Witness, escape: Callable[[dict[str, Any], int], None]
    ) -> None:
        self._rules, self._witness, self._escape = rules, witness, escape
        self._tally = response.Tally(rules)
        self._has_ended = False
        # The running commands. They share the network, so each hears of all that it refuses.
        self.watchers: list[Findings] = []

    @cached_property
    def _refusals(self) -> Refusals:
        refusals: Refusals = marshal.loads(self._rules["refusals"])
        return refusals

    @cached_property
    def _recorder(self) -> Recorder:
        from nsbox.supervisor.syscall_tracer import Recorder

        return Recorder(self._rules["learning"], self._refusals, self._witness.tell)

    def record(self, event: str, **details: Any) -> None:
        self._witness.record(event, **details)

    def warn(self, message: str) -> None:
        if message not in self._witness.warnings:
            self._witness.warnings.append(message)

    def violation(
        self, severity: str, description: str, hint: str, details: dict[str, Any]
    ) -> None:
        """One that the gateway found."""
        counted = self._tally.add("NETWORK", severity)
        fatal = self._is_fatal(counted)
        facts = {"type": "NETWORK", "severity": severity, "description": description, "hint": hint}
        violation = {**facts, "timestamp": now(), "details": details}
        for findings in self.watchers:
            if findings.count("gateway", "NETWORK", severity, _LISTED_OF_A_SEVERITY) or fatal:
                findings.add(violation)
        if counted and (fatal or counted[0] <= _LISTED_OF_A_SEVERITY):
            self.record("POLICY_VIOLATION", **facts, count=counted[0], threshold=counted[1])
        if fatal and counted:
            self._escape(violation, counted[0])

    def _is_fatal(self, counted: tuple[int, int | None] | None) -> bool:
        """Only once, though calls may still arrive while the sandbox is being killed."""
        fatal = counted is not None and counted[0] == counted[1] and not self._has_ended
        self._has_ended |= fatal
        return fatal

    def answer(self, listener: int, findings: Findings, mute: Callable[[], None]) -> None:
        """One call for each turn of the loop, so that a flood delays no deadline."""
        if (waiting := seccomp.receive(listener)) is None:
            return
        call, pid, number, values = waiting
        waits = partial(seccomp.still_waiting, listener, call)
        if "learning" in self._rules and self._recorder.allows(number, values):
            self._recorder.note(pid, number, values, waits)
            seccomp.let_through(listener, call)
            return
        refusal = response.refusal_of(self._refusals, number, values, self._rules["distinct"])
        name, kind, severity = refusal.call, refusal.type, refusal.severity
        if name in self._rules["chmods"] and _chmod_folder(pid, name, values, waits):
            seccomp.answer(listener, call, 0)
            return
        if refusal.not_on_whitelist:
            findings.not_on_whitelist[name] = None
        counted = self._tally.add_call(refusal, findings.attempts, time.monotonic())
        fatal = self._is_fatal(counted)
        if findings.count(name, kind, severity, _LISTED_OF_A_CALL) or fatal:
            details = {
                "syscall": name,
                "number": number,
                **_inspect(listener, call, pid, name, values, self._witness.masked),
            }
            description = f"{details['process']} called {name}, which was refused. {refusal.why}"
            violation = {"type": kind, "severity": severity, "description": description}
            violation |= {"timestamp": now(), "hint": refusal.hint}
            findings.add({**violation, "details": details})
            self._witness.blocked(findings.listed[-1], counted)
        if fatal and counted:
            mute()  # this call and any other wait until they are killed
            self._escape(findings.listed[-1], counted[0])
        else:
            seccomp.answer(listener, call, refusal.errno)


class Listener:
    """One command's filter. It hangs up when the last process under it has been reaped."""

    def __init__(self, violations: Violations, findings: Findings, scope: Scope) -> None:
        self._violations, self._findings, self._scope = violations, findings, scope
        self._fd: int | None = None
        self._then: Callable[[], None] | None = None

    def listen(self, fd: int) -> None:
        self._fd = fd
        self._scope.watch(fd, lambda: self._on_call(fd))

    def when_unused(self, then: Callable[[], None]) -> None:
        if self._fd is None:
            then()
        else:
            self._then = then

    def _on_call(self, fd: int) -> None:
        try:
            self._violations.answer(fd, self._findings, lambda: self._scope.unwatch(fd))
        except EOFError:
            self.close()
            if then := self._then:
                self._then = None
                then()

    def close(self) -> None:
        if self._fd is not None:
            self._scope.unwatch(self._fd)
            os.close(self._fd)
            self._fd = None


def _chmod_folder(pid: int, name: str, values: list[int], waits: Callable[[], bool]) -> bool:
    from nsbox.supervisor import setgid  # most supervisors never need it

    return setgid.chmod_folder(pid, name, values, waits)


def _inspect(
    listener: int, call: int, pid: int, name: str, values: list[int], show: Callable[[str], str]
) -> dict[str, Any]:
    from nsbox.supervisor import syscall_arguments  # most supervisors never need it

    found = {
        "arguments": syscall_arguments.decode(pid, name, values, show),
        **syscall_arguments.process(pid, show),
    }
    if not seccomp.still_waiting(listener, call):  # so the pid may be another process's by now
        return {
            "arguments": syscall_arguments.decode(0, name, values, show),
            "pid": None,
            "process": "?",
        }
    return found
