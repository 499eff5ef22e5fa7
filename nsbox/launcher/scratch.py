"""Watching how full each tmpfs gets. A program that fills one often cleans up before it fails."""

from __future__ import annotations

import os

# tmpfs counts no failures, so it is polled: often while it grows, and seldom at rest.
_WHILE_CHANGING, _AT_REST = 0.002, 0.025
_UNTIL_REST = 250  # samples with no change, as a writer also pauses to compute


class Peaks:
    def __init__(self, mounts: dict[bytes, int]) -> None:
        self._mounts = mounts
        self._percent: dict[bytes, int] = {}
        self._free: dict[bytes, int] = {}
        self._unchanged = _UNTIL_REST

    @property
    def pause(self) -> float:
        """How long init may sleep before the next `sample`."""
        return _WHILE_CHANGING if self._unchanged < _UNTIL_REST else _AT_REST

    def sample(self) -> None:
        infos = {path: os.fstatvfs(fd) for path, fd in self._mounts.items()}
        free = {path: info.f_bavail for path, info in infos.items()}
        self._unchanged = 0 if self._free and free != self._free else self._unchanged + 1
        self._free = free
        for path, info in infos.items():
            if info.f_blocks:  # or it has no size
                used = 100 * (info.f_blocks - info.f_bavail) // info.f_blocks
                self._percent[path] = max(used, self._percent.get(path, 0))

    def report(self, forget: bool) -> list[str]:
        """For each that has a size: its fullest and its present percentage, and its path."""
        before, self._percent = self._percent, {}
        self.sample()
        now = self._percent
        most = {path: max(now[path], before.get(path, 0)) for path in now}
        self._percent = {} if forget else most
        return [f"{most[path]} {now[path]} {os.fsdecode(path)}" for path in most]
