"""For `nsbox learn`: noting the calls that the policy allows, while each waits to be let through.

The caller hears of each new fact once, as {"event": "USED", "details": {kind: value}}. These are
not audited. What is read from a process decides nothing about the call.
"""

from __future__ import annotations

import marshal
import os
import signal
import stat
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from nsbox.launcher import lookup
from nsbox.linux import kernelfs, paths
from nsbox.supervisor import response

if TYPE_CHECKING:
    from nsbox.wire import Refusals

_AT_EXECFN = 31
_CLONE_THREAD = 0x10000
_MFD_NOEXEC_SEAL = 0x8
_SA_FLAGS_AT, _SA_RESTART = 8, 0x1000_0000
_CLOCK_OF_FILES = 5  # CLOCK_REALTIME_COARSE
_PATH_MAX = 4096
_MOST_INTERPRETERS = 5
_MOST_FACTS = 20_000
_SPAWNING = "clone", "fork", "vfork"


class Recorder:
    def __init__(
        self, allowed: bytes, refusals: Refusals, tell: Callable[[dict[str, Any]], None]
    ) -> None:
        """`allowed` is marshalled: for each call's number, the conditions of its allowing rules."""
        self._allowed, self._tell = marshal.loads(allowed), tell
        self._refusing, _, self._names = refusals
        self._told: set[tuple[str, object]] = set()
        self._began = time.clock_gettime_ns(_CLOCK_OF_FILES)

    def allows(self, number: int, values: list[int]) -> bool:
        """As the ordinary filter would. A refusal with no severity never leaves the kernel."""
        if any(response.matches(rule[0], values) for rule in self._refusing.get(number, ())):
            return False
        return any(response.matches(when, values) for when in self._allowed.get(number, ()))

    def note(self, pid: int, number: int, values: list[int]) -> None:
        name, is_first = self._names.get(number), not self._told
        if name is None:  # a foreign profile has allowed it by its number
            return
        self._used("syscall", name)
        if is_first:  # the launch's own exec does not come here
            with self._watching_programs():
                self._program(pid, paths.AT_FDCWD, _launched_as(pid))
        if name in ("execve", "execveat"):
            folder, address = values[:2] if name == "execveat" else (paths.AT_FDCWD, values[0])
            with self._watching_programs():
                self._program(pid, (folder + 2**31) % 2**32 - 2**31, _string(pid, address))
        elif name == "memfd_create" and not values[1] & _MFD_NOEXEC_SEAL:
            self._used("unlistable", "it made a memfd, which a list of executables forbids")
        elif name == "rt_sigaction" and values[0] == signal.SIGCHLD and values[1]:
            _make_restarting(pid, values[1])
        elif name in _SPAWNING:
            self._used("forks", name != "clone" or not values[0] & _CLONE_THREAD)
            self._used("tasks", _count_tasks(pid) + 1)
        if name in (*_SPAWNING, "execve", "exit_group"):
            self._used("open_files", _room_for_files(pid))

    def _used(self, kind: str, value: object) -> None:
        if kind in ("program", "built") and len(self._told) > _MOST_FACTS:
            kind, value = "unlistable", "it ran too many programs to list"
        if (kind, value) not in self._told:
            self._told.add((kind, value))
            self._tell({"event": "USED", "details": {kind: value}})

    @contextmanager
    def _watching_programs(self) -> Iterator[None]:
        try:
            yield
        except PermissionError:
            self._used("unlistable", "one of its processes could not be inspected")
        except (OSError, OverflowError):  # the process is gone, or the exec will fail as well
            pass

    def _program(self, pid: int, folder: int, path: bytes) -> None:
        """The file that an exec names, and each interpreter that the kernel will go on to."""
        for _ in range(_MOST_INTERPRETERS):
            with _opened_as(pid, folder, path) as link:
                info, real = os.stat(link), os.readlink(link)
                if not (stat.S_ISREG(info.st_mode) and info.st_mode & 0o111):
                    return
                writable = not os.statvfs(link).f_flag & os.ST_RDONLY
                built = writable and (info.st_ctime_ns >= self._began or not info.st_nlink)
                self._used("built" if built else "program", real)
                role, path = lookup.needs(link)
            if role != "interpreter":
                return
            folder = paths.AT_FDCWD


@contextmanager
def _opened_as(pid: int, folder: int, path: bytes) -> Iterator[bytes]:
    """Yields a link in /proc to the file that the process means by that path."""
    own = b"/proc/%d/" % pid
    start = own + (b"cwd" if folder == paths.AT_FDCWD else b"fd/%d" % folder)
    above, _, last = path.rpartition(b"/")
    if not path:
        yield start
    elif above in (b"/proc/self/fd", b"/dev/fd") and last.isdigit():
        yield own + b"fd/" + last
    else:
        root = os.open(own + b"root", os.O_PATH)
        try:
            fd = paths.open_in_root(root, os.path.join(os.readlink(start), path))
        except PermissionError:  # nor can the process reach it
            raise FileNotFoundError from None
        finally:
            os.close(root)
        try:
            yield b"/proc/self/fd/%d" % fd
        finally:
            os.close(fd)


def _string(pid: int, address: int) -> bytes:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), _PATH_MAX, address).partition(b"\0")[0]


def _launched_as(pid: int) -> bytes:
    with open(f"/proc/{pid}/auxv", "rb") as file:
        return _string(pid, dict(struct.iter_unpack("QQ", file.read())).get(_AT_EXECFN, 0))


def _make_restarting(pid: int, action: int) -> None:
    """Add SA_RESTART to a SIGCHLD handler that is being set.

    A signal interrupts the wait for this supervisor, so without it any call could fail with EINTR.
    dash would lose a fork in most pipelines.
    """
    with suppress(OSError, OverflowError, struct.error), open(f"/proc/{pid}/mem", "r+b", 0) as mem:
        handler, flags = struct.unpack("QQ", os.pread(mem.fileno(), 16, action))
        if handler > signal.SIG_IGN and not flags & _SA_RESTART:
            os.pwrite(mem.fileno(), struct.pack("Q", flags | _SA_RESTART), action + _SA_FLAGS_AT)


def _count_tasks(pid: int) -> int:
    count, proc = 0, f"/proc/{pid}/root/proc"
    with suppress(OSError):
        for name in os.listdir(proc):
            if name.isdigit() and name != "1":
                with suppress(OSError):
                    count += os.stat(f"{proc}/{name}/task").st_nlink - 2
    return count


def _room_for_files(pid: int) -> int:
    """The size of the descriptor table, which only grows, and so has held the most there were."""
    status = kernelfs.read_optional(f"/proc/{pid}/status") or ""
    return int(status.partition("\nFDSize:")[2].partition("\n")[0] or 0)
