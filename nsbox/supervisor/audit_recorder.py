"""Recording a run: the audit log, the caller's `on_event`, alerts and the quarantine."""

from __future__ import annotations

import _socket
import json
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, Any, cast

from nsbox.audit import preview, quarantine
from nsbox.audit.log import Chain, Record, now
from nsbox.errors import SetupError
from nsbox.protocol import endings
from nsbox.protocol.spool import LARGE, Spool
from nsbox.supervisor.setup_errors import step
from nsbox.system.linux.descriptors import memfd_create
from nsbox.text import printable

if TYPE_CHECKING:
    from nsbox.protocol import messages

_MOST_SIGNALS = 100
_TRACE = 5000  # the latest records, for the quarantine
_AUTH_CRITICAL = 4 * 8 + 2
# What these record happens only if they are written. The others record what has happened anyway.
_PERMITS = "SANDBOX_CREATED", "APPROVAL", "SANDBOX_ENTERED"


class Witness:
    """While the command can run, an event that cannot be written raises, which ends the run."""

    def __init__(
        self,
        plan: messages.Plan,
        spec: messages.Witness,
        tell: Callable[[Record], None],
        keep: Callable[[Chain], None],
    ) -> None:
        """`keep` takes the chain when it has records that have to be written later."""
        self._plan, self._spec, self._tell, self._keep = plan, spec, tell, keep
        self._began = time.monotonic()
        self._trace: deque[Record] = deque(maxlen=_TRACE)
        self._deferred: list[tuple[str, dict[str, Any]]] = []
        self._secrets = dict.fromkeys(spec["secrets"])
        self._about: dict[str, Any] = {}
        self._signals = 0
        self._marker: int | None = None
        self.chain = Chain(spec["log"], plan["id"])
        self.alert: str | None = None
        self.warnings: list[str] = []
        self.standing = 0  # how many of them hold for each command of a lasting sandbox

    def record(self, event: str, **details: Any) -> None:
        events, self._deferred = [*self._deferred, (event, details)], []
        if event in _PERMITS:
            self._remember(self.chain.add_all(events))
            return
        records = self.chain.queue(events)
        try:
            self.chain.flush()
        except SetupError:
            self._keep(self.chain)
            raise
        finally:
            self._remember(records)

    def _remember(self, records: list[Record]) -> None:
        self._trace += records
        for record in records if self._spec["tell_caller"] else ():
            self._tell(record)

    def _note(self, defer: bool, event: str, **details: Any) -> None:
        """`defer` if another record follows at once, so that one write takes both."""
        if defer:
            self._deferred.append((event, details))
        else:
            self.record(event, **details)

    def tell(self, record: Record) -> None:
        """For the caller's `on_event` alone."""
        self._tell(record)

    def take_warnings(self) -> list[str]:
        taken, self.warnings = self.warnings, self.warnings[: self.standing]
        return taken

    def add_secrets(self, values: list[str]) -> None:
        self._secrets |= dict.fromkeys(values)

    @contextmanager
    def leniently(self, what: str = "") -> Iterator[None]:
        """For after the end, when there is no run left to refuse."""
        try:
            yield
        except (SetupError, OSError) as error:
            if (warning := f"{what}{error}") not in self.warnings:
                self.warnings.append(warning)

    def created(self, about: dict[str, Any], defer: bool = False) -> None:
        self._about = {**self._spec["about"], **about, "supervisor": os.getpid()}
        with step("register the sandbox for the audit log"):
            self._marker = memfd_create(f"nsbox-{self._plan['id']}")
        self._note(defer, "SANDBOX_CREATED", **self._about)
        for details in self._spec["approved"]:
            self._note(defer, "APPROVAL", **details)

    def publish(self, init: int | None) -> None:
        """The marker's name tells `audit verify` that this runs, and its content `nsbox ps`."""
        if self._marker is not None and init and self._about:
            facts = {"init": init, "state": self._spec["state"], "timestamp": now()}
            with suppress(OSError):  # the command may be running by now
                os.write(self._marker, json.dumps(self._about | facts).encode())
            self._about = {}

    def signal(self, number: int, source: str, **label: Any) -> None:
        self._signals += source == "forwarded"
        if source != "forwarded" or self._signals <= _MOST_SIGNALS:
            name = next((each.name for each in signal.Signals if each == number), str(number))
            facts = {"signal": int(number), "name": name, "source": source}
            self._note(source == "fatal", "SIGNAL", **facts, **label)

    def masked(self, text: str) -> str:
        """For what a sandbox could have copied from its environment."""
        return printable(preview.mask(text, self._secrets))

    def blocked(self, violation: dict[str, Any], counted: tuple[int, int | None] | None) -> None:
        facts = {key: violation[key] for key in ("type", "severity", "description", "hint")}
        self._note(bool(counted), "SYSCALL_BLOCKED", **facts, **violation["details"])
        if counted:
            name, (count, threshold) = violation["details"]["syscall"], counted
            self.record("POLICY_VIOLATION", **facts, syscall=name, count=count, threshold=threshold)

    def escape(self, violation: dict[str, Any], count: int, argv: list[bytes]) -> None:
        tool, run_id = self._spec["about"]["tool"], self._plan["id"]
        what = f"violation {count} ended sandbox {run_id}: {violation['description']}"
        self.alert = printable(f"CRITICAL: escape attempt{f' by {tool}' if tool else ''}: {what}")
        with self.leniently("cannot quarantine the run: "):
            command = [printable(os.fsdecode(word)) for word in argv]
            case = {"tool": tool, "command": command, "violation": violation}
            stage = self._plan["stage"]
            case["changes"] = os.fsdecode(os.path.basename(stage["folder"])) if stage else None
            quarantine.open_case(self._quarantine(), run_id, case, self._spec["policy"])
        with self.leniently():
            facts = {"description": violation["description"], "violations": count, "tool": tool}
            self.record("ESCAPE_ATTEMPT", severity="CRITICAL", type=violation["type"], **facts)
        if address := self._spec["syslog"]:
            with self.leniently("cannot reach syslog: "):
                _syslog(address, self.alert)

    def exited(
        self,
        outcome: messages.Outcome,
        counts: dict[tuple[str, str, str], int],
        defer: bool,
        **label: Any,
    ) -> None:
        self._signals = 0
        wait_status, ended_by = outcome["wait_status"], outcome["ended_by"]
        status, code = endings.classify(wait_status, ended_by, outcome["exec_status"])
        full = any(most == 100 for most, _ in outcome["tmpfs"].values())
        limits = [*outcome["hit"], *(["tmpfs"] if full else [])]
        for limit in limits + ([ended_by] if ended_by and status != "violation" else []):
            value = outcome["enforced"].get(limit, [None])[0]
            about = {"limit": limit, "value": value, "fatal": limit == ended_by}
            self._note(True, "RESOURCE_LIMIT_EXCEEDED", **about, **label)
        if os.WIFSIGNALED(wait_status):
            self.signal(os.WTERMSIG(wait_status), "fatal", **label)
        blocked = [
            {"syscall": name, "type": kind, "severity": severity, "count": count}
            for (name, kind, severity), count in counts.items()
        ]
        facts = {"status": status, "exit_code": code, "usage": outcome["usage"], "blocked": blocked}
        self._note(defer, "SANDBOX_EXITED", **label, **facts)

    def _quarantine(self) -> str:
        if self._spec["quarantine"] is None:
            raise SetupError("there is no state folder")
        return self._spec["quarantine"]

    def destroyed(self, output: dict[str, Spool], **details: Any) -> None:
        if self._trace:
            with self.leniently():
                self.record("SANDBOX_DESTROYED", lifetime=time.monotonic() - self._began, **details)
        if self.alert:
            with self.leniently("cannot quarantine the run: "):
                trace = "".join(f"{json.dumps(record)}\n" for record in self._trace).encode()
                files = {
                    "events.jsonl": trace,
                    **{name: _view(each) for name, each in output.items()},
                }
                quarantine.add_evidence(self._quarantine(), self._plan["id"], files)
        if self._marker is not None:
            os.close(self._marker)


def _view(spool: Spool) -> bytes:
    """Return its content for writing to a file, without a copy if it is large."""
    if len(spool) <= LARGE:
        return spool.read_at(0, LARGE)
    import mmap

    return cast(bytes, mmap.mmap(spool.fileno(), len(spool), prot=mmap.PROT_READ))


def _syslog(address: str, alert: str) -> None:
    with closing(_socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)) as client:
        line = f"<{_AUTH_CRITICAL}>nsbox[{os.getpid()}]: {alert}"
        client.sendto(line.encode(), _socket.MSG_DONTWAIT, address)
