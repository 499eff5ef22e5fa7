"""The resolver's entry point."""

from __future__ import annotations

import _socket
import _thread
import os
from contextlib import closing, suppress

from nsbox.errors import SetupError
from nsbox.gateway import confinement, filters
from nsbox.gateway.resolver import END_OF_ANSWER, libc
from nsbox.gateway.resolver.needs import Needs
from nsbox.protocol.channel import Channel


def main(fd: int) -> None:
    gateway = Channel(fd)
    try:
        needs, layers = _confine()
    except SetupError as error:
        os.write(2, f"{error}\n".encode())
        gateway.report("failed", error)
        os._exit(1)
    gateway.report("ready", *layers)
    while True:
        try:
            (host, may_search), (reply,) = gateway.receive_report()
        except EOFError:
            os._exit(0)
        _thread.start_new_thread(_answer, (needs, host, may_search == "1", reply))


def _confine() -> tuple[Needs, list[str]]:
    confinement.drop_privileges()
    needs = Needs()
    needs.load_modules()
    layers = confinement.restrict(filters.for_resolver(), needs.paths)
    needs.have_changed()  # from now on Landlock holds the inodes, so no new file gets their numbers
    return needs, layers


def _answer(needs: Needs, host: str, may_search: bool, fd: int) -> None:
    with closing(_socket.socket(fileno=fd)) as reply, suppress(OSError):  # nobody waits any more
        _end_if_outdated(needs)
        addresses = libc.addresses(host, may_search)
        _end_if_outdated(needs)
        reply.sendall(" ".join(addresses).encode() + END_OF_ANSWER)


def _end_if_outdated(needs: Needs) -> None:
    """Landlock refuses a file that has replaced an allowed one. The gateway asks a new resolver."""
    if needs.have_changed():
        os._exit(0)
