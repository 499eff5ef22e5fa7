"""Init's part in a sandbox's network."""

from __future__ import annotations

import _socket
import fcntl

from nsbox.launcher.steps import step

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SIOCSIFFLAGS = 0x8914
_LOOPBACK_UP = b"lo".ljust(16, b"\0") + b"\x01".ljust(24, b"\0")


def bring_up_loopback() -> None:
    with step("bring up the loopback interface"):
        probe = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
        fcntl.ioctl(probe, _SIOCSIFFLAGS, _LOOPBACK_UP)
        probe.close()


def prepare(spec: Any) -> tuple[list[str], list[int]]:
    """Returns facts and descriptors for the supervisor. Init closes its copies of them."""
    return [], []
