"""The way out: match the name, resolve it once, check each address, and dial a checked one."""

from __future__ import annotations

import asyncio
import base64
import os
import socket
from collections.abc import Awaitable, Callable, Mapping
from ipaddress import ip_address
from typing import Any, NamedTuple

import h11

from nsbox.gateway import streams
from nsbox.gateway.dns_client import NameServers
from nsbox.gateway.resolver import libc
from nsbox.gateway.rules import Denied, Rules
from nsbox.hosts import names
from nsbox.hosts.names import Address
from nsbox.system.linux import netlink

_MOST_ADDRESSES = 8
_LOOKUPS_AT_ONCE = 8  # for one sandbox, as all of them share the resolver
_PATIENCE, _PATIENCE_WITH_ANOTHER = 30.0, 4.0
_LONGEST_ANSWER = 16 * 1024

Announce = Callable[[str | None], Awaitable[None]]  # hears each address before it is dialled
AskTheHost = Callable[[str, bool], Awaitable[list[str]]]  # a name, and whether search domains apply


class Unreachable(Exception):
    """An allowed host cannot be reached."""


class Dialled(NamedTuple):
    sock: socket.socket
    authority: str  # what an upstream proxy is told to reach


def is_own(address: Address) -> bool:
    return netlink.is_local(address.packed)


async def _ask_here(host: str, may_search: bool) -> list[str]:
    """For a preset, in the caller, which has no resolver."""
    return await asyncio.to_thread(libc.addresses, host, may_search)


def cause(error: OSError) -> str:
    return os.strerror(error.errno) if error.errno else "it timed out"


async def connect(address: str, port: int, patience: float = _PATIENCE) -> socket.socket:
    sock = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    return await connect_with(sock, address, port, patience)


async def connect_with(
    sock: socket.socket, address: str, port: int, patience: float = _PATIENCE
) -> socket.socket:
    try:
        async with asyncio.timeout(patience):
            await asyncio.get_running_loop().sock_connect(streams.prepare(sock), (address, port))
    except BaseException:
        sock.close()
        raise
    return sock


class Dialler:
    def __init__(
        self, spec: Mapping[str, Any], rules: Rules, ask_the_host: AskTheHost = _ask_here
    ) -> None:
        self._rules, self._ask_the_host = rules, ask_the_host
        self._lookups = asyncio.Semaphore(_LOOKUPS_AT_ONCE)
        self._by_name: bool = spec["upstream_by_name"]
        self.upstream: tuple[str, int] | None = None
        self.upstream_headers: list[tuple[bytes, bytes]] = []
        if spec["upstream_proxy"]:
            host, port, credentials = spec["upstream_proxy"]
            self.upstream = host, port
            if credentials:
                token = b"Basic " + base64.b64encode(credentials)
                self.upstream_headers.append((b"Proxy-Authorization", token))
        self._servers = NameServers(spec["dns_servers"]) if spec["dns_servers"] else None

    async def dial(self, host: str, port: int, announce: Announce, tunnel: bool = True) -> Dialled:
        """Without `tunnel`, an upstream proxy is left waiting for an HTTP request."""
        checked = await self._checked(host, port)
        targets = [host] if self._by_name else checked
        for number, target in enumerate(targets, 1):
            await announce(None if self._by_name else target)
            authority = names.join(target, port)
            patience = _PATIENCE if number == len(targets) else _PATIENCE_WITH_ANOTHER
            try:
                if self.upstream:
                    return Dialled(await self._through_upstream(authority, tunnel), authority)
                return Dialled(await connect(target, port, patience), authority)
            except OSError as error:
                failure = Unreachable(cause(error))
            except Unreachable as error:
                failure = error
        raise failure

    async def _checked(self, host: str, port: int) -> list[str]:
        self._rules.check(host, port)
        if not names.address(host):
            self._rules.count_name(host, port)
        try:
            found = await self._resolve(host)
        except Unreachable:
            if self._by_name:  # on such networks, only the proxy can look up outside names
                return []
            raise
        passed, denials = [], []
        for address in found:
            try:
                self._rules.check_address(host, port, address)
                passed.append(str(address))
            except Denied as denial:
                denials.append(denial)
        if denials and (self._by_name or not passed):  # a proxy could pick any of them
            raise denials[0]
        return passed[:_MOST_ADDRESSES]

    async def _resolve(self, host: str) -> list[Address]:
        if literal := names.address(host):
            return [literal]
        async with self._lookups:
            try:
                found = await self._look_up(host)
            except OSError:
                found = []
        if not found:
            raise Unreachable(f"no address was found for {host}")
        # IPv4 first: where it is missing it fails at once, while a broken IPv6 tends to hang.
        parsed = (ip_address(names.host(each.partition("%")[0])) for each in found)
        return sorted(dict.fromkeys(parsed), key=lambda address: address.version)

    async def _look_up(self, host: str) -> list[str]:
        if self._servers and not names.is_loopback(host):
            return await self._servers.addresses(host)
        # With a search domain, a name of the command's choice could stand for a denied one.
        is_the_users = self._rules.lists(host) or bool(self.upstream and self.upstream[0] == host)
        return await self._ask_the_host(host, is_the_users)

    async def _through_upstream(self, authority: str, tunnel: bool) -> socket.socket:
        sock = await self._reach_upstream()
        try:
            if tunnel:
                async with asyncio.timeout(_PATIENCE):
                    await self._open_tunnel(sock, authority)
        except BaseException:
            sock.close()
            raise
        return sock

    async def _reach_upstream(self) -> socket.socket:
        """The policy named it, and so it may well be private."""
        assert self.upstream
        host, port = self.upstream
        for address in await self._resolve(host):
            try:
                return await connect(str(address), port)
            except OSError as error:
                failure = cause(error)
        raise Unreachable(f"the upstream proxy {names.join(host, port)}: {failure}")

    async def _open_tunnel(self, sock: socket.socket, authority: str) -> None:
        http = h11.Connection(h11.CLIENT, _LONGEST_ANSWER)
        headers = [(b"Host", authority.encode()), *self.upstream_headers]
        request = h11.Request(method="CONNECT", target=authority, headers=headers)
        await streams.send(sock, http.send(request) + http.send(h11.EndOfMessage()))
        try:
            while not isinstance(answer := http.next_event(), h11.Response):
                if answer is h11.NEED_DATA:
                    await streams.ready(sock)
                    # No further than a line's end: a server's greeting may follow the answer.
                    waiting = sock.recv(_LONGEST_ANSWER, socket.MSG_PEEK)
                    http.receive_data(sock.recv(waiting.find(b"\n") + 1 or len(waiting)))
                elif not isinstance(answer, h11.InformationalResponse):
                    raise Unreachable("the upstream proxy hung up")
        except h11.ProtocolError:
            raise Unreachable("the upstream proxy's answer is not HTTP") from None
        if not 200 <= answer.status_code < 300:
            raise Unreachable(f"the upstream proxy answered {answer.status_code}")
