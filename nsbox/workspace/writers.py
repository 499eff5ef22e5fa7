"""Telling whether a process has a file open for writing, without disturbing it or the caller."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import signal
import stat
import struct
import threading
from contextlib import suppress
from typing import Self

from nsbox.system.folder_handle import ABSENT, Folder
from nsbox.system.linux import kernelfs
from nsbox.system.linux.calls import syscall
from nsbox.workspace.locks import FLOCK

_F_SETOWN_EX, _F_OWNER_TID, _POLL_MSG = 15, 0, 3
_BREAK = signal.SIGURG  # in place of SIGIO, which kills by default
# NFS, CIFS and SMB2 also refuse a lease whenever the server has not delegated the file.
_REMOTE = 0x6969, 0xFF534D42, 0xFE534D42


class Writers:
    """Should a writer come during a lease, the signal goes to this thread, which discards it."""

    def __enter__(self) -> Self:
        self._thread = struct.pack("ii", _F_OWNER_TID, threading.get_native_id())
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, [_BREAK])
        return self

    def __exit__(self, *error: object) -> None:
        try:
            caught = iter(lambda: signal.sigtimedwait([_BREAK], 0), None)
            if {each.si_code for each in caught} - {_POLL_MSG}:
                os.kill(os.getpid(), _BREAK)  # that one was the caller's
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def have(self, top: Folder, path: str, info: os.stat_result | None) -> bool:
        """A writable shared mapping counts too, as it keeps the file open."""
        if not (info and stat.S_ISREG(info.st_mode)):
            return False
        try:
            fd = top.descriptor(path)
        except BlockingIOError:  # a file server holds a write lease for its client
            return True
        except PermissionError:
            if info.st_uid == os.geteuid():  # the helper for closed files can open it
                raise
            return False
        except OSError as error:
            if error.errno in (*ABSENT, errno.EINVAL):
                return False
            raise
        try:
            return self.have_open(fd)
        finally:
            os.close(fd)

    def have_open(self, fd: int) -> bool:
        """The same for a file that this process has just opened for reading."""
        try:
            fcntl.fcntl(fd, fcntl.F_SETSIG, _BREAK)
            fcntl.fcntl(fd, _F_SETOWN_EX, self._thread)
            _take_a_read_lease(fd)
        except BlockingIOError:
            return not _is_remote(fd) or _is_locked(fd)
        except OSError as error:  # it is another user's, or its file system has no leases
            if error.errno in kernelfs.SHORTAGES:
                raise
            return _is_locked(fd)
        return False


def _take_a_read_lease(fd: int) -> None:
    """And give it back, as a fork may hold a copy of `fd`."""
    fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)


def _is_remote(fd: int) -> bool:
    syscall("fstatfs", fd, buffer := ctypes.create_string_buffer(120))
    return struct.unpack_from("I", buffer)[0] in _REMOTE


def _is_locked(fd: int) -> bool:
    """The next best sign, which finds a database that is in use."""
    query = FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
    with suppress(OSError):  # the file system has no locks either
        return bool(FLOCK.unpack(fcntl.fcntl(fd, fcntl.F_OFD_GETLK, query))[0] != fcntl.F_UNLCK)
    return False


def caller_has_a_lock_in(folder: str) -> bool:
    """A process loses its POSIX locks on a file when it closes any descriptor of that file."""
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):  # it has been closed
            inside = os.readlink(f"/proc/self/fd/{fd}").startswith(f"{folder}/")
            if inside and " POSIX " in kernelfs.read(f"/proc/self/fdinfo/{fd}"):
                return True
    return False
