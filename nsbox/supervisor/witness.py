"""Recording a run: the audit log, the caller's `on_event`, alerts and the quarantine."""

from __future__ import annotations

import _socket
import json
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

from nsbox import endings
from nsbox.audit import preview, quarantine
from nsbox.audit.log import Chain, Record
from nsbox.errors import SetupError
from nsbox.text import printable

if TYPE_CHECKING:
    from nsbox import wire

_MOST_SIGNALS = 100
_AUTH_CRITICAL = 4 * 8 + 2


class Witness:
    """While the command can run, an event that cannot be written raises, which ends the run."""

    def __init__(self, plan: wire.Plan, spec: wire.Witness, tell: Callable[[Record], None]) -> None:
        self._plan, self._spec, self._tell = plan, spec, tell
        self._began = time.monotonic()
        self._trace: list[Record] = []
        self._signals = 0
        self._marker: int | None = None
        self.chain = Chain(spec["log"], plan["id"])
        self.alert: str | None = None
        self.warnings: list[str] = []

    def record(self, event: str, **details: Any) -> None:
        self._trace.append(self.chain.add(event, details))
        if self._spec["tell_caller"]:
            self._tell(self._trace[-1])

    @contextmanager
    def leniently(self, what: str = "") -> Iterator[None]:
        """For after the end, when there is no run left to refuse."""
        try:
            yield
        except (SetupError, OSError) as error:
            if (warning := f"{what}{error}") not in self.warnings:
                self.warnings.append(warning)

    def created(self) -> None:
        self._marker = os.memfd_create(f"nsbox-{self._plan['id']}")  # for `audit verify`
        self.record("SANDBOX_CREATED", **self._spec["about"], supervisor=os.getpid())
        for details in self._spec["approved"]:
            self.record("APPROVAL", **details)

    def signal(self, number: int, source: str) -> None:
        self._signals += source == "forwarded"
        if source != "forwarded" or self._signals <= _MOST_SIGNALS:
            name = next((each.name for each in signal.Signals if each == number), str(number))
            self.record("SIGNAL", signal=int(number), name=name, source=source)

    def masked(self, text: str) -> str:
        """For what a sandbox could have copied from its environment."""
        return printable(preview.mask(text, self._spec["secrets"]))

    def blocked(self, violation: dict[str, Any], counted: tuple[int, int | None] | None) -> None:
        facts = {key: violation[key] for key in ("type", "severity", "description", "hint")}
        self.record("SYSCALL_BLOCKED", **facts, **violation["details"])
        if counted:
            name, (count, threshold) = violation["details"]["syscall"], counted
            self.record("POLICY_VIOLATION", **facts, syscall=name, count=count, threshold=threshold)

    def escape(self, violation: dict[str, Any], count: int) -> None:
        tool, run_id = self._spec["about"]["tool"], self._plan["id"]
        what = f"violation {count} ended sandbox {run_id}: {violation['description']}"
        self.alert = printable(f"CRITICAL: escape attempt{f' by {tool}' if tool else ''}: {what}")
        with self.leniently("cannot quarantine the run: "):
            command = [printable(os.fsdecode(word)) for word in self._plan["command"]["argv"]]
            case = {"tool": tool, "command": command, "violation": violation}
            case["changes"] = run_id if self._plan["stage"] else None
            quarantine.open_case(self._quarantine(), run_id, case, self._spec["policy"])
        with self.leniently():
            facts = {"description": violation["description"], "violations": count, "tool": tool}
            self.record("ESCAPE_ATTEMPT", severity="CRITICAL", type=violation["type"], **facts)
        if address := self._spec["syslog"]:
            with self.leniently("cannot reach syslog: "):
                _syslog(address, self.alert)

    def exited(self, outcome: wire.Outcome, counts: dict[tuple[str, str, str], int]) -> None:
        wait_status, ended_by = outcome["wait_status"], outcome["ended_by"]
        status, code = endings.classify(wait_status, ended_by, outcome["exec_status"])
        limits = [*outcome["hit"], *(["tmpfs"] if outcome["full"] else [])]
        for limit in limits + ([ended_by] if ended_by and status != "violation" else []):
            value = outcome["enforced"].get(limit, [None])[0]
            self.record(
                "RESOURCE_LIMIT_EXCEEDED", limit=limit, value=value, fatal=limit == ended_by
            )
        if os.WIFSIGNALED(wait_status):
            self.signal(os.WTERMSIG(wait_status), "fatal")
        blocked = [
            {"syscall": name, "type": kind, "severity": severity, "count": count}
            for (name, kind, severity), count in counts.items()
        ]
        self.record(
            "SANDBOX_EXITED", status=status, exit_code=code, usage=outcome["usage"], blocked=blocked
        )

    def _quarantine(self) -> str:
        if self._spec["quarantine"] is None:
            raise SetupError("there is no state folder")
        return self._spec["quarantine"]

    def destroyed(self, output: dict[str, bytearray], **details: Any) -> None:
        if self._trace:
            with self.leniently():
                self.record("SANDBOX_DESTROYED", lifetime=time.monotonic() - self._began, **details)
        if self.alert:
            with self.leniently("cannot quarantine the run: "):
                trace = "".join(f"{json.dumps(record)}\n" for record in self._trace).encode()
                files = {"events.jsonl": trace, **{name: bytes(output[name]) for name in output}}
                quarantine.add_evidence(self._quarantine(), self._plan["id"], files)
        if self._marker is not None:
            os.close(self._marker)


def _syslog(address: str, alert: str) -> None:
    with closing(_socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)) as client:
        line = f"<{_AUTH_CRITICAL}>nsbox[{os.getpid()}]: {alert}"
        client.sendto(line.encode(), _socket.MSG_DONTWAIT, address)
