"""Setting the setgid bit on a folder for a command that has a live bind.

There the filter refuses the bit, since it cannot tell a folder from a program. On a folder it only
passes the group on, and git's shared repositories need it. The call is never let through, as the
path could change meanwhile: the supervisor changes the very folder that it has looked at.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Callable

from nsbox.supervisor import procfs
from nsbox.system.linux.paths import AT_FDCWD


def chmod_folder(pid: int, name: str, values: list[int], waits: Callable[[], bool]) -> bool:
    """Carry out a chmod, fchmod or fchmodat. False if it is for anything but an own folder."""
    mode = values[2 if name == "fchmodat" else 1] & 0o7777
    if mode & stat.S_ISUID:
        return False
    folder = AT_FDCWD if name == "chmod" else procfs.as_int(values[0])
    try:
        with procfs.pinned(pid, waits) as task:
            path = b"" if name == "fchmod" else procfs.string(task, values[name == "fchmodat"])
            if not path and name != "fchmod":
                return False
            with procfs.opened_as(task, folder, path) as link:
                fd = os.open(link, os.O_PATH | os.O_DIRECTORY)
            try:
                return _chmod_as(os.stat(task), fd, mode)
            finally:
                os.close(fd)
    except (OSError, OverflowError):
        return False


def _chmod_as(process: os.stat_result, fd: int, mode: int) -> bool:
    """The supervisor may be root, so it makes the kernel's checks of owner and group itself."""
    info = os.fstat(fd)
    in_group = info.st_gid == process.st_gid or info.st_gid in os.getgroups()
    if info.st_uid != process.st_uid:
        return False
    # As the kernel does for an owner who is not in the group.
    os.chmod(f"/proc/self/fd/{fd}", mode if in_group else mode & ~stat.S_ISGID)
    return True
