"""Progress on stderr: a line for each task, and a count while one takes long."""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from typing import Self

from nsbox.cli.messages import say
from nsbox.images.progress import Progress

_ON_A_TERMINAL, _IN_A_LOG = 0.25, 10.0  # seconds between counts


def rounded(size: float) -> str:
    for unit in "bkmg":
        if size < 1024:
            break
        size /= 1024 if unit != "g" else 1
    return f"{size:.0f}{unit}" if unit == "b" or size >= 100 else f"{size:.1f}{unit}"


class ProgressBar(Progress):
    """The count comes from a thread, as the work may be waiting for another program."""

    def __init__(self) -> None:
        self._terminal = os.isatty(2)
        self._lock, self._done = threading.Lock(), threading.Event()
        self._began: float | None = None
        self._size = self._files = 0
        self._drawn = False

    def __enter__(self) -> Self:
        threading.Thread(target=self._tick, daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._done.set()
            self._erase()

    def begin(self, task: str) -> None:
        self._began, self._size, self._files = time.monotonic(), 0, 0
        self.note(task)

    def advance(self, size: int, files: int = 0) -> None:
        self._size += size
        self._files += files

    def note(self, message: str) -> None:
        with self._lock:
            self._erase()
            say(message)

    def _tick(self) -> None:
        pause = _ON_A_TERMINAL if self._terminal else _IN_A_LOG
        while not self._done.wait(pause):
            with self._lock:
                elapsed = time.monotonic() - self._began if self._began else 0
                if elapsed >= pause and not self._done.is_set():
                    self._count(elapsed)

    def _count(self, elapsed: float) -> None:
        parts = [f"{elapsed:.0f}s", *([rounded(self._size)] if self._size else [])]
        line = "  " + ", ".join([*parts, *([f"{self._files:,} files"] if self._files else [])])
        if self._terminal:
            self._write(f"\rnsbox: {line}\x1b[K")
            self._drawn = True
        else:
            say(line)

    def _erase(self) -> None:
        if self._drawn:
            self._write("\r\x1b[K")
            self._drawn = False

    def _write(self, text: str) -> None:
        with suppress(OSError):
            os.write(2, text.encode())
