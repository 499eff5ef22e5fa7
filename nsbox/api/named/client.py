"""Reaching a named sandbox's keeper."""

from __future__ import annotations

import _socket
import os
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from nsbox import errors
from nsbox.errors import PolicyError, SandboxError, SetupError
from nsbox.protocol.channel import Channel
from nsbox.system import notices, state

PROTOCOL = 1  # a keeper may have been started by another release
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


def path_of(name: str, ending: str) -> str:
    if not _NAME.fullmatch(name):
        what = "up to 64 letters, digits, dots, dashes and underscores"
        raise PolicyError(f"a sandbox's name is {what}, not {name[:80]!r}")
    return os.path.join(state.folder("sandboxes"), f"{name}.{ending}")


def names(ending: str) -> list[str]:
    found = os.listdir(state.folder("sandboxes"))
    return sorted(name.rpartition(".")[0] for name in found if name.endswith(f".{ending}"))


@contextmanager
def address(name: str) -> Iterator[str]:
    """A socket's path can be only 107 bytes long, so it goes through its folder's descriptor."""
    folder, file = os.path.split(path_of(name, "socket"))
    fd = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{fd}/{file}"
    finally:
        os.close(fd)


def is_same_user(peer: _socket.socket) -> bool:
    """Without root a sandbox runs as this user too, but in a user namespace of its own."""
    pid, uid, _ = struct.unpack("iII", peer.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12))
    try:
        spaces = [os.stat(f"/proc/{each}/ns/user") for each in (pid, "self")]
    except OSError:
        return False
    return bool(uid == os.geteuid() and os.path.samestat(*spaces))


class Remote:
    """One request. For a command it stands in for a `client.Connection`."""

    def __init__(self, name: str, *request: object) -> None:
        self._name = name
        client = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        try:
            with address(name) as path:
                client.connect(path)
        except (FileNotFoundError, ConnectionRefusedError):
            client.close()
            with (
                suppress(FileNotFoundError),
                open(path_of(name, "ended"), encoding="utf-8") as file,
            ):
                raise SandboxError(f"{name} has ended: {file.read()}") from None
            raise SandboxError(f"no sandbox is named {name}; see `nsbox ps`") from None
        self._channel = Channel(client.detach())
        self.send((PROTOCOL, *request))

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        with suppress(OSError):  # `receive` will say so
            self._channel.send(message, fds)

    def fileno(self) -> int:
        return self._channel.fileno()

    def receive(self) -> tuple[str, Any, list[int]]:
        try:
            (kind, content), fds = self._channel.receive()
        except EOFError:
            raise SetupError(f"the keeper of {self._name} has gone, or refused this user") from None
        if kind == "error":
            raise getattr(errors, content[0])(content[1])
        if kind == "notice":
            notices.log(content)
        return kind, content, fds

    def signal(self, number: int, reach: str) -> None:
        self.send(("signal", int(number), reach))

    def await_hang_up(self) -> None:
        self._channel.drain(within=30)

    def close(self) -> None:
        self._channel.close()
