"""Judging names, ports and addresses. Each check returns nothing, or raises Denied."""

from __future__ import annotations

import shlex
import time
from collections.abc import Callable, Iterable, Mapping
from ipaddress import ip_network
from typing import Any

from nsbox.hosts import addresses, names
from nsbox.hosts.layout import DEFAULT_PORTS
from nsbox.hosts.names import Address

LONGEST_UNLISTED_NAME = 128
_QUOTA_PERIOD = 3600.0
NO_SETTING = "no setting allows it"


class Denied(Exception):
    """`reason` is a word for programs. `why` and `hint` are for people."""

    def __init__(
        self,
        reason: str,
        why: str,
        hint: str,
        host: str | None,
        port: int | None,
        address: str | None = None,
    ) -> None:
        super().__init__(f"{why}; {hint}")
        self.reason, self.why, self.hint = reason, why, hint
        self.host, self.port, self.address = host, port, address


class Rules:
    def __init__(
        self,
        spec: Mapping[str, Any],
        is_own: Callable[[Address], bool],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._bridge = spec["mode"] == "bridge"
        self._allowed = [*map(names.pattern, spec["allow_hosts"])]
        self._denied = [*map(names.pattern, spec["deny_hosts"])]
        self._ports = spec["allow_ports"] or DEFAULT_PORTS
        self._any_port = self._bridge and not spec["allow_ports"]
        self._denied_ports = spec["deny_ports"]
        self._opened = [*map(ip_network, spec["allow_private"])]
        self._closed = [*map(ip_network, spec["deny_ranges"])]
        self._most_names: int | None = spec["max_dns_queries"]
        self._names: dict[str, float] = {}  # when each began to count, oldest first
        self._is_own, self._clock = is_own, clock

    def allow(self, patterns: Iterable[str]) -> None:
        self._allowed += map(names.pattern, patterns)

    def lists(self, host: str) -> bool:
        """Whether the allowlist has this very name."""
        return any(each.host == host for each in self._allowed)

    def check(self, host: str, port: int | None) -> None:
        """Whether a host may be reached on that port or, without one, be looked up."""

        def denied(reason: str, why: str, hint: str) -> Denied:
            return Denied(reason, why, hint, host, port)

        if names.is_loopback(host):
            hint = f"--forward {port or 'PORT'} brings in a port of the host's loopback"
            raise denied("address", "it is a loopback host", hint)
        self._check_deny_hosts(host, host, port)
        if port in self._denied_ports:
            raise denied("denied", "the port is in deny_ports", f"take out --deny-port {port}")
        covering = [each for each in self._allowed if each.covers(host)]
        exact = [each for each in covering if each.host == host]
        entry = names.join(host, None if port in self._ports else port)
        flag = f"--allow-host {shlex.quote(entry)}"
        if names.is_internal(host):
            if not (exact and self._opened):
                hint = f"{flag} with --allow-private CIDR allows it"
                raise denied("internal", "it is an internal name", hint)
            covering = exact
        on_port = port is None or any(
            port == each.port or (each.port is None and port in self._ports) for each in covering
        )
        if not (covering or self._bridge):
            if literal := names.address(host):  # then the flag alone might not be enough
                self.check_address(host, port, literal, f"{flag} with ")
            raise denied("host", "it is not on the allowlist", f"{flag} allows it")
        if not (on_port or self._any_port or (self._bridge and port in self._ports)):
            raise denied("port", "the port is not allowed", f"{flag} allows it")
        if not exact and len(host) > LONGEST_UNLISTED_NAME:
            why = f"the name is longer than {LONGEST_UNLISTED_NAME} characters"
            raise denied("host", why, f"{flag} allows it")

    def count_name(self, host: str, port: int | None) -> None:
        """Only a new name carries new data to a name server, so a repeat is free."""
        if self._most_names is None:
            return
        now = self._clock()
        while self._names and now - next(iter(self._names.values())) >= _QUOTA_PERIOD:
            del self._names[next(iter(self._names))]
        if host not in self._names and len(self._names) >= self._most_names:
            why = f"{self._most_names} other names were looked up within an hour"
            raise Denied("max_dns_queries", why, "--max-dns-queries raises the limit", host, port)
        self._names.setdefault(host, now)

    def check_address(self, host: str, port: int | None, address: Address, also: str = "") -> None:
        """Whether an address of an allowed host may be dialled."""
        for each in *addresses.wrapped(address), address:
            facts = host, port, str(address)
            self._check_deny_hosts(str(each), *facts)
            for block in self._closed:
                if each in block:
                    why = f"{each} is in deny_ranges"
                    raise Denied("denied", why, f"take out --deny-range {block}", *facts)
            kind = addresses.kind(each)
            if kind not in (*addresses.NEVER, addresses.LOOPBACK) and self._is_own(each):
                kind = addresses.OWN
            if kind and not any(_opens(block, each, kind) for block in self._opened):
                hint = f"{also}--allow-private {ip_network(each)} allows it"
                hint = NO_SETTING if kind in addresses.NEVER else hint
                raise Denied("address", f"{each} is {kind} address", hint, *facts)

    def _check_deny_hosts(
        self, subject: str, host: str, port: int | None, address: str | None = None
    ) -> None:
        for each in self._denied:
            if each.covers(subject) and each.port in (None, port):
                hint = f"take out --deny-host {shlex.quote(str(each))}"
                raise Denied("denied", f"{subject} is in deny_hosts", hint, host, port, address)


def _opens(block: addresses.Range, address: Address, kind: str) -> bool:
    """A range that was meant for a mirror must not open the host's own services in passing."""
    if address not in block or kind in addresses.NEVER:
        return False
    # A range's own `is_loopback` and `num_addresses` take a lock on Python 3.11, which a forked
    # child may inherit in the locked state.
    if kind == addresses.LOOPBACK:
        return block.network_address.is_loopback
    return kind != addresses.OWN or block.prefixlen == block.max_prefixlen
