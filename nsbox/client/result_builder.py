"""Turning the supervisor's facts into a `Result` that says why the run ended."""

from __future__ import annotations

import codecs
import io
import os
import signal
from typing import TYPE_CHECKING, Any

import msgspec

from nsbox import text
from nsbox.client import hints, toolchain_hints
from nsbox.plan import base_root, network
from nsbox.policy.model import SETTINGS
from nsbox.protocol import endings, spool
from nsbox.result import Result, Usage, Violation

if TYPE_CHECKING:
    from nsbox.plan import Prepared
    from nsbox.protocol.messages import Outcome
    from nsbox.workspace.apply_result import ApplyResult

_AT_A_LIMIT = {
    "timeout": "the command ran out of time",
    "cpu_time": "the command used up its CPU time",
    "memory": "the command ran out of memory",
    "max_total_size": "the command wrote too much",
    "max_inodes": "the command made too many files",
    "max_file_size": "the command tried to write too large a file",
    "pids": "the command was refused a new process or thread",
    "max_output": "the output was cut off",
    "open_files": "the command seems to have run out of open files",
}
_OTHER_ENDINGS = {
    "lifetime": "the sandbox reached the end of its lifetime",
    "disk_space": "the disk that holds the workspace's changes is nearly full; "
    "NSBOX_STATE_DIR moves a stage or a kept home to another",
    "host_tasks": "the command's processes took more of the host's threads than gVisor may have; "
    "--pids raises that",
    "path_length": "the command made a path longer than the kernel can open",
}
# The kernel keeps no count of these refusals, so the command's own complaint is all there is.
_COMPLAINTS = {
    "open_files": (b"Too many open files", b"EMFILE"),
    "max_file_size": (b"File too large", b"File size limit exceeded"),
}


def _at_limit(limit: str, outcome: Outcome) -> str:
    if (value := outcome["enforced"][limit][0]) is None:
        return f"{_AT_A_LIMIT[limit]}, under a limit outside nsbox"
    setting = SETTINGS[limit]
    return f"{_AT_A_LIMIT[limit]} (limit {setting.kind.spell(value)}); {setting.flag} raises it"


def _reason(outcome: Outcome, number: int | None) -> str | None:
    if (cause := outcome["ended_by"]) == "violation":
        return f"the sandbox was ended for a violation: {outcome['violations'][-1]['description']}"
    if cause:
        return _OTHER_ENDINGS.get(cause) or _at_limit(cause, outcome)
    if number == signal.SIGSYS:
        return "the command died of SIGSYS, as on a 32-bit call or a seccomp rule that kills"
    if number is not None:
        return f"the command died of signal {number} ({signal.strsignal(number)})"
    return text.printable(outcome["exec_error"]) or None


def _warnings(prepared: Prepared, outcome: Outcome, failed: bool, complaint: bytes) -> list[str]:
    hit = [name for name, signs in _COMPLAINTS.items() if hints.says(complaint, signs)]
    found = [
        _at_limit(name, outcome) for name in outcome["hit"] + hit if name != outcome["ended_by"]
    ]
    if failed and not outcome["exec_status"] and outcome["ended_by"] in (None, "timeout"):
        found += hints.of_failure(prepared, outcome, complaint)
    # Of these, only the kinds that `nsbox exec` would print are worth a line.
    worth = {"HIGH", "CRITICAL", *(["MEDIUM"] if failed else [])}
    if not worth.isdisjoint(unlisted := outcome["unlisted_violations"]):
        count = sum(unlisted.values())
        found.append(f"{count} more refused calls are counted in the audit log, but not listed")
    return found + outcome["warnings"]


def _git_hints(prepared: Prepared, complaint: bytes) -> list[str]:
    if b"git" not in complaint or not prepared.enforced["level"]:
        return []
    from nsbox.client import git_hints

    return list(git_hints.of_failure(prepared, complaint))


def judge(
    sandbox_id: str,
    argv: list[bytes],
    prepared: Prepared,
    outcome: Outcome,
    settled: ApplyResult | None,
    more_violations: list[Violation],
    streamed: bytes,
) -> Result[bytes]:
    """`streamed` is the end of the command's error output, if that was not captured."""
    wait_status, stderr = outcome["wait_status"], outcome["stderr"]
    number = os.WTERMSIG(wait_status) if os.WIFSIGNALED(wait_status) else None
    status, code = endings.classify(wait_status, outcome["ended_by"], outcome["exec_status"])
    reason = _reason(outcome, number)
    if outcome["exec_status"]:
        stderr += f"nsbox: {reason}\n".encode()
    warnings = [*prepared.warnings, *filter(None, [outcome["fallback"]])]
    # With `2>&1`, the complaint is in the output.
    complaint = (streamed or (outcome["stderr"] or outcome["stdout"])[-4096:]) if code else b""
    warnings += _warnings(prepared, outcome, bool(code), complaint)
    if not outcome["ended_by"]:  # also on success, which a pipeline has though a part of it failed
        said = complaint or streamed or outcome["stderr"][-4096:]
        warnings += hints.full_tmpfs(outcome, bool(code), said)
    if code and argv and not outcome["exec_status"]:
        warnings += network.hints(argv, prepared.enforced, complaint)
        warnings += _git_hints(prepared, complaint)
        warnings += base_root.hints(prepared.plan["root"], complaint)
    warnings += toolchain_hints.hints(
        prepared.plan, argv, stderr if outcome["exec_status"] else complaint
    )
    warnings += settled.warnings if settled else ()
    apply_error = text.printable(settled.error) if settled and settled.error else None
    code = code or (endings.NOT_ALL_APPLIED if apply_error else 0)
    limits = {name: {"value": value, "by": by} for name, (value, by) in outcome["enforced"].items()}
    figures: dict[str, Any] = outcome["usage"]
    return Result(
        id=sandbox_id,
        status=status,
        exit_code=code,
        signal=number,
        ok=code == 0,
        reason=reason,
        warnings=[text.printable(warning) for warning in dict.fromkeys(warnings)],
        stdout=outcome["stdout"],
        stderr=stderr,
        truncated="max_output" in outcome["hit"],
        usage=Usage(**figures),
        enforced={**prepared.enforced, **outcome["network"], "limits": limits},
        violations=[*(Violation(**each) for each in outcome["violations"]), *more_violations],
        changes=settled.changes if settled else [],
        apply_error=apply_error,
    )


def decoded(result: Result[bytes], stream: str, consume: bool) -> str:
    """Return a stream as text. With `consume`, a large one is taken out of `result`."""
    data: bytes = getattr(result, stream)
    if not consume or len(data) <= spool.LARGE:
        return data.decode(errors="replace")
    source = io.BytesIO(data)
    msgspec.structs.force_setattr(result, stream, b"")
    del data
    pieces = [piece for _, piece in spool.take_from_end(source)]
    decoder, whole = codecs.getincrementaldecoder("utf-8")("replace"), ""
    while pieces:
        whole += decoder.decode(pieces.pop(), final=not pieces)  # it grows in place, unlike a join
    return whole
