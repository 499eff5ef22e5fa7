"""Two connected sockets, one of them in the sandbox, until both directions have ended."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Awaitable
from contextlib import suppress

from nsbox.gateway import streams

_CHECK_EVERY = 30.0
_RETIRE_WITHIN = 5.0
_TCP_CLOSE = 7


class Relay:
    """Owns `outside`. What comes from there flows in at once, so a server may speak first."""

    def __init__(self, inside: socket.socket, outside: socket.socket) -> None:
        self.inside, self.outside = inside, outside
        self._retiring = False
        self._inward = asyncio.create_task(self._pump_inward())

    async def _pump_inward(self) -> None:
        try:
            await streams.pump(self.outside, self.inside)
        except OSError:
            if not self._retiring:
                streams.reset_on_close(self.inside)
                with suppress(OSError):
                    self.inside.shutdown(socket.SHUT_RD)  # which wakes the other direction
            return
        if not self._retiring:
            streams.finish(self.inside)

    async def run(self, outward: Awaitable[None], ending: asyncio.Future[None]) -> None:
        """`ending` is done once the sandbox is, and then nobody is left to wait for an answer."""
        try:
            await outward
        except ConnectionError:
            await self.wait_for_answer()
            raise
        streams.finish(self.outside)
        while not (self._inward.done() or ending.done()) and self._is_open():
            either = [self._inward, ending]
            await asyncio.wait(either, timeout=_CHECK_EVERY, return_when=asyncio.FIRST_COMPLETED)

    async def wait_for_answer(self) -> None:
        """A server that has stopped reading may have answered first."""
        streams.finish(self.outside)
        if self._is_open():
            await asyncio.wait([self._inward], timeout=_RETIRE_WITHIN)

    def _is_open(self) -> bool:
        """A closed client looks like one that has only finished sending, until a probe fails."""
        return self.inside.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] != _TCP_CLOSE

    async def retire(self) -> None:
        """Let the server finish its answer and hang up, leaving `inside` free for another."""
        self._retiring = True
        streams.finish(self.outside)
        done, _ = await asyncio.wait([self._inward], timeout=_RETIRE_WITHIN)
        await self.close()
        if not done:
            raise ConnectionAbortedError

    async def close(self) -> None:
        try:
            await streams.cancel(self._inward)
        finally:
            self.outside.close()
