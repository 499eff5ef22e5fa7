"""The gateway's entry point. The supervisor sends a channel for each sandbox."""

from __future__ import annotations

import asyncio
import gc
import importlib
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from types import ModuleType

from nsbox.channel import Channel
from nsbox.linux import landlock, process
from nsbox.network import libraries, streams
from nsbox.network.reports import Reports
from nsbox.supervisor.identity import Identity

_LOOKUP_THREADS = 64
# What the standard library and dnspython would import on first use.
_LATE_IMPORTS = (
    *("encodings.idna", "encodings.punycode", "dns._asyncio_backend", "dns.rdtypes.IN.A"),
    *("dns.rdtypes.IN.AAAA", "dns.rdtypes.ANY.CNAME", "dns.rdtypes.ANY.SOA", "dns.rdtypes.ANY.OPT"),
    *("dns.update", "nsbox.network.session"),
)


def main(fd: int) -> None:
    supervisor = Channel(fd)
    _import_all(supervisor.receive()[0])
    _confine()
    asyncio.run(_serve(supervisor))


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


def _confine() -> None:
    """This process reads what sandboxes send, so it keeps no more than a network client needs."""
    identity = Identity()
    sys.meta_path[:] = sys.meta_path[:1]  # only built-in modules: the rest may be out of reach now
    if identity.is_root:
        os.setresgid(identity.gid, identity.gid, identity.gid)
        os.setresuid(identity.uid, identity.uid, identity.uid)
    process.keep_capabilities(0)
    process.set_no_new_privs()
    with suppress(OSError):  # a kernel without Landlock
        ruleset = landlock.new_ruleset(landlock.EXECUTE | landlock.changes())
        landlock.restrict_self(ruleset)
        os.close(ruleset)


async def _serve(supervisor: Channel) -> None:
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(_LOOKUP_THREADS))
    sandboxes: set[asyncio.Task[None]] = set()

    def accept() -> None:
        try:
            _, (fd,) = supervisor.receive()
        except EOFError:
            os._exit(0)
        except OSError:  # out of descriptors: that sandbox's channel is lost, which ends it
            return
        sandboxes.add(task := asyncio.create_task(_serve_sandbox(Channel(fd))))
        task.add_done_callback(sandboxes.remove)

    loop.add_reader(supervisor, accept)
    await loop.create_future()


async def _serve_sandbox(channel: Channel) -> None:
    """The channel is closed last, which tells the supervisor that nothing else is left."""
    from nsbox.network.session import Session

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
            await Session(channel, reports, spec, [*zip(roles, sockets, strict=True)]).serve()
        except Exception as error:  # one sandbox's fault must not end the others
            with suppress(OSError):
                await reports.send("failed", message=repr(error)[:500])
