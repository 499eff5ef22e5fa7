"""Reading or writing a file for the caller, in a process that is confined as a command is.

So the sandbox's mounts, permissions and limits apply, and there is no host to be led to. Its
filter, `seccomp.chain.for_file_tasks`, lists the calls that this module may make.
"""

from __future__ import annotations

import errno
import os
import resource
import stat

from nsbox.system.linux.paths import READ_SAFELY, is_on_proc, open_without_magic

_CHUNK = 1 << 16


def perform(action: str, cwd: bytes, path: bytes, limit: int) -> int:
    """Copies between the file and the standard streams. Returns an errno, or 0."""
    try:
        path = os.path.join(cwd, path) if path else path
        if action == "read":
            _copy(_regular(open_without_magic(path, READ_SAFELY)), 1, limit)
            return 0
        if not os.path.lexists(folder := os.path.dirname(path) or b"/"):
            os.makedirs(folder, exist_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY
        _check_room(folder, path, limit)
        os.ftruncate(target := _regular(open_without_magic(path, flags)), 0)
        _copy(0, target, limit)
    except OSError as error:
        return error.errno or errno.EIO
    return 0


def _check_room(folder: bytes, path: bytes, size: int) -> None:
    """So that a write that is bound to fail leaves the old content."""
    if 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] < size:
        raise OSError(errno.EFBIG, "")
    exists = os.path.exists(path)
    disk = os.statvfs(path if exists else folder)
    room = disk.f_bavail * disk.f_frsize + (os.stat(path).st_blocks * 512 if exists else 0)
    if disk.f_blocks and not disk.f_flag & os.ST_RDONLY and size > room:
        raise OSError(errno.ENOSPC, "")


def _regular(fd: int) -> int:
    mode = os.fstat(fd).st_mode
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, "")
    if not stat.S_ISREG(mode) or is_on_proc(fd):  # /proc/self would show this process's memory
        raise OSError(errno.EINVAL, "")
    return fd


def _copy(source: int, target: int, limit: int) -> None:
    if os.fstat(source).st_size > limit:
        raise OSError(errno.EFBIG, "")
    while chunk := os.read(source, _CHUNK):
        if (limit := limit - len(chunk)) < 0:
            raise OSError(errno.EFBIG, "")
        while chunk:
            chunk = chunk[os.write(target, chunk) :]
