"""Gathering a preset: the configured sources, and the hosts that they send clients on to."""

from __future__ import annotations

import asyncio
import base64
import http.client
import os
import re
import socket
import ssl
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any
from urllib.parse import unquote_to_bytes, urljoin, urlsplit

from nsbox.gateway import connect
from nsbox.gateway.rules import Denied, Rules
from nsbox.hosts import names
from nsbox.plan.presets.additions import FOLDER, Found

_PATIENCE = 15.0
_MOST_REDIRECTS = 5
_LARGEST = 1 << 20
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[\w+/=\s]+-----END CERTIFICATE-----")


def is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def without_credentials(text: str) -> str:
    """Each URL in it loses its user, password and query."""
    return re.sub(r"(://[^\s?]*)(?:\?\S*)?", r"\1", re.sub(r"://[^/\s]*@", "://", text))


def _place(url: str) -> tuple[str, int]:
    try:
        host, port = names.split(urlsplit(url).netloc.rpartition("@")[2])
    except ValueError:  # whose message might quote a part of a password
        raise ValueError("a source's URL has no valid host; mend that") from None
    return host, port or (443 if url.lower().startswith("https") else 80)


def _read(path: str) -> bytes:
    """Read a file, or all the files of a folder."""
    if os.path.isdir(path := os.path.join("/", os.path.expanduser(path))):
        return b"".join(_read(each.path) for each in os.scandir(path) if each.is_file())
    with open(path, "rb") as file:
        return file.read()


def _certificates(content: bytes) -> bytes:
    return b"".join(each + b"\n" for each in dict.fromkeys(_CERTIFICATE.findall(content)))


class Survey:
    def __init__(self, name: str, spec: Mapping[str, Any], own_root: bool) -> None:
        self.found, self.own_root, self.incomplete = Found(), own_root, False
        self._name = name
        self._rules = Rules({**spec, "max_dns_queries": None}, connect.is_own)
        self._dialler = connect.Dialler(spec, self._rules)
        self._tls = ssl.create_default_context()

    def file(self, name: str, content: bytes) -> str:
        self.found.files[path := f"{FOLDER}/{self._name}/{name}"] = content
        return path

    def authorities(self, *paths: str | None, text: str = "") -> str | None:
        """Show the first of these files, but only its certificates: a key may be beside them."""
        system = ssl.get_default_verify_paths().openssl_cafile
        # An image has authorities of its own, without those that the host has added.
        fallback = system if self.own_root and os.path.exists(system) else None
        path = next(filter(None, [*paths, os.environ.get("SSL_CERT_FILE"), fallback]), None)
        if not (path or text):
            return None
        content = text.encode() if text or not path else _read(path)
        if not (bundle := _certificates(content)):
            raise ValueError(f"{path or 'the configured CA'} holds no certificate; mend that")
        self._tls.load_verify_locations(cadata=bundle.decode())
        return self.file("ca.pem", bundle)

    def default_authorities(self, also: str | None) -> str | None:
        """Show a file for `SSL_CERT_FILE`, if the user has set that or `also` names a shown file.

        Every program reads it in place of the system's authorities, so `also` only adds to those.
        """
        named = [os.environ.get("SSL_CERT_FILE"), *os.environ.get("SSL_CERT_DIR", "").split(":")]
        if not (also or any(named)):
            return None
        named[0] = named[0] or ssl.get_default_verify_paths().openssl_cafile
        content = self.found.files[also] if also else b""
        for path in filter(None, named):
            with suppress(OSError):  # as OpenSSL does
                content += _read(path)
        bundle = _certificates(content)
        return self.file("all-ca.pem", bundle) if bundle else None

    def warn(self, message: str) -> None:
        self.found.warnings.append(f"@{self._name}: {message}")

    def source(self, url: str) -> str:
        """Allow a configured source. Returns its URL as the sandbox may know it."""
        host, port = _place(url)
        if host in ("localhost", "127.0.0.1", "::1"):
            self.found.forward.append(port)
        else:
            self._allow(host, port)
        if (bare := without_credentials(url)) != url:
            self.warn(f"the credentials for {host} are left out")
        return bare

    def _allow(self, host: str, port: int) -> None:
        self.found.hosts.append(entry := str(names.allowable(names.join(host, port))))
        self._rules.allow([entry])

    @contextmanager
    def learning(self, url: str) -> Iterator[None]:
        """A source that cannot be read now is still allowed."""
        try:
            yield
        except (OSError, ValueError, http.client.HTTPException, Denied, connect.Unreachable) as e:
            self.incomplete = True
            why = without_credentials(str(e))[:300]
            self.warn(f"cannot ask {_place(url)[0]} where its files are: {why}")

    def visit(self, url: str, read: bool = True) -> tuple[str, str]:
        """Allow each host on the way to `url`. Returns the last URL and its text, if it has any."""
        for _ in range(_MOST_REDIRECTS):
            if not is_http(url):
                break
            host, port = _place(url)
            if not (names.is_loopback(host) and port in self.found.forward):
                self._allow(host, port)
            with closing(self._get(url, host, port)) as connection:
                with connection.getresponse() as answer:
                    if not (answer.status // 100 == 3 and (location := answer.headers["Location"])):
                        body = answer.read(_LARGEST) if read and answer.status == 200 else b""
                        return url, body.decode(errors="replace")
                url = urljoin(url, location)  # which keeps credentials only on the same host
        return url, ""

    def _get(self, url: str, host: str, port: int) -> http.client.HTTPConnection:
        parts = urlsplit(url)
        secure, headers = parts.scheme == "https", {"Host": parts.netloc.rpartition("@")[2]}
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        if parts.username is not None:
            secret = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
            headers["Authorization"] = f"Basic {base64.b64encode(secret).decode()}"
        connection = http.client.HTTPConnection(host, port)
        if names.is_loopback(host):
            connection.sock = socket.create_connection((host, port), _PATIENCE)
        else:  # by the gateway's own rules, as an index could point anywhere
            dialled = self._dialler.dial(host, port, lambda _: asyncio.sleep(0), tunnel=secure)
            connection.sock, authority = asyncio.run(asyncio.wait_for(dialled, _PATIENCE))
            if self._dialler.upstream and not secure:
                target = f"http://{authority}{target}"
                headers |= {k.decode(): v.decode() for k, v in self._dialler.upstream_headers}
        try:
            connection.sock.settimeout(_PATIENCE)
            if secure:
                connection.sock = self._tls.wrap_socket(connection.sock, server_hostname=host)
            connection.request("GET", target, headers={"User-Agent": "nsbox", **headers})
        except BaseException:
            connection.close()
            raise
        return connection
