"""The supervisor's entry point: accepts runs until the caller is gone, then ends them all."""

from __future__ import annotations

import os
import resource
import signal

from nsbox.channel import Channel
from nsbox.errors import SetupError
from nsbox.supervisor.box import Box
from nsbox.supervisor.host import Host
from nsbox.supervisor.loop import Loop
from nsbox.supervisor.single import Single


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
            request, _ = self._caller.receive()
        except (EOFError, OSError):
            self.abandon()
            return
        self._leave()
        kind: type[Box] = Single
        if request["lasting"]:
            from nsbox.supervisor.lasting import Lasting

            kind = Lasting
        box = kind(self._loop, self._host, self._caller, self._active.discard, request)
        self._active.add(box)
        box.start()

    def abandon(self) -> None:
        self._leave()
        self._caller.close()

    def _leave(self) -> None:
        self._loop.unwatch(self._caller.fileno())
        self._active.discard(self)


class _Supervisor:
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
        self._caller_pidfd = os.pidfd_open(caller_pid)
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


def main(fd: int) -> None:
    caller = Channel(fd)
    os.set_inheritable(fd, False)
    os.umask(0o022)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    (caller_pid, cgroup_parent), _ = caller.receive()
    try:
        host = Host(cgroup_parent)
    except SetupError as error:
        caller.send(("error", str(error)))
        return
    try:
        supervisor = _Supervisor(caller, host, caller_pid)
        caller.send(("ready", host.facts()))
        supervisor.serve()
    finally:
        host.gateways.close()
        host.close()
    os._exit(0)  # the caller is waiting, and nothing is left to finalize
