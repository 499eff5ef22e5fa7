"""The gateway's service to one sandbox: its listeners, and the limit on its connections."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from nsbox.gateway import connect, streams
from nsbox.gateway.dns_server import Stub
from nsbox.gateway.proxy import Connection
from nsbox.gateway.relay import Relay
from nsbox.gateway.reports import Reports
from nsbox.gateway.rules import Denied, Rules
from nsbox.gateway.socket_factory import Mint
from nsbox.hosts import names
from nsbox.hosts.layout import FIRST_UNPRIVILEGED_PORT, HOSTNAME_ADDRESS, OWN_ADDRESS
from nsbox.protocol.channel import Channel

_SO_ORIGINAL_DST = 80
_WAIT_FOR_ROOM = 1.0  # a client may have closed one connection just before it opened this one
_LAST_BYTES = 2.0  # for what a command sent just before it ended
_OUT_OF_FILES_PAUSE = 0.1


class Session:
    def __init__(
        self,
        channel: Channel,
        reports: Reports,
        spec: Mapping[str, Any],
        sockets: list[tuple[str, socket.socket]],
        ask_the_host: connect.AskTheHost,
    ) -> None:
        self._channel, self._reports, self._sockets = channel, reports, sockets
        self._rules = Rules(spec, connect.is_own)
        self._dialler = connect.Dialler(spec, self._rules, ask_the_host)
        self._stub = Stub(self._rules, reports)
        self._most: int | None = spec["max_connections"]
        self._hostname: str = spec["inside"]["hostname"]
        self._connections: set[asyncio.Task[None]] = set()
        self._saturated = False
        self._loop = asyncio.get_running_loop()
        self._ending: asyncio.Future[None] = self._loop.create_future()
        self._fault: BaseException | None = None
        by_role = dict(sockets)
        self._mint = Mint(by_role["mint"], by_role["knock"]) if "mint" in by_role else None

    async def serve(self, layers: list[str]) -> None:
        """Until the supervisor ends the channel. A bug in any task ends the sandbox."""
        handlers: dict[str, Callable[[socket.socket], Awaitable[None]]] = {
            "proxy": lambda client: self._connection(client).serve_proxy(),
            "redirect": partial(self._transparent, role="redirect"),
            "port": partial(self._transparent, role="port"),
            "dns-tcp": self._stub.serve_stream,
            "forward": self._forward,
            "publish": self._publish,
        }
        accepting = [
            (role, sock, handlers[role]) for role, sock in self._sockets if role in handlers
        ]
        tasks = [self._start(self._accept(*each)) for each in accepting]
        tasks += [
            self._start(self._stub.serve_datagrams(s)) for r, s in self._sockets if r == "dns"
        ]
        self._loop.add_reader(self._channel, self._on_supervisor)
        try:
            await self._reports.send("ready", layers=layers)
            await self._ending
            await streams.cancel(*tasks)
            for role, listener, handler in accepting:
                while role != "publish" and self._has_room() and (client := _next(listener)):
                    self._admit(client, handler)
            if self._connections:
                await asyncio.wait(self._connections, timeout=_LAST_BYTES)
        finally:
            self._loop.remove_reader(self._channel)
            await streams.cancel(*tasks, *self._connections)
        if self._fault:
            raise self._fault

    def _on_supervisor(self) -> None:
        try:
            self._rules.allow(self._channel.receive()[0])
        except EOFError:
            self._loop.remove_reader(self._channel)
            self._end()

    def _end(self) -> None:
        if not self._ending.done():
            self._ending.set_result(None)

    def _start(self, work: Any) -> asyncio.Task[None]:
        task: asyncio.Task[None] = asyncio.create_task(work)
        task.add_done_callback(self._on_done)
        return task

    def _on_done(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (fault := task.exception()):
            self._fault = fault
            self._end()

    def _has_room(self) -> bool:
        return self._most is None or len(self._connections) < self._most

    async def _accept(
        self, role: str, listener: socket.socket, handler: Callable[..., Awaitable[None]]
    ) -> None:
        while True:
            await streams.ready(listener)
            if not (self._has_room() or self._saturated):
                first = asyncio.FIRST_COMPLETED
                await asyncio.wait(self._connections, timeout=_WAIT_FOR_ROOM, return_when=first)
            if not (client := _next(listener)):
                await asyncio.sleep(_OUT_OF_FILES_PAUSE)
            elif self._has_room():
                self._admit(client, handler)
            else:
                self._saturated = True
                with client, suppress(OSError):
                    streams.reset_on_close(client)
                    await self._report_excess(client, role)

    def _admit(self, client: socket.socket, handler: Callable[..., Awaitable[None]]) -> None:
        async def serve() -> None:
            try:
                await handler(streams.prepare(client))
            except OSError:
                streams.reset_on_close(client)

        def leave(task: asyncio.Task[None]) -> None:
            client.close()
            self._connections.remove(task)
            self._saturated = False

        task = self._start(serve())
        self._connections.add(task)
        task.add_done_callback(leave)

    async def _report_excess(self, client: socket.socket, role: str) -> None:
        why, hint = f"{self._most} are open already", "--max-connections raises the limit"
        if role == "publish":  # no fault of the sandbox's
            await self._reports.warn(f"a connection from the host was refused, as {why}; {hint}")
            return
        transparent = role in ("redirect", "port")
        host, port = self._destination(client, role) if transparent else (None, None)
        if role == "forward":
            host, port = "localhost", client.getsockname()[1]
        via = "transparent" if transparent else role
        await self._reports.denied(Denied("max_connections", why, hint, host, port), via)

    def _connection(self, client: socket.socket) -> Connection:
        return Connection(
            client, self._rules, self._dialler, self._reports, self._ending, self._own_server
        )

    async def _own_server(self, host: str, port: int) -> socket.socket | None:
        """Connect to the command's own server, if it has one there.

        Clients differ in which hosts they find in `no_proxy`, and many know no ranges.
        """
        if host == self._hostname:
            host = HOSTNAME_ADDRESS
        is_own = names.is_loopback(host) or host == OWN_ADDRESS
        if self._mint and is_own and port >= FIRST_UNPRIVILEGED_PORT:
            with suppress(OSError):
                return await self._mint.connect(port, names.address(host))
        return None

    def _destination(self, client: socket.socket, role: str) -> tuple[str, int]:
        address, port = client.getsockname()
        if role == "redirect":
            original = client.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16)
            address, port = socket.inet_ntoa(original[4:8]), int.from_bytes(original[2:4])
        return self._stub.name_at(address) or address, port

    async def _transparent(self, client: socket.socket, role: str) -> None:
        host, port = self._destination(client, role)
        if host == OWN_ADDRESS or names.is_loopback(host):  # it was not meant for the outside
            raise ConnectionRefusedError
        await self._connection(client).serve_transparent(host, port)

    async def _forward(self, client: socket.socket) -> None:
        port = client.getsockname()[1]
        for address in "127.0.0.1", "::1":
            await self._reports.allowed("localhost", port, address, "forward")
            with suppress(OSError):
                server = await connect.connect(address, port)
                break
        else:
            await self._reports.warn(f"nothing listens on port {port} of the host's loopback")
            raise ConnectionRefusedError
        await self._join(client, server)

    async def _publish(self, client: socket.socket) -> None:
        assert self._mint
        address, port = client.getsockname()
        await self._reports.allowed("localhost", port, address, "publish")
        with await self._mint.connect(port) as server:
            await self._join(server, client)

    async def _join(self, inside: socket.socket, outside: socket.socket) -> None:
        relay = Relay(inside, outside)
        try:
            await relay.run(streams.pump(inside, outside), self._ending)
        finally:
            await relay.close()


def _next(listener: socket.socket) -> socket.socket | None:
    try:
        return listener.accept()[0]
    except OSError:
        return None
