"""What a run returns."""

import base64
import json
import os
from typing import Any, AnyStr, Generic, Literal

import msgspec

Status = Literal[
    "exited", "signaled", "timeout", "cpu_limit", "memory_limit", "disk_limit", "violation"
]


class Violation(msgspec.Struct, frozen=True, kw_only=True):
    """Something that the command tried and was refused."""

    type: str
    severity: str
    description: str
    timestamp: str
    details: dict[str, Any]
    hint: str


class Change(msgspec.Struct, frozen=True):
    """An entry of the workspace that the command "added", "modified" or "deleted"."""

    path: str
    kind: str
    applied: bool


class Commit(msgspec.Struct, frozen=True):
    """What became of a `Sandbox`'s changes. The fields are those of a `Result`."""

    changes: list[Change]
    apply_error: str | None
    warnings: list[str]


class Usage(msgspec.Struct, frozen=True, kw_only=True):
    """What the whole process tree used, in seconds and bytes. None if the kernel cannot tell."""

    wall_time: float
    cpu_time: float | None = None
    memory_peak: int | None = None
    io_read: int | None = None
    io_write: int | None = None


class Result(msgspec.Struct, Generic[AnyStr], frozen=True, kw_only=True):
    """How a run ended. docs/results.md describes each field."""

    id: str
    status: Status
    exit_code: int
    signal: int | None
    ok: bool
    reason: str | None
    warnings: list[str]
    stdout: AnyStr
    stderr: AnyStr
    truncated: bool
    usage: Usage
    enforced: dict[str, Any]
    violations: list[Violation]
    changes: list[Change]
    apply_error: str | None

    def to_json(self) -> str:
        """The object that `nsbox exec --json` prints: one line of ASCII."""
        fields = msgspec.structs.asdict(self)
        for name in "stdout", "stderr":
            if isinstance(fields[name], bytes):
                fields |= as_text(name, fields[name])
        fields["changes"] = [
            msgspec.structs.asdict(change) | as_text("path", os.fsencode(change.path))
            for change in self.changes
        ]
        # Not msgspec.json, which leaves the C1 controls that a terminal obeys unescaped.
        return json.dumps(msgspec.to_builtins(fields))


def as_text(name: str, data: bytes) -> dict[str, str]:
    """JSON has no bytes: give text, and an exact copy beside it if that loses anything."""
    try:
        return {name: data.decode()}
    except UnicodeDecodeError:
        exact = base64.b64encode(data).decode()
        return {name: data.decode(errors="replace"), f"{name}_base64": exact}
