"""`nsbox.Sandbox`."""

from __future__ import annotations

import os
import weakref
from typing import Any, Literal, Self, overload

from nsbox import plan
from nsbox.api import functions
from nsbox.api.functions import Approve, Command, OnEvent
from nsbox.api.process import Process, Spawned
from nsbox.client import persistent, runner
from nsbox.client.run_config import RunConfig
from nsbox.errors import PolicyError
from nsbox.policy import layers, values
from nsbox.result import Change, Commit, Result
from nsbox.system import interrupts
from nsbox.system.notices import warn

Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]
READ_LIMIT = "64m"


class Sandbox:
    """A sandbox that keeps its files, network and background processes across commands.

        with nsbox.Sandbox(workspace=".") as box:
            box.run("make")
            mark = box.checkpoint()
            if not box.run("./refactor && make test").ok:
                box.rollback(mark)

    The arguments are those of `nsbox.run`. Its limits cover all commands together, apart from
    `timeout`, `cpu_time` and `max_output`. Leaving the block commits, unless by an exception.
    After `lifetime` it ends by itself. Safe to use from many threads.
    """

    @interrupts.deferred
    def __init__(
        self,
        *,
        tool: str | None = None,
        approve: Approve = (),
        on_event: OnEvent = None,
        lifetime: float | str | None = None,
        **settings: Any,
    ) -> None:
        blueprint = RunConfig(layers.resolve(settings), tool, approve, on_event)
        started = persistent.Lasting(blueprint, runner.StdioHandler(), lifetime)
        self._box = interrupts.undoing(started, persistent.Lasting.close)
        self._spawned: list[Process] = []  # dropping a handle must not kill its server
        self.id = self._box.id
        weakref.finalize(self, self._box.abandon)
        for message in self._box.warnings:
            warn(message)

    def __enter__(self) -> Self:
        return self

    @interrupts.deferred
    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        report(self._close(why_keep(error)), error)

    @interrupts.deferred
    def close(self) -> Commit:
        """Kill what still runs, and commit. Calling it again returns the same."""
        return self._close(None)

    def _close(self, keep: str | None) -> Commit:
        commit = self._box.close(keep)
        self._prune()
        return commit

    def _prune(self) -> None:
        if self._box.is_inherited:
            return
        with self._box.lock, interrupts.shielded():
            self._spawned = [each for each in self._spawned if each._is_running()]

    @interrupts.deferred
    def run(
        self,
        command: Command,
        *,
        input: bytes | str | None = None,
        text: bool = False,
        check: bool = False,
        **settings: Any,
    ) -> Result[Any]:
        """Like `nsbox.run`. `settings` are `timeout`, `max_output`, `env` and `cwd`.

        What it starts in the background lives on, unless a limit or an exception ends the command.
        """
        front = runner.StdioHandler(functions.as_bytes("input", input))
        order = self._box.order(
            plan.arguments(command), front.stdio(), functions.own_settings(settings)
        )
        if self._spawned:
            self._prune()
        return functions.deliver(runner.drive(self._box.steps(order), front), text, check)

    @interrupts.deferred
    def spawn(
        self,
        command: Command,
        *,
        pty: bool = False,
        capture: bool = False,
        text: bool = False,
        **settings: Any,
    ) -> Process:
        """Start a command, with no timeout unless one is given, and return a handle to it.

        Its streams are pipes, or with `pty` a terminal. With `capture` its output goes to its
        result instead, so that nobody has to read it meanwhile.
        """
        self._prune()
        spawned = Spawned(self._box, command, pty, capture, settings)
        try:
            while not spawned.has_started:
                spawned.hear()
            process = interrupts.undoing(Process(spawned, text), _kill)
        except BaseException:
            spawned.give_up()
            raise
        with self._box.lock:
            self._spawned.append(process)
        return process

    @interrupts.deferred
    def read_file(self, path: Path, *, limit: int | str = READ_LIMIT) -> bytes:
        """A regular file, as a command would see it. Raises OSError, as for one over `limit`."""
        return self._transfer("read", path, b"", read_limit(limit))

    @interrupts.deferred
    def write_file(self, path: Path, data: bytes | str) -> None:
        """Write a regular file as a command would, making its folders. Raises OSError."""
        data = functions.as_bytes("data", data)
        self._transfer("write", path, data, len(data))

    def _transfer(self, action: str, path: Path, data: bytes, limit: int) -> bytes:
        order = self._box.file_order(action, path, data, limit)
        finished = runner.drive(self._box.steps(order), runner.StdioHandler())
        if error := persistent.file_error(finished, path):
            raise error
        return finished.result.stdout

    @overload
    def diff(self, *, text: Literal[False] = False) -> list[Change]: ...

    @overload
    def diff(self, *, text: Literal[True]) -> str: ...

    @interrupts.deferred
    def diff(self, *, text: bool = False) -> list[Change] | str:
        """The workspace's changes since the last commit: a list, or with `text` a unified diff."""
        return self._box.diff(text)

    @interrupts.deferred
    def checkpoint(self, *, kill: bool = False) -> int:
        """Save the workspace as it is, and return a mark for `rollback`.

        Like `rollback` and `commit`, it raises SandboxError while a process holds the workspace,
        unless `kill` is to end that process.
        """
        return self._box.checkpoint(kill)

    @interrupts.deferred
    def rollback(self, mark: int | None = None, *, kill: bool = False) -> None:
        """Return the workspace to a checkpoint, or with no mark to the last commit."""
        self._box.rollback(mark, kill)

    @interrupts.deferred
    def commit(self, *, kill: bool = False) -> Commit:
        """Apply the changes to the real folder, and drop the checkpoints."""
        return self._box.commit(kill)


def _kill(process: Process) -> None:
    with process:
        process.kill()


def read_limit(limit: object) -> int:
    try:
        size = values.size(0).parse(limit, "")
    except ValueError as error:
        raise PolicyError(f"limit: {error}") from None
    return 1 << 60 if size is None else int(size)


def why_keep(error: BaseException | None) -> str | None:
    """Whether leaving a block like this withholds the changes."""
    in_order = error is None or (isinstance(error, SystemExit) and not error.code)
    return None if in_order else "an exception ended its sandbox"


def report(commit: Commit, error: BaseException | None) -> None:
    """On leaving a block, nobody gets the commit to look at."""
    if commit.apply_error and isinstance(error, Exception | KeyboardInterrupt):
        error.add_note(f"nsbox: {commit.apply_error}")
    elif commit.apply_error:
        warn(commit.apply_error)
