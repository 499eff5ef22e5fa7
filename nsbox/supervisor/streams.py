"""A run's standard streams. The command gets only pipes made here, or its own terminal."""

from __future__ import annotations

import os
from functools import partial
from typing import TYPE_CHECKING

from nsbox.channel import close_all
from nsbox.supervisor.identity import Identity
from nsbox.supervisor.loop import Scope

if TYPE_CHECKING:
    from nsbox.wire import Stdio

_CHUNK = 1 << 16
_LARGEST_PIPE = 1 << 20


class Streams:
    def __init__(self, scope: Scope, max_output: int | None) -> None:
        self._scope = scope
        self._max_output = max_output
        self._buffered: dict[int, int] = {}
        self._input = memoryview(b"")
        self.command_ends: list[int] = []
        self.caller_ends: list[int] = []
        self.wiring: list[int | None] = []  # see wire.Job.stdio
        self.output = {1: bytearray(), 2: bytearray()}
        self.truncated = False

    def open(self, stdio: Stdio, identity: Identity) -> None:
        self._input = memoryview(stdio["input"])
        for stream, kind in enumerate(stdio["streams"]):
            if kind in ("terminal", "stdout"):
                self.wiring.append(None if kind == "terminal" else self.wiring[1])
                continue
            theirs, ours = os.pipe() if stream == 0 else reversed(os.pipe())
            self.wiring.append(len(self.command_ends))
            self.command_ends.append(theirs)
            if kind == "pipe":
                self.caller_ends.append(ours)
            else:
                self._buffered[stream] = ours
                os.set_blocking(ours, False)
                if stream == 0:
                    self._scope.watch(ours, self._feed, writable=True)
                else:
                    self._scope.watch(ours, partial(self._on_readable, stream))
            identity.give(theirs)

    def drain(self) -> None:
        """Take what is in the pipes now. An end of file might never come."""
        for stream in self.output:
            for _ in range(_LARGEST_PIPE // _CHUNK + 1):
                if stream not in self._buffered or not self._capture(stream):
                    break

    def close(self) -> None:
        close_all(self.command_ends)
        close_all(self.caller_ends)
        for stream in list(self._buffered):
            self._close(stream)

    def _feed(self) -> None:
        try:
            self._input = self._input[os.write(self._buffered[0], self._input[:_CHUNK]) :]
        except BlockingIOError:
            return
        except BrokenPipeError:
            self._input = self._input[:0]
        if not self._input:
            self._close(0)

    def _on_readable(self, stream: int) -> None:
        self._capture(stream)

    def _capture(self, stream: int) -> bool:
        try:
            chunk = os.read(self._buffered[stream], _CHUNK)
        except BlockingIOError:
            return False
        if not chunk:
            self._close(stream)
        kept = self.output[stream]
        room = len(chunk) if self._max_output is None else self._max_output - len(kept)
        kept += chunk[:room]
        self.truncated |= len(chunk) > room
        return bool(chunk)

    def _close(self, stream: int) -> None:
        fd = self._buffered.pop(stream)
        self._scope.unwatch(fd)
        os.close(fd)
