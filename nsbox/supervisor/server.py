"""Accepting requests for sandboxes until the caller is gone, and then ending them all."""

from __future__ import annotations

import signal
from contextlib import suppress
from typing import TYPE_CHECKING

from nsbox.protocol.channel import Channel
from nsbox.supervisor.host import Host
from nsbox.supervisor.loop import Loop
from nsbox.supervisor.oneshot import Single
from nsbox.supervisor.sandbox import Box, explain
from nsbox.supervisor.setup_errors import step
from nsbox.system.linux.descriptors import pidfd_open

if TYPE_CHECKING:
    from nsbox.protocol import messages


class _Request:
    """A caller's channel, until its plan has come."""

    def __init__(
        self, loop: Loop, host: Host, caller: Channel, active: set[_Request | Box]
    ) -> None:
        self._loop, self._host, self._caller, self._active = loop, host, caller, active
        active.add(self)
        loop.watch(caller.fileno(), self._on_plan)

    def _on_plan(self) -> None:
        try:
            with step("take the request"):
                box = self._make_box(self._caller.receive_spooled()[0])
        except Exception as error:  # one run's fault must not end the others
            with suppress(OSError):
                self._caller.send(("error", (explain(error), False)), wait=False)
            self.abandon()
            return
        self._leave()
        self._active.add(box)
        box.start()

    def _make_box(self, request: messages.Request) -> Box:
        kind: type[Box] = Single
        if request["lasting"]:
            from nsbox.supervisor.persistent import Lasting

            kind = Lasting
        return kind(self._loop, self._host, self._caller, self._active.discard, request)

    def abandon(self) -> None:
        self._leave()
        self._caller.close()

    def _leave(self) -> None:
        self._loop.unwatch(self._caller.fileno())
        self._active.discard(self)


class Server:
    def __init__(self, caller: Channel, host: Host, caller_pid: int) -> None:
        self._caller = caller
        self._host = host
        self._loop = Loop()
        self._runs: set[_Request | Box] = set()
        self._open = True
        # A service manager signals every process of a job. The caller then decides what happens.
        for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
            signal.signal(number, signal.SIG_IGN)
        # A fork of the caller may keep the channel open, so watch the process as well.
        self._caller_pidfd = pidfd_open(caller_pid)
        self._loop.watch(self._caller_pidfd, self._close)
        self._loop.watch(caller.fileno(), self._accept)

    def serve(self) -> None:
        while self._open or self._runs:
            self._loop.turn()

    def _accept(self) -> None:
        try:
            _, (fd,) = self._caller.receive()
        except EOFError:
            self._close()
        except OSError:  # out of descriptors: that run's channel is lost, which its caller sees
            pass
        else:
            _Request(self._loop, self._host, Channel(fd), self._runs)

    def _close(self) -> None:
        self._open = False
        self._loop.unwatch(self._caller_pidfd)
        self._loop.unwatch(self._caller.fileno())
        for run in list(self._runs):
            run.abandon()
