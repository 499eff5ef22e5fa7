"""Describing a refused call for the report. What is read from the process decides nothing."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from nsbox.supervisor.procfs import as_int
from nsbox.system.linux import kernelfs
from nsbox.system.linux.process import NAMESPACES

Show = Callable[[str], str]  # makes text from a process fit for a record

# Each call's arguments, as name:kind. The kinds are the keys of _DECODERS, and "s" for a string.
_SIGNATURES = {
    "mount": "source:s target:s type:s flags:x",
    "umount2 umount swapon": "path:s flags:x",
    "pivot_root": "new_root:s put_old:s",
    "chroot swapoff acct uselib execve fsopen delete_module memfd_create unlink rmdir": "path:s",
    "open_tree open_tree_attr fspick mount_setattr move_mount": "dirfd:i path:s flags:x",
    "name_to_handle_at execveat unlinkat": "dirfd:i path:s",
    "open_by_handle_at": "mount_fd:i handle:x flags:x",
    "unshare clone": "flags:namespaces",
    "setns": "fd:i flags:namespaces",
    "fork vfork vhangup": "",
    "ptrace": "request:ptrace pid:i address:x data:x",
    "process_vm_readv process_vm_writev kcmp": "pid:i",
    "pidfd_getfd": "pidfd:i fd:i",
    "prlimit64": "pid:i resource:i",
    "add_key request_key": "type:s description:s",
    "keyctl bpf syslog": "operation:i",
    "seccomp": "operation:i flags:x",
    "finit_module": "fd:i parameters:s",
    "perf_event_open": "attributes:x pid:i cpu:i",
    "userfaultfd": "flags:x",
    "io_uring_setup": "entries:i",
    "ioctl": "fd:i request:x",
    "socket socketpair": "family:family type:x protocol:i",
    "chmod creat mknod mkdir": "path:s mode:o",
    "fchmod": "fd:i mode:o",
    "fchmodat fchmodat2 mknodat mkdirat": "dirfd:i path:s mode:o",
    "open": "path:s flags:x mode:o",
    "openat": "dirfd:i path:s flags:x mode:o",
}
_PTRACE = {0: "TRACEME", 1: "PEEKTEXT", 2: "PEEKDATA", 4: "POKETEXT", 5: "POKEDATA", 7: "CONT"}
_PTRACE |= {16: "ATTACH", 17: "DETACH", 0x4206: "SEIZE"}
_LONGEST = 256


def _namespaces(value: int) -> str:
    names = [f"new {name} namespace" for name, flag in NAMESPACES.items() if value & flag]
    return f"{value:#x} ({', '.join(names)})" if names else hex(value)


def _family(value: int) -> str | int:
    return next((each.name for each in socket.AddressFamily if each == value), as_int(value))


_DECODERS: dict[str, Any] = {
    "i": as_int,
    "x": hex,
    "o": lambda value: oct(value & 0o177777),
    "namespaces": _namespaces,
    "family": _family,
    "ptrace": lambda value: f"PTRACE_{_PTRACE[value]}" if value in _PTRACE else hex(value),
}


def decode(pid: int, name: str, values: list[int], show: Show) -> dict[str, Any]:
    spec = next((spec for names, spec in _SIGNATURES.items() if name in names.split()), None)
    fields = [f"arg{index}:x" for index in range(6)] if spec is None else spec.split()
    pairs = (field.split(":") for field in fields)
    return {
        label: _string(pid, value, show) if kind == "s" else _DECODERS[kind](value)
        for (label, kind), value in zip(pairs, values, strict=False)
    }


def _string(pid: int, address: int, show: Show) -> str | None:
    if not address:
        return None
    with suppress(OSError, OverflowError), open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        data = os.pread(memory.fileno(), _LONGEST, address)
        return show(os.fsdecode(data.partition(b"\0")[0]))
    return hex(address)


def process(pid: int, show: Show) -> dict[str, Any]:
    """The process's name, and its id inside the sandbox."""
    status = kernelfs.read_optional(f"/proc/{pid}/status") or ""
    fields = dict(line.partition(":\t")[::2] for line in status.split("\n"))
    inside = fields.get("NStgid", "").split()[-1:]
    return {
        "pid": int(inside[0]) if inside else None,
        "process": show(fields.get("Name", "?")),
    }
