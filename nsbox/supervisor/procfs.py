"""Looking at a process through /proc, while its system call waits for the supervisor."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nsbox.system.linux import paths

_PATH_MAX = 4096


def as_int(register: int) -> int:
    """An argument whose type in C is int."""
    return (register + 2**31) % 2**32 - 2**31


@contextmanager
def pinned(pid: int, waits: Callable[[], bool]) -> Iterator[str]:
    """Yields a path to the caller's folder in /proc, which no later owner of the pid takes over."""
    fd = os.open(f"/proc/{pid}", os.O_PATH)
    try:
        if not waits():
            raise ProcessLookupError
        yield f"/proc/self/fd/{fd}"
    finally:
        os.close(fd)


@contextmanager
def opened_as(task: str, folder: int, path: bytes) -> Iterator[bytes]:
    """Yields a link in /proc to the file that the process means by that path."""
    own = f"{task}/".encode()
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


def string(task: str, address: int) -> bytes:
    with open(f"{task}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), _PATH_MAX, address).partition(b"\0")[0]
