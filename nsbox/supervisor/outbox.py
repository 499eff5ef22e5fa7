"""Messages to a caller that may be busy or stopped, which the supervisor never waits for."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Sequence

from nsbox.channel import Channel, close_all
from nsbox.supervisor.loop import Loop


class Outbox:
    def __init__(self, loop: Loop, channel: Channel) -> None:
        self._loop, self._channel = loop, channel
        self._queue: deque[tuple[object, list[int]]] = deque()
        self._waiting_on: int | None = None  # a copy, as epoll takes each descriptor once
        self._when_empty: Callable[[], None] | None = None
        self._deaf = False

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        """Takes over `fds`."""
        self._queue.append((message, list(fds)))
        if self._waiting_on is None:
            self._flush()

    def close(self, then: Callable[[], None]) -> None:
        """Close the channel once everything is sent."""
        self._when_empty = then
        self._flush()

    def give_up(self) -> None:
        """The caller is going, so drop what does not fit in the channel."""
        self._deaf = True
        self._flush()

    def _flush(self) -> None:
        while self._queue:
            try:
                self._channel.send(*self._queue[0], wait=False)
            except BlockingIOError:
                if not self._deaf:
                    if self._waiting_on is None:
                        self._waiting_on = os.dup(self._channel.fileno())
                        self._loop.watch(self._waiting_on, self._flush, writable=True)
                    return
            except OSError:  # it is gone
                pass
            close_all(self._queue.popleft()[1])
        if self._waiting_on is not None:
            self._loop.unwatch(self._waiting_on)
            os.close(self._waiting_on)
            self._waiting_on = None
        if then := self._when_empty:
            self._when_empty = None
            self._channel.close()
            then()
