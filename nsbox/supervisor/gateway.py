"""The supervisor's side of the network gateway and of its resolver: two more processes."""

from __future__ import annotations

import _socket
import errno
import json
import select
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, Protocol

from nsbox.errors import PolicyError, SetupError, trying_to
from nsbox.protocol.channel import Channel, close_all
from nsbox.protocol.helper import Helper
from nsbox.supervisor import children
from nsbox.supervisor.loop import Scope
from nsbox.supervisor.rate_limit import Ledger
from nsbox.supervisor.setup_errors import step

_EVENTS = "NETWORK_ALLOWED", "NETWORK_DENIED", "DNS_QUERY"
_MORE_THAN_FIT = 4096  # reports in a channel
_FLUSH_EVERY, _RETRY, _CLOSE_DEADLINE = 10.0, 0.02, 60.0
_MOST_WARNINGS, _MOST_NAMES = 10, 1000
NO_LANDLOCK = (
    "this kernel has no Landlock, so the network gateway's resolver is not kept from the host's "
    "files; add landlock to the lsm= list on the kernel's command line"
)


class Sink(Protocol):
    """Where a sandbox's network events go."""

    def record(self, event: str, **details: Any) -> None: ...

    def violation(
        self, severity: str, description: str, hint: str, details: dict[str, Any]
    ) -> None: ...

    def warn(self, message: str) -> None: ...


class Gateways:
    """What all of a supervisor's sandboxes share."""

    def __init__(self) -> None:
        self._helper: Helper | None = None
        self._resolver: Helper | None = None

    def running(self, libraries: dict[str, str]) -> Helper:
        if self._helper and self._helper.channel.hung_up(0):
            self.close()
        if not self._helper:
            with step("start the network gateway"):
                self._helper = Helper("gateway", {})
                try:
                    self._start_resolver(self._helper, libraries)
                except OSError:
                    self.close()
                    raise
        return self._helper

    def _start_resolver(self, gateway: Helper, message: object) -> None:
        self._resolver = Helper("gateway.resolver", {})
        # Only the gateway keeps the channel, so that the resolver ends with it.
        with closing(self._resolver.channel) as channel, suppress(ConnectionError):
            gateway.channel.send(message, [channel.fileno()], wait=False)

    def replace_resolver(self, gateway: Helper) -> None:
        """One ends when the host replaces a file that it needs, such as resolv.conf."""
        if gateway is not self._helper:
            return
        failure = self._end_resolver()
        try:
            self._start_resolver(gateway, "resolver")
        except OSError as error:
            raise SetupError(f"cannot start the gateway's resolver: {error.strerror}") from None
        if failure:
            raise SetupError(f"the gateway's resolver died: {failure}")

    def _end_resolver(self) -> str | None:
        resolver, self._resolver = self._resolver, None
        return _end(resolver) if resolver else None

    def death_of(self, helper: Helper) -> SetupError:
        cause = helper.stderr_tail() if helper is self._helper else "it was killed"
        return SetupError(f"the network gateway died: {cause}")

    def close(self) -> None:
        """The supervisor is exiting."""
        if helper := self._helper:
            self._helper = None
            _end(helper)
        self._end_resolver()


def _end(helper: Helper) -> str | None:
    """Returns its last words, if it had exited with an error."""
    with closing(helper):
        return helper.stderr_tail() if (children.end(helper.pid) or 0) > 0 else None


class Link:
    """One sandbox's network. An error in a callback of `scope` ends the sandbox."""

    def __init__(self, gateways: Gateways, spec: Any, scope: Scope, sink: Sink) -> None:
        self.enforced: dict[str, Any] = {}  # for Result.enforced: what only init could find out
        self._gateways, self._spec, self._scope, self._sink = gateways, spec, scope, sink
        self._ledger = Ledger(sink.record)
        self._channel: Channel | None = None
        self._their_end: Channel | None = None
        self._when_ready: Callable[[], None] | None = None
        self._ending = False
        self._warned: set[str] = set()  # since the last command ended
        self._refused_names: set[str] = set()  # likewise
        if spec["mode"] != "host":  # it starts while init builds the root
            self._helper = gateways.running(spec["libraries"])

    def start(self, facts: list[str], fds: list[int], then: Callable[[], None]) -> None:
        """Take over what init's `network.prepare` returned. No command starts before `then`."""
        if self._spec["mode"] == "host":
            self._share_the_hosts("scoped" in facts)
            then()
            return
        try:
            for port in self._spec["publish"]:
                with trying_to(f"publish port {port} on the host"):
                    fds.append(_listen_on_host(port))
            roles = [*facts, *["publish"] * len(self._spec["publish"])]
            with step("reach the network gateway"):
                self._channel, self._their_end = Channel.pair()
                self._channel.send((self._spec, roles), fds)
        finally:
            close_all(fds)
        if self._spec["mode"] != "none":
            self.enforced["transparent"] = "redirect" if "redirect" in facts else "ports"
            if self._spec["mode"] == "bridge" and not self._spec["allow_ports"]:
                self._warn_of_fallback()
        self._when_ready = then
        self._scope.watch(self._channel.fileno(), self._on_report)
        self._hand_over()

    def _share_the_hosts(self, scoped: bool) -> None:
        self._sink.record("NETWORK_ALLOWED", host="*", port=None, address=None, via="host")
        self.enforced["abstract_sockets"] = "landlock" if scoped else None
        if not scoped:
            self._sink.warn(
                "the host's abstract sockets, such as X11's, are in reach; "
                "shutting them out needs the Landlock of Linux 6.12"
            )

    def _warn_of_fallback(self) -> None:
        if self.enforced["transparent"] == "ports":
            ports = ", ".join(map(str, self._spec["inside"]["ports"]))
            self._sink.warn(
                f"this kernel has no nftables NAT, so a client that ignores the proxy variables "
                f"reaches only the ports {ports}"
            )

    def _hand_over(self) -> None:
        assert self._their_end
        try:
            self._helper.channel.send("sandbox", [self._their_end.fileno()], wait=False)
        except BlockingIOError:
            self._scope.after("gateway", _RETRY, self._hand_over)
            return
        except OSError as error:
            if not isinstance(error, ConnectionError) and error.errno != errno.EBADF:
                raise SetupError(f"cannot reach the network gateway: {error.strerror}") from None
            raise self._gateways.death_of(self._helper) from None
        self._their_end.close()
        self._their_end = None

    def allow(self, hosts: list[str]) -> None:
        """Add to the allowlist of a running sandbox."""
        from nsbox.hosts.names import allowable

        if self._channel is None or self._spec["mode"] == "none":
            raise PolicyError("only a sandbox with the network proxy or bridge has an allowlist")
        try:
            patterns = [allowable(each) for each in hosts]
        except ValueError as error:
            raise PolicyError(f"allow_hosts: {error}") from None
        try:
            self._channel.send([*map(str, patterns)], wait=False)
        except OSError as error:
            raise SetupError(f"cannot reach the network gateway: {error.strerror}") from None
        known = self.enforced.get("allow_hosts", self._spec["allow_hosts"])
        self.enforced["allow_hosts"] = list(dict.fromkeys([*known, *map(str, patterns)]))
        if any(each.port and each.port not in self._spec["inside"]["ports"] for each in patterns):
            self._warn_of_fallback()

    def drain(self) -> None:
        """A command has ended: give the sink every event so far, without waiting."""
        for _ in range(_MORE_THAN_FIT if self._channel else 0):
            if not self._take_report():
                break
        self._ledger.flush()
        self._warned.clear()
        self._refused_names.clear()

    def _on_report(self) -> None:
        """One for each turn of the loop, so that a flood delays no deadline."""
        self._take_report()

    def _take_report(self) -> bool:
        assert self._channel
        poller = select.poll()
        poller.register(self._channel, select.POLLIN)
        if not poller.poll(0):
            return False
        try:
            with step("hear the network gateway"):
                fields, fds = self._channel.receive_report()
            close_all(fds)
            report = json.loads(fields[0])
        except EOFError:
            raise self._gateways.death_of(self._helper) from None
        if (kind := report["kind"]) in _EVENTS:
            if self._ledger.add(kind, report["details"]):
                self._scope.after("ledger", _FLUSH_EVERY, self._ledger.flush)
            if kind == "NETWORK_DENIED" and not self._ending:
                self._violation(report)
        elif kind == "warning":
            if report["message"] not in self._warned and len(self._warned) < _MOST_WARNINGS:
                self._warned.add(report["message"])
                self._sink.warn(report["message"])
        elif kind == "resolver":
            self._gateways.replace_resolver(self._helper)
        elif kind != "ready":
            raise SetupError(f"the network gateway failed: {report['message']}")
        elif then := self._when_ready:
            self._when_ready = None
            self._note_layers(report["layers"])
            then()
        return True

    def _note_layers(self, layers: list[str]) -> None:
        self.enforced["gateway"] = layers
        if "landlock" not in layers:
            self._sink.warn(NO_LANDLOCK)

    def _violation(self, report: dict[str, Any]) -> None:
        details = report["details"]
        if details["via"] == "dns":  # one look-up is two queries or more
            if details["host"] in self._refused_names:
                return
            if len(self._refused_names) < _MOST_NAMES:
                self._refused_names.add(details["host"])
        self._sink.violation("MEDIUM", report["description"], report["hint"], details)

    def close(self, then: Callable[[], None]) -> None:
        """Call `then` once no listener or connection is left. `scope` is closed before this."""
        if not (channel := self._channel):
            then()
            return
        self._ending, self._when_ready = True, None

        def finish() -> None:
            self._scope.unwatch(channel.fileno())
            for timer in "gateway", "ledger":
                self._scope.cancel(timer)
            channel.close()
            self._channel = None
            with suppress(SetupError):  # the next record meets the same trouble, and tells of it
                self._ledger.flush()
            then()

        def on_report() -> None:
            try:
                self._take_report()
            except (SetupError, OSError):  # the end of the channel, usually
                finish()

        if self._their_end:
            self._their_end.close()
        channel.finish()
        self._scope.watch(channel.fileno(), on_report)
        self._scope.after("gateway", _CLOSE_DEADLINE, finish)


def _listen_on_host(port: int) -> int:
    listener = _socket.socket()
    try:
        listener.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
        listener.bind(("127.0.0.1", port))
        listener.listen(1024)
    except OSError as error:
        listener.close()
        raise SetupError(f"cannot publish port {port} on the host: {error.strerror}") from None
    return listener.detach()
