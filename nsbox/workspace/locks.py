"""Locks that keep changes from being applied beneath a mounted overlay. They die with a process.

Workspaces can lie inside each other. So a process claims a byte of one file for its folder and a
byte for each folder above, and only then looks for rival claims: of two rivals, one sees the other.
"""

from __future__ import annotations

import fcntl
import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from nsbox.errors import SetupError
from nsbox.system import forks, notices, waiting
from nsbox.system.digest import sha256

FLOCK = struct.Struct("hhqqi4x")
_GIVE_WAY = 35.0  # seconds, which is longer than a run waits to apply


@lru_cache(maxsize=256)
def _byte(*key: str) -> int:
    return int.from_bytes(sha256(os.fsencode("\0".join(key))).digest()[:7])


def _parents(folder: str) -> Iterator[str]:
    while folder != "/":
        yield (folder := os.path.dirname(folder))


class Locks:
    def __init__(self, changes_folder: str) -> None:
        self._file = forks.Descriptor(os.path.join(changes_folder, "locks"), os.O_RDWR | os.O_CREAT)

    @property
    def fd(self) -> int:
        return self._file.fileno()

    def close(self) -> None:
        if self.fd >= 0:
            self._set(fcntl.F_UNLCK, 0, 0)  # a helper, or a fork made in C, may hold a copy
            self._file.close()

    def _set(self, kind: int, start: int, length: int | None = None) -> None:
        """The kernel does not tell who holds such a lock, so its length is the pid plus one."""
        length = 1 + os.getpid() if length is None else length
        fcntl.fcntl(self.fd, fcntl.F_OFD_SETLK, FLOCK.pack(kind, os.SEEK_SET, start, length, 0))

    def _holder(self, byte: int) -> int | None:
        """The pid of one other holder, 0 if that is nsbox 0.1.0, or None if there is none."""
        query = FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0)
        kind, _, _, length, _ = FLOCK.unpack(fcntl.fcntl(self.fd, fcntl.F_OFD_GETLK, query))
        return None if kind == fcntl.F_UNLCK else int(length) - 1

    def own(self, change_set: str) -> bool:
        """Become the one process that works on a set of changes, unless another is."""
        try:
            self._set(fcntl.F_WRLCK, _byte("own", change_set))
        except (BlockingIOError, PermissionError):
            return False
        return True

    def owner(self, change_set: str) -> int | None:
        return self._holder(_byte("own", change_set))

    def owned_by_another(self, change_set: str) -> bool:
        return self.owner(change_set) is not None

    def disown(self, change_set: str) -> None:
        self._set(fcntl.F_UNLCK, _byte("own", change_set))

    def _claim(self, role: str, folder: str, kind: int = fcntl.F_RDLCK) -> None:
        self._set(kind, _byte(role, "at", folder))
        for above in _parents(folder):
            self._set(kind, _byte(role, "below", above))

    def _rival(self, role: str, folder: str) -> int | None:
        at = [_byte(role, "at", path) for path in (folder, *_parents(folder))]
        holders = map(self._holder, [*at, _byte(role, "below", folder)])
        return next((holder for holder in holders if holder is not None), None)

    def _claim_alone(self, role: str, rivals: tuple[str, ...], folder: str) -> bool:
        self._claim(role, folder)
        if all(self._rival(rival, folder) is None for rival in rivals):
            return True
        self._claim(role, folder, fcntl.F_UNLCK)
        return False

    def try_mount(self, folder: str, give_way: bool = True) -> bool:
        """Unless changes are being applied there, keep it so until `unmount`.

        It gives way to a run that waits to apply, which would otherwise never get its turn.
        """
        waiter = self._rival("waiting", folder) if give_way else None
        if waiter is not None and not waiting.is_stopped(waiter):
            return False
        return self._claim_alone("mounted", ("applying",), folder)

    def mount(self, folder: str) -> None:
        """Wait until `try_mount` succeeds. Raises SetupError if that takes too long."""
        wait = waiting.Wait(f"applying changes to {folder}")
        while not self.try_mount(folder, give_way=wait.elapsed < _GIVE_WAY):
            wait.pause(self._rival("applying", folder) or self._rival("waiting", folder))

    def generation(self) -> int:
        """It changes whenever changes are applied, to any folder."""
        return os.fstat(self.fd).st_mtime_ns

    def unmount(self, folder: str) -> None:
        self._claim("mounted", folder, fcntl.F_UNLCK)

    @contextmanager
    def applying(self, folder: str, patience: float) -> Iterator[bool]:
        """Yields whether the folder came free in time. New runs wait meanwhile, so it can."""
        try:
            self._claim("waiting", folder)
            if free := self._await_turn(folder, patience):
                stamp = max(time.time_ns(), self.generation() + 10**9)  # for a coarse file system
                os.utime(self.fd, ns=(stamp, stamp))
            yield free
        finally:
            for role in "applying", "waiting":
                self._claim(role, folder, fcntl.F_UNLCK)

    def _await_turn(self, folder: str, patience: float) -> bool:
        wait, told = waiting.Wait(f"applying changes to {folder}"), False
        while True:
            if self._rival("mounted", folder) is not None:
                if wait.elapsed >= patience:
                    return False
                if not told and (told := wait.elapsed > waiting.EXPLAIN_AFTER):
                    notices.log(
                        f"waiting for another run on {folder} to end before applying changes"
                    )
                waiting.pause()
            elif self._claim_alone("applying", ("applying", "mounted"), folder):
                return True
            else:
                try:
                    wait.pause(self._rival("applying", folder))
                except SetupError as error:  # the changes stay in their journal
                    notices.log(str(error))
                    return False
