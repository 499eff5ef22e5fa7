"""The files in /etc that follow from the policy's user and host name."""

from __future__ import annotations

import binascii
import os
from functools import cache

from nsbox.policy.model import Process
from nsbox.system import folders
from nsbox.system.linux import kernelfs


def generated_etc(uid: int, gid: int, hostname: str) -> dict[str, tuple[str, bytes]]:
    """By name: whether it is a file or a link, and its content."""
    files = {
        name: ("file", template.format(uid=uid, gid=gid, hostname=hostname).encode())
        for name, template in _skeleton().items()
    }
    return {"mtab": ("link", b"/proc/self/mounts"), **files}


def default_etc() -> dict[str, tuple[str, bytes]]:
    default = Process()
    return generated_etc(default.uid, default.gid, default.hostname)


@cache
def ready_etc() -> str:
    """The name of the copy that images/etc.py makes. Another nsbox may need another."""
    return f"etc-{binascii.crc32(ascii(sorted(default_etc().items())).encode()):08x}"


@cache
def _skeleton() -> dict[str, str]:
    top = folders.shipped("rootfs", "etc")
    return {name: kernelfs.read(f"{top}/{name}") + "\n" for name in os.listdir(top)}
