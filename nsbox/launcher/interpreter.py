"""Keeping the host's Python from being changed through /proc/self/exe.

A command's process is a fork of the launcher, so until its exec that link leads to the launcher's
interpreter on the host's own mount. A command that executes the link keeps it. So where the sandbox
user could change that file, the launcher starts again from a read-only mount of it.
"""

from __future__ import annotations

import os
import sys

from nsbox.launcher.steps import StepError, step
from nsbox.protocol.channel import Channel
from nsbox.system.linux import kernelfs, mounts, process
from nsbox.system.linux.paths import open_beneath

_LINK = "/proc/self/exe"


def protect() -> StepError | None:
    """Returns None if there is nothing to do, or the error if it fails. Otherwise it execs."""
    try:
        with step("make nsbox's Python read-only"):
            if _is_exposed():
                # The whole tree, and open until after the exec, so that $ORIGIN stays true.
                os.set_inheritable(root := _read_only_root(), True)
                try:
                    program = open_beneath(root, os.fsencode(os.readlink(_LINK)))
                    os.execve(program, sys.orig_argv, os.environ)
                finally:
                    os.close(root)
    except StepError as error:
        return error
    return None


def _is_exposed() -> bool:
    if os.statvfs(_LINK).f_flag & os.ST_RDONLY:
        return False
    info = os.stat(_LINK)
    if os.geteuid() == 0 and kernelfs.read("/proc/self/uid_map").split()[:2] == ["0", "0"]:
        return bool(info.st_mode & 0o002)  # the sandbox user is an id that owns nothing
    return info.st_uid == os.geteuid() or bool(info.st_mode & 0o022)


def _read_only_root() -> int:
    """A detached copy of the host's mounts. Only a process in new namespaces may make one."""
    ours, theirs = Channel.pair()
    try:
        try:
            pid, pidfd = process.clone(process.NAMESPACES["user"] | process.NAMESPACES["mount"])
            if pid == 0:
                _send_root(theirs)
        finally:
            theirs.close()
        os.close(pidfd)
        os.waitpid(pid, 0)
        code, fds = ours.receive()
    finally:
        ours.close()
    if code:
        raise OSError(code, os.strerror(code))
    return fds[0]


def _send_root(parent: Channel) -> None:
    try:
        mounts.make_all_private()
        mounts.restrict(root := mounts.clone_path(b"/"), mounts.RDONLY)
        parent.send(0, [root])
    except OSError as error:
        parent.send(error.errno)
    finally:
        os._exit(0)
