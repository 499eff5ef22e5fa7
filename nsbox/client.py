"""The caller's side of the supervisor: starts it on first use, and opens a channel for each run."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from nsbox.channel import Channel
from nsbox.errors import OverlayError, SetupError
from nsbox.helper import Helper

if TYPE_CHECKING:
    from nsbox.wire import Plan, Stdio, Witness

_SWEEP_RETRY, _SWEEP_TRIES = 0.01, 200


class Supervisor:
    """Starting one does not wait for it, so the caller can make its plan meanwhile."""

    def __init__(self, cgroup_parent: str | None) -> None:
        env = {name: os.environ[name] for name in ["XDG_RUNTIME_DIR"] if name in os.environ}
        self._helper = Helper("supervisor", env)
        self._lock = threading.Lock()
        self._facts: dict[str, Any] | None = None
        self.failure: str | None = None
        with suppress(ConnectionError):
            self._helper.channel.send((os.getpid(), cgroup_parent))

    def facts(self) -> dict[str, Any]:
        """What it found out about the host. Raises SetupError if it cannot start."""
        with self._lock:
            if self._facts is None and self.failure is None:
                self._await_greeting()
        if self._facts is None:
            raise SetupError(self.failure)
        return self._facts

    def open_channel(self) -> Channel:
        """Raises ConnectionError if the supervisor has died."""
        self.facts()
        ours, theirs = Channel.pair()
        try:
            self._helper.channel.send(None, [theirs.fileno()])
        except BaseException:
            ours.close()
            raise
        finally:
            theirs.close()
        return ours

    def _await_greeting(self) -> None:
        try:
            (kind, content), _ = self._helper.channel.receive()
        except EOFError:
            kind, content = "error", f"cannot start the supervisor: {self._helper.last_words()}"
        if kind == "ready":
            self._facts = content
        else:
            self.failure = content
            self._helper.stop()

    def diagnose(self) -> str:
        """Say why a run's channel broke. If the supervisor is dead, clean up in its place."""
        from nsbox.cgroups.group import sweep

        with self._lock:
            if self.failure is None:
                if not self._helper.channel.hung_up(within=1):
                    return "the supervisor dropped the run: it is out of file descriptors"
                self._helper.stop()
                self.failure = f"the supervisor died: {self._helper.last_words()}"
                for _ in range(_SWEEP_TRIES):  # its inits are exiting
                    if sweep(self._facts["cgroups"] if self._facts else []):
                        break
                    time.sleep(_SWEEP_RETRY)
            return self.failure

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
    with _lock:
        if key not in _supervisors or _supervisors[key].failure:
            try:
                _supervisors[key] = Supervisor(cgroup_parent)
            except OSError as error:
                raise SetupError(f"cannot start the supervisor: {error}") from error
        return _supervisors[key]


@atexit.register
def _stop_all() -> None:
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
    """One run (see `nsbox.supervisor.run`). Leaving the block early kills the sandbox."""

    def __init__(
        self,
        request: tuple[Plan, Stdio, Witness],
        cgroup_parent: str | None,
        on_event: Callable[[Any], object] | None = None,
    ) -> None:
        self._request, self._cgroup_parent, self._on_event = request, cgroup_parent, on_event
        self.fallback: str | None = None  # why some default limits are weaker than usual
        self.may_have_run = False
        self.supervisor_died = False

    def __enter__(self) -> Self:
        try:
            self._supervisor = supervisor(self._cgroup_parent)
            try:
                self._channel = self._supervisor.open_channel()
            except ConnectionError:  # it died between runs, so this one has not started
                self._supervisor.diagnose()
                self._supervisor = supervisor(self._cgroup_parent)
                self._channel = self._supervisor.open_channel()
            try:
                with suppress(ConnectionError):  # `receive` will say why
                    self._channel.send(self._request)
            except BaseException:
                self._channel.close()
                raise
        except OSError as error:
            raise SetupError(f"cannot reach the supervisor: {error}") from error
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if error is not None:
                self._channel.finish()
                self._channel.hung_up(within=10)  # which it does once nothing is left
        finally:
            self._channel.close()

    def fileno(self) -> int:
        return self._channel.fileno()

    def receive(self) -> tuple[str, Any, list[int]]:
        try:
            (kind, content), fds = self._channel.receive()
        except EOFError:
            self.may_have_run = self.supervisor_died = True
            raise SetupError(self._supervisor.diagnose()) from None
        except OSError as error:
            self.may_have_run = True
            raise SetupError(f"cannot hear the supervisor: {error}") from error
        if kind in ("error", "no overlay"):
            raise SetupError(content) if kind == "error" else OverlayError(content)
        if kind == "started":
            self.may_have_run, self.fallback = True, content
        elif kind == "event" and self._on_event:
            self._on_event(content)
        return kind, content, fds

    def signal(self, number: int, reach: str) -> None:
        """Signal the command ("process"), its "group" or "all" in the sandbox."""
        with suppress(OSError):  # the run has ended
            self._channel.send((int(number), reach))
