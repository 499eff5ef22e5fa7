"""The gateway's entry point. The supervisor sends a channel for each sandbox and resolver."""

from __future__ import annotations

import asyncio
import gc
import importlib
import os
import socket
import sys
from contextlib import ExitStack, closing, suppress
from functools import partial
from types import ModuleType

from nsbox.errors import SetupError
from nsbox.gateway import confinement, filters, libraries, streams
from nsbox.gateway.reports import Reports
from nsbox.gateway.resolver_client import Lookups
from nsbox.protocol.channel import Channel

# What the standard library and dnspython would import on first use.
_LATE_IMPORTS = (
    *("encodings.idna", "encodings.punycode", "dns._asyncio_backend", "dns.rdtypes.IN.A"),
    *("dns.rdtypes.IN.AAAA", "dns.rdtypes.ANY.CNAME", "dns.rdtypes.ANY.SOA", "dns.rdtypes.ANY.OPT"),
    *("dns.update", "nsbox.gateway.session"),
)


def main(fd: int) -> None:
    supervisor = Channel(fd)
    folders, (resolver,) = supervisor.receive()
    _import_all(folders)
    try:
        layers, lookups = _confine(), Lookups(resolver)
    except SetupError as error:
        os.write(2, f"{error}\n".encode())  # its last words, before the channels close
        os._exit(1)
    asyncio.run(_serve(supervisor, lookups, [each for each in layers if each in lookups.layers]))


def _import_all(folders: dict[str, str]) -> None:
    """The first sandbox waits for this."""
    gc.disable()
    # dnspython imports this, which is slow, only to look for optional packages. None is in reach,
    # and it takes any error for "not installed".
    sys.modules.setdefault("importlib.metadata", ModuleType("importlib.metadata"))
    libraries.load(folders)
    for name in _LATE_IMPORTS:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()


def _confine() -> list[str]:
    """This process reads what sandboxes send, so it keeps no more than a network client needs."""
    confinement.drop_privileges()
    return confinement.restrict(filters.for_gateway())


async def _serve(supervisor: Channel, lookups: Lookups, layers: list[str]) -> None:
    loop = asyncio.get_running_loop()
    sandboxes: set[asyncio.Task[None]] = set()

    def accept() -> None:
        try:
            peer, (fd,) = supervisor.receive()
        except EOFError:
            os._exit(0)
        except OSError:  # out of descriptors: that sandbox's channel is lost, which ends it
            return
        if peer == "resolver":
            lookups.adopt(fd)
            return
        sandboxes.add(task := asyncio.create_task(_serve_sandbox(Channel(fd), lookups, layers)))
        task.add_done_callback(sandboxes.remove)

    loop.add_reader(supervisor, accept)
    await loop.create_future()


async def _serve_sandbox(channel: Channel, lookups: Lookups, layers: list[str]) -> None:
    """The channel is closed last, which tells the supervisor that nothing else is left."""
    from nsbox.gateway.session import Session

    with (
        closing(channel),
        socket.socket(fileno=os.dup(channel.fileno())) as out,
        ExitStack() as own,
    ):
        reports = Reports(out)
        try:
            await streams.ready(out)
            (spec, roles), fds = channel.receive()
            sockets = [own.enter_context(socket.socket(fileno=fd)) for fd in fds]
            for sock in sockets:
                sock.setblocking(False)
            listeners = [*zip(roles, sockets, strict=True)]
            ask_the_host = partial(lookups.look_up, reports)
            await Session(channel, reports, spec, listeners, ask_the_host).serve(layers)
        except Exception as error:  # one sandbox's fault must not end the others
            with suppress(OSError):
                await reports.send("failed", message=repr(error)[:500])
