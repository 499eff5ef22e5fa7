"""What a run returns."""

import base64
from typing import Any, AnyStr, Generic, Literal

import msgspec

Status = Literal["exited", "signaled", "timeout", "cpu_limit", "memory_limit"]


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
    violations: list[Any] = []
    changes: list[Any] = []
    apply_error: str | None = None

    def to_json(self) -> str:
        """The object that `nsbox exec --json` prints: one line of ASCII."""
        import json

        fields = msgspec.structs.asdict(self)
        for name in "stdout", "stderr":
            if isinstance(data := fields[name], bytes):
                try:
                    fields[name] = data.decode()
                except UnicodeDecodeError:
                    fields[name] = data.decode(errors="replace")
                    fields[f"{name}_base64"] = base64.b64encode(data).decode()
        # Not msgspec.json, which leaves the C1 controls that a terminal obeys unescaped.
        return json.dumps(msgspec.to_builtins(fields))
