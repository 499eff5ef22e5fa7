"""What the gateway tells the supervisor, as JSON, since it has read a sandbox's bytes.

Each call returns once the report is in the channel. So it is there before the client has an answer,
and a sandbox that outruns the audit log is slowed down.
"""

from __future__ import annotations

import asyncio
import json
import socket

from nsbox.gateway import streams
from nsbox.gateway.rules import Denied
from nsbox.hosts import names


class Reports:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._turn = asyncio.Lock()

    async def send(self, kind: str, **fields: object) -> None:
        packet = json.dumps({"kind": kind, **fields}).encode()
        async with self._turn:
            while True:
                try:
                    self._channel.send(packet, socket.MSG_DONTWAIT)
                    return
                except BlockingIOError:
                    await streams.ready(self._channel, writing=True)

    async def allowed(self, host: str, port: int, address: str | None, via: str) -> None:
        details = {"host": host, "port": port, "address": address, "via": via}
        await self.send("NETWORK_ALLOWED", details=details)

    async def denied(self, denial: Denied, via: str) -> None:
        details = {"host": denial.host, "port": denial.port, "address": denial.address}
        details |= {"via": via, "reason": denial.reason}
        whither = f" to {names.join(denial.host, denial.port)}" if denial.host else ""
        what = f"the look-up of {denial.host}" if via == "dns" else f"a connection{whither}"
        description = f"{what} was refused, as {denial.why}"
        await self.send(
            "NETWORK_DENIED", details=details, description=description, hint=denial.hint
        )

    async def query(self, name: str, kind: str, address: str | None, allowed: bool) -> None:
        details = {"host": name, "type": kind, "address": address, "allowed": allowed}
        await self.send("DNS_QUERY", details=details)

    async def warn(self, message: str) -> None:
        await self.send("warning", message=message)
