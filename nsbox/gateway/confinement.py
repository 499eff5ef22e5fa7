"""What the gateway and its resolver give up before they read anything from a sandbox."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from nsbox.errors import SetupError
from nsbox.gateway import filters
from nsbox.system.linux import calls, landlock, process, seccomp
from nsbox.system.linux.paths import is_folder
from nsbox.system.sandbox_user import SandboxUser

_NOT_IN_THIS_KERNEL = errno.ENOSYS, errno.EOPNOTSUPP
_OUT_OF_REACH = errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ELOOP


@contextmanager
def _layer(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot {name}: {error.strerror}") from error


def drop_privileges() -> None:
    identity = SandboxUser()
    sys.meta_path[:] = sys.meta_path[:1]  # only built-in modules: the rest is out of reach now
    with _layer("drop privileges"):
        if identity.is_root:
            os.setresgid(identity.gid, identity.gid, identity.gid)
            os.setresuid(identity.uid, identity.uid, identity.uid)
        process.keep_capabilities(0)
        process.set_no_new_privs()


def restrict(allowed: filters.Whitelist, readable: Iterable[str] = ()) -> list[str]:
    """For a process with one thread. Returns the layers in force.

    `readable` are files, sockets and folders, as they are now: Landlock holds on to the inodes.
    """
    with _layer("use Landlock"):
        has_landlock = _enter_landlock(readable)
    with _layer("load a seccomp filter"):
        seccomp.load(filters.assemble(allowed, calls.MACHINE))
    return ["seccomp", "landlock"] if has_landlock else ["seccomp"]


def _enter_landlock(readable: Iterable[str]) -> bool:
    try:
        handled = landlock.every_access()
    except OSError as error:
        if error.errno in _NOT_IN_THIS_KERNEL:
            return False
        raise
    ruleset = landlock.new_ruleset(handled, landlock.scopes(signals=True))
    for path in readable:
        try:
            fd = os.open(path, os.O_PATH)
        except OSError as error:
            if error.errno in _OUT_OF_REACH:
                continue
            raise
        access = landlock.READ | landlock.CONNECT | (landlock.LIST if is_folder(fd) else 0)
        landlock.allow(ruleset, fd, access & handled)
        os.close(fd)
    landlock.restrict_self(ruleset)
    os.close(ruleset)
    return True
