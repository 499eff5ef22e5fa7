"""A sandbox's name server. It asks nobody: an allowed name gets an address that stands for it."""

from __future__ import annotations

import asyncio
import socket
from collections import OrderedDict
from contextlib import suppress
from ipaddress import IPv4Address

import dns.exception
import dns.message
import dns.opcode
import dns.rcode
import dns.rdataclass
import dns.rdatatype
import dns.rrset

from nsbox.gateway import streams
from nsbox.gateway.reports import Reports
from nsbox.gateway.rules import Denied, Rules
from nsbox.hosts import names
from nsbox.hosts.layout import FIRST_SYNTHETIC, LAST_SYNTHETIC

_FIRST, _LAST = int(IPv4Address(FIRST_SYNTHETIC)), int(IPv4Address(LAST_SYNTHETIC))
_REMEMBERED = 16384
_TTL = 60
_LONGEST_QUERY = 1232
_PATIENCE = 10.0


class Stub:
    def __init__(self, rules: Rules, reports: Reports) -> None:
        self._rules, self._reports = rules, reports
        self._addresses: OrderedDict[str, str] = OrderedDict()  # the least recently used first
        self._names: dict[str, str] = {}
        self._last = _LAST

    def name_at(self, address: str) -> str | None:
        if name := self._names.get(address):
            self._addresses.move_to_end(name)
        return name

    def _address_of(self, name: str) -> str:
        while name not in self._addresses:
            self._last = _FIRST if self._last == _LAST else self._last + 1
            if (address := str(IPv4Address(self._last))) not in self._names:
                self._addresses[name], self._names[address] = address, name
        self._addresses.move_to_end(name)
        if len(self._addresses) > _REMEMBERED:
            del self._names[self._addresses.popitem(last=False)[1]]
        return self._addresses[name]

    async def serve_datagrams(self, sock: socket.socket) -> None:
        while True:
            await streams.ready(sock)
            with suppress(OSError):
                query, peer = sock.recvfrom(_LONGEST_QUERY)
                if reply := await self.answer(query):
                    sock.sendto(reply, peer)

    async def serve_stream(self, sock: socket.socket) -> None:
        data = b""
        while True:
            async with asyncio.timeout(_PATIENCE):
                while len(data) < (end := 2 + int.from_bytes(data[:2])):
                    if end > 2 + _LONGEST_QUERY or not (more := await streams.receive(sock)):
                        return
                    data += more
                if not (reply := await self.answer(data[2:end])):
                    return
                await streams.send(sock, len(reply).to_bytes(2) + reply)
            data = data[end:]
            await asyncio.sleep(0)

    async def answer(self, wire: bytes) -> bytes | None:
        try:
            query = dns.message.from_wire(wire, question_only=True)
            reply = dns.message.make_response(query, recursion_available=True)
        except (dns.exception.DNSException, ValueError):
            return None
        if query.opcode() != dns.opcode.QUERY or len(query.question) != 1:
            reply.question = []
            reply.set_rcode(dns.rcode.NOTIMP)
            return reply.to_wire()
        (question,) = query.question
        wants_address = (question.rdclass, question.rdtype) == (dns.rdataclass.IN, dns.rdatatype.A)
        name = question.name.to_text(omit_final_dot=True).lower()  # which escapes odd bytes
        allowed = await self._allows(name)
        address = self._address_of(name) if allowed and wants_address else None
        await self._reports.query(name, dns.rdatatype.to_text(question.rdtype), address, allowed)
        if address:
            reply.answer.append(dns.rrset.from_text(question.name, _TTL, "IN", "A", address))
        reply.set_rcode(dns.rcode.NOERROR if allowed else dns.rcode.NXDOMAIN)
        return reply.to_wire()

    async def _allows(self, name: str) -> bool:
        try:
            # Servers look up their peers' addresses, which is no attempt to reach anything.
            if names.address(names.host(name)) or name.endswith((".in-addr.arpa", ".ip6.arpa")):
                return False
            self._rules.check(name, None)
            self._rules.count_name(name, None)
        except ValueError:
            return False
        except Denied as denial:
            await self._reports.denied(denial, "dns")
            return False
        return True
