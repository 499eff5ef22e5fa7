"""What a recorded command has used."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from nsbox.hosts import names


class Uses:
    def __init__(self) -> None:
        self.syscalls: set[str] = set()
        self.programs: set[str] = set()
        self.built: set[str] = set()  # the programs that it wrote itself
        self.unlistable: str | None = None  # why no list of executables would do
        self.forks = False
        self.tasks = 1
        self.open_files = 0
        self.reached: set[tuple[str, int]] = set()
        self.looked_up: set[str] = set()
        self.lost_hosts = False  # the gateway's report left some out
        self.was_denied = False

    def hear(self, record: dict[str, Any]) -> None:
        """Takes each event of the run."""
        event, details = record["event"], record["details"]
        if event == "USED":
            self._note(*details.popitem())
        elif event == "NETWORK_DENIED":
            self.was_denied = True
        elif event == "DNS_QUERY" and details["allowed"] and details["host"]:
            self.looked_up.add(details["host"])
        elif event == "NETWORK_ALLOWED" and details["via"] not in ("forward", "publish"):
            if details["host"]:
                self.reached.add((details["host"], details["port"]))
            else:
                self.lost_hosts = True

    def _note(self, kind: str, value: Any) -> None:
        if kind == "syscall":
            self.syscalls.add(value)
        elif kind in ("program", "built"):
            (self.built if kind == "built" else self.programs).add(os.fsdecode(value))
        elif kind == "unlistable":
            self.unlistable = value
        else:
            setattr(self, kind, max(getattr(self, kind), value))

    def hosts(self, given: Iterable[str]) -> list[str]:
        """A name that was only looked up has to resolve again, with no port that it lacked."""
        rules = [names.pattern(each) for each in given if not each.startswith("@")]
        found: set[tuple[str, int | None]] = {*self.reached}
        for name in self.looked_up - {host for host, _ in self.reached}:
            ports = {rule.port for rule in rules if rule.covers(name)}
            found |= {(name, port) for port in ports or [None]}
        return sorted(names.join(*each) for each in found)
