"""The gateway's end of its channel to the resolver."""

from __future__ import annotations

import asyncio
import errno
import socket

from nsbox.errors import SetupError
from nsbox.gateway import streams
from nsbox.gateway.reports import Reports
from nsbox.gateway.resolver import END_OF_ANSWER
from nsbox.protocol.channel import Channel

_AT_ONCE = 64  # each takes a thread of the resolver's, and all fit in the channel
_TRIES = 4
_PATIENCE = 30.0


class Lookups:
    def __init__(self, fd: int) -> None:
        """Waits until the first resolver is confined."""
        self._resolver = Channel(fd)
        try:
            state, *details = self._resolver.receive_report()[0]
        except EOFError:
            raise SetupError("its resolver died") from None
        if state != "ready":
            raise SetupError(details[0])
        self.layers = details
        self._room, self._turn = asyncio.Semaphore(_AT_ONCE), asyncio.Lock()
        self._replaced = asyncio.Event()

    def adopt(self, fd: int) -> None:
        """The supervisor has started another resolver."""
        self._resolver.close()
        self._resolver = Channel(fd)
        self._replaced.set()

    async def look_up(self, reports: Reports, host: str, may_search: bool) -> list[str]:
        async with self._room:
            for _ in range(_TRIES):
                asked = self._resolver
                if (addresses := await _ask(asked, host, may_search)) is not None:
                    return addresses
                await self._replace(asked, reports)
        raise OSError(errno.EAGAIN, "the resolver keeps ending")

    async def _replace(self, ended: Channel, reports: Reports) -> None:
        async with self._turn, asyncio.timeout(_PATIENCE):
            if self._resolver is ended:
                self._replaced.clear()
                await reports.send("resolver")
                await self._replaced.wait()


async def _ask(resolver: Channel, host: str, may_search: bool) -> list[str] | None:
    """None if the resolver has ended."""
    ours, theirs = socket.socketpair()
    with ours:
        try:
            with theirs:
                resolver.report(host, int(may_search), fds=[theirs.fileno()])
        except ConnectionError:
            return None
        ours.setblocking(False)
        answer = b""
        while not answer.endswith(END_OF_ANSWER):
            if not (piece := await streams.receive(ours)):
                return None
            answer += piece
    return answer.decode().split()
