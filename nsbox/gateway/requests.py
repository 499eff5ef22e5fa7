"""Reading a client's HTTP requests, and writing them anew so that no server misreads them."""

from __future__ import annotations

import asyncio
import re
import socket
from collections.abc import Callable
from http import HTTPStatus

import h11

from nsbox.gateway import detect_protocol, streams
from nsbox.hosts import names

LONGEST_HEAD = 64 * 1024
HEAD_PATIENCE = 30.0
_URL = re.compile(rb"(https?)://(?:[^/?#\\]*@)?([^/?#]*)([^#]*)(?:#.*)?", re.IGNORECASE)
_EMPTY_PORT = re.compile(rb"\A([^:]*|\[.*\]):\Z")  # which stands for the default one
_FOR_A_PROXY = b"proxy-connection", b"proxy-authorization"
_HTTP_2 = b"h2", b"http/2"  # how its names begin
# h11 takes only ASCII in a target, while curl sends a query as it was typed. So h11 is shown a
# stand-in for each other byte, which is valid in no other part of the first line.
_AS_ASCII = bytes(range(128)) + b'"' * 128

Headers = list[tuple[bytes, bytes]]


class BadRequest(Exception):
    def __init__(self, why: str, status: int = 400) -> None:
        super().__init__(why)
        self.status = status


def answer(status: int, message: str) -> bytes:
    body = f"nsbox: {message}\n".encode()
    head = (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nContent-Type: text/plain\r\n"
        f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    )
    return head.encode() + body


def authority(text: bytes) -> tuple[str, int | None]:
    try:
        return names.split(_EMPTY_PORT.sub(rb"\1", text).decode())
    except ValueError:
        raise BadRequest("the request names a host that is not valid") from None


def _items(value: bytes) -> list[bytes]:
    return [item.strip() for item in value.split(b",") if item.strip()]


def _without_items(headers: Headers, name: bytes, is_dropped: Callable[[bytes], bool]) -> Headers:
    """Take items out of the list in a header, and the header too if none is left."""
    kept = []
    for key, value in headers:
        if key.lower() != name or not any(map(is_dropped, _items(value.lower()))):
            kept.append((key, value))
        elif rest := [item for item in _items(value) if not is_dropped(item.lower())]:
            kept.append((key, b", ".join(rest)))
    return kept


def _without(headers: Headers, *names: bytes) -> Headers:
    """`Connection` must not name a header that was dropped: a server may act on that alone."""
    kept = [each for each in headers if each[0].lower() not in names]
    return _without_items(kept, b"connection", names.__contains__)


class Request:
    """One request. `target` is the host and port in its first line, if there is one."""

    def __init__(self, head: h11.Request, raw_target: bytes | None = None) -> None:
        self.head, self.raw_target = head, raw_target or head.target
        self.headers = dict(head.headers)
        self._passed = head.headers.raw_items()
        self.upgrade = b",".join(v for name, v in head.headers if name == b"upgrade").lower()
        if any(name in self.upgrade for name in _HTTP_2):
            self._decline_http_2()
        if b"transfer-encoding" in self.headers and (
            b"content-length" in self.headers or head.http_version < b"1.1"
        ):
            raise BadRequest("the length of the request is ambiguous")
        self.host = authority(self.headers[b"host"])[0] if self.headers.get(b"host") else None
        if sum(name == b"host" for name, _ in head.headers) > 1:
            raise BadRequest("the request has more than one Host header")
        self.target: tuple[str, int] | None = None
        self.path, self.scheme = self.raw_target, b""
        if detect_protocol.VERSION.search(
            self.raw_target
        ):  # a lax server would end the target there
            raise BadRequest("the request's target is ambiguous")
        if head.method == b"CONNECT":
            if not self.raw_target.isascii():
                raise BadRequest("the host of a CONNECT must be ASCII")
            host, port = authority(self.raw_target)
            if port is None:
                raise BadRequest("CONNECT needs a host and a port")
            self.target = host, port
        elif url := _URL.fullmatch(self.raw_target):
            if not self.raw_target[: url.start(3)].isascii():
                raise BadRequest("the host and the user in the request's URL must be ASCII")
            host, port = authority(url[2])
            self.scheme = url[1].lower()
            self.target = host, port or (80 if self.scheme == b"http" else 443)
            self.path = url[3] if url[3].startswith(b"/") else b"/" + url[3]
            if head.method == b"OPTIONS" and not url[3]:  # it asks about the whole server
                self.path = b"*"
        elif not (head.target.startswith(b"/") or head.target == b"*"):
            raise BadRequest("the request's target is not an HTTP URL")

    def decline_upgrade(self) -> None:
        """It is only an offer, so client and server go on in HTTP/1."""
        self.upgrade = b""
        self._passed = _without(self._passed, b"upgrade", b"http2-settings")

    def _decline_http_2(self) -> None:
        """It would hide the hosts of later requests. Other offers beside it still stand."""
        others = _without_items(
            self._passed, b"upgrade", lambda offer: any(name in offer for name in _HTTP_2)
        )
        self._passed = _without(others, b"http2-settings")
        self.upgrade = b",".join(v for name, v in others if name.lower() == b"upgrade").lower()
        if not self.upgrade:
            self.decline_upgrade()

    def written(self, target: bytes, extra: Headers | None = None) -> bytes:
        """With `extra`, it is passed on as by a proxy."""
        headers = self._passed
        if extra is not None:
            headers = _without(headers, *_FOR_A_PROXY) + extra
            if self.target and b"host" not in self.headers:
                headers.append((b"Host", names.join(*self.target).encode()))
        line = b"%s %s HTTP/%s\r\n" % (self.head.method, target, self.head.http_version)
        return line + b"".join(b"%s: %s\r\n" % header for header in headers) + b"\r\n"


class Reader:
    """A client's bytes. `pending` has those that were received but not yet used."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock, self.pending = sock, b""
        self._parser = h11.Connection(h11.SERVER)
        self._first_line = b""

    async def more(self) -> bool:
        """False at the end of the stream."""
        if len(self.pending) > LONGEST_HEAD:
            raise BadRequest("the request's head is too large", 431)
        data = await streams.receive(self.sock)
        self.pending += data
        return bool(data)

    async def another(self) -> bool:
        """Wait for the start of a request, however long the answer to the last one takes."""
        while not self.pending.lstrip(b"\r\n"):  # some clients end a body with a spare line
            if not await self.more():
                return False
        return True

    async def request(self) -> Request:
        # A parser for each request, since answers pass by unread and one would wait for them.
        self._parser = h11.Connection(h11.SERVER, LONGEST_HEAD)
        data, self.pending = self.pending.lstrip(b"\r\n"), b""
        self._first_line = b""
        if data:
            self._feed(data)
        try:
            async with asyncio.timeout(HEAD_PATIENCE):
                head = await self._event()
        except TimeoutError:
            if not self._parser.trailing_data[0]:  # a connection opened just in case
                raise
            raise BadRequest("the request took too long", 408) from None
        assert isinstance(head, h11.Request)
        self.pending = self._parser.trailing_data[0]
        return Request(head, self._first_line.split(b" ")[1])

    async def pass_body(self, request: Request, server: socket.socket) -> None:
        chunked = b"transfer-encoding" in request.headers
        while isinstance(event := await self._event(), h11.Data):
            data = bytes(event.data)
            await streams.send(server, b"%x\r\n%s\r\n" % (len(data), data) if chunked else data)
            await asyncio.sleep(0)
        assert isinstance(event, h11.EndOfMessage)
        if chunked:
            trailers = b"".join(
                b"%s: %s\r\n" % each for each in event.headers if each[0] != b"host"
            )
            await streams.send(server, b"0\r\n%s\r\n" % trailers)
        self.pending = self._parser.trailing_data[0]

    def _feed(self, data: bytes) -> None:
        if not self._first_line.endswith(b"\n"):
            line, end, rest = data.partition(b"\n")
            self._first_line += line + end
            data = line.translate(_AS_ASCII) + end + rest
        self._parser.receive_data(data)

    async def _event(self) -> object:
        try:
            while (event := self._parser.next_event()) is h11.NEED_DATA:
                if not (data := await streams.receive(self.sock)):
                    raise ConnectionAbortedError  # a client may give up, which is no violation
                self._feed(data)
        except h11.RemoteProtocolError as error:
            too_large = error.error_status_hint == 431
            why = "the request's head is too large" if too_large else "the request is not valid"
            raise BadRequest(why, error.error_status_hint) from None
        return event
