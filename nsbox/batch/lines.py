"""The lines of a jobs file or pipe, as people save them, in bounded memory and without waiting."""

from __future__ import annotations

import codecs
import os
import select
import stat
from collections import deque
from typing import NamedTuple

from nsbox.errors import PolicyError

LONGEST = 64 << 20
_CHUNK = 1 << 16


class Line(NamedTuple):
    number: int
    content: bytes | None  # None if it is longer than LONGEST


class Lines:
    """Those that are not blank."""

    def __init__(self, fd: int, name: str) -> None:
        self.fd, self._name = fd, name
        self._poller = select.poll()
        self._poller.register(fd, select.POLLIN)
        self._ready: deque[Line] = deque()
        self._partial: bytearray | None = bytearray()  # None once it is too long
        self._number = 0
        self._head: bytes | None = b""  # until there is enough to tell the encoding
        self._utf_16: codecs.IncrementalDecoder | None = None
        self._at_end = False

    @property
    def exhausted(self) -> bool:
        return self._at_end and not self._ready

    def take(self) -> Line | None:
        """None at the end, and while a pipe has no whole line."""
        while not (self._ready or self._at_end) and self._poller.poll(0):
            try:
                chunk = os.read(self.fd, _CHUNK)
                self._at_end = not chunk
                *ended, rest = self._as_utf_8(chunk).split(b"\n")
            except OSError as error:
                raise PolicyError(f"{self._name}: {error.strerror}") from None
            for piece in ended:
                self._extend(piece)
                self._end_line()
            self._extend(rest)
            if self._at_end:
                self._end_line()
        return self._ready.popleft() if self._ready else None

    def count(self) -> int | None:
        """Before any is taken: how many there are, if the file can be read twice."""
        if not stat.S_ISREG(os.fstat(self.fd).st_mode):
            return None
        start = os.lseek(self.fd, 0, os.SEEK_CUR)
        total = sum(1 for _ in iter(Lines(self.fd, self._name).take, None))
        os.lseek(self.fd, start, os.SEEK_SET)
        return total

    def _as_utf_8(self, chunk: bytes) -> bytes:
        if self._head is not None:
            chunk = self._head = self._head + chunk
            if len(chunk) < 2 and not self._at_end:
                return b""
            self._head = None
            if chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as from PowerShell
                self._utf_16 = codecs.getincrementaldecoder("utf-16")("surrogatepass")
        if not self._utf_16:
            return chunk
        try:  # what is not UTF-16 becomes what is not UTF-8, which spoils only its own line
            return self._utf_16.decode(chunk, self._at_end).encode(errors="surrogatepass")
        except UnicodeError:  # the file ends within a character
            return b"\xff"

    def _extend(self, piece: bytes) -> None:
        if self._partial is not None:
            self._partial += piece
            if len(self._partial) > LONGEST:
                self._partial = None

    def _end_line(self) -> None:
        self._number += 1
        if self._partial is None:
            self._ready.append(Line(self._number, None))
        elif content := bytes(self._partial).removeprefix(codecs.BOM_UTF8).rstrip():
            self._ready.append(Line(self._number, content))
        self._partial = bytearray()
