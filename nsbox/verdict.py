"""Turning the supervisor's facts into a `Result` that says why the run ended."""

from __future__ import annotations

import os
import signal
from typing import TYPE_CHECKING, Any

from nsbox import text
from nsbox.result import Result, Status, Usage

if TYPE_CHECKING:
    from nsbox.plan import Prepared
    from nsbox.wire import Outcome

_ENDINGS: dict[str, tuple[Status, int, str]] = {
    "timeout": ("timeout", 124, "the command ran out of time"),
    "cpu_time": ("cpu_limit", 124, "the command used up its CPU time"),
    "memory": ("memory_limit", 137, "the command ran out of memory"),
}
_SURVIVED = {
    "pids": "the command was refused a new process or thread",
    "max_output": "the output was cut off",
    "open_files": "the command seems to have run out of open files",
}
# The kernel keeps no count of these refusals, so the command's own complaint is all there is.
_COMPLAINTS = {"open_files": (b"Too many open files", b"EMFILE")}


def spell(limit: str, value: float) -> str:
    if limit in ("timeout", "cpu_time"):
        return text.seconds(value)
    return text.size(int(value)) if limit in ("memory", "max_output") else f"{value:.10g}"


def _at_limit(what: str, limit: str, outcome: Outcome) -> str:
    value = outcome["enforced"][limit][0]
    if value is None:
        return f"{what}, under a limit outside nsbox"
    return f"{what} (limit {spell(limit, value)}); {text.flag(limit)} raises it"


def _ending(outcome: Outcome, number: int | None) -> tuple[Status, int, str | None]:
    if limit := outcome["ended_by"]:
        status, code, what = _ENDINGS[limit]
        return status, code, _at_limit(what, limit, outcome)
    if error := outcome["exec_error"]:
        return "exited", error[0], text.printable(error[1])
    if number is None:
        return "exited", os.WEXITSTATUS(outcome["wait_status"]), None
    return (
        "signaled",
        128 + number,
        f"the command died of signal {number} ({signal.strsignal(number)})",
    )


def _warnings(outcome: Outcome, failed: bool, last_words: bytes) -> list[str]:
    hit = list(outcome["hit"])
    if failed:
        hit += [name for name, signs in _COMPLAINTS.items() if any(s in last_words for s in signs)]
    found = [_at_limit(_SURVIVED[name], name, outcome) for name in hit]
    return found + [f"{path} is full; --tmpfs {path}:SIZE raises it" for path in outcome["full"]]


def judge(prepared: Prepared, outcome: Outcome, streamed: bytes = b"") -> Result[bytes]:
    """`streamed` is the end of the command's error output, if that was not captured."""
    wait_status = outcome["wait_status"]
    number = os.WTERMSIG(wait_status) if os.WIFSIGNALED(wait_status) else None
    status, code, reason = _ending(outcome, number)
    stderr = outcome["stderr"]
    if outcome["exec_error"]:
        stderr += f"nsbox: {reason}\n".encode()
    warnings = [*prepared.warnings, *filter(None, [outcome["fallback"]])]
    warnings += _warnings(outcome, code != 0, streamed or stderr[-4096:])
    limits = {name: {"value": value, "by": by} for name, (value, by) in outcome["enforced"].items()}
    figures: dict[str, Any] = outcome["usage"]
    return Result(
        id=prepared.plan["id"],
        status=status,
        exit_code=code,
        signal=number,
        ok=code == 0,
        reason=reason,
        warnings=[text.printable(warning) for warning in warnings],
        stdout=outcome["stdout"],
        stderr=stderr,
        truncated="max_output" in outcome["hit"],
        usage=Usage(**figures),
        enforced={**prepared.enforced, "limits": limits},
    )
