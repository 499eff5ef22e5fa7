"""`nsbox.arun` and `nsbox.AsyncSandbox`.

The event loop waits for each command. Only work on a workspace, and planning that reads the disk,
gets a thread, and only for as long as that work takes.
"""

from __future__ import annotations

import asyncio
import io
import os
import signal
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, TypeVar, overload

from nsbox import plan
from nsbox.api import functions, sandbox
from nsbox.api.functions import Approve, Command, OnEvent
from nsbox.api.process import Spawned
from nsbox.api.sandbox import READ_LIMIT, Path
from nsbox.client import persistent, runner
from nsbox.client.connection import Connection
from nsbox.client.run_config import RunConfig
from nsbox.errors import SandboxError, SetupError, trying_to
from nsbox.policy import layers
from nsbox.result import Change, Commit, Result
from nsbox.system import interrupts, notices

if TYPE_CHECKING:
    from nsbox.protocol import messages

T = TypeVar("T")
Undo: TypeAlias = Callable[[T], object] | None
_Done = Connection | runner.Finished


async def arun(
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
    """`nsbox.run` for asyncio. Cancelling it kills the command, if that has not ended yet."""
    argv, front = plan.arguments(command), runner.StdioHandler(functions.as_bytes("input", input))
    blueprint = RunConfig(layers.resolve(settings), tool, approve, on_event)
    supervisor = blueprint.supervisor()
    with trying_to("wait for the supervisor"):
        while (fd := supervisor.starting()) is not None and not await _readable(fd, within=0.005):
            pass
    quick = plan.is_quick(blueprint.policy) and not callable(approve)
    steps = runner.steps(blueprint, argv, front)
    return functions.deliver(await _drive(steps, _inline if quick else _in_thread), text, check)


@interrupts.deferred
def _now(work: Callable[[], T], undo: Undo[T] = None) -> T:
    return interrupts.undoing(work(), undo) if undo else work()


async def _inline(work: Callable[[], T], undo: Undo[T] = None, stoppable: bool = True) -> T:
    return _now(work, undo)


async def _in_thread(work: Callable[[], T], undo: Undo[T] = None, stoppable: bool = True) -> T:
    """A cancellation stops the work at its next safe point, or waits for it and undoes it."""
    # Not the loop's executor: once that is full of waits for a lock, its holder could not go on.
    thread, scope = ThreadPoolExecutor(1, "nsbox"), interrupts.Scope()
    future = asyncio.get_running_loop().run_in_executor(thread, interrupts.run_in, scope, work)
    thread.shutdown(wait=False)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        if stoppable:
            scope.pending = asyncio.CancelledError()
        while not future.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        if not future.exception() and undo:
            await _in_thread(partial(undo, future.result()), stoppable=False)
        raise


async def _readable(fd: int, within: float | None = None) -> bool:
    """With `within`, several tasks may wait for one descriptor, as each watches a copy."""
    loop = asyncio.get_running_loop()
    ready = loop.create_future()
    watched = fd if within is None else os.dup(fd)
    loop.add_reader(watched, lambda: None if ready.done() else ready.set_result(None))
    try:
        if within is None:
            await ready
        else:
            await asyncio.wait([ready], timeout=within)
        return ready.done()
    finally:
        loop.remove_reader(watched)
        if within is not None:
            os.close(watched)


async def _outcome(connection: Connection) -> messages.Outcome:
    try:
        while True:
            await _readable(connection.fileno())
            kind, content, _ = connection.receive()
            if kind == "result":
                outcome: messages.Outcome = content
                return outcome
    except asyncio.CancelledError:
        connection.cancel()
        with suppress(SetupError, asyncio.CancelledError):  # closing it waits, should this not
            while True:
                await _readable(connection.fileno())
                if connection.receive()[0] == "result":
                    break
        raise


def _advance(step: Callable[[Any], Connection], value: object) -> _Done:
    try:
        return step(value)
    except StopIteration as done:
        finished: runner.Finished = done.value
        return finished


async def _drive(steps: runner.Steps, call: Callable[..., Any]) -> runner.Finished:
    try:
        done: _Done = await call(partial(_advance, steps.send, None))
        while isinstance(done, Connection):
            try:
                work = partial(_advance, steps.send, await _outcome(done))
            except (asyncio.CancelledError, GeneratorExit):
                raise
            except BaseException as error:
                work = partial(_advance, steps.throw, error)
            done = await call(work, stoppable=False)
        return done
    except asyncio.CancelledError:
        await call(steps.close, stoppable=False)
        raise
    except BaseException:
        with suppress(ValueError):  # the loop has dropped this task while a thread takes a step
            _now(steps.close)
        raise


class AsyncSandbox:
    """`nsbox.Sandbox` for asyncio. It starts with `async with`, or when it is awaited."""

    def __init__(
        self,
        *,
        tool: str | None = None,
        approve: Approve = (),
        on_event: OnEvent = None,
        lifetime: float | str | None = None,
        **settings: Any,
    ) -> None:
        self._lifetime = lifetime
        self._blueprint = RunConfig(layers.resolve(settings), tool, approve, on_event)
        self._started: persistent.Lasting | None = None
        self._watchers: set[asyncio.Task[None]] = set()

    @property
    def _box(self) -> persistent.Lasting:
        if self._started is None:
            raise SandboxError("the sandbox has not started: use `async with`, or await it")
        return self._started

    @property
    def id(self) -> str:
        return self._box.id

    def __await__(self) -> Any:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if self._started is None:
            start = partial(
                persistent.Lasting, self._blueprint, runner.StdioHandler(), self._lifetime
            )
            self._started = await _in_thread(start, persistent.Lasting.close)
            weakref.finalize(self, self._started.abandon)
            for message in self._started.warnings:
                notices.warn(message)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        sandbox.report(await self._close(sandbox.why_keep(error)), error)

    async def close(self) -> Commit:
        return await self._close(None)

    async def _close(self, keep: str | None) -> Commit:
        commit = await _in_thread(partial(self._box.close, keep), stoppable=False)
        if self._watchers:
            await asyncio.wait(self._watchers)
        return commit

    async def _call(self, work: Callable[[], T], undo: Undo[T] = None, stoppable: bool = True) -> T:
        """In the loop, unless that would wait for the workspace."""
        if done := self._try_now(work, undo):
            return done[0]
        return await _in_thread(work, undo, stoppable)

    @interrupts.deferred
    def _try_now(self, work: Callable[[], T], undo: Undo[T]) -> tuple[T] | None:
        box = self._box
        if box.is_inherited:
            return (work(),)
        if not box.lock.acquire(blocking=False):
            return None
        try:
            return None if box.may_wait() else (_now(work, undo),)
        finally:
            box.lock.release()

    async def run(
        self,
        command: Command,
        *,
        input: bytes | str | None = None,
        text: bool = False,
        check: bool = False,
        **settings: Any,
    ) -> Result[Any]:
        """Cancelling it kills the command and all that it has started, and spares the sandbox."""
        stdio = runner.StdioHandler(functions.as_bytes("input", input)).stdio()
        order = self._box.order(plan.arguments(command), stdio, functions.own_settings(settings))
        return functions.deliver(await _drive(self._box.steps(order), self._call), text, check)

    async def spawn(
        self, command: Command, *, pty: bool = False, capture: bool = False, **settings: Any
    ) -> AsyncProcess:
        start = partial(Spawned, self._box, command, pty, capture, settings)
        spawned = await self._call(start, Spawned.give_up)
        try:
            while not spawned.has_started:
                await self._hear(spawned)
            spawned.outcome()
            process = AsyncProcess(spawned)
            await process._connect()
        except asyncio.CancelledError:
            await _in_thread(spawned.give_up, stoppable=False)
            raise
        except BaseException:
            _now(spawned.give_up)
            raise
        watcher = asyncio.create_task(self._watch(spawned))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        process._follow(watcher)
        return process

    async def _hear(self, spawned: Spawned) -> None:
        await _readable(spawned.connection.fileno())
        await self._call(spawned.hear)

    async def _watch(self, spawned: Spawned) -> None:
        while not spawned.is_over:
            await self._hear(spawned)

    async def read_file(self, path: Path, *, limit: int | str = READ_LIMIT) -> bytes:
        return await self._transfer("read", path, b"", sandbox.read_limit(limit))

    async def write_file(self, path: Path, data: bytes | str) -> None:
        data = functions.as_bytes("data", data)
        await self._transfer("write", path, data, len(data))

    async def _transfer(self, action: str, path: Path, data: bytes, limit: int) -> bytes:
        order = self._box.file_order(action, path, data, limit)
        finished = await _drive(self._box.steps(order), self._call)
        if error := persistent.file_error(finished, path):
            raise error
        return finished.result.stdout

    @overload
    async def diff(self, *, text: Literal[False] = False) -> list[Change]: ...

    @overload
    async def diff(self, *, text: Literal[True]) -> str: ...

    async def diff(self, *, text: bool = False) -> list[Change] | str:
        return await _in_thread(partial(self._box.diff, text))

    async def checkpoint(self, *, kill: bool = False) -> int:
        return await _in_thread(partial(self._box.checkpoint, kill))

    async def rollback(self, mark: int | None = None, *, kill: bool = False) -> None:
        await _in_thread(partial(self._box.rollback, mark, kill))

    async def commit(self, *, kill: bool = False) -> Commit:
        return await _in_thread(partial(self._box.commit, kill))


class _Reading(asyncio.StreamReaderProtocol):
    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(None)  # a terminal ends with EIO


class AsyncProcess:
    """A command that `AsyncSandbox.spawn` has started. It works like asyncio's own processes."""

    stdin: asyncio.StreamWriter
    stdout: asyncio.StreamReader | None = None
    stderr: asyncio.StreamReader | None = None

    def __init__(self, spawned: Spawned) -> None:
        self._spawned, self.pid = spawned, spawned.pid
        self._transports: list[asyncio.ReadTransport] = []

    async def _connect(self) -> None:
        loop, fds = asyncio.get_running_loop(), self._spawned.take_streams()
        if not fds:
            self._spawned.box.check()
            raise SandboxError("the command could not start")
        with ExitStack() as on_failure:
            stdin = on_failure.enter_context(io.FileIO(fds[0], "w"))
            sources = [os.dup(fds[0])] if self._spawned.pty else fds[1:]
            outputs = [on_failure.enter_context(io.FileIO(fd)) for fd in sources]
            readers = [asyncio.StreamReader() for _ in outputs]
            for reader, file in zip(readers, outputs, strict=True):
                reading, _ = await loop.connect_read_pipe(partial(_Reading, reader), file)
                on_failure.callback(reading.close)
                self._transports.append(reading)
            protocol = asyncio.StreamReaderProtocol(asyncio.StreamReader())
            writing, _ = await loop.connect_write_pipe(lambda: protocol, stdin)
            on_failure.pop_all()
        self.stdin = asyncio.StreamWriter(writing, protocol, None, loop)
        self.stdout, self.stderr = [*readers, None, None][:2]

    def _follow(self, watcher: asyncio.Task[None]) -> None:
        self._watcher = watcher
        watcher.add_done_callback(lambda _: self.stdin.close())

    @property
    def result(self) -> Result[bytes] | None:
        return self._spawned.outcome()

    @property
    def returncode(self) -> int | None:
        return None if (result := self.result) is None else result.exit_code

    async def wait(self) -> int:
        """Cancelling the wait leaves the command running."""
        await asyncio.shield(self._watcher)
        assert self.returncode is not None
        return self.returncode

    async def communicate(self, input: bytes | str | None = None) -> tuple[bytes, bytes]:
        """Send `input`, read the output until the command has ended, and return both streams."""
        self.stdin.write(self._spawned.with_end(input))
        self.stdin.close()
        ending = asyncio.ensure_future(self.wait())
        ending.add_done_callback(lambda _: ending.cancelled() or self._stop_reading())
        read = await asyncio.gather(*(s.read() for s in (self.stdout, self.stderr) if s))
        await ending
        assert self.result
        stdout, stderr = [*read, b""][:2] if read else (self.result.stdout, self.result.stderr)
        return stdout, stderr

    def _stop_reading(self) -> bool:
        """A background process may keep the pipes open, so take what they hold now."""
        for transport, reader in zip(self._transports, (self.stdout, self.stderr), strict=False):
            if reader and not transport.is_closing():
                fd = transport.get_extra_info("pipe").fileno()
                with suppress(OSError):
                    for _ in range(17):  # as much as a pipe can hold
                        reader.feed_data(os.read(fd, 1 << 16))
                self._spawned.release(fd)
                transport.close()
        return True

    def send_signal(self, number: int) -> None:
        self._spawned.signal(number, "process")

    def terminate(self) -> None:
        self._spawned.signal(signal.SIGTERM, "group")

    def kill(self) -> None:
        self._spawned.signal(signal.SIGKILL, "all")

    def resize(self, rows: int, columns: int) -> None:
        terminal = self._transports[0].get_extra_info("pipe").fileno() if self._transports else -1
        self._spawned.resize(terminal, rows, columns)
