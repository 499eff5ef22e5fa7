"""The caller's side of the supervisor: starting it on first use, and talking to it."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any, Self

from nsbox.errors import OverlayError, SandboxError, SetupError, trying_to
from nsbox.protocol.channel import Channel, close_all
from nsbox.protocol.helper import Helper
from nsbox.system import forks, interrupts

if TYPE_CHECKING:
    from nsbox.protocol.messages import AuditLog, Request

_SWEEP_RETRY, _SWEEP_TRIES = 0.01, 200
_LAST_WORDS = "result", "closed", "error", "no overlay"
_CLOSE_PATIENCE = 10.0
_START_PATIENCE = 120.0
_FOR_EVER = -1
AFTER_A_FORK = "a sandbox cannot be used after a fork"


class _PrivateChannel(Channel):
    """A channel that no fork inherits, as a copy would hide its end from the other side."""

    def __init__(self, fd: int) -> None:
        super().__init__(fd)
        forks.close_in_children(self)

    @classmethod
    def pair(cls) -> tuple[Channel, Channel]:
        with forks.lock:
            return super().pair()

    def close(self) -> None:
        with forks.lock:
            super().close()


class Supervisor:
    """Starting one does not wait for it, so the caller can make its plan meanwhile."""

    def __init__(self, cgroup_parent: str | None) -> None:
        env = {name: os.environ[name] for name in ["XDG_RUNTIME_DIR"] if name in os.environ}
        self._helper = Helper("supervisor", env)
        self._lock = threading.Lock()
        self._facts: dict[str, Any] | None = None
        self.failure: str | None = None
        try:
            with suppress(ConnectionError):
                self._helper.channel.send((os.getpid(), cgroup_parent))
        except OSError:
            self._helper.stop()
            self.close()
            raise

    def facts(self) -> dict[str, Any]:
        """What it found out about the host. Raises SetupError if it cannot start."""
        with self._lock:
            if self._facts is None and self.failure is None:
                self._await_greeting()
        if self._facts is None:
            raise SetupError(self.failure)
        return self._facts

    def starting(self) -> int | None:
        """While `facts` would wait: a descriptor that becomes readable when it would not."""
        return self._helper.channel.fileno() if self._facts is None and not self.failure else None

    def is_dead(self) -> bool:
        return bool(self.failure) or self._helper.has_exited() or self._helper.channel.hung_up(0)

    def open_channel(self) -> Channel:
        """Raises ConnectionError if the supervisor has died."""
        self.facts()
        ours, theirs = _PrivateChannel.pair()
        try:
            self._helper.channel.send(None, [theirs.fileno()])
        except BaseException:
            ours.close()
            raise
        finally:
            theirs.close()
        return ours

    def _await_greeting(self) -> None:
        if not interrupts.allowed(self._helper.channel.readable, _START_PATIENCE):
            raise SetupError(f"the supervisor has not started within {_START_PATIENCE:.0f}s")
        try:
            (kind, content), _ = self._helper.channel.receive()
        except EOFError:
            kind, content = "error", f"cannot start the supervisor: {self._helper.stderr_tail()}"
        if kind == "ready":
            self._facts = content
        else:
            self.failure = content
            self._helper.stop()

    def diagnose(self) -> str:
        """Say why a run's channel broke. If the supervisor is dead, clean up in its place."""
        if not (self.is_dead() or self._helper.channel.hung_up(within=1) or self.is_dead()):
            return "the supervisor dropped the run, most likely as it is out of file descriptors"
        with self._lock:
            if self._facts is None and self.failure is None:
                self._await_greeting()
            if self.failure is None:
                self._helper.stop()
                self.failure = f"the supervisor died: {self._helper.stderr_tail()}"
                with suppress(OSError):  # then the next one does it
                    self._sweep()
            return self.failure

    def _sweep(self) -> None:
        from nsbox.cgroups.group import sweep

        for _ in range(_SWEEP_TRIES):  # its inits are exiting
            if sweep(self._facts["cgroups"] if self._facts else []):
                break
            time.sleep(_SWEEP_RETRY)

    def stop(self) -> None:
        if self.failure is None:
            self._helper.stop()

    def close(self) -> None:
        self._helper.close()

    def __del__(self) -> None:
        if hasattr(self, "_helper"):  # another thread may use a dead one until it lets go
            self.close()


_lock = threading.Lock()
_supervisors: dict[tuple[object, ...], Supervisor] = {}


def supervisor(cgroup_parent: str | None) -> Supervisor:
    # A caller that has dropped its privileges must not keep using a supervisor that has them.
    key = os.getpid(), os.geteuid(), os.getegid(), cgroup_parent
    if (known := _supervisors.get(key)) and known.is_dead():
        known.diagnose()
    with _lock:
        if key not in _supervisors or _supervisors[key].failure:
            with trying_to("start the supervisor"):
                _supervisors[key] = Supervisor(cgroup_parent)
        return _supervisors[key]


@atexit.register
def stop_all() -> None:
    for each in list(_supervisors.values()):
        each.stop()


def _forget_all() -> None:
    """A forked child starts a supervisor of its own, which ends when that child does."""
    global _lock
    _lock = threading.Lock()
    while _supervisors:
        _supervisors.popitem()[1].close()


os.register_at_fork(after_in_child=_forget_all)


class Connection:
    """A channel to the supervisor, for one sandbox or for one request to a persistent sandbox.

    Leaving its block early kills what it has started.
    """

    def __init__(self, supervisor: Supervisor, channel: Channel) -> None:
        self._supervisor, self._channel = supervisor, channel
        self._owner = os.getpid()
        self.on_event: Callable[[Any], object] | None = None
        self.may_have_run = True
        self.supervisor_died = False
        self._chain: tuple[AuditLog, str, float] | None = None  # until the supervisor has ended it

    @classmethod
    def open(cls, supervisor: Supervisor, request: Request) -> Self:
        connection = None
        try:
            connection = cls(supervisor, supervisor.open_channel())
            if log := request["witness"]["log"]:
                connection._chain = log, request["plan"]["id"], time.time()
            connection.send(request)  # if it cannot, `receive` will say why
        except OSError as error:
            if connection:
                connection.close()
            raise SetupError(f"cannot reach the supervisor: {error}") from error
        return connection

    @classmethod
    def to_new(cls, request: Request, cgroup_parent: str | None) -> Self:
        try:
            return cls.open(first := supervisor(cgroup_parent), request)
        except SetupError as error:
            if not isinstance(error.__cause__, ConnectionError):
                raise
        first.diagnose()  # it died between runs, so this one has not started
        return cls.open(supervisor(cgroup_parent), request)

    def ask(self, request: tuple[object, ...]) -> Connection:
        """Returns the channel for the answer."""
        ours, theirs = _PrivateChannel.pair()
        with closing(theirs):
            if not self.send(request, [theirs.fileno()]):
                theirs.send(("error", ("the sandbox has ended", False)))
        return Connection(self._supervisor, ours)

    def __enter__(self) -> Self:
        return self

    def __del__(self) -> None:
        self._channel.close()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.close(wait=error is not None)

    def cancel(self) -> None:
        with suppress(OSError):
            self._channel.finish()

    def close(self, wait: bool = False) -> None:
        """`wait` for the supervisor to hang up, which it does once nothing is left."""
        try:
            if wait and self.fileno() >= 0:
                self.cancel()
                self._drain()
        finally:
            self._channel.close()

    def _drain(self) -> None:
        try:
            while self._channel.readable(_CLOSE_PATIENCE):
                (kind, _), fds = self._channel.receive()
                close_all(fds)
                if kind in _LAST_WORDS:
                    self._chain = None
        except EOFError:
            if self._chain:
                self._on_broken()
        except OSError:
            pass

    def _on_broken(self) -> str:
        """Returns why. If the supervisor has died, ends the audit chain in its place."""
        why, chain, self._chain = self._supervisor.diagnose(), self._chain, None
        self.supervisor_died = self._supervisor.failure is not None
        if self.supervisor_died and chain:
            with suppress(OSError):  # an import needs a descriptor
                from nsbox.audit import orphans

                orphans.close(chain[0], chain[1], why, since=chain[2])
        return why

    def fileno(self) -> int:
        return self._channel.fileno()

    def readable(self, within: float = 0) -> bool:
        self._refuse_fork()
        return interrupts.allowed(self._channel.readable, within)

    def _refuse_fork(self) -> None:
        if self._owner != os.getpid():
            raise SandboxError(AFTER_A_FORK)

    def send(self, message: object, fds: Sequence[int] = ()) -> bool:
        """False if the other end has closed."""
        try:
            self._channel.send(message, fds)
        except ConnectionError:
            return False
        return True

    def receive(self) -> tuple[str, Any, list[int]]:
        """Wait for the next message. An interrupt ends the wait, but never loses a message."""
        self._refuse_fork()
        if self.fileno() >= 0:
            self.readable(_FOR_EVER)
        try:
            (kind, content), fds = self._channel.receive()
        except EOFError:
            raise SetupError(self._on_broken()) from None
        except OSError as error:
            raise SetupError(f"cannot hear the supervisor: {error}") from error
        if kind in _LAST_WORDS:
            self._chain = None
        if kind in ("error", "no overlay"):
            message, self.may_have_run = content
            raise SetupError(message) if kind == "error" else OverlayError(message)
        if kind == "event" and self.on_event:
            interrupts.allowed(self.on_event, content)
        return kind, content, fds

    def signal(self, number: int, reach: str) -> None:
        """Signal the command ("process"), its "group" or "all" that it has started."""
        with suppress(OSError):  # it has ended
            self._channel.send(("signal", int(number), reach))
