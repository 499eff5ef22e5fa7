"""Many runs at once, attended by one thread, or by one each if they can block."""

from __future__ import annotations

import os
import select
import threading
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Generic, TypeAlias, TypeVar

from nsbox.client.connection import Connection
from nsbox.errors import SetupError
from nsbox.system import interrupts

if TYPE_CHECKING:
    from nsbox.protocol import messages

End = TypeVar("End")
# Like `runner.steps`: it yields the connection of each command, and is sent the outcome.
Run: TypeAlias = Generator[Connection, "messages.Outcome", End]


def _poll(poller: select.poll, within: float | None) -> list[tuple[int, int]]:
    return interrupts.allowed(poller.poll, None if within is None else within * 1000)


class Interleaver(Generic[End]):
    def __init__(self) -> None:
        self._poller = select.poll()
        self._active: dict[int, tuple[Run[End], Connection]] = {}
        self._ends: list[End] = []

    def __len__(self) -> int:
        """How many runs `wait` has yet to return."""
        return len(self._active) + len(self._ends)

    def add(self, run: Run[End]) -> None:
        self._advance(run, run.__next__)

    def wait(self, also: int | None = None, within: float | None = None) -> list[End]:
        """The runs that have ended. It returns sooner on any news, or if `also` is readable."""
        if not self._ends:
            for fd in self._readable(also, within):
                self._hear(fd)
                if self._ends:  # which a failure of the next run must not take with it
                    break
        ends, self._ends = self._ends, []
        return ends

    def close(self) -> None:
        """Kill those that are still running."""
        for _, connection in self._active.values():
            connection.cancel()  # all at once, as each is then waited for
        while self._active:
            self._active.popitem()[1][0].close()

    def _readable(self, also: int | None, within: float | None) -> list[int]:
        if also is not None:
            self._poller.register(also, select.POLLIN)
        try:
            events = _poll(self._poller, within)
        finally:
            if also is not None:
                self._poller.unregister(also)
        return [fd for fd, _ in events if fd != also]

    def _hear(self, fd: int) -> None:
        run, connection = self._active.pop(fd)
        self._poller.unregister(fd)
        try:
            kind, content, _ = connection.receive()
        except BaseException as error:
            self._advance(run, partial(run.throw, error))
        else:
            self._advance(run, lambda: run.send(content) if kind == "result" else connection)

    def _advance(self, run: Run[End], step: Callable[[], Connection]) -> None:
        try:
            connection = step()
        except StopIteration as done:
            self._ends.append(done.value)
        else:
            self._active[connection.fileno()] = run, connection
            self._poller.register(connection, select.POLLIN)


class Threads(Generic[End]):
    """Like `Interleaver`, for runs with a staged workspace.

    Such a run blocks while its stage is scanned and dropped, and while it waits for another
    process to apply changes, which in turn waits for the other runs here to end.
    """

    def __init__(self) -> None:
        self._news, self._stop = os.eventfd(0), os.eventfd(0)
        self._closing = False
        self._threads: set[threading.Thread] = set()
        self._ends: deque[tuple[threading.Thread, list[End] | BaseException]] = deque()

    def __len__(self) -> int:
        return len(self._threads)

    def add(self, run: Run[End]) -> None:
        thread = threading.Thread(target=self._attend, args=(run,), daemon=True)
        self._threads.add(thread)
        try:
            thread.start()
        except RuntimeError as error:
            raise SetupError(f"cannot attend one more run: {error}") from None

    def wait(self, also: int | None = None, within: float | None = None) -> list[End]:
        if not self._ends:
            poller = select.poll()
            for fd in [self._news] if also is None else [self._news, also]:
                poller.register(fd, select.POLLIN)
            if self._news in dict(_poll(poller, within)):
                os.eventfd_read(self._news)
        if not self._ends:
            return []
        thread, ends = self._ends.popleft()  # one, which a failure of the next must not take
        thread.join()
        self._threads.remove(thread)
        if isinstance(ends, BaseException):
            raise ends
        return ends

    def close(self) -> None:
        self._closing = True
        os.eventfd_write(self._stop, 1)
        for thread in self._threads:
            if thread.is_alive():
                thread.join()
        os.close(self._news)
        os.close(self._stop)

    def _attend(self, run: Run[End]) -> None:
        ends: list[End] | BaseException = []
        try:
            with closing(Interleaver[End]()) as running:
                running.add(run)
                while not (ends or self._closing):
                    ends = running.wait(self._stop)
        except BaseException as error:
            ends = error
        self._ends.append((threading.current_thread(), ends))
        os.eventfd_write(self._news, 1)
