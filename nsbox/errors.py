"""What nsbox raises. Whatever the command does is a `Result` instead."""

from __future__ import annotations

from nsbox.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from nsbox.result import Result

_TAIL = 500  # how much of stderr a CommandError quotes


class Error(Exception):
    """The base of every nsbox error. Its message is one printable line."""

    def __str__(self) -> str:
        return printable(super().__str__())


class PolicyError(Error):
    """The command or a setting is invalid. Nothing ran."""


class SetupError(Error):
    """This host could not provide the sandbox that was asked for, or a part of nsbox died."""


class OverlayError(SetupError):
    """An overlay cannot be mounted here. Internal: the run is tried again on a copy."""


class ApprovalError(Error):
    """The run needs an approval that it does not have. Nothing ran."""


class QuarantineError(Error):
    """The tool is barred after an escape attempt. Nothing ran."""


class SandboxError(Error):
    """A `Sandbox` or `Pool` cannot do that now: it has ended, or a process holds its workspace."""


class CommandError(Error):
    """The command failed under `check=True`. `result` has its status and all its output."""

    def __init__(self, result: Result[Any]) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        result = self.result
        why = result.reason or result.apply_error
        why = why or f"the command exited with status {result.exit_code}"
        tail = _tail(result.stderr).removesuffix(f"nsbox: {why}").rstrip()
        return f"{why}; its stderr ends: {printable(tail)}" if tail else why


def _tail(stderr: bytes | str) -> str:
    end = stderr[-_TAIL:]
    text = (end if isinstance(end, str) else end.decode(errors="replace")).strip()
    return f"...{text}" if text and len(stderr) > _TAIL else text


class trying_to:
    """Turns an OSError in its block into a SetupError that says what was being done."""

    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, OSError):
            raise SetupError(f"cannot {self._what}: {error}") from error
