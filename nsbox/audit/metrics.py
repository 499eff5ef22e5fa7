"""Totals over the audit log, as JSON or in Prometheus's text format."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from nsbox.audit import log, reading
from nsbox.audit.log import Record
from nsbox.system import state

_LIFETIMES = 0.1, 1, 10, 60, 600, 3600
# name: (type, label names, help)
_METRICS = {
    "sandboxes_created_total": ("counter", (), "Sandboxes created."),
    "sandboxes_ended_total": ("counter", ("status",), "Commands that ended."),
    "sandbox_lifetime_seconds": ("histogram", (), "From creation to destruction."),
    "violations_total": ("counter", ("type", "severity"), "Violations."),
    "escape_attempts_total": ("counter", (), "Sandboxes ended by the response."),
    "syscalls_blocked_total": ("counter", ("syscall",), "System calls refused."),
    "connections_total": ("counter", ("verdict",), "Connections that the gateway judged."),
    "dns_queries_total": ("counter", (), "Queries to a sandbox's name server."),
    "limits_exceeded_total": ("counter", ("limit",), "Limits that a command ran into."),
    "cpu_seconds_total": ("counter", (), "CPU time used."),
    "memory_peak_bytes": ("summary", (), "Peak memory of each command."),
    "io_read_bytes_total": ("counter", (), "Bytes read from disks."),
    "io_write_bytes_total": ("counter", (), "Bytes written to disks."),
}
_USAGE = {
    "cpu_time": "cpu_seconds_total",
    "io_read": "io_read_bytes_total",
    "io_write": "io_write_bytes_total",
    "memory_peak": "memory_peak_bytes_sum",
}
_NETWORK = {
    "NETWORK_ALLOWED": "connections_total allowed",
    "NETWORK_DENIED": "connections_total denied",
    "DNS_QUERY": "dns_queries_total",
}

Totals = Counter[str]  # by the series' name and label values, joined by spaces


def _samples(record: Record) -> Iterator[tuple[str, Any]]:
    event, details = record["event"], record["details"]
    if event == "SANDBOX_CREATED":
        yield "sandboxes_created_total", 1
    elif event == "ESCAPE_ATTEMPT":
        yield "escape_attempts_total", 1
    elif event == "RESOURCE_LIMIT_EXCEEDED":
        yield f"limits_exceeded_total {details['limit']}", 1
    elif event in _NETWORK:
        yield _NETWORK[event], details.get("count", 1) if details.get("via") != "dns" else 0
    elif event == "POLICY_VIOLATION" and "syscall" not in details and details["type"] != "NETWORK":
        yield f"violations_total {details['type']} {details['severity']}", 1
    elif event == "SANDBOX_EXITED":
        yield f"sandboxes_ended_total {details['status']}", 1
        for figure, name in _USAGE.items():
            yield name, details["usage"].get(figure) or 0
        yield "memory_peak_bytes_count", int(details["usage"].get("memory_peak") is not None)
        for each in details["blocked"]:
            yield f"violations_total {each['type']} {each['severity']}", each["count"]
            if each["syscall"] != "gateway":
                yield f"syscalls_blocked_total {each['syscall']}", each["count"]
    elif event == "SANDBOX_DESTROYED" and "lifetime" in details:
        yield "sandbox_lifetime_seconds_count", 1
        yield "sandbox_lifetime_seconds_sum", details["lifetime"]
        for bound in _LIFETIMES:
            yield f"sandbox_lifetime_seconds_bucket {bound}", int(details["lifetime"] <= bound)


def collect(folder: str) -> Totals:
    """The totals of rotated logs are kept, so they are read once and survive their deletion."""
    path, saved = os.path.join(folder, "metrics.json"), {"through": "", "totals": {}}
    kept: dict[str, Any] = state.load(path) if os.path.exists(path) else saved
    totals: Totals = Counter(kept["totals"])
    settled, through = Counter(totals), kept["through"]
    final = True
    for file, _, record in reading.lines(folder, after=through):
        final &= file != log.CURRENT
        through = file if final else through
        with suppress(KeyError, TypeError, AttributeError):  # `audit verify` finds such a record
            for series, amount in _samples(record) if record else ():
                if not 0 <= amount < 2**63:  # nor is NaN
                    continue
                totals[series] += amount
                if final:
                    settled[series] += amount
    if through != kept["through"]:
        state.save(path, {"through": through, "totals": settled})
    return totals


def _series(totals: Totals, name: str) -> Iterator[tuple[str, dict[str, str], float]]:
    kind, labels, _ = _METRICS[name]
    if kind == "histogram":
        for bound in _LIFETIMES:
            yield f"{name}_bucket", {"le": str(bound)}, totals[f"{name}_bucket {bound}"]
        yield f"{name}_bucket", {"le": "+Inf"}, totals[f"{name}_count"]
    if kind != "counter":
        yield from ((name + part, {}, totals[name + part]) for part in ("_sum", "_count"))
    elif not labels:
        yield name, {}, totals[name]
    for key in sorted(totals) if labels else ():
        if key.startswith(f"{name} "):
            yield name, dict(zip(labels, key.split()[1:], strict=False)), totals[key]


def as_json(totals: Totals) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name in _METRICS:
        found |= {name: []} if _METRICS[name][1] else {}
        for series, labels, value in _series(totals, name):
            if labels:
                found.setdefault(series, []).append({**labels, "value": value})
            else:
                found[series] = value
    return found


def as_prometheus(totals: Totals) -> str:
    text = []
    for name, (kind, _, about) in _METRICS.items():
        text += [f"# HELP nsbox_{name} {about}", f"# TYPE nsbox_{name} {kind}"]
        for series, labels, value in _series(totals, name):
            pairs = ",".join(f"{k}={json.dumps(ascii(v)[1:-1])}" for k, v in labels.items())
            text.append(f"nsbox_{series}{f'{{{pairs}}}' if pairs else ''} {value}")
    return "\n".join(text)
