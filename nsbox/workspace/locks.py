"""Locks that keep changes from being applied beneath a mounted overlay. They die with a process.

Workspaces can lie inside each other. So a process claims a byte of one file for its folder and a
byte for each folder above, and only then looks for rival claims: of two rivals, one sees the other.
"""

from __future__ import annotations

import fcntl
import math
import os
import random
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache

from nsbox.digest import sha256

FLOCK = struct.Struct("hhqqi4x")
_PAUSE = 0.01


@lru_cache(maxsize=256)
def _byte(*key: str) -> int:
    return int.from_bytes(sha256(os.fsencode("\0".join(key))).digest()[:7])


def _parents(folder: str) -> Iterator[str]:
    while folder != "/":
        yield (folder := os.path.dirname(folder))


class Locks:
    def __init__(self, changes_folder: str) -> None:
        self.fd = os.open(os.path.join(changes_folder, "locks"), os.O_RDWR | os.O_CREAT, 0o600)

    def close(self) -> None:
        self._set(fcntl.F_UNLCK, 0, 0)  # a fork may hold a copy of the descriptor
        os.close(self.fd)

    def _set(self, kind: int, start: int, length: int = 1) -> None:
        fcntl.fcntl(self.fd, fcntl.F_OFD_SETLK, FLOCK.pack(kind, os.SEEK_SET, start, length, 0))

    def _taken(self, byte: int) -> bool:
        query = FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0)
        return bool(
            FLOCK.unpack(fcntl.fcntl(self.fd, fcntl.F_OFD_GETLK, query))[0] != fcntl.F_UNLCK
        )

    def own(self, change_set: str) -> bool:
        """Become the one process that works on a set of changes, unless another is."""
        try:
            self._set(fcntl.F_WRLCK, _byte("own", change_set))
        except (BlockingIOError, PermissionError):
            return False
        return True

    def owned_by_another(self, change_set: str) -> bool:
        return self._taken(_byte("own", change_set))

    def disown(self, change_set: str) -> None:
        self._set(fcntl.F_UNLCK, _byte("own", change_set))

    def _claim(self, role: str, folder: str, kind: int = fcntl.F_RDLCK) -> None:
        self._set(kind, _byte(role, "at", folder))
        for above in _parents(folder):
            self._set(kind, _byte(role, "below", above))

    def _rivals(self, role: str, folder: str) -> bool:
        at = [_byte(role, "at", path) for path in (folder, *_parents(folder))]
        return any(map(self._taken, [*at, _byte(role, "below", folder)]))

    def _claim_alone(self, role: str, rival: str, folder: str, patience: float) -> bool:
        deadline = time.monotonic() + patience
        while True:
            self._claim(role, folder)
            if not self._rivals(rival, folder):
                return True
            self._claim(role, folder, fcntl.F_UNLCK)
            if time.monotonic() >= deadline:
                return False
            time.sleep(random.SystemRandom().uniform(0, 2 * _PAUSE))

    def mount(self, folder: str, patience: float = math.inf) -> bool:
        """Wait until nothing is being applied there, and keep it so until `unmount`."""
        return self._claim_alone("mounted", "waiting", folder, patience)

    def generation(self) -> int:
        """It changes whenever changes are applied, to any folder."""
        return os.fstat(self.fd).st_mtime_ns

    def unmount(self, folder: str) -> None:
        self._claim("mounted", folder, fcntl.F_UNLCK)

    @contextmanager
    def applying(self, folder: str, patience: float, on_wait: Callable[[], None]) -> Iterator[bool]:
        """Yields whether the folder came free in time. New runs wait meanwhile, so it can."""
        began, told = time.monotonic(), False
        self._claim("waiting", folder)
        try:
            while (busy := self._rivals("mounted", folder)) and time.monotonic() < began + patience:
                if not told and (told := time.monotonic() > began + 1):
                    on_wait()
                time.sleep(_PAUSE)
            if not busy:
                self._claim_alone("applying", "applying", folder, math.inf)
                stamp = max(time.time_ns(), self.generation() + 10**9)  # for a coarse file system
                os.utime(self.fd, ns=(stamp, stamp))
            yield not busy
        finally:
            for role in "applying", "waiting":
                self._claim(role, folder, fcntl.F_UNLCK)
