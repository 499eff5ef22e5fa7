"""Finding the program in the sandbox's root, and saying why it would not run."""

from __future__ import annotations

import errno
import os
import sys

from nsbox.system.linux.paths import open_without_magic

_PT_INTERP = 3


def find(name: bytes, env: list[bytes]) -> bytes:
    """Search PATH as a shell does. A name that is not there comes back with a NUL before it.

    The kernel reads that as an empty path, so the exec fails without trying the current folder.
    """
    if b"/" in name:
        return name
    path = next((entry[5:] for entry in env if entry.startswith(b"PATH=")), b"")
    unusable = None
    for folder in path.split(b":") if path and name else []:
        candidate = (folder or b".").rstrip(b"/") + b"/" + name
        if not os.access(candidate, os.F_OK, effective_ids=True, follow_symlinks=False):
            continue
        if os.path.isfile(candidate) and os.access(candidate, os.X_OK):
            return candidate
        if unusable is None and not os.path.isdir(candidate):
            unusable = candidate
    return unusable or b"\0" + name


def explain(program: bytes, code: int, restricted: bool) -> tuple[int, str]:
    """The exit status and the reason for an exec that failed with errno `code`."""
    name = os.fsdecode(program.lstrip(b"\0")[:4096])
    if program.startswith(b"\0"):
        return 127, f"{name}: command not found in the sandbox"
    if code in (errno.ENOENT, errno.ENOTDIR):
        return 127, f"{name}: {_what_is_missing(program, 5)}"
    if os.path.isdir(program):
        return 126, f"{name}: cannot execute: it is a folder"
    if code == errno.ENOEXEC:
        return 126, f"{name}: cannot execute: not a program for this machine, and no #! line"
    if (
        code == errno.EACCES
        and os.path.exists(program)
        and os.statvfs(program).f_flag & os.ST_NOEXEC
    ):
        why = "it is on a noexec mount; --no-noexec or --tmpfs PATH,exec lifts that"
        return 126, f"{name}: cannot execute: {why}"
    if code == errno.EACCES and restricted and os.access(program, os.X_OK):
        why = "it or its interpreter is not in `executables`; --executable adds one"
        return 126, f"{name}: cannot execute: {why}"
    return 126, f"{name}: cannot execute: {os.strerror(code)}"


def _what_is_missing(path: bytes, depth: int) -> str:
    if _passes_a_proc_link(path):  # which leads init, but not the command, to init's own files
        return "not found in the sandbox"
    if os.path.islink(path) and not os.path.exists(path):
        target = os.fsdecode(os.path.realpath(path))
        return f"a link to {target}, which is not in the sandbox (see --ro and --python)"
    if not os.path.isfile(path):
        return "not found in the sandbox"
    try:
        role, needed = needs(path)
    except (OSError, OverflowError):
        needed = b""
    if not needed or not depth:
        return "something that it needs is not in the sandbox"
    return f"its {role} {os.fsdecode(needed)}: {_what_is_missing(needed, depth - 1)}"


def _passes_a_proc_link(path: bytes) -> bool:
    try:
        os.close(open_without_magic(path, os.O_PATH))
    except OSError as error:
        return error.errno == errno.ELOOP
    return False


def needs(path: bytes) -> tuple[str, bytes]:
    """The interpreter of a script, or the loader of a 64-bit ELF file."""
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
        head = file.read(4096)

        def number(offset: int, length: int) -> int:
            return int.from_bytes(head[offset : offset + length], sys.byteorder)

        if head.startswith(b"#!"):
            line = head[2:].partition(b"\n")[0].partition(b"\0")[0].replace(b"\t", b" ")
            return "interpreter", line.strip(b" ").partition(b" ")[0]
        if head.startswith(b"\x7fELF\x02"):
            for index in range(number(56, 2)):
                entry = number(32, 8) + index * number(54, 2)
                if number(entry, 4) == _PT_INTERP:
                    loader = os.pread(file.fileno(), 4096, number(entry + 8, 8))
                    return "loader", loader.partition(b"\0")[0]
    return "", b""
