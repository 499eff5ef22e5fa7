"""What the person who runs a batch sees on stderr: notes, and on a terminal a progress bar."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

from nsbox.batch.flow import Tally

_PAUSE = 0.1  # seconds between drawings
_WIDTH = 20


class Bar:
    def __init__(
        self,
        tally: Tally,
        count: Callable[[], int | None],
        output: int,
        say: Callable[[str], None],
    ) -> None:
        """`count` gives the number of jobs, if that can be known. `output` gets the records."""
        self._tally, self._say = tally, say
        self._terminal = os.isatty(2) and os.environ.get("TERM") != "dumb"
        self._total = count() if self._terminal else None
        self._shares_screen = os.isatty(output)
        self._began, self._next, self._drawn = time.monotonic(), 0.0, False
        self._said: deque[str] = deque(maxlen=100)

    def note(self, message: str) -> None:
        if message not in self._said:  # each job would repeat a warning about the host
            self._said.append(message)
            self.close()
            self._say(message)

    def before_output(self) -> None:
        if self._shares_screen:
            self.close()

    def show(self) -> None:
        if not self._terminal or (self._drawn and time.monotonic() < self._next):
            return
        self._next, self._drawn = time.monotonic() + _PAUSE, True
        with suppress(OSError):
            columns = os.get_terminal_size(2).columns or 80
            os.write(2, f"\r{self._line()[: columns - 1]}\x1b[K".encode())

    def close(self) -> None:
        """Erase it."""
        if self._drawn:
            self._drawn = False
            with suppress(OSError):
                os.write(2, b"\r\x1b[K")

    def _line(self) -> str:
        tally, done = self._tally, self._tally.statuses.total()
        rate = (done - tally.earlier) / max(time.monotonic() - self._began, _PAUSE)
        facts = f"{tally.ok:,} ok, {rate:,.1f}/s"
        if not self._total:
            return f"nsbox: {done:,} jobs, {facts}"
        total = max(self._total, done)  # the file may have grown
        left = f", {timedelta(seconds=round((total - done) / rate))} left" if rate else ""
        filled = "#" * (_WIDTH * done // total)
        return f"nsbox: [{filled:-<{_WIDTH}}] {done:,}/{total:,}, {facts}{left}"
