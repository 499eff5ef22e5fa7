"""Raw system calls."""

from __future__ import annotations

import ctypes
import errno
import os
import struct
import sys

# Calls from 424 on have one number on every architecture.
_SHARED = {
    "pidfd_send_signal": 424,
    "open_tree": 428,
    "move_mount": 429,
    "fsopen": 430,
    "fsconfig": 431,
    "fsmount": 432,
    "pidfd_open": 434,
    "close_range": 436,
    "openat2": 437,
    "mount_setattr": 442,
    "landlock_create_ruleset": 444,
    "landlock_add_rule": 445,
    "landlock_restrict_self": 446,
}
_MACHINES = {
    "x86_64": {
        "read": 0,
        "write": 1,
        "mmap": 9,
        "munmap": 11,
        "rt_sigaction": 13,
        "sendto": 44,
        "sendmsg": 46,
        "clone": 56,
        "execve": 59,
        "chdir": 80,
        "ptrace": 101,
        "capset": 126,
        "fstatfs": 138,
        "pivot_root": 155,
        "prctl": 157,
        "umount2": 166,
        "exit_group": 231,
        "add_key": 248,
        "keyctl": 250,
        "unshare": 272,
        "tee": 276,
        "signalfd4": 289,
        "prlimit64": 302,
        "setns": 308,
        "seccomp": 317,
        "memfd_create": 319,
        "statx": 332,
    },
    "aarch64": {
        "umount2": 39,
        "pivot_root": 41,
        "fstatfs": 44,
        "chdir": 49,
        "read": 63,
        "write": 64,
        "signalfd4": 74,
        "tee": 77,
        "capset": 91,
        "exit_group": 94,
        "unshare": 97,
        "ptrace": 117,
        "rt_sigaction": 134,
        "prctl": 167,
        "sendto": 206,
        "sendmsg": 211,
        "munmap": 215,
        "add_key": 217,
        "keyctl": 219,
        "clone": 220,
        "execve": 221,
        "mmap": 222,
        "prlimit64": 261,
        "setns": 268,
        "seccomp": 277,
        "memfd_create": 279,
        "statx": 291,
    },
}
MACHINE = os.uname().machine
SUPPORTED = MACHINE in _MACHINES and sys.maxsize > 2**32
NUMBERS = {**_SHARED, **_MACHINES[MACHINE]} if SUPPORTED else {}

# PyDLL keeps the GIL, so a raw clone returns in the child with the interpreter's locks in order.
_syscall = ctypes.PyDLL(None, use_errno=True).syscall
_syscall.restype = ctypes.c_long
_syscall.argtypes = [ctypes.c_void_p] * 7  # takes an integer, bytes or a ctypes reference
_UNUSED = (0,) * 6


def syscall(name: str, *args: object, path: bytes | None = None) -> int:
    if not SUPPORTED:
        raise OSError(errno.ENOSYS, "nsbox needs a 64-bit Python on x86-64 or aarch64")
    result: int = _syscall(NUMBERS[name], *args, *_UNUSED[len(args) :])
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), None if path is None else os.fsdecode(path))
    return result


def words(*values: int) -> bytes:
    """A C struct of 64-bit fields."""
    return struct.pack(f"{len(values)}Q", *values)
