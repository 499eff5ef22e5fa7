"""`nsbox.Process`, and what it shares with its asyncio twin."""

from __future__ import annotations

import errno
import fcntl
import io
import os
import select
import signal
import struct
import termios
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, TYPE_CHECKING, Any, Self

from nsbox import plan
from nsbox.api import functions
from nsbox.client.connection import AFTER_A_FORK
from nsbox.client.persistent import Lasting
from nsbox.errors import PolicyError, SandboxError, SetupError
from nsbox.protocol.channel import close_all
from nsbox.result import Result
from nsbox.system import interrupts

if TYPE_CHECKING:
    from nsbox.protocol import messages

_CHUNK = 1 << 16
_PAUSE = 0.05  # for a thread that waits while another may take the message


def _window(rows: int, columns: int) -> bytes:
    return struct.pack("4H", rows, columns, 0, 0)


class Spawned:
    """A command that has been started, and that nobody is waiting for."""

    def __init__(
        self,
        box: Lasting,
        command: functions.Command,
        pty: bool,
        capture: bool,
        own: Mapping[str, Any],
    ) -> None:
        if pty and capture:
            raise PolicyError("pty cannot go with capture: a terminal has to be read")
        out: messages.Stream = "terminal" if pty else "buffer" if capture else "pipe"
        stdio: messages.Stdio = {
            "streams": ["terminal" if pty else "pipe", out, out],
            "input": b"",
            "terminal": (None, _window(24, 80)) if pty else None,
        }
        settings = box.without_timeout() | functions.own_settings(dict(own))
        self._order = box.order(plan.arguments(command), stdio, settings)
        if pty and not any(entry.startswith(b"TERM=") for entry in self._order["env"]):
            self._order["env"] = [*self._order["env"], b"TERM=xterm"]
        self.box, self.pty, self.pid = box, pty, 0
        self.fds: list[int] = []  # its stdin, stdout and stderr, or else its terminal
        self.result: Result[bytes] | None = None
        self._failure: SetupError | None = None
        self.connection = box.begin(self._order)

    @property
    def is_over(self) -> bool:
        return self.result is not None or self._failure is not None

    @property
    def has_started(self) -> bool:
        """Whether its streams have arrived, or it is known that they never will."""
        return bool(self.fds) or self.is_over

    def take_streams(self) -> list[int]:
        fds, self.fds = self.fds, []
        return fds

    def give_up(self) -> None:
        """Kill a command whose handle will never reach the program."""
        close_all(self.fds)
        if not self.is_over:
            self.box.end(self.connection, None)

    def outcome(self) -> Result[bytes] | None:
        if self._failure:
            raise self._failure
        return self.result

    def hear(self) -> None:
        """Take the next message, waiting for it."""
        try:
            kind, content, fds = self.connection.receive()
        except SetupError as error:
            self._failure = error
            self.box.end(self.connection, None)
            return
        if kind == "started":
            self.pid, self.fds = content["pid"], fds
            self.box.release_when_idle()
        elif kind == "result":
            self.box.end(self.connection, content)
            self.result = self.box.judge(self._order, content).result

    def signal(self, number: int, reach: str) -> None:
        if not self.is_over:
            self.connection.signal(number, reach)

    def with_end(self, input: bytes | str | None) -> bytes:
        """Closing a terminal's input does not end it, but Ctrl-D at the start of a line does."""
        data = functions.as_bytes("input", input)
        return data + b"\x04" * self.pty * (1 if data[-1:] in (b"", b"\n") else 2)

    def release(self, fd: int) -> None:
        """Before an output is closed that a background process may still write to."""
        if not self.pty:
            self.box.discard([fd])

    def resize(self, terminal: int, rows: int, columns: int) -> None:
        if not self.pty:
            raise PolicyError("only a command that was spawned with pty=True has a size")
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, _window(rows, columns))


class _Terminal(io.RawIOBase):
    """The reading side of a terminal, which ends with EIO."""

    def __init__(self, fd: int) -> None:
        self._file = io.FileIO(fd)

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._file.fileno()

    def readinto(self, buffer: Any) -> int | None:
        try:
            return self._file.readinto(buffer)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            return 0

    def close(self) -> None:
        self._file.close()
        super().close()


class Process:
    """A command that `Sandbox.spawn` has started. It works like `subprocess.Popen`.

    `pid` is as the sandbox sees it. `returncode` is the `exit_code` of `result`, once it has ended.
    """

    stdin: IO[Any]
    stdout: IO[Any] | None = None
    stderr: IO[Any] | None = None

    def __init__(self, spawned: Spawned, text: bool) -> None:
        self._spawned, self._text = spawned, text
        self._lock = threading.Lock()
        self._input: memoryview | None = None  # these two are for `communicate`
        self._output: dict[int, bytearray] = {}
        spawned.outcome()
        self.pid, fds = spawned.pid, spawned.take_streams() or [os.open(os.devnull, os.O_WRONLY)]
        self.stdin = self._wrap(io.FileIO(fds[0], "w"))
        if spawned.pty:
            self.stdout = self._wrap(io.BufferedReader(_Terminal(os.dup(fds[0]))))
        elif fds[1:]:
            self.stdout, self.stderr = (self._wrap(open(fd, "rb")) for fd in fds[1:])  # noqa: SIM115

    def _wrap(self, file: Any) -> IO[Any]:
        stream: IO[Any] = file
        if self._text:
            return io.TextIOWrapper(file, "utf-8", "replace", write_through=True)
        return stream

    def __del__(self) -> None:
        for stream in self.stdout, self.stderr:
            if stream and not stream.closed:
                self._spawned.release(stream.fileno())
                stream.close()

    def __enter__(self) -> Self:
        return self

    @interrupts.deferred
    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error:
            self.kill()
        for stream in filter(None, (self.stdin, self.stdout, self.stderr)):
            with suppress(OSError):
                stream.close()
        if self._spawned.box.is_inherited:
            return
        try:
            self.wait()
        except BaseException:
            self.kill()  # nothing of the block may outlive it
            raise

    @property
    def result(self) -> Result[Any] | None:
        if (result := self._spawned.outcome()) is None:
            return None
        return functions.as_text(result) if self._text else result

    @property
    def returncode(self) -> int | None:
        result = self._spawned.outcome()
        return None if result is None else result.exit_code

    def _is_running(self) -> bool:
        if self._spawned.box.is_inherited and not self._spawned.is_over:
            raise SandboxError(AFTER_A_FORK)
        if self._lock.acquire(blocking=False):  # or another thread is listening
            try:
                while not self._spawned.is_over and self._spawned.connection.readable():
                    self._spawned.hear()
            finally:
                self._lock.release()
        return not self._spawned.is_over

    @interrupts.deferred
    def poll(self) -> int | None:
        self._is_running()
        return self.returncode

    @interrupts.deferred
    def wait(self, timeout: float | None = None) -> int:
        """Raises subprocess.TimeoutExpired after `timeout` seconds, and leaves it running."""
        deadline = _Deadline(timeout)
        while (code := self.poll()) is None:
            pause = min(deadline.left() or _PAUSE, _PAUSE)
            with suppress(ValueError):  # another thread has just closed it
                self._spawned.connection.readable(within=pause)
        return code

    @interrupts.deferred
    def communicate(
        self, input: bytes | str | None = None, timeout: float | None = None
    ) -> tuple[Any, Any]:
        """Send `input`, read the output until the command has ended, and return both streams."""
        deadline = _Deadline(timeout)
        if self._input is None:
            self._input = memoryview(self._spawned.with_end(input))
        streams = {1: self.stdout, 2: self.stderr}
        reading = {number: s for number, s in streams.items() if s and not s.closed}
        for stream in *reading.values(), *([] if self.stdin.closed else [self.stdin]):
            os.set_blocking(stream.fileno(), False)
        while True:
            running = self._is_running()  # a background process may keep the pipes open
            self._feed()
            for number, stream in list(reading.items()):
                more = self._collect(number, stream, whole=not running)
                if more and not running:
                    self._spawned.release(stream.fileno())
                if not (more and running):
                    reading.pop(number).close()
            if not running:
                break
            poller = select.poll()
            for fd in (
                *(each.fileno() for each in reading.values()),
                self._spawned.connection.fileno(),
            ):
                with suppress(ValueError):  # another thread has just closed it
                    poller.register(fd, select.POLLIN)
            if not self.stdin.closed:
                poller.register(self.stdin, select.POLLOUT)
            interrupts.allowed(poller.poll, 1000 * min(deadline.left() or _PAUSE, _PAUSE))
        result = self._spawned.outcome()
        assert result
        stdout = bytes(self._output.get(1, result.stdout))
        stderr = bytes(self._output.get(2, result.stderr))
        if self._text:
            return stdout.decode(errors="replace"), stderr.decode(errors="replace")
        return stdout, stderr

    def _feed(self) -> None:
        assert self._input is not None
        if not self.stdin.closed:
            try:
                self._input = self._input[os.write(self.stdin.fileno(), self._input[:_CHUNK]) :]
            except BlockingIOError:
                return
            except OSError:
                self._input = self._input[:0]
            if not self._input:
                self.stdin.close()

    def _collect(self, number: int, stream: Any, whole: bool) -> bool:
        """Returns whether more can come."""
        binary, kept = (
            getattr(stream, "buffer", stream),
            self._output.setdefault(number, bytearray()),
        )
        for _ in range(17 if whole else 1):  # as much as a pipe can hold
            ready = select.poll()
            ready.register(binary, select.POLLIN)
            was_ready = bool(ready.poll(0))
            kept += (chunk := binary.read1(_CHUNK))
            if not chunk:
                return not was_ready
        return True

    def send_signal(self, number: int) -> None:
        self._spawned.signal(number, "process")

    def terminate(self) -> None:
        """Send SIGTERM to its process group."""
        self._spawned.signal(signal.SIGTERM, "group")

    def kill(self) -> None:
        """Kill it and everything that it has started."""
        self._spawned.signal(signal.SIGKILL, "all")

    def resize(self, rows: int, columns: int) -> None:
        self._spawned.resize((self.stdout or self.stdin).fileno(), rows, columns)


class _Deadline:
    def __init__(self, timeout: float | None) -> None:
        self._timeout, self._began = timeout, time.monotonic()

    def left(self) -> float | None:
        if self._timeout is None:
            return None
        if (left := self._began + self._timeout - time.monotonic()) <= 0:
            import subprocess

            raise subprocess.TimeoutExpired("the sandboxed command", self._timeout)
        return left
