"""The process that holds a named sandbox."""

from __future__ import annotations

import fcntl
import io
import os
import select
import signal
import socket
import threading
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

import msgspec

from nsbox.api.named import client
from nsbox.audit.log import is_at
from nsbox.client import connection, runner
from nsbox.client.persistent import Lasting
from nsbox.client.run_config import RunConfig
from nsbox.errors import Error, SandboxError, SetupError
from nsbox.policy import host_paths
from nsbox.protocol.channel import Channel, close_all
from nsbox.protocol.spool import LARGE, Spool
from nsbox.system import notices, state
from nsbox.system.linux import process

if TYPE_CHECKING:
    from nsbox.protocol import messages

_KEPT = "its sandbox was ended without a commit"


def claim(name: str) -> int | None:
    """The lock that a name's keeper holds for as long as it lives, unless one does."""
    path = client.path_of(name, "lock")
    while True:
        fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(fd)
            return None
        if is_at(path, os.fstat(fd)):
            return fd
        os.close(fd)


def vacate(name: str, lock: int) -> None:
    for ending in "socket", "lock":
        with suppress(FileNotFoundError):
            os.unlink(client.path_of(name, ending))
    os.close(lock)


def start(name: str, blueprint: RunConfig, front: runner.StdioHandler, lifetime: str | None) -> str:
    """Leave a keeper behind, and return its sandbox's id. Only for a process with one thread."""
    blueprint.authorize(front.ask)
    ours, theirs = Channel.pair()
    if os.fork() == 0:
        try:
            ours.close()
            _keep(name, blueprint, front, lifetime, theirs)
            connection.stop_all()
        finally:
            os._exit(0)
    theirs.close()
    with closing(ours):
        try:
            sandbox_id, error = ours.receive()[0]
        except EOFError:
            sandbox_id, error = "", "the sandbox's keeper died"
    if error:
        raise SetupError(error)
    return str(sandbox_id)


def _keep(
    name: str,
    blueprint: RunConfig,
    front: runner.StdioHandler,
    lifetime: str | None,
    starter: Channel,
) -> None:
    # Whoever waits for a descriptor of the starter's to close must not wait for the sandbox.
    process.close_all_but([starter.fileno()])
    if named := os.environ.get("NSBOX_STATE_DIR"):
        os.environ["NSBOX_STATE_DIR"] = os.path.abspath(named)
    lock = None
    try:
        try:
            if (lock := claim(name)) is None:
                raise SandboxError(f"a sandbox is already named {name}; see `nsbox ps`")
            blueprint.name = name
            keeper = _Keeper(name, Lasting(blueprint, front, lifetime))
        except (Error, OSError) as error:
            starter.send(("", str(error)))
            return
        if keeper.box.fallback:
            front.say(keeper.box.fallback)
        os.setsid()
        os.chdir("/")
        nothing = os.open(os.devnull, os.O_RDWR)
        for fd in 0, 1, 2:
            os.dup2(nothing, fd)
        starter.send((keeper.box.id, None))
        starter.close()
        if reason := keeper.serve():
            state.write(client.path_of(name, "ended"), reason.encode())
    finally:
        if lock is not None:
            vacate(name, lock)


class _Keeper:
    def __init__(self, name: str, box: Lasting) -> None:
        self.box = box
        self._untrusted = host_paths.untrusted_folders(box.blueprint.policy.filesystem)
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        for ending in "socket", "ended":
            with suppress(FileNotFoundError):
                os.unlink(client.path_of(name, ending))
        with client.address(name) as path:
            self._listener.bind(path)
        self._listener.listen(128)
        self._threads: list[threading.Thread] = []
        self._stoppers: list[Channel] = []  # they wait until the name is free
        self._woken, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def serve(self) -> str | None:
        """Returns why the sandbox ended, unless someone asked for that and so has been told."""
        signal.set_wakeup_fd(self._wake)
        for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
            signal.signal(number, lambda *_: None)
        poller, news = select.poll(), os.dup(self.box.fileno())
        for fd in self._listener.fileno(), news, self._woken:
            poller.register(fd, select.POLLIN)
        with suppress(SandboxError):
            while self._woken not in (ready := dict(poller.poll())):
                self.box.check()
                if self._listener.fileno() in ready:
                    self._accept()
        self._listener.close()
        commit = self.box.close(_KEPT)
        for thread in self._threads:
            thread.join(5)
        return (
            None
            if self._stoppers
            else "; ".join(filter(None, [self.box.ended, commit.apply_error]))
        )

    def _accept(self) -> None:
        with self._listener.accept()[0] as peer:
            if client.is_same_user(peer):
                thread = threading.Thread(target=self._answer, args=[Channel(peer.detach())])
                self._threads = [thread, *(each for each in self._threads if each.is_alive())]
                thread.start()

    def _answer(self, caller: Channel) -> None:
        def forward(message: str) -> None:
            with suppress(OSError):
                caller.send(("notice", message))

        notices.recipient.set(forward)
        with suppress(EOFError, OSError):
            try:
                (protocol, request, *arguments), _ = caller.receive()
                if protocol != client.PROTOCOL:
                    raise SetupError("this sandbox was started by another release of nsbox")
                getattr(self, f"_on_{request}")(caller, *arguments)
            except Error as error:
                caller.send(("error", (type(error).__name__, str(error))))
        if caller not in self._stoppers:
            caller.close()

    def _on_describe(self, caller: Channel) -> None:
        caller.send(("done", {"untrusted": self._untrusted}))

    def _on_stop(self, caller: Channel, commit: bool) -> None:
        self._stoppers.append(caller)
        try:
            outcome = self.box.close(None if commit else _KEPT)
            caller.send(("done", msgspec.to_builtins(outcome)))
        finally:
            os.write(self._wake, b"!")

    def _on_exec(
        self,
        caller: Channel,
        argv: list[bytes],
        stdio: messages.Stdio,
        own: dict[str, Any],
        tty: bool,
    ) -> None:
        box = self.box
        if tty and "timeout" not in box.blueprint.effective.asked:
            own = box.without_timeout() | own
        proxy = _Proxy(caller)
        finished = runner.drive(box.steps(box.order(argv, stdio, own)), proxy)
        fields = msgspec.to_builtins(finished.result, builtin_types=[bytes])
        caller.send(("result", fields | proxy.spools))
        pipes = caller.receive()[1]  # which a background process may still be writing to
        try:
            box.discard(pipes)
        finally:
            close_all(pipes)


class _Proxy(runner.StdioHandler):
    """Passes a command's messages to `nsbox exec`, and its signals back."""

    def __init__(self, caller: Channel) -> None:
        self._caller = caller
        self.spools: dict[str, Spool] = {}  # the large streams, of which the outcome keeps the end

    def _set_aside(self, outcome: dict[str, Any]) -> None:
        for name in "stdout", "stderr":
            if len(outcome[name]) > LARGE:
                whole, outcome[name] = io.BytesIO(outcome[name]), outcome[name][-LARGE:]
                self.spools[name] = Spool.moved_from(whole)

    def attend(self, connection: runner.Line) -> messages.Outcome:
        poller = select.poll()
        for source in self._caller, connection:
            poller.register(source, select.POLLIN)
        while True:
            if self._caller.fileno() in dict(poller.poll()):
                connection.signal(*self._caller.receive()[0][1:])  # EOFError kills the command
                continue
            kind, content, fds = connection.receive()
            if kind == "result":
                self._set_aside(content)
                outcome: messages.Outcome = content
                return outcome
            try:
                self._caller.send((kind, content), fds)
            finally:
                close_all(fds)
