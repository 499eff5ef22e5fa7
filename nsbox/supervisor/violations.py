"""Answering the calls that a sandbox's filter passes to the supervisor. None is ever allowed."""

from __future__ import annotations

import marshal
import os
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from nsbox.audit.log import now
from nsbox.linux import seccomp
from nsbox.supervisor import response
from nsbox.supervisor.loop import Scope
from nsbox.supervisor.witness import Witness

if TYPE_CHECKING:
    from nsbox.wire import Refusals, Response

# A flood is counted but not listed. Each severity has its own room, so noise hides nothing graver.
_LISTED_OF_A_SEVERITY, _LISTED_OF_A_CALL = 50, 10
_ALWAYS = "no setting allows it"


class Violations:
    def __init__(
        self,
        rules: Response,
        scope: Scope,
        witness: Witness,
        escape: Callable[[dict[str, Any], int], None],
    ) -> None:
        self._rules, self._scope, self._witness, self._escape = rules, scope, witness, escape
        self._tally = response.Tally(rules)
        self._listener: int | None = None
        self._listed_by_severity: Counter[str] = Counter()
        self.counts: Counter[tuple[str, str, str]] = Counter()  # by call, type and severity
        self.listed: list[dict[str, Any]] = []

    @cached_property
    def _refusals(self) -> Refusals:
        refusals: Refusals = marshal.loads(self._rules["refusals"])
        return refusals

    def listen(self, listener: int) -> None:
        self._listener = listener
        self._scope.watch(listener, lambda: self._on_call(listener))

    def close(self) -> None:
        if self._listener is not None:
            self._scope.unwatch(self._listener)
            os.close(self._listener)
            self._listener = None

    def record(self, event: str, **details: Any) -> None:
        self._witness.record(event, **details)

    def warn(self, message: str) -> None:
        self._witness.warnings.append(message)

    def violation(
        self, severity: str, description: str, hint: str, details: dict[str, Any]
    ) -> None:
        """One that the gateway found."""
        self.counts["gateway", "NETWORK", severity] += 1
        counted = self._tally.add("NETWORK", severity)
        fatal = counted is not None and counted[0] == counted[1]
        if fatal or self._listed_by_severity[severity] < _LISTED_OF_A_SEVERITY:
            facts = {"type": "NETWORK", "severity": severity, "description": description}
            facts["hint"] = hint
            self._listed_by_severity[severity] += 1
            self.listed.append({**facts, "timestamp": now(), "details": details})
            if counted:
                self.record("POLICY_VIOLATION", **facts, count=counted[0], threshold=counted[1])
        if fatal and counted:
            self._escape(self.listed[-1], counted[0])

    def _on_call(self, listener: int) -> None:
        """One call for each turn of the loop, so that a flood delays no deadline."""
        try:
            waiting = seccomp.receive(listener)
        except EOFError:
            self.close()
            return
        if waiting is None:
            return
        call, pid, number, values = waiting
        name, (_, code, kind, severity, why, hint) = response.refusal_of(
            self._refusals, number, values
        )
        self.counts[name, kind, severity] += 1
        counted = self._tally.add(kind, severity)
        fatal = counted is not None and counted[0] == counted[1]
        room = self._listed_by_severity[severity] < _LISTED_OF_A_SEVERITY
        if fatal or (room and self.counts[name, kind, severity] <= _LISTED_OF_A_CALL):
            details = {
                "syscall": name,
                "number": number,
                **_inspect(listener, call, pid, name, values, self._witness.masked),
            }
            description = f"{details['process']} called {name}, which was refused. {why}"
            violation = {"type": kind, "severity": severity, "description": description}
            violation |= {"timestamp": now(), "hint": hint or _ALWAYS}
            self._listed_by_severity[severity] += 1
            self.listed.append({**violation, "details": details})
            self._witness.blocked(self.listed[-1], counted)
        if fatal and counted:
            self._scope.unwatch(listener)  # this call and any other wait until they are killed
            self._escape(self.listed[-1], counted[0])
        else:
            seccomp.refuse(listener, call, code)


def _inspect(
    listener: int, call: int, pid: int, name: str, values: list[int], show: Callable[[str], str]
) -> dict[str, Any]:
    from nsbox.supervisor import arguments  # most supervisors never need it

    found = {"arguments": arguments.decode(pid, name, values, show), **arguments.process(pid, show)}
    if not seccomp.still_waiting(listener, call):  # so the pid may be another process's by now
        return {"arguments": arguments.decode(0, name, values, show), "pid": None, "process": "?"}
    return found
