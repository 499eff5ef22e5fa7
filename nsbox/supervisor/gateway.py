"""The supervisor's side of the network gateway."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from nsbox.channel import close_all
from nsbox.supervisor.loop import Scope


class Sink(Protocol):
    """Where a sandbox's network events go."""

    def record(self, event: str, **details: Any) -> None: ...

    def violation(
        self, severity: str, description: str, hint: str, details: dict[str, Any]
    ) -> None: ...

    def warn(self, message: str) -> None: ...


class Gateways:
    """What all of a supervisor's sandboxes share."""

    def close(self) -> None:
        """The supervisor is exiting."""


class Link:
    """One sandbox's network. An error in a callback of `scope` ends the sandbox."""

    def __init__(self, gateways: Gateways, spec: Any, scope: Scope, sink: Sink) -> None:
        self.enforced: dict[str, Any] = {}  # for Result.enforced: what only init could find out

    def start(self, facts: list[str], fds: list[int], then: Callable[[], None]) -> None:
        """Take over what init's `network.prepare` returned. No command starts before `then`."""
        close_all(fds)
        then()

    def allow(self, hosts: list[str]) -> None:
        """Add to the allowlist of a running sandbox."""

    def drain(self) -> None:
        """A command has ended: give the sink every event so far, without waiting."""

    def close(self, then: Callable[[], None]) -> None:
        """Call `then` once no listener or connection is left. `scope` is closed before this."""
        then()
