"""Audit records of what has already happened, which could not be written at the time."""

from __future__ import annotations

from contextlib import suppress

from nsbox.audit.log import Chain
from nsbox.errors import SetupError
from nsbox.supervisor.loop import Loop

_PAUSE = 0.5


class Backlog:
    """It stays small, as nothing new starts while the log cannot be written."""

    def __init__(self) -> None:
        self._chains: dict[Chain, None] = {}

    def add(self, loop: Loop, chain: Chain) -> None:
        if not self._chains:
            loop.after(_PAUSE, lambda: self._retry(loop))
        self._chains[chain] = None

    def flush(self) -> None:
        for chain in list(self._chains):
            with suppress(SetupError):
                chain.flush()
                del self._chains[chain]

    def _retry(self, loop: Loop) -> None:
        self.flush()
        if self._chains:
            loop.after(_PAUSE, lambda: self._retry(loop))
