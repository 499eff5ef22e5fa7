"""`nsbox.run`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import msgspec

from nsbox import client, plan, verdict
from nsbox.errors import CommandError, PolicyError
from nsbox.policy import layers
from nsbox.result import Result

if TYPE_CHECKING:
    from nsbox.wire import Stdio

Argument = str | bytes | os.PathLike[str] | os.PathLike[bytes]


@overload
def run(
    command: Argument | Sequence[Argument],
    *,
    input: bytes | str | None = None,
    text: Literal[False] = False,
    check: bool = False,
    **settings: Any,
) -> Result[bytes]: ...


@overload
def run(
    command: Argument | Sequence[Argument],
    *,
    input: bytes | str | None = None,
    text: Literal[True],
    check: bool = False,
    **settings: Any,
) -> Result[str]: ...


@overload
def run(
    command: Argument | Sequence[Argument],
    *,
    input: bytes | str | None = None,
    text: bool,
    check: bool = False,
    **settings: Any,
) -> Result[Any]: ...


def run(
    command: Argument | Sequence[Argument],
    *,
    input: bytes | str | None = None,
    text: bool = False,
    check: bool = False,
    **settings: Any,
) -> Result[Any]:
    """Run a command in a fresh sandbox, and return how it ended and what it printed.

        nsbox.run(["make", "test"], workspace=".", memory="1g", timeout="5m")
        nsbox.run("sort | uniq", input="b\\na\\nb\\n", text=True).stdout

    `command` is a list of arguments, or a string of code for /bin/sh. `input` is its whole stdin.
    `text` decodes the output as UTF-8, and `check` raises CommandError unless the result is ok.
    `settings` are those of docs/settings.md.

    Raises PolicyError for bad arguments, and SetupError if the host cannot provide the sandbox.
    Safe to call from many threads, and after a fork.
    """
    argv = plan.arguments(command)
    stdio: Stdio = {"streams": ["buffer"] * 3, "input": _bytes(input), "terminal": None}
    effective = layers.resolve(settings)
    cgroup_parent = effective.policy.resources.cgroup_parent
    client.supervisor(cgroup_parent)  # on first use, it starts while the plan is made
    prepared = plan.prepare(argv, effective)
    with client.Connection(prepared.plan, stdio, cgroup_parent) as connection:
        _, fallback, _ = connection.receive()
        _, outcome, _ = connection.receive()
    if fallback:
        warnings.warn(f"nsbox: {fallback}", RuntimeWarning, stacklevel=2)
    result: Result[Any] = verdict.judge(prepared, outcome)
    if text:
        stdout, stderr = (data.decode(errors="replace") for data in (result.stdout, result.stderr))
        result = msgspec.structs.replace(result, stdout=stdout, stderr=stderr)
    if check and not result.ok:
        raise CommandError(result)
    return result


def _bytes(data: object) -> bytes:
    if data is None or isinstance(data, bytes | bytearray | memoryview):
        return bytes(data or b"")
    if not isinstance(data, str):
        raise PolicyError(f"input: expected bytes or text, not {type(data).__name__}")
    try:
        return data.encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        raise PolicyError(f"input: {error}") from error
