"""`nsbox.run`, and what the other public calls share with it."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, overload

import msgspec

from nsbox import plan
from nsbox.client import runner
from nsbox.client.result_builder import decoded
from nsbox.client.run_config import PER_COMMAND, RunConfig
from nsbox.errors import CommandError, PolicyError
from nsbox.policy import layers
from nsbox.result import Result
from nsbox.system import interrupts, notices

Argument = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Command = Argument | Sequence[Argument]
Approve = Collection[str] | Callable[[str], object]
OnEvent = Callable[[dict[str, Any]], object] | None


@overload
def run(
    command: Command,
    *,
    input: bytes | str | None = None,
    text: Literal[False] = False,
    check: bool = False,
    tool: str | None = None,
    approve: Approve = (),
    on_event: OnEvent = None,
    **settings: Any,
) -> Result[bytes]: ...


@overload
def run(
    command: Command,
    *,
    input: bytes | str | None = None,
    text: Literal[True],
    check: bool = False,
    tool: str | None = None,
    approve: Approve = (),
    on_event: OnEvent = None,
    **settings: Any,
) -> Result[str]: ...


@overload
def run(
    command: Command,
    *,
    input: bytes | str | None = None,
    text: bool,
    check: bool = False,
    tool: str | None = None,
    approve: Approve = (),
    on_event: OnEvent = None,
    **settings: Any,
) -> Result[Any]: ...


@interrupts.deferred
def run(
    command: Command,
    *,
    input: bytes | str | None = None,
    text: bool = False,
    check: bool = False,
    tool: str | None = None,
    approve: Approve = (),
    on_event: OnEvent = None,
    **settings: Any,
) -> Result[Any]:
    """Run a command in a fresh sandbox, and return how it ended and what it printed.

        nsbox.run(["make", "test"], workspace=".", memory="1g", timeout="5m")
        nsbox.run("sort | uniq", input="b\\na\\nb\\n", text=True).stdout

    `command` is a list of arguments, or a string of code for /bin/sh. `input` is its whole stdin.
    `text` decodes the output as UTF-8, and `check` raises CommandError unless the result is ok.
    `tool` names what is being run, so that an escape attempt bars it. `approve` lists what you
    approve of, or is asked. `on_event` gets each audit record, in this thread.
    `settings` are `policy` (a profile, a file or a dict) and those of docs/settings.md.

    Raises PolicyError for bad arguments, and SetupError if the host cannot provide the sandbox.
    Safe to call from many threads, and after a fork.
    """
    argv, front = plan.arguments(command), runner.StdioHandler(as_bytes("input", input))
    blueprint = RunConfig(layers.resolve(settings), tool, approve, on_event)
    return deliver(runner.execute(blueprint, argv, front), text, check)


def deliver(finished: runner.Finished, text: bool, check: bool) -> Result[Any]:
    if finished.fallback:
        notices.warn(finished.fallback)
    if finished.alert:
        notices.log(finished.alert, critical=True)
    result = as_text(finished.result, consume=True) if text else finished.result
    if check and not result.ok:
        raise CommandError(result)
    return result


def as_text(result: Result[Any], consume: bool = False) -> Result[Any]:
    """With `consume`, `result` loses its output, whose memory is freed as it is decoded."""
    stdout, stderr = (decoded(result, name, consume) for name in ("stdout", "stderr"))
    return msgspec.structs.replace(result, stdout=stdout, stderr=stderr)


def own_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Check the settings of one command in a sandbox whose policy is fixed."""
    for name in settings.keys() - PER_COMMAND:
        raise PolicyError(f"{name}: one command can set only {', '.join(PER_COMMAND)}")
    return {name: v for name, v in settings.items() if v is not None or name != "env"}


def as_bytes(name: str, data: object) -> bytes:
    if data is None or isinstance(data, bytes | bytearray | memoryview):
        return bytes(data or b"")
    if not isinstance(data, str):
        raise PolicyError(f"{name}: expected bytes or text, not {type(data).__name__}")
    try:
        return data.encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        raise PolicyError(f"{name}: {error}") from error
